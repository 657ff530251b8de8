//! One block of a file.

use std::sync::Arc;
use std::task::Waker;

use super::CachedFile;
use crate::base::ranges::{Ranges, Span};
use crate::engine::{Buffer, ParkedBuffer, Requester};
use crate::policy::{Class, Forecast, NextUse, Priority};

/// File id and block index.
pub type Key = (u64, u64);

/// Which eviction order a block is in.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Clean,
    Dirty,
    /// Dirty, and likely to be overwritten in the cache, so it is written back only when its room is needed.
    Rewritten,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Rank {
    pub order: Order,
    pub class: Class,
    pub tick: u64,
}

/// Where a block's buffer is.
pub enum Contents {
    /// With the task that changes it.
    Taken,
    Held(Arc<Buffer>),
    /// The block is clean and idle, and the kernel may take its memory.
    Parked(ParkedBuffer),
}

pub struct Block {
    pub file: Arc<CachedFile>,
    pub contents: Contents,
    pub size: u64,
    /// Whole pages, by file offset. A valid page is zero past the end of the file.
    pub valid: Ranges,
    pub dirty: Ranges,
    pub writing: bool,
    /// Its fetch or write-back yields to all other I/O.
    pub is_in_background: bool,
    /// Who made it dirty.
    pub writer: Requester,
    /// Covers all that was written since it came into the cache.
    pub written: Span,
    /// Part of `written` was written more than once.
    pub is_rewritten: bool,
    /// A task waits to take the buffer, so new readers hold back.
    pub wanted: bool,
    /// A client is expected to read it soon, and it will not be fetched again.
    pub is_awaited: bool,
    /// Prefetched, with no read of the block since.
    pub unread_bytes: u64,
    /// Prefetched, and not yet matched by as many bytes of reads. Reads beyond that are of bytes that were kept.
    pub unmatched_bytes: u64,
    pub pin: Option<Pin>,
    pub forecast: Forecast,
    pub priority: Priority,
    /// The start of the access that gave the block its forecast.
    pub ranked_at: u64,
    /// The rank under which its shard lists the block.
    pub listed_rank: Option<Rank>,
    pub is_listed_unclean: bool,
    pub waiters: Vec<Waker>,
}

/// The pool slot and the size that a pin was charged for.
pub struct Pin {
    pub slot: usize,
    pub size: u64,
}

impl Block {
    /// A block with no buffer, which counts as taken by the caller.
    pub fn new(file: Arc<CachedFile>, now: u64) -> Self {
        Self {
            file,
            contents: Contents::Taken,
            size: 0,
            valid: Ranges::default(),
            dirty: Ranges::default(),
            writing: false,
            is_in_background: false,
            writer: Requester::Background,
            written: 0..0,
            is_rewritten: false,
            wanted: false,
            is_awaited: false,
            unread_bytes: 0,
            unmatched_bytes: 0,
            pin: None,
            forecast: Forecast::unknown(now),
            priority: Priority::default(),
            ranked_at: 0,
            listed_rank: None,
            is_listed_unclean: false,
            waiters: Vec::new(),
        }
    }

    pub fn is_unclean(&self) -> bool {
        self.writing || !self.dirty.is_empty()
    }

    pub fn is_taken(&self) -> bool {
        matches!(self.contents, Contents::Taken)
    }

    pub fn is_idle(&self) -> bool {
        match &self.contents {
            Contents::Taken => false,
            Contents::Held(buffer) => !self.writing && Arc::strong_count(buffer) == 1,
            Contents::Parked(_) => true,
        }
    }

    /// The buffer, unless it is taken. Call it before trusting `valid`, which is emptied if the kernel took the memory.
    pub fn hold(&mut self) -> Option<Arc<Buffer>> {
        let buffer = match std::mem::replace(&mut self.contents, Contents::Taken) {
            Contents::Taken => return None,
            Contents::Held(buffer) => buffer,
            Contents::Parked(parked) => {
                debug_assert!(!self.is_unclean() && self.pin.is_none());
                let (buffer, is_intact) = parked.unpark();
                if !is_intact {
                    self.valid = Ranges::default();
                }
                Arc::new(buffer)
            }
        };
        self.contents = Contents::Held(buffer.clone());
        Some(buffer)
    }

    /// For a block that is idle.
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        let buffer = self.hold()?;
        self.contents = Contents::Taken;
        Arc::into_inner(buffer)
    }

    /// For a block that is clean, idle and not pinned. True if it was not parked before.
    pub fn park(&mut self, key: Key) -> bool {
        let may_park = matches!(&self.contents, Contents::Held(buffer) if buffer.is_worth_parking());
        if may_park && let Some(buffer) = self.take_buffer() {
            self.contents = Contents::Parked(buffer.park(key));
        }
        may_park
    }

    /// `None` unless the block could be evicted or written back at once, so a search for a victim never has to skip a
    /// block.
    pub fn rank(&self) -> Option<Rank> {
        let Forecast { next_use, tick } = self.forecast;
        let order = match self.dirty.is_empty() {
            true => Order::Clean,
            false if self.is_rewritten && next_use != NextUse::Unknown => Order::Rewritten,
            false => Order::Dirty,
        };
        let class = Class::of(next_use, self.priority, order != Order::Clean);
        (self.is_idle() && self.pin.is_none()).then_some(Rank { order, class, tick })
    }
}
