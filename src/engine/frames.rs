//! The pool's memory beyond its core, which is taken, offered to the kernel and given back a frame at a time.
//!
//! A buffer either *holds* its frame, and may then be used, or is *parked*. A frame that nobody holds may be offered.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::mapping::Mapping;
use super::offer::Offer;
use crate::base::measure::Counter;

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
    Offered(Offer),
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

    pub fn is_offered(&self) -> bool {
        matches!(self.state.lock().pages, Pages::Offered(_))
    }
}

pub(super) struct Frames {
    pub mapping: Mapping,
    /// Of the frames that some buffer holds.
    pub held_bytes: Counter,
    /// Of the frames that the kernel cannot take: those that are held, and those that were lately.
    pub kept_bytes: Counter,
    pub most_kept: AtomicU64,
    /// Of the frames that the kernel was found to have taken.
    pub reclaimed_bytes: Counter,
    /// Includes every kept frame that nobody holds, in the order in which they were first let go of.
    idle: Mutex<VecDeque<Arc<Frame>>>,
}

impl Frames {
    pub fn new(mapping: Mapping) -> Self {
        let (held_bytes, kept_bytes, reclaimed_bytes, idle) = Default::default();
        Self { mapping, held_bytes, kept_bytes, most_kept: u64::MAX.into(), reclaimed_bytes, idle }
    }

    pub fn hold(&self, frame: &Frame) {
        let state = &mut *frame.state.lock();
        state.holders += 1;
        if state.holders == 1 {
            self.held_bytes.add(frame.bytes());
        }
        match std::mem::replace(&mut state.pages, Pages::Kept) {
            Pages::Kept => return,
            Pages::Absent => {}
            Pages::Offered(offer) => {
                // SAFETY: the offer was made for this frame, and no buffer can use the frame before this call returns.
                unsafe {
                    if !offer.withdraw(&self.mapping, &frame.range) {
                        self.mapping.release(&frame.range);
                        self.reclaimed_bytes.add(frame.bytes());
                        state.parked.iter_mut().for_each(|parking| parking.is_intact = false);
                    }
                }
            }
        }
        self.kept_bytes.add(frame.bytes());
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

    /// Offers frames that nobody holds, until at most `most_kept` bytes are kept.
    pub fn offer_beyond(&self, most_kept: u64) {
        while self.kept_bytes.get() > most_kept {
            let Some(frame) = self.idle.lock().pop_front() else { return };
            let state = &mut *frame.state.lock();
            state.is_queued = false;
            if state.holders == 0 && matches!(state.pages, Pages::Kept) {
                self.kept_bytes.subtract(frame.bytes());
                // SAFETY: only a buffer that holds the frame can use it, and `hold` withdraws the offer.
                state.pages = Pages::Offered(unsafe { Offer::make(&self.mapping, &frame.range) });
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
        if matches!(std::mem::take(&mut state.pages), Pages::Kept) {
            self.kept_bytes.subtract(frame.bytes());
        }
        // SAFETY: no buffer lies in the frame.
        unsafe { self.mapping.release(&frame.range) };
    }
}
