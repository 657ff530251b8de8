//! The cache's bookkeeping. Neighbouring blocks lie in different shards.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Poll, Waker};

use super::block::{Block, Key, Order, Rank};
use super::{Cache, CachedFile};
use crate::base::global_lock::{GlobalLock, Guard, Subject};
use crate::base::ranges::{Span, length};
use crate::policy::{Class, EvictionOrder, first_address, idle_between};

const ORDERS: usize = 3;
const NO_TICK: u64 = u64::MAX;

#[derive(Default)]
struct ShardState {
    blocks: BTreeMap<Key, Box<Block>>,
    /// Blocks that are dirty or being written.
    unclean: BTreeSet<Key>,
    orders: [EvictionOrder<Key>; ORDERS],
}

pub struct Shard {
    state: GlobalLock<ShardState>,
    /// The earliest and latest tick of each order and class, so that the idlest block of all is found with no lock.
    ends: [[[AtomicU64; 2]; Class::ALL.len()]; ORDERS],
}

impl Default for Shard {
    fn default() -> Self {
        let ends = [(); ORDERS].map(|()| Class::ALL.map(|_| [NO_TICK; 2].map(AtomicU64::new)));
        Self { state: GlobalLock::new(Subject::Cache, ShardState::default()), ends }
    }
}

impl Shard {
    /// How long the idlest block of a class is expected to lie idle.
    pub fn longest_idle(&self, order: Order, class: Class, now: u64) -> Option<u64> {
        let [earliest, latest] = self.ends[order as usize][class as usize].each_ref().map(|tick| tick.load(SeqCst));
        (earliest != NO_TICK && latest != NO_TICK).then(|| idle_between(earliest, latest, now))
    }

    fn publish(&self, state: &ShardState, Rank { order, class, .. }: Rank) {
        let (earliest, latest) = state.orders[order as usize].ends(class).unwrap_or((NO_TICK, NO_TICK));
        for (published, tick) in self.ends[order as usize][class as usize].iter().zip([earliest, latest]) {
            published.store(tick, Relaxed);
        }
    }
}

/// The place of one block, with its shard locked. Dropping it brings the indexes up to date, removes a block that
/// holds nothing, and wakes whoever waits for it.
pub struct Slot<'a> {
    cache: &'a Cache,
    shard: &'a Shard,
    state: Option<Guard<'a, ShardState>>,
    pub key: Key,
    is_waiting: bool,
}

impl Slot<'_> {
    pub fn block(&mut self) -> Option<&mut Block> {
        self.state.as_mut()?.blocks.get_mut(&self.key).map(|block| &mut **block)
    }

    pub fn insert(&mut self, block: Block) {
        self.cache.block_count.add(1);
        block.file.blocks.fetch_add(1, SeqCst);
        self.state.as_mut().map(|state| state.blocks.insert(self.key, Box::new(block)));
    }

    /// Has `waker` woken at the block's next change.
    pub fn wait(&mut self, waker: &Waker) {
        self.is_waiting = true;
        if let Some(block) =
            self.block().filter(|block| !block.waiters.last().is_some_and(|last| last.will_wake(waker)))
        {
            block.waiters.push(waker.clone());
        }
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let (cache, key, Some(mut guard)) = (self.cache, self.key, self.state.take()) else { return };
        let state = &mut *guard;
        let Some(block) = state.blocks.get_mut(&key) else { return };
        if !self.is_waiting {
            block.waiters.drain(..).for_each(Waker::wake);
        }
        let is_unclean = block.is_unclean();
        if std::mem::replace(&mut block.is_listed_unclean, is_unclean) != is_unclean {
            _ = if is_unclean { state.unclean.insert(key) } else { state.unclean.remove(&key) };
            block.file.count_unclean(is_unclean);
        }
        let is_gone = block.size == 0 || (block.valid.is_empty() && block.is_idle());
        let (rank, must_promote) = (block.rank().filter(|_| !is_gone), self.is_waiting && block.is_in_background);
        let has_parked = rank.is_some_and(|rank| rank.order == Order::Clean) && block.park(key);
        let listed = std::mem::replace(&mut block.listed_rank, rank);
        if listed != rank {
            if let Some(old) = listed {
                state.orders[old.order as usize].remove(old.class, old.tick, key);
            }
            if let Some(new) = rank {
                state.orders[new.order as usize].insert(new.class, new.tick, key);
            }
            listed.into_iter().chain(rank).for_each(|changed| self.shard.publish(state, changed));
        }
        let removed = if is_gone { state.blocks.remove(&key) } else { None };
        drop(guard);
        if let Some(block) = removed {
            cache.forget(block);
        }
        if has_parked {
            cache.pool.offer_excess();
        }
        if is_gone || (listed.is_none() && rank.is_some()) {
            cache.announce_room();
        }
        if must_promote {
            cache.store.engine.promote_background();
        }
    }
}

