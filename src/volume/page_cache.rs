//! Which pages of a file the kernel may hold, and which of their bytes have changed without its knowledge.
//!
//! The kernel writes a mapped page back whole. If another route changed part of it after the kernel read it,
//! that write-back would undo the change. So such bytes are left out of write-backs until the kernel reads
//! the page again, which it does only after its write-backs of the page have been answered.

use parking_lot::Mutex;

use crate::base::ranges::{Ranges, Span, widen};
use crate::engine::PAGE;

/// Beyond this many ranges, the gaps between them count as held too, which costs only needless invalidations.
const MOST_HELD_RANGES: usize = 64;
/// A change is forgotten after at least this many others, long after its page was invalidated.
const MOST_OUTDATED_RANGES: usize = 1024;

#[derive(Default)]
pub(super) struct KernelPages(Mutex<PageRanges>);

#[derive(Default)]
struct PageRanges {
    held: Ranges,
    /// The newer half first.
    outdated: [Ranges; 2],
}

impl KernelPages {
    /// Notes that the kernel may hold `span`. Call it before the request that fills those pages claims its range.
    pub fn add(&self, span: &Span) {
        let held = &mut self.0.lock().held;
        held.insert(widen(span, PAGE));
        if held.len() > MOST_HELD_RANGES {
            *held = held.coarsened(MOST_HELD_RANGES / 2);
        }
    }

    pub fn may_hold(&self, span: &Span) -> bool {
        self.0.lock().held.touches(span)
    }

    /// For when the file is last closed. True if there was anything to forget.
    pub fn clear(&self) -> bool {
        !std::mem::take(&mut *self.0.lock()).held.is_empty()
    }

    /// `span` changed by a route that bypasses the page cache. The caller holds the range, as it must for
    /// `note_current` and `current_parts`.
    pub fn note_outdated(&self, span: &Span) {
        let PageRanges { held, outdated: [newer, older] } = &mut *self.0.lock();
        if newer.len() > MOST_OUTDATED_RANGES {
            *older = std::mem::take(newer);
        }
        newer.extend(held.within(span));
    }

    /// The kernel's copy of `span` is the same as ours again.
    pub fn note_current(&self, span: &Span) {
        self.0.lock().outdated.iter_mut().for_each(|outdated| outdated.remove(span));
    }

    /// The parts of a write-back that may be stored.
    pub fn current_parts(&self, span: &Span) -> Vec<Span> {
        let outdated: Ranges = self.0.lock().outdated.iter().flat_map(|half| half.within(span)).collect();
        outdated.gaps(span)
    }
}
