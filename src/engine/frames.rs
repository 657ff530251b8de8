//! The pool's memory beyond its core, which is taken, offered to the kernel and given back a frame at a time.
//!
//! A buffer either *holds* its frame, and may then be used, or is *parked*. A frame that nobody holds may be offered.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use super::mapping::Mapping;
use super::offer::Offer;
use crate::base::measure::Counter;
use crate::base::size::GIB;

/// So many frames are passed over when one is to be offered, since they are likely to be used again at once.
const RECENT_FRAMES: usize = 32;
/// What small pages allow. Huge pages are offered over ten times as fast.
const GUESSED_NANOSECONDS_A_GIB: u64 = 125_000_000;
const OFFERS_AVERAGED: u64 = 256;

/// What the owner of a parked buffer knows it by.
pub type Tag = (u64, u64);

pub(super) struct Frame {
    pub range: Range<usize>,
    state: Mutex<FrameState>,
}

#[derive(Default)]
struct FrameState {
    pages: Pages,
    holders: u32,
    parked: Vec<Parking>,
    is_queued: bool,
}

#[derive(Default)]
enum Pages {
    #[default]
    Absent,
    Kept,
    /// Kept, after an offer.
    Withdrawn,
    Offered(Offer),
}

impl Pages {
    fn are_kept(&self) -> bool {
        matches!(self, Self::Kept | Self::Withdrawn)
    }
}

struct Parking {
    offset: usize,
    tag: Tag,
    is_intact: bool,
}

impl Frame {
    pub fn new(range: Range<usize>) -> Arc<Self> {
        Arc::new(Self { range, state: Mutex::default() })
    }

    pub fn bytes(&self) -> u64 {
        self.range.len() as u64
    }

    pub fn parked_tags(&self) -> Vec<Tag> {
        self.state.lock().parked.iter().map(|parking| parking.tag).collect()
    }

    pub fn note_parked(&self, offset: usize, tag: Tag) {
        self.state.lock().parked.push(Parking { offset, tag, is_intact: true });
    }

    /// True if the buffer's bytes are as they were. That is known only while the frame is held.
    pub fn note_unparked(&self, offset: usize) -> bool {
        let parked = &mut self.state.lock().parked;
        let position = parked.iter().position(|parking| parking.offset == offset);
        position.is_some_and(|position| parked.swap_remove(position).is_intact)
    }
}

pub(super) struct Frames {
    pub mapping: Mapping,
    /// Of the frames that some buffer holds.
    pub held_bytes: Counter,
    /// Of the frames that the kernel cannot take: those that are held, and those that were lately.
    pub kept_bytes: Counter,
    pub withdrawn_bytes: Counter,
    pub most_kept: AtomicU64,
    /// How long offering has taken lately.
    nanoseconds_a_gib: AtomicU64,
    /// Of the frames that the kernel was found to have taken.
    pub reclaimed_bytes: Counter,
    /// Includes every kept frame that nobody holds, in the order in which they were first let go of.
    idle: Mutex<VecDeque<Arc<Frame>>>,
}

impl Frames {
    pub fn new(mapping: Mapping) -> Self {
        let (held_bytes, kept_bytes, withdrawn_bytes, reclaimed_bytes, idle) = Default::default();
        let (most_kept, nanoseconds_a_gib) = (u64::MAX.into(), GUESSED_NANOSECONDS_A_GIB.into());
        Self { mapping, held_bytes, kept_bytes, withdrawn_bytes, most_kept, nanoseconds_a_gib, reclaimed_bytes, idle }
    }

    pub fn offered_bytes_per_second(&self) -> u64 {
        GIB * 1_000_000_000 / self.nanoseconds_a_gib.load(Relaxed).max(1)
    }

    fn set_pages(&self, frame: &Frame, state: &mut FrameState, pages: Pages) -> Pages {
        let counters = |pages: &Pages| {
            let is_withdrawn = matches!(pages, Pages::Withdrawn);
            [pages.are_kept().then_some(&self.kept_bytes), is_withdrawn.then_some(&self.withdrawn_bytes)]
        };
        counters(&pages).into_iter().flatten().for_each(|counter| counter.add(frame.bytes()));
        counters(&state.pages).into_iter().flatten().for_each(|counter| counter.subtract(frame.bytes()));
        std::mem::replace(&mut state.pages, pages)
    }

    pub fn hold(&self, frame: &Frame) {
        let state = &mut *frame.state.lock();
        state.holders += 1;
        if state.holders == 1 {
            self.held_bytes.add(frame.bytes());
        }
        if !state.pages.are_kept()
            && let Pages::Offered(offer) = self.set_pages(frame, state, Pages::Kept)
        {
            // SAFETY: the offer was made for this frame, and no buffer can use the frame before this call returns.
            if unsafe { offer.withdraw(&self.mapping, &frame.range) } {
                self.set_pages(frame, state, Pages::Withdrawn);
                return;
            }
            // SAFETY: as above, and the parked buffers are told that their bytes are gone.
            unsafe { self.mapping.release(&frame.range) };
            self.reclaimed_bytes.add(frame.bytes());
            state.parked.iter_mut().for_each(|parking| parking.is_intact = false);
        }
    }

    pub fn let_go(&self, frame: &Arc<Frame>) {
        let mut state = frame.state.lock();
        state.holders -= 1;
        if state.holders == 0 {
            self.held_bytes.subtract(frame.bytes());
            if !std::mem::replace(&mut state.is_queued, true) {
                self.idle.lock().push_back(frame.clone());
            }
        }
    }

    /// Offers frames that nobody holds, until at most `most_kept` bytes are kept. The oldest go last, so that in a loop
    /// the same frames stay kept, and not each in turn is offered.
    pub fn offer_beyond(&self, most_kept: u64) {
        while self.kept_bytes.get() > most_kept {
            let mut idle = self.idle.lock();
            let position = idle.len().saturating_sub(RECENT_FRAMES);
            let Some(frame) = idle.remove(position) else { return };
            drop(idle);
            let state = &mut *frame.state.lock();
            state.is_queued = false;
            if state.holders == 0 && state.pages.are_kept() {
                let started = Instant::now();
                // SAFETY: only a buffer that holds the frame can use it, and `hold` withdraws the offer.
                self.set_pages(&frame, state, Pages::Offered(unsafe { Offer::make(&self.mapping, &frame.range) }));
                let (cost, before) = (started.elapsed() * (GIB / frame.bytes()) as u32, &self.nanoseconds_a_gib);
                let sum = before.load(Relaxed) * (OFFERS_AVERAGED - 1) + cost.as_nanos() as u64;
                before.store(sum / OFFERS_AVERAGED, Relaxed);
            }
        }
    }

    pub fn offer_excess(&self) {
        self.offer_beyond(self.most_kept.load(Relaxed));
    }

    /// Gives the memory of a frame that has no buffers back to the kernel.
    pub fn release(&self, frame: &Frame) {
        let state = &mut *frame.state.lock();
        assert!(state.holders == 0 && state.parked.is_empty(), "a frame in use was released");
        self.set_pages(frame, state, Pages::Absent);
        // SAFETY: no buffer lies in the frame.
        unsafe { self.mapping.release(&frame.range) };
    }
}
