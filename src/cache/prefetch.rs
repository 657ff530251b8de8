//! Fetching blocks before they are asked for. It never waits, and yields to demand.

use std::sync::Arc;

use super::reclaim::Purpose;
use super::{Cache, CachedFile};
use crate::base::range_lock::LockMode;
use crate::base::ranges::{EVERYTHING, Ranges, Span, overlap, widen};
use crate::base::task;
use crate::engine::PAGE;
use crate::policy::NextUse;

#[derive(Clone, Copy, PartialEq)]
pub enum Prefetch {
    /// Started, or not needed.
    Accepted,
    /// There is no room now; try again later.
    Declined,
}

impl Prefetch {
    pub fn is_accepted(self) -> bool {
        self == Self::Accepted
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Reason {
    Speculation,
    /// The caller holds the range, and is about to read it.
    Demand,
}

impl Cache {
    pub fn prefetch(self: &Arc<Self>, file: &Arc<CachedFile>, index: u64, next_use: NextUse) -> Prefetch {
        self.fetch(file, index, &EVERYTHING, next_use, Reason::Speculation)
    }

    pub fn wake_prefetchers(&self) {
        self.state.lock().prefetch_waiters.wake();
    }

    /// Gets the drives working on all of a range that the caller holds and is about to read.
    pub fn start_reading(self: &Arc<Self>, file: &Arc<CachedFile>, span: &Span) {
        for index in self.indices_of(span) {
            if !self.fetch(file, index, span, NextUse::Unknown, Reason::Demand).is_accepted() {
                break;
            }
        }
    }

    /// Waits until a declined prefetch is worth trying again.
    pub async fn until_changed(&self) {
        let mut has_waited = false;
        self.wait_until(|state, waker| {
            if std::mem::replace(&mut has_waited, true) { Some(()) } else { state.prefetch_waiters.add(waker) }
        })
        .await;
    }

    /// Starts to read the part of a block inside `limit`.
    fn fetch(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        index: u64,
        limit: &Span,
        next_use: NextUse,
        reason: Reason,
    ) -> Prefetch {
        let is_speculative = reason == Reason::Speculation;
        let base = index.saturating_mul(self.block_size());
        let whole = base..base.saturating_add(self.block_size());
        let claim = is_speculative.then(|| file.ranges.claim(whole.clone(), LockMode::Shared));
        // A block that is being written will be in the cache anyway, or is not worth having.
        if claim.as_ref().is_some_and(|claim| !claim.is_granted()) {
            return Prefetch::Accepted;
        }
        let size = file.stored.size();
        let wanted = overlap(&overlap(&whole, limit), &(0..size));
        if wanted.is_empty() || file.stored.has_lost_any(&wanted) {
            return Prefetch::Accepted;
        }
        let (key, pages) = ((file.id, index), widen(&wanted, PAGE));
        let state = &mut *self.state.lock();
        if let Some(block) = state.block(key) {
            let is_movable = block.pin.is_none();
            let needs_nothing = block.buffer.is_none() || block.valid.covers(&pages);
            if is_movable && next_use != NextUse::Unknown {
                state.eviction_order.place(key, next_use, None);
            }
            if needs_nothing {
                return Prefetch::Accepted;
            }
        }
        let now = state.eviction_order.now();
        self.stats
            .prefetch_wasted_bytes
            .add(state.unread.remove_older_than(now.saturating_sub(4 * self.pool.blocks())));
        if !state.demand_waiters.is_empty() || (is_speculative && state.unread.bytes >= self.pool.size() / 2) {
            return Prefetch::Declined;
        }
        let purpose = Purpose::Prefetch(if let NextUse::ReadIn(distance) = next_use { distance } else { 0 });
        let Some(taken) = self.try_take(state, file, self.size_for(index, size), purpose, None) else {
            return Prefetch::Declined;
        };
        let missing: Ranges = taken.valid.gaps(&pages).into_iter().collect();
        if state.block(key).is_some_and(|block| block.pin.is_none()) {
            state.eviction_order.place(key, next_use, None);
        }
        if is_speculative {
            state.unread.add(key, missing.total(), now);
            self.stats.prefetched_bytes.add(missing.total());
        }
        let (cache, file) = (self.clone(), file.clone());
        task::spawn(async move {
            // A failure shows when the block is asked for.
            let (taken, _) = cache.fill(&file, taken, &missing).await;
            cache.put_back(&mut cache.state.lock(), taken, 0..0);
            drop(claim);
        });
        Prefetch::Accepted
    }
}
