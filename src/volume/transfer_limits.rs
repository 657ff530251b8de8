//! Bounds the memory and the threads that all transfers take together.

use std::pin::pin;
use std::sync::Arc;

use async_lock::{Semaphore, SemaphoreGuard};
use futures::future;

use crate::base::error::Errno;
use crate::base::quota::{Quota, Share, Users};
use crate::base::task::{self, Workers};

const SHARED_TURNS_A_DRIVE: usize = 32;
const FEWEST_SHARED_TURNS: usize = 128;
/// Each block in flight takes memory. A transfer is sure of this many, and all share `MOST_EXTRA_DEPTH` more.
const ASSURED_DEPTH: usize = 8;
const MOST_EXTRA_DEPTH: u64 = 2048;

pub(super) struct TransferLimits {
    pub copiers: Workers,
    turns: Semaphore,
    extra_depth: Arc<Quota>,
}

/// A turn that is reserved for one client, so that it can go on while other clients' transfers to a stuck drive hold
/// all the shared turns.
pub struct AssuredTurns(Semaphore);

impl Default for AssuredTurns {
    fn default() -> Self {
        Self(Semaphore::new(1))
    }
}

impl TransferLimits {
    pub fn new(drives: usize) -> Self {
        Self {
            copiers: Workers::new(task::cores()),
            turns: Semaphore::new(FEWEST_SHARED_TURNS.max(SHARED_TURNS_A_DRIVE * drives)),
            extra_depth: Quota::new(MOST_EXTRA_DEPTH, Users::One, "blocks may be in flight", Errno::AGAIN),
        }
    }

    /// A transfer needs a turn while it does drive I/O. One that waits for its range, for a commit or for a copy needs
    /// none.
    pub async fn take_turn<'a>(&'a self, own: &'a AssuredTurns) -> SemaphoreGuard<'a> {
        future::select(pin!(self.turns.acquire()), pin!(own.0.acquire())).await.factor_first().0
    }

    /// How many blocks a transfer that could use `useful` may have in flight, for as long as it keeps the share.
    pub fn take_depth(&self, useful: u64) -> (usize, Option<Share>) {
        let extra = useful.saturating_sub(ASSURED_DEPTH as u64);
        // Half of what is left, so that the next transfer gets some too.
        let extra = if extra == 0 { 0 } else { extra.min(self.extra_depth.room_for(0) / 2) };
        let share = (extra > 0).then(|| self.extra_depth.take(0, extra).ok()).flatten();
        (ASSURED_DEPTH + if share.is_some() { extra as usize } else { 0 }, share)
    }
}