impl Cache {
    fn shard_of(&self, (id, index): Key) -> &Shard {
        let first = first_address(id) >> 31;
        &self.shards[(first.wrapping_add(index) % self.shards.len() as u64) as usize]
    }

    pub(super) fn slot(&self, key: Key) -> Slot<'_> {
        let shard = self.shard_of(key);
        Slot { cache: self, shard, state: Some(shard.state.lock()), key, is_waiting: false }
    }

    pub(super) fn idlest_slot<'a>(&'a self, shard: &'a Shard, order: Order, class: Class) -> Option<Slot<'a>> {
        let state = shard.state.lock();
        let key = state.orders[order as usize].idlest(class, self.now())?;
        Some(Slot { cache: self, shard, state: Some(state), key, is_waiting: false })
    }

    /// Retries `attempt` at each change of a block, until it gives true or the block is gone.
    pub(super) async fn wait_until(&self, key: Key, mut attempt: impl FnMut(&mut Block) -> bool) {
        poll_fn(|context| {
            let mut slot = self.slot(key);
            if slot.block().is_none_or(&mut attempt) {
                return Poll::Ready(());
            }
            slot.wait(context.waker());
            Poll::Pending
        })
        .await;
    }

    fn forget(&self, mut block: Box<Block>) {
        self.unpin_block(&mut block);
        self.block_count.subtract(1);
        block.file.blocks.fetch_sub(1, SeqCst);
        self.stats.used_bytes.subtract(block.size);
        self.stats.prefetch_wasted_bytes.add(block.unread_bytes);
    }

    pub(super) fn announce_room(&self) {
        self.room_for_readers.notify(1);
        self.room_for_writers.notify(1);
    }

    pub(super) fn indices_of(&self, span: &Span) -> Span {
        span.start / self.block_size()..span.end.max(span.start).div_ceil(self.block_size())
    }

    /// Calls `visit` with each shard that may hold some of a file's blocks, and with the range of keys to look in.
    fn in_shards(&self, file: &CachedFile, indices: &Span, mut visit: impl FnMut(&ShardState, std::ops::Range<Key>)) {
        let shards = if file.blocks.load(SeqCst) == 0 { 0 } else { self.shards.len() };
        for index in indices.clone().take(shards) {
            visit(&self.shard_of((file.id, index)).state.lock(), (file.id, index)..(file.id, indices.end));
        }
    }

    /// Visits the blocks among `indices` that are in the cache, in no order.
    pub(super) fn for_each_block(&self, file: &CachedFile, indices: &Span, mut visit: impl FnMut(u64, &Block)) {
        self.in_shards(file, indices, |state, keys| {
            state.blocks.range(keys).for_each(|(key, block)| visit(key.1, block))
        });
    }

    /// Those of `indices` that may be in the cache.
    pub(super) fn candidates(&self, file: &CachedFile, indices: &Span) -> Vec<u64> {
        let mut found = Vec::new();
        match length(indices) <= file.blocks.load(SeqCst).min(4 * self.shards.len() as u64) {
            true => found.extend(indices.clone()),
            false => self.for_each_block(file, indices, |index, _| found.push(index)),
        }
        found
    }

    /// The indices of the blocks in `span` that are dirty or being written, sorted.
    pub(super) fn unclean_blocks(&self, file: &CachedFile, span: &Span) -> Vec<u64> {
        let mut found = Vec::new();
        if !file.is_clean() {
            self.in_shards(file, &self.indices_of(span), |state, keys| {
                found.extend(state.unclean.range(keys).map(|key| key.1))
            });
        }
        found.sort_unstable();
        found
    }
}
