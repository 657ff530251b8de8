//! A fair, asynchronous lock on byte ranges: claims that conflict are granted in the order made.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use crate::base::ranges::{Span, overlap};

#[derive(Clone, Default)]
pub struct RangeLock(Arc<Mutex<BTreeMap<u64, QueuedClaim>>>);

#[derive(Clone, Copy, PartialEq)]
pub enum LockMode {
    Shared,
    Exclusive,
    /// Exclusive, for a write that only copies into the cache, and leaves the backing files and the intent alone.
    PlainWrite,
}

struct QueuedClaim {
    span: Span,
    mode: LockMode,
    granted: bool,
    waker: Option<Waker>,
}

impl QueuedClaim {
    fn conflicts_with(&self, other: &Self) -> bool {
        [self.mode, other.mode] != [LockMode::Shared; 2] && !overlap(&self.span, &other.span).is_empty()
    }
}

/// A place in the queue, given up on drop.
pub struct Claim {
    lock: RangeLock,
    number: u64,
}

impl RangeLock {
    pub fn claim(&self, span: Span, mode: LockMode) -> Claim {
        let (mut queue, mut request) = (self.0.lock(), QueuedClaim { span, mode, granted: false, waker: None });
        request.granted = !queue.values().any(|earlier| earlier.conflicts_with(&request));
        let number = queue.last_key_value().map_or(0, |(last, _)| last + 1);
        queue.insert(number, request);
        Claim { lock: self.clone(), number }
    }

    pub async fn shared(&self, span: Span) -> Claim {
        self.claim(span, LockMode::Shared).granted().await
    }

    pub async fn exclusive(&self, span: Span) -> Claim {
        self.claim(span, LockMode::Exclusive).granted().await
    }
}

impl Claim {
    pub fn is_granted(&self) -> bool {
        self.lock.0.lock().get(&self.number).is_some_and(|request| request.granted)
    }

    /// Whether nothing but plain writes stands between it and its range.
    pub fn follows_only_writes(&self) -> bool {
        let queue = self.lock.0.lock();
        let is_harmless = |ours: &QueuedClaim, earlier: &QueuedClaim| {
            earlier.mode == LockMode::PlainWrite || !earlier.conflicts_with(ours)
        };
        queue
            .get(&self.number)
            .is_some_and(|ours| queue.range(..self.number).all(|(_, earlier)| is_harmless(ours, earlier)))
    }

    pub async fn granted(self) -> Self {
        poll_fn(|context| match self.lock.0.lock().get_mut(&self.number) {
            Some(request) if !request.granted => {
                request.waker = Some(context.waker().clone());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        })
        .await;
        self
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut queue = self.lock.0.lock();
        let Some(gone) = queue.remove(&self.number) else { return };
        let is_freed = |number: u64, waiting: &QueuedClaim| {
            !waiting.granted
                && waiting.conflicts_with(&gone)
                && !queue.range(..number).any(|(_, earlier)| earlier.conflicts_with(waiting))
        };
        let later = queue.range(self.number..);
        let freed: Vec<u64> = later.filter(|(number, request)| is_freed(**number, request)).map(|(n, _)| *n).collect();
        for number in freed {
            if let Some(request) = queue.get_mut(&number) {
                request.granted = true;
                if let Some(waker) = request.waker.take() {
                    waker.wake();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiting_writer_holds_back_later_readers_of_its_range_only() {
        let lock = RangeLock::default();
        let reader = lock.claim(0..10, LockMode::Shared);
        let writer = lock.claim(5..15, LockMode::Exclusive);
        let (behind, apart) = (lock.claim(12..13, LockMode::Shared), lock.claim(0..5, LockMode::Shared));
        assert_eq!([&reader, &writer, &behind, &apart].map(Claim::is_granted), [true, false, false, true]);
        drop(reader);
        assert!(writer.is_granted() && !behind.is_granted());
        drop(writer);
        assert!(behind.is_granted());
    }
}
