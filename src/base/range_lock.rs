//! A fair, asynchronous lock on byte ranges: claims that conflict are granted in the order made.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use crate::base::ranges::{Span, overlap};

#[derive(Clone, Default)]
pub struct RangeLock(Arc<Mutex<BTreeMap<u64, Request>>>);

struct Request {
    span: Span,
    exclusive: bool,
    is_plain_write: bool,
    granted: bool,
    waker: Option<Waker>,
}

impl Request {
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.exclusive || other.exclusive) && !overlap(&self.span, &other.span).is_empty()
    }
}

/// A place in the queue, given up on drop.
pub struct Claim {
    lock: RangeLock,
    number: u64,
}

impl RangeLock {
    pub fn claim(&self, span: Span, exclusive: bool) -> Claim {
        self.enqueue(Request { span, exclusive, is_plain_write: false, granted: false, waker: None })
    }

    /// An exclusive claim that only copies into the cache, and leaves the file's size on the drive and its intent alone.
    pub fn claim_for_write(&self, span: Span) -> Claim {
        self.enqueue(Request { span, exclusive: true, is_plain_write: true, granted: false, waker: None })
    }

    fn enqueue(&self, mut request: Request) -> Claim {
        let mut queue = self.0.lock();
        request.granted = !queue.values().any(|earlier| earlier.conflicts_with(&request));
        let number = queue.last_key_value().map_or(0, |(last, _)| last + 1);
        queue.insert(number, request);
        Claim { lock: self.clone(), number }
    }

    pub async fn shared(&self, span: Span) -> Claim {
        self.claim(span, false).granted().await
    }

    pub async fn exclusive(&self, span: Span) -> Claim {
        self.claim(span, true).granted().await
    }
}

impl Claim {
    pub fn is_granted(&self) -> bool {
        self.lock.0.lock().get(&self.number).is_some_and(|request| request.granted)
    }

    /// Whether nothing but plain writes stands between it and its range.
    pub fn follows_only_writes(&self) -> bool {
        let queue = self.lock.0.lock();
        let is_harmless = |ours: &Request, earlier: &Request| earlier.is_plain_write || !earlier.conflicts_with(ours);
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
        let is_freed = |number: u64, waiting: &Request| {
            !waiting.granted
                && waiting.conflicts_with(&gone)
                && !queue.range(..number).any(|(_, earlier)| earlier.conflicts_with(waiting))
        };
        let later = queue.range(self.number..);
        let freed: Vec<u64> = later.filter(|(number, request)| is_freed(**number, request)).map(|(n, _)| *n).collect();
        for number in freed {
            if let Some(request) = queue.get_mut(&number) {
                request.granted = true;
                request.waker.take().into_iter().for_each(Waker::wake);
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
        let reader = lock.claim(0..10, false);
        let writer = lock.claim(5..15, true);
        let (behind, apart) = (lock.claim(12..13, false), lock.claim(0..5, false));
        assert_eq!([&reader, &writer, &behind, &apart].map(Claim::is_granted), [true, false, false, true]);
        drop(reader);
        assert!(writer.is_granted() && !behind.is_granted());
        drop(writer);
        assert!(behind.is_granted());
    }
}
