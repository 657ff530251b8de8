//! Bytes that do not compress, and that differ for every seed and offset.

use crate::base::error::{Error, Result};

fn word(seed: u64, offset: u64) -> [u8; 8] {
    let mixed = seed.wrapping_add(offset).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9).to_le_bytes()
}

/// `offset` and the length are multiples of eight.
pub fn fill(bytes: &mut [u8], seed: u64, offset: u64) {
    for (place, offset) in bytes.as_chunks_mut().0.iter_mut().zip((offset..).step_by(8)) {
        *place = word(seed, offset);
    }
}

pub fn check(bytes: &[u8], seed: u64, offset: u64) -> Result<()> {
    let mut words = bytes.as_chunks().0.iter().zip((offset..).step_by(8));
    match words.find(|(found, offset)| **found != word(seed, *offset)) {
        Some((_, offset)) => Err(Error::io(format!("what was read at byte {offset} is not what was written"))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_damaged_misplaced_and_stale_bytes() {
        let mut bytes = [0; 4096];
        fill(&mut bytes, 7, 8192);
        assert!(check(&bytes, 7, 8192).is_ok());
        assert!(check(&bytes, 7, 4096).is_err() && check(&bytes, 8, 8192).is_err());
        bytes[17] ^= 1;
        assert!(check(&bytes, 7, 8192).unwrap_err().to_string().contains("byte 8208"));
    }
}
