//! Large copies that go past the processor's caches, since nobody reads them back soon.
//!
//! `memcpy` does this only for sizes well above a block, and reads each line that it is about to overwrite.
#![allow(unsafe_code)]

pub fn copy_bulk(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    // SAFETY: both slices have this length, and a mutable one overlaps no other.
    unsafe { copy_raw(to.as_mut_ptr(), from.as_ptr(), to.len()) }
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub(super) unsafe fn copy_raw(to: *mut u8, from: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= 256 << 10 && is_x86_feature_detected!("avx") {
        // SAFETY: the caller's promise, and the processor has AVX.
        return unsafe { stream(to, from, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { to.copy_from_nonoverlapping(from, len) }
}

/// # Safety
/// As for [`copy_raw`], and `len` is at least 32.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(to: *mut u8, from: *const u8, len: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    let head = to.addr().wrapping_neg() % 32;
    let tail = head + (len - head) / 32 * 32;
    // SAFETY: the three parts cover `0..len` once, the middle one is aligned, and the fence orders
    // its stores before whatever publishes the bytes.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        for at in (head..tail).step_by(32) {
            _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
        }
        _mm_sfence();
        to.add(tail).copy_from_nonoverlapping(from.add(tail), len - tail);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_exactly_at_any_alignment() {
        let from: Vec<u8> = (0..300_100u32).map(|at| (at % 251 + 1) as u8).collect();
        for skip in 0..40 {
            let (mut to, len) = (vec![0; 300_100], 300_000 + skip / 2);
            copy_bulk(&mut to[skip..][..len], &from[7..][..len]);
            assert!(to == [&vec![0; skip], &from[7..][..len], &vec![0; 300_100 - skip - len]].concat());
        }
    }
}
