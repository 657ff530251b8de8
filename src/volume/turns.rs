//! Bounds the transfers that are with the drives, since each takes memory. One that waits for its range, for a
//! commit or for a copy needs no turn.

use std::pin::pin;

use async_lock::{Semaphore, SemaphoreGuard};
use futures::future;

const SHARED_A_DRIVE: usize = 32;
const FEWEST_SHARED: usize = 128;

pub(super) struct SharedTurns(Semaphore);

/// A client's own, which it has even while others' transfers to a stuck drive hold all the shared ones.
pub struct AssuredTurns(Semaphore);

impl Default for AssuredTurns {
    fn default() -> Self {
        Self(Semaphore::new(1))
    }
}

impl SharedTurns {
    pub fn new(drives: usize) -> Self {
        Self(Semaphore::new(FEWEST_SHARED.max(SHARED_A_DRIVE * drives)))
    }

    pub async fn take<'a>(&'a self, own: &'a AssuredTurns) -> SemaphoreGuard<'a> {
        future::select(pin!(self.0.acquire()), pin!(own.0.acquire())).await.factor_first().0
    }
}
