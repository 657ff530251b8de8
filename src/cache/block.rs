//! One block of a file.

use std::sync::Arc;
use std::task::Waker;

use crate::base::ranges::Ranges;
use crate::engine::Buffer;

/// File id and block index.
pub type Key = (u64, u64);

#[derive(Default)]
pub struct Waiters(Vec<Waker>);

impl Waiters {
    /// Gives `None`, as an attempt that must wait does.
    pub fn add<T>(&mut self, waker: &Waker) -> Option<T> {
        if !self.0.last().is_some_and(|last| last.will_wake(waker)) {
            self.0.push(waker.clone());
        }
        None
    }

    pub fn wake(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Default)]
pub struct Block {
    /// `None` while taken.
    pub buffer: Option<Arc<Buffer>>,
    pub size: u64,
    /// Whole pages, by file offset. A valid page is zero past the end of the file.
    pub valid: Ranges,
    pub dirty: Ranges,
    pub writing: bool,
    /// Someone waits to take it, so new readers hold back.
    pub wanted: bool,
    pub pin: Option<Pin>,
    /// The serial number of the prediction that ranked it last.
    pub prediction_serial: u64,
    pub waiters: Waiters,
}

/// What a pinned block was counted as.
pub struct Pin {
    pub slot: usize,
    pub size: u64,
}

impl Block {
    pub fn is_unclean(&self) -> bool {
        self.writing || !self.dirty.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        !self.writing && self.buffer.as_ref().is_some_and(|buffer| Arc::strong_count(buffer) == 1)
    }

    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.buffer.take().and_then(Arc::into_inner)
    }
}
