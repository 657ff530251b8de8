//! `--validate`: checks a transfer against an ordinary read.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, fadvise};

use super::descriptor_path;
use crate::base::error::{Context, Error, Result};

pub fn compare(file: &OwnedFd, offset: u64, moved: &[u8]) -> Result<()> {
    let plain = File::open(descriptor_path(file)).context(|| "validation cannot reopen the file")?;
    // Read-ahead would cache ranges that other transfers are writing.
    fadvise(&plain, 0, None, Advice::Random)?;
    let mut stored = vec![0; moved.len()];
    let read = plain.read_exact_at(&mut stored, offset);
    fadvise(&plain, 0, None, Advice::DontNeed)?;
    read.context(|| "validation cannot read the range back")?;
    if stored == moved {
        return Ok(());
    }
    let agreeing = stored.iter().zip(moved).take_while(|(a, b)| a == b).count();
    Err(Error::io(format!("validation failed: an ordinary read differs at byte {}", offset + agreeing as u64)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_the_first_byte_that_differs() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"0123456789", 0).unwrap();
        let file = OwnedFd::from(file);
        assert!(compare(&file, 2, b"2345").is_ok());
        assert!(compare(&file, 2, b"23x5").unwrap_err().to_string().ends_with("at byte 4"));
    }
}
