//! Large copies with non-temporal stores, which bypass the CPU's caches, since the data is not read back soon.
//!
//! `memcpy` uses such stores only for sizes well above a block. Below that it loads each cache line that it is about to
//! overwrite.
#![allow(unsafe_code)]

use super::PAGE;

/// Shorter copies are likely to be read again while they are in the processor's caches.
const SHORTEST_BULK_COPY: usize = 256 << 10;

pub fn copy_bulk(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    // SAFETY: both slices have this length, and a mutable one overlaps no other.
    unsafe { copy_raw(to.as_mut_ptr(), from.as_ptr(), to.len()) }
}

/// Like [`copy_bulk`], and has `inspect` read each page just before it is copied, so that memory is read only once.
pub fn copy_bulk_inspecting(to: &mut [u8], from: &[u8], mut inspect: impl FnMut(&[u8])) {
    assert_eq!(to.len(), from.len());
    let is_bulk = to.len() >= SHORTEST_BULK_COPY;
    for (to, from) in to.chunks_mut(PAGE as usize).zip(from.chunks(PAGE as usize)) {
        inspect(from);
        // SAFETY: as in `copy_bulk`, and the fence follows.
        unsafe { copy_unfenced(to.as_mut_ptr(), from.as_ptr(), to.len(), is_bulk) }
    }
    fence();
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub(super) unsafe fn copy_raw(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller's promise, and the fence follows.
    unsafe { copy_unfenced(to, from, len, len >= SHORTEST_BULK_COPY) };
    fence();
}

/// Orders streaming stores before whatever publishes their bytes.
fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    }
}

/// # Safety
/// As for [`copy_raw`], and nothing may use `to` before the next [`fence`].
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
unsafe fn copy_unfenced(to: *mut u8, from: *const u8, len: usize, is_bulk: bool) {
    #[cfg(target_arch = "x86_64")]
    if is_bulk && len >= 32 && is_x86_feature_detected!("avx") {
        // SAFETY: the caller's promise, and the processor has AVX.
        return unsafe { stream(to, from, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { to.copy_from_nonoverlapping(from, len) }
}

/// # Safety
/// As for [`copy_unfenced`], and `len` is at least 32.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(to: *mut u8, from: *const u8, len: usize) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_stream_si256};
    let head = to.addr().wrapping_neg() % 32;
    let tail = head + (len - head) / 32 * 32;
    // SAFETY: the three parts cover `0..len` once, and the middle one is aligned.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        for at in (head..tail).step_by(32) {
            _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
        }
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
            let (mut again, mut seen) = (vec![0; 300_100], Vec::new());
            copy_bulk_inspecting(&mut again[skip..][..len], &from[7..][..len], |page| seen.extend_from_slice(page));
            assert!(again == to && seen == from[7..][..len]);
        }
    }
}
