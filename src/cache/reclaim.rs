//! Making room: evicting clean blocks, and writing the dirty ones that are next in line.

use std::sync::Arc;

use super::Cache;
use super::block::Key;
use super::state::CacheState;
use crate::engine::Buffer;

/// Bounds the bookkeeping when the cache holds only tiny files.
const MOST_SMALL_BLOCKS: u64 = 16_384;
/// The most unclean blocks passed over in search of a clean one, before waiting for them instead.
const LONGEST_SEARCH: u64 = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Demand,
    /// For a block wanted after this many accesses. It displaces nothing that is wanted sooner.
    Prefetch(u64),
}

impl Cache {
    pub(super) fn allocate(self: &Arc<Self>, state: &mut CacheState, size: u64, purpose: Purpose) -> Option<Buffer> {
        loop {
            if state.block_count < self.pool.blocks() + MOST_SMALL_BLOCKS
                && let Some(buffer) = self.pool.allocate(size as usize)
            {
                return Some(buffer);
            }
            let (victim, to_write) = self.choose_victim(state, purpose);
            to_write.into_iter().for_each(|key| self.start_write_back(state, key));
            self.remove_block(state, victim?);
            self.stats.evictions.add(1);
        }
    }

    fn choose_victim(&self, state: &CacheState, purpose: Purpose) -> (Option<Key>, Vec<Key>) {
        let blocks = self.pool.blocks();
        let clean_ahead = if self.stats.dirty_bytes.get() == 0 { 0 } else { (blocks / 8).clamp(1, 32) };
        let patience = (blocks / 4).clamp(1, 64);
        let (mut victim, mut to_write, mut unclean) = (None, Vec::new(), 0);
        for (seen, (key, idle)) in (0..).zip(state.eviction_order.victims()) {
            // Rather than give up a block that is wanted soon, wait for the writes ahead of it.
            let had_better_wait = unclean >= if idle < blocks { patience } else { LONGEST_SEARCH };
            let is_wanted_sooner = matches!(purpose, Purpose::Prefetch(distance) if idle < distance);
            if (victim.is_some() && seen >= clean_ahead) || had_better_wait || is_wanted_sooner {
                break;
            }
            let Some(block) = state.block(key).filter(|block| block.buffer.is_some()) else { continue };
            if block.is_unclean() {
                unclean += 1;
                to_write.extend((!block.writing).then_some(key));
            } else if victim.is_none() && block.is_idle() && (purpose == Purpose::Demand || !state.unread.has(key)) {
                victim = Some(key);
            }
        }
        (victim, to_write)
    }
}
