//! The cache's bookkeeping.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::bandwidth::Bandwidth;
use super::block::{Block, Key, Waiters};
use super::unread::UnreadPrefetches;
use super::{Cache, CachedFile};
use crate::base::ranges::Span;
use crate::policy::EvictionOrder;

pub struct ResidentFile {
    pub file: Arc<CachedFile>,
    pub blocks: BTreeMap<u64, Box<Block>>,
    /// Blocks that are dirty or being written.
    pub unclean: BTreeSet<u64>,
    pub waiting_until_clean: Waiters,
}

#[derive(Default)]
pub struct CacheState {
    pub files: HashMap<u64, ResidentFile>,
    pub block_count: u64,
    /// Every block that is not pinned.
    pub eviction_order: EvictionOrder<Key>,
    pub demand_waiters: Waiters,
    /// Prefetchers that were declined.
    pub prefetch_waiters: Waiters,
    /// How many pinned blocks lie in each slot of the pool that has any.
    pub pinned_slots: HashMap<usize, u32>,
    pub unread: UnreadPrefetches,
    pub bandwidth: Bandwidth,
}

impl CacheState {
    pub fn block(&self, (id, index): Key) -> Option<&Block> {
        self.files.get(&id)?.blocks.get(&index).map(|block| &**block)
    }

    pub fn block_mut(&mut self, (id, index): Key) -> Option<&mut Block> {
        self.files.get_mut(&id)?.blocks.get_mut(&index).map(|block| &mut **block)
    }

    /// Follows any change to a block: keeps the index of unclean blocks true, and wakes whoever waits.
    pub fn changed(&mut self, (id, index): Key) {
        self.demand_waiters.wake();
        self.prefetch_waiters.wake();
        let Some(resident) = self.files.get_mut(&id) else { return };
        if let Some(block) = resident.blocks.get_mut(&index) {
            block.waiters.wake();
        }
        if resident.blocks.get(&index).is_some_and(|block| block.is_unclean()) {
            resident.unclean.insert(index);
        } else if resident.unclean.remove(&index) && resident.unclean.is_empty() {
            resident.waiting_until_clean.wake();
        }
    }
}

impl Cache {
    pub(super) fn indices_of(&self, span: &Span) -> Span {
        span.start / self.block_size()..span.end.max(span.start).div_ceil(self.block_size())
    }

    /// The indices of the blocks of `span` that are in the cache.
    pub(super) fn resident_blocks(&self, id: u64, span: &Span) -> Vec<u64> {
        let state = self.state.lock();
        let blocks = state.files.get(&id).into_iter().flat_map(|resident| resident.blocks.range(self.indices_of(span)));
        blocks.map(|(index, _)| *index).collect()
    }

    /// The block must be neither taken nor being written.
    pub(super) fn remove_block(&self, state: &mut CacheState, key: Key) {
        self.unpin_block(state, key);
        let Some(mut block) = state.files.get_mut(&key.0).and_then(|resident| resident.blocks.remove(&key.1)) else {
            return;
        };
        block.waiters.wake();
        state.eviction_order.remove(&key);
        state.block_count -= 1;
        self.stats.used_bytes.subtract(block.size);
        self.stats.prefetch_wasted_bytes.add(state.unread.remove(key));
        state.changed(key);
        if state.files.get(&key.0).is_some_and(|resident| resident.blocks.is_empty()) {
            state.files.remove(&key.0);
        }
    }
}
