//! A fair, asynchronous lock on byte ranges: claims that conflict are granted in the order made.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use crate::base::ranges::{Span, length, overlap};

/// A search for a conflict scans this many of the preceding claims before it turns to the index.
const NEAREST: usize = 16;

#[derive(Clone, Default)]
pub struct RangeLock(Arc<Mutex<Queue>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LockMode {
    Shared,
    Exclusive,
    /// Exclusive, for a write that only copies into the cache, and leaves the backing files and the intent alone.
    PlainWrite,
}

impl LockMode {
    fn conflicting(self) -> &'static [Self] {
        &[Self::Shared, Self::Exclusive, Self::PlainWrite][usize::from(self == Self::Shared)..]
    }
}

/// (mode, length class, start, end, claim number). The class is the log2 of a bound on the length, which says how far
/// back a search for overlaps must look.
type IndexKey = (LockMode, u32, u64, u64, u64);

/// A waiting claim is listed as a follower of one earlier, conflicting claim. A release rechecks only its followers,
/// and not the whole queue.
#[derive(Default)]
struct Queue {
    claims: BTreeMap<u64, QueuedClaim>,
    index: BTreeSet<IndexKey>,
    next_number: u64,
}

struct QueuedClaim {
    span: Span,
    mode: LockMode,
    granted: bool,
    waker: Option<Waker>,
    followers: Vec<u64>,
}

fn index_key(span: &Span, mode: LockMode, number: u64) -> IndexKey {
    (mode, u64::BITS - length(span).leading_zeros(), span.start, span.end, number)
}

impl Queue {
    /// A claim before `number` that overlaps `span` in one of `modes`. Prefers a recent claim: claims end roughly in
    /// order, so a follower of that one is rechecked least often.
    fn conflict_before(&self, number: u64, span: &Span, modes: &[LockMode]) -> Option<u64> {
        let mut earlier = self.claims.range(..number).rev();
        let conflicts = |claim: &QueuedClaim| modes.contains(&claim.mode) && !overlap(&claim.span, span).is_empty();
        if let Some((&found, _)) = earlier.by_ref().take(NEAREST).find(|(_, claim)| conflicts(claim)) {
            return Some(found);
        }
        earlier.next()?;
        let classes = |mode| {
            let first_from = move |class| self.index.range((mode, class, 0, 0, 0)..(mode, u32::MAX, 0, 0, 0)).next();
            std::iter::successors(first_from(0), move |key| first_from(key.1 + 1))
        };
        let in_class = |&(mode, class, ..): &IndexKey| {
            let lowest = (mode, class, span.start.saturating_sub(1u64.checked_shl(class).unwrap_or(u64::MAX)), 0, 0);
            let last_below =
                |start, end| self.index.range(lowest..lowest.max((mode, class, start, end, 0))).next_back();
            let spans = std::iter::successors(last_below(span.end, 0), |key| last_below(key.2, key.3));
            spans.filter(|key| !overlap(&(key.2..key.3), span).is_empty()).find_map(|&(_, _, start, end, _)| {
                self.index.range((mode, class, start, end, 0)..(mode, class, start, end, number)).next_back()
            })
        };
        modes.iter().flat_map(|&mode| classes(mode)).filter_map(in_class).map(|key| key.4).max()
    }

    fn grant_or_follow(&mut self, number: u64) {
        let Some(claim) = self.claims.get(&number) else { return };
        let conflict = self.conflict_before(number, &claim.span, claim.mode.conflicting());
        match (conflict, self.claims.get_mut(&conflict.unwrap_or(number))) {
            (Some(_), Some(earlier)) => earlier.followers.push(number),
            (None, Some(claim)) => {
                claim.granted = true;
                if let Some(waker) = claim.waker.take() {
                    waker.wake();
                }
            }
            (_, None) => {}
        }
    }

    fn add(&mut self, span: Span, mode: LockMode) -> u64 {
        let number = self.next_number;
        self.next_number += 1;
        self.index.insert(index_key(&span, mode, number));
        self.claims.insert(number, QueuedClaim { span, mode, granted: false, waker: None, followers: Vec::new() });
        self.grant_or_follow(number);
        number
    }
}

/// A place in the queue, given up on drop.
pub struct Claim {
    lock: RangeLock,
    number: u64,
}

impl RangeLock {
    pub fn claim(&self, span: Span, mode: LockMode) -> Claim {
        Claim { lock: self.clone(), number: self.0.lock().add(span, mode) }
    }

    /// A claim that is granted at once, or none.
    pub fn try_claim(&self, span: Span, mode: LockMode) -> Option<Claim> {
        let mut queue = self.0.lock();
        let is_free = queue.conflict_before(u64::MAX, &span, mode.conflicting()).is_none();
        is_free.then(|| Claim { lock: self.clone(), number: queue.add(span, mode) })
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
        self.lock.0.lock().claims.get(&self.number).is_some_and(|claim| claim.granted)
    }

    /// For a write: whether the claim is granted, or waits only for plain writes.
    pub fn follows_only_writes(&self) -> bool {
        let (queue, others) = (self.lock.0.lock(), [LockMode::Shared, LockMode::Exclusive]);
        let ours = queue.claims.get(&self.number);
        ours.is_some_and(|ours| ours.granted || queue.conflict_before(self.number, &ours.span, &others).is_none())
    }

    pub async fn granted(self) -> Self {
        poll_fn(|context| match self.lock.0.lock().claims.get_mut(&self.number) {
            Some(claim) if !claim.granted => {
                claim.waker = Some(context.waker().clone());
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
        let Some(gone) = queue.claims.remove(&self.number) else { return };
        queue.index.remove(&index_key(&gone.span, gone.mode, self.number));
        gone.followers.into_iter().for_each(|follower| queue.grant_or_follow(follower));
        if queue.claims.is_empty() {
            // An emptied `BTreeMap` keeps a node allocated, which adds up because every cached file has a lock.
            *queue = Queue::default();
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

    #[test]
    fn a_claim_is_granted_exactly_when_no_earlier_one_conflicts() {
        let (lock, mut rng, mut held) = (RangeLock::default(), fastrand::Rng::with_seed(1), Vec::new());
        for _ in 0..3000 {
            if rng.usize(..200) < held.len() {
                drop(held.remove(rng.usize(..held.len())));
            } else {
                let (start, longest) = (rng.u64(..2000), [3, 40, 700][rng.usize(..20) / 9]);
                let span = if rng.u8(..) == 0 { 0..u64::MAX } else { start..start + rng.u64(..longest) };
                let mode = [LockMode::Shared, LockMode::Exclusive, LockMode::PlainWrite][rng.usize(..3)];
                held.push((span.clone(), mode, lock.claim(span, mode)));
            }
            for (position, (span, mode, claim)) in held.iter().enumerate() {
                let mut overlapping = held[..position].iter().filter(|earlier| !overlap(&earlier.0, span).is_empty());
                assert_eq!(claim.is_granted(), overlapping.all(|earlier| [earlier.1, *mode] == [LockMode::Shared; 2]));
            }
        }
    }
}
