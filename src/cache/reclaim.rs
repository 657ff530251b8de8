//! Making room: evicting clean blocks, and writing the dirty ones that are next in line.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Cache;
use super::block::{Block, Order};
use super::shard::Shard;
use crate::engine::{Buffer, PAGE, Requester};
use crate::policy::{Class, NextUse, Priority};

const MOST_WRITES_AHEAD_A_DRIVE: u64 = 32;
/// Writers leave one part in this many of the cache clean while they wait for the drives, so that a stuck drive stops
/// no reader.
const CLEAN_RESERVE: u64 = 16;
/// A block stops counting as awaited once its expected read is overdue by this many times the cache's size, in ticks.
const PATIENCE: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Read,
    Write,
    /// A write that can go straight to the drive instead.
    OptionalWrite,
    /// For a block wanted after this many ticks. It displaces nothing that is wanted sooner.
    Prefetch(u64),
}

/// The block that is first in line in an eviction order.
#[derive(Clone, Copy)]
pub struct Victim<'a> {
    pub(super) shard: &'a Shard,
    order: Order,
    pub(super) class: Class,
    idle: u64,
}

impl Victim<'_> {
    /// The victim with the lowest value goes first.
    fn value(&self) -> (Class, Reverse<u64>) {
        (self.class, Reverse(self.idle))
    }
}

impl Cache {
    /// Only a read or a write waits for room.
    pub(super) async fn allocate(self: &Arc<Self>, size: u64, purpose: Purpose) -> Option<Buffer> {
        let room = match (self.try_allocate(size, purpose), purpose) {
            (None, Purpose::Read) => &self.room_for_readers,
            (None, Purpose::Write) => &self.room_for_writers,
            (buffer, _) => return buffer,
        };
        loop {
            let change = room.listen();
            if let Some(buffer) = self.try_allocate(size, purpose) {
                drop(change);
                // Waiters are woken one at a time, and there may be room for the next too.
                room.notify(1);
                return Some(buffer);
            }
            self.store.engine.promote_background();
            change.await;
        }
    }

    pub(super) fn try_allocate(self: &Arc<Self>, size: u64, purpose: Purpose) -> Option<Buffer> {
        if matches!(purpose, Purpose::Write | Purpose::OptionalWrite) && self.is_too_dirty_for(size) {
            self.write_ahead(None, purpose);
            return None;
        }
        loop {
            if self.block_count.get() < self.most_blocks()
                && let Some(buffer) = self.pool.allocate(size as usize)
            {
                return Some(buffer);
            }
            // Read before the search, since a write-back that ends during it may leave a better victim than the search
            // finds.
            let was_writing = self.writing_bytes.get();
            let victim = self.victim(Order::Clean, purpose.least_idle());
            self.write_ahead(victim, purpose);
            let victim = victim?;
            let Some(mut slot) = self.idlest_slot(victim.shard, Order::Clean, victim.class) else { continue };
            let block = slot.block().filter(|block| self.may_evict(block, purpose, was_writing))?;
            if block.forecast.next_use != NextUse::Unknown {
                self.note_shortage(block.size);
            }
            self.stats.evictions.add(1);
            block.valid = Default::default();
            if block.size == size.max(PAGE).next_power_of_two() {
                self.stats.used_bytes.subtract(std::mem::take(&mut block.size));
                return block.take_buffer();
            }
        }
    }

    pub(super) fn note_shortage(&self, bytes: u64) {
        _ = self.shortage.fetch_update(Relaxed, Relaxed, |so_far| Some((so_far + bytes).min(self.pool.size())));
    }

    /// A small write may use half of the clean reserve, since it may be for a drive that is not stuck.
    fn is_too_dirty_for(&self, size: u64) -> bool {
        let reserve = self.pool.size() / CLEAN_RESERVE / if size < self.block_size() { 2 } else { 1 };
        self.writing_bytes.get() > 0
            && self.stats.dirty_bytes.get() + self.stats.pinned_bytes.get() + reserve >= self.pool.size()
    }

    fn may_evict(&self, block: &Block, purpose: Purpose, was_writing: u64) -> bool {
        let (now, due) = (self.now(), block.forecast.tick);
        let is_awaited = block.is_awaited && now.saturating_sub(due) < PATIENCE * self.pool.size();
        let is_read_soon = block.forecast.next_use == NextUse::Read && due.abs_diff(now) < self.pool.size();
        let is_wanted = match block.priority {
            Priority::Low => false,
            Priority::Normal => is_awaited || is_read_soon,
            Priority::High => is_awaited || block.forecast.next_use != NextUse::Overwrite,
        };
        match purpose {
            Purpose::Read => true,
            // Rather than evict a wanted block, a writer waits for the write-backs in flight, if there are enough.
            Purpose::Write => !is_wanted || self.writing_bytes.get().max(was_writing) < self.most_writing_ahead(),
            Purpose::OptionalWrite | Purpose::Prefetch(_) => !is_awaited,
        }
    }

    fn most_writing_ahead(&self) -> u64 {
        let drives = self.store.engine.queues.drives() as u64;
        (self.pool.blocks() / 8).clamp(1, MOST_WRITES_AHEAD_A_DRIVE * drives) * self.block_size()
    }

    /// The first block in `order` that is expected to lie idle for at least `least_idle`.
    pub(super) fn victim(&self, order: Order, least_idle: u64) -> Option<Victim<'_>> {
        let now = self.now();
        Class::ALL.into_iter().find_map(|class| {
            let in_shard =
                |shard| Some(Victim { shard, order, class, idle: Shard::longest_idle(shard, order, class, now)? });
            let idlest = self.shards.iter().filter_map(in_shard).max_by_key(|victim| victim.idle);
            idlest.filter(|victim| victim.idle >= least_idle || class == Class::Low)
        })
    }

    pub(super) fn write_victim(self: &Arc<Self>, victim: Victim) {
        if let Some(mut slot) = self.idlest_slot(victim.shard, victim.order, victim.class) {
            let index = slot.key.1;
            slot.block().into_iter().for_each(|block| self.start_write_back(block, index, Requester::Background));
        }
    }

    /// Starts to write back the dirty blocks that rank ahead of the `clean` victim, so that they can be evicted next
    /// time.
    pub(super) fn write_ahead(self: &Arc<Self>, clean: Option<Victim>, purpose: Purpose) {
        // A reader with no clean victim always starts one write-back, since those in flight may all be to a stuck
        // drive.
        let mut is_needed = clean.is_none() && purpose == Purpose::Read;
        let has_capacity = || match purpose {
            Purpose::Read | Purpose::Write => self.writing_bytes.get() < self.most_writing_ahead(),
            Purpose::OptionalWrite | Purpose::Prefetch(_) => self.background_bytes.get() < self.background_limit(),
        };
        while self.stats.dirty_bytes.get() > self.writing_bytes.get()
            && (std::mem::take(&mut is_needed) || has_capacity())
        {
            let dirty = [Order::Dirty, Order::Rewritten].map(|order| self.victim(order, purpose.least_idle()));
            let first = dirty.into_iter().flatten().min_by_key(Victim::value);
            let Some(first) = first.filter(|first| clean.is_none_or(|clean| first.value() < clean.value())) else {
                return;
            };
            self.write_victim(first);
        }
    }
}

impl Purpose {
    fn least_idle(self) -> u64 {
        if let Self::Prefetch(distance) = self { distance } else { 0 }
    }
}
