//! Offering pages to the kernel with `MADV_FREE`, and finding out afterwards whether it took any.
//!
//! The kernel may take an offered page at any time, and it then reads as zeros. A write to the page ends the offer. So a
//! page that has been written to and still has a byte that is not zero was not taken. A page of zeros loses nothing.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::mm::{Advice, madvise};

use super::mapping::Mapping;

const WORD: usize = size_of::<u64>();
const WORDS_A_CACHE_LINE: usize = 8;

/// Which of the offered pages held anything but zeros.
pub(super) struct Offer(Box<[u64]>);

/// Each page's words, and the one to look at first. That one moves from page to page, since words at the same offset in
/// every page would compete for the same few lines of the processor's caches.
///
/// # Safety
/// Nothing else may use `range` of the mapping while the words are in use.
unsafe fn pages_of<'a>(
    mapping: &'a Mapping,
    range: &Range<usize>,
) -> impl Iterator<Item = (&'a [AtomicU64], &'a AtomicU64)> + Clone + use<'a> {
    // SAFETY: the range is mapped, aligned to a page, and ours alone. The words are atomic, so they may change.
    let words: &[AtomicU64] =
        unsafe { std::slice::from_raw_parts(mapping.pointer(range.start, range.len()).cast(), range.len() / WORD) };
    let pages = words.chunks(rustix::param::page_size() / WORD).enumerate();
    pages.map(|(index, page)| (page, &page[index * WORDS_A_CACHE_LINE % page.len()]))
}

fn has_data(page: &[AtomicU64], first: &AtomicU64) -> bool {
    std::iter::once(first).chain(page).any(|word| word.load(Relaxed) != 0)
}

impl Offer {
    /// # Safety
    /// Nothing may use `range` of the mapping until `withdraw` is called for it, or it is released.
    pub unsafe fn make(mapping: &Mapping, range: &Range<usize>) -> Self {
        let mut bits = vec![0; range.len().div_ceil(rustix::param::page_size() * u64::BITS as usize)];
        // SAFETY: the caller's promise.
        for (index, (page, first)) in unsafe { pages_of(mapping, range) }.enumerate() {
            bits[index / 64] |= u64::from(has_data(page, first)) << (index % 64);
        }
        // SAFETY: the caller's promise. If the call fails, the pages merely stay.
        _ = unsafe { madvise(mapping.pointer(range.start, range.len()).cast(), range.len(), Advice::LinuxFree) };
        Self(bits.into())
    }

    /// True if every page is as it was. Otherwise some may still be on offer, and the caller must release them all.
    ///
    /// # Safety
    /// The arguments are those that the offer was made with.
    pub unsafe fn withdraw(self, mapping: &Mapping, range: &Range<usize>) -> bool {
        // SAFETY: nothing else has used the range since the offer.
        let pages = unsafe { pages_of(mapping, range) };
        // Loads can wait for memory side by side, and the swaps below cannot.
        std::hint::black_box(pages.clone().fold(0, |all, (_, first)| all | first.load(Relaxed)));
        pages.enumerate().all(|(index, (page, first))| {
            // One instruction reads and writes. With two, the kernel could take the page in between, and the word
            // that is written back would pass for the page's contents.
            let word = first.swap(u64::MAX, Relaxed);
            // SAFETY: the word is ours alone. A volatile write cannot be merged with the swap.
            unsafe { first.as_ptr().write_volatile(word) };
            self.0[index / 64] >> (index % 64) & 1 == 0 || has_data(page, first)
        })
    }
}
