//! Keeping to limits that change: the cache's size, and how much of it the kernel cannot take.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Cache;
use super::block::{Block, Contents, Order};
use super::read::room_for_a_wide_read;
use super::reclaim::Purpose;
use crate::base::size::KIB;

/// The bookkeeping of a cached file.
const BYTES_A_FILE: u64 = 2 * KIB;
/// Because of that cost, only files of at least this size may fill a large cache.
const LEAST_MEAN_BLOCK: u64 = 32 * BYTES_A_FILE;
/// The number of blocks that a cache may hold beyond that.
const EXTRA_SMALL_BLOCKS: u64 = 16_384;
/// The kernel sends no more reads at once.
const MOST_WIDE_READS: u64 = 128;
/// Bounds the time until the limits are looked at again.
const MOST_EVICTIONS_A_CALL: usize = 1024;

impl Cache {
    /// Pins are bounded by this size, of which the pool may have only a part.
    pub fn set_whole_size(&self, size: u64) {
        self.whole_size.store(size, Relaxed);
    }

    /// Sets the limits, and starts to meet them. The last two leave out pinned blocks, which are the job's own choice.
    /// True if there is more to evict, for which the caller should call again.
    pub fn resize(self: &Arc<Self>, size: u64, most_held: u64, most_kept: u64) -> bool {
        let (before, least) = ((self.pool.size(), self.most_held()), self.fit_wide_reads(size));
        let pinned = self.stats.pinned_bytes.get();
        self.most_held.store(most_held.saturating_add(pinned), Relaxed);
        self.pool.set_limits(size.max(least).max(self.room_for_pins()), most_kept.saturating_add(pinned));
        self.clean_in_background();
        if self.pool.size() > before.0 || self.most_held() > before.1 {
            self.announce_room();
        }
        if self.is_oversized() {
            self.pool.release_empty_frames(self.pool.size());
        }
        (0..MOST_EVICTIONS_A_CALL).all(|_| self.is_oversized() && self.evict_a_frame())
    }

    /// The most that may be dirty, pinned or in use outside the core.
    pub(super) fn most_held(&self) -> u64 {
        self.most_held.load(Relaxed)
    }

    fn is_oversized(&self) -> bool {
        self.pool.taken_bytes() > self.pool.size().max(self.pool.unevictable_bytes())
            || self.block_count.get() > self.most_blocks()
    }

    /// Evicts the block that is first in line, and those that share its frame. False if no block is clean.
    fn evict_a_frame(&self) -> bool {
        let Some(victim) = self.victim(Order::Clean, 0) else { return false };
        let evict = |block: &mut Block| {
            if block.rank().is_some_and(|rank| rank.order == Order::Clean) {
                self.stats.evictions.add(1);
                block.valid = Default::default();
            }
        };
        let occupants = self.idlest_slot(victim.shard, Order::Clean, victim.class).and_then(|mut slot| {
            let block = slot.block()?;
            evict(block);
            if let Contents::Parked(parked) = &block.contents { Some(parked.occupants()) } else { None }
        });
        if let Some(occupants) = occupants.filter(|_| self.pool.taken_bytes() > self.pool.size()) {
            occupants.tags.iter().for_each(|&key| _ = self.slot(key).block().map(evict));
            self.pool.release_frame(&occupants);
        }
        true
    }

    /// The kernel cannot take the bookkeeping of small files either, so that may be a quarter of what may be held.
    pub(super) fn most_blocks(&self) -> u64 {
        let for_small_files = self.pool.blocks() + self.most_held() / 4 / BYTES_A_FILE;
        (self.pool.size() / self.block_size().min(LEAST_MEAN_BLOCK)).min(for_small_files) + EXTRA_SMALL_BLOCKS
    }

    /// Allows as many wide reads as `size` has room for. Gives the size that those under way still need.
    pub(super) fn fit_wide_reads(&self, size: u64) -> u64 {
        let (room, allowed) = (room_for_a_wide_read(self.block_size()), &mut *self.wide_reads_allowed.lock());
        let wanted = (size.max(self.pool.shape.core) / room).clamp(1, MOST_WIDE_READS);
        self.wide_reads.add_permits(wanted.saturating_sub(*allowed) as usize);
        *allowed = wanted.max(*allowed);
        while *allowed > wanted
            && let Some(permit) = self.wide_reads.try_acquire()
        {
            permit.forget();
            *allowed -= 1;
        }
        if *allowed > wanted { *allowed * room } else { 0 }
    }

    /// Whether a write to a block of `size` must wait, because more is held than could be given back in time. Only small
    /// blocks may use the last eighth, since they may be for a drive that is not stuck.
    pub(super) fn holds_too_much_for(&self, size: u64) -> bool {
        let most = self.most_held();
        self.pool.held_bytes() > if size < self.block_size() { most } else { most - most / 8 }
    }

    /// Writes at full speed while too much is held.
    pub(super) fn write_excess(self: &Arc<Self>) {
        if self.holds_too_much_for(self.block_size()) && self.stats.dirty_bytes.get() > 0 {
            self.write_ahead(None, Purpose::Write);
            self.store.engine.promote_background();
        }
    }

    /// Readers hold frames too, so this also returns when there is nothing left to write.
    pub(super) async fn await_write_backs_for(self: &Arc<Self>, size: u64) {
        loop {
            let change = self.write_back_ended.listen();
            self.write_excess();
            if !self.holds_too_much_for(size) || self.writing_bytes.get() == 0 {
                return;
            }
            change.await;
        }
    }
}
