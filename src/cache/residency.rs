//! Deciding by hand what is in the cache: loading, pinning and dropping ranges.

use std::sync::Arc;

use futures::{StreamExt, stream};

use super::block::{Block, Key, Pin};
use super::state::CacheState;
use super::{Cache, CachedFile};
use crate::base::error::{Errno, Error, Result};
use crate::base::ranges::{Ranges, Span, cut, length};
use crate::base::size::format_size;
use crate::base::task::run_all;
use crate::policy::NextUse;

/// Leaves room for other blocks under the cache's limit on their number.
const MOST_SMALL_PINS: u64 = 8192;

impl Cache {
    /// The most that may be pinned, or loaded by one command.
    pub fn holding_limit(&self) -> u64 {
        self.pool.blocks() / 2 * self.block_size()
    }

    pub fn pin_refusal(&self) -> Error {
        Error::new(
            Errno::NOMEM,
            format!("at most half the cache, {}, may be pinned", format_size(self.holding_limit())),
        )
    }

    /// Brings `span` into the cache. If it cannot all be pinned, no more is pinned than before.
    pub async fn load(self: &Arc<Self>, file: &Arc<CachedFile>, span: &Span, pin: bool) -> Result<()> {
        let newly_pinned = parking_lot::Mutex::new(Vec::new());
        let load_piece = async |piece: Span| {
            let (guard, was_there) = self.share(file, &piece).await?;
            let slot = guard.buffer.as_ref().map_or(0, |buffer| buffer.slot());
            let state = &mut *self.state.lock();
            if !was_there {
                self.stats.prefetched_bytes.add(length(&piece));
                state.unread.add(guard.key, length(&piece), state.eviction_order.now());
            }
            if state.block(guard.key).is_some_and(|block| block.pin.is_some()) {
                return Ok(());
            }
            state.eviction_order.place(guard.key, NextUse::Unknown, None);
            if pin {
                if !self.pin_block(state, guard.key, slot) {
                    return Err(self.pin_refusal());
                }
                newly_pinned.lock().push(guard.key);
            }
            Ok(())
        };
        run_all(stream::iter(cut(span, self.block_size())).map(load_piece).buffer_unordered(16)).await.inspect_err(
            |_| {
                let state = &mut *self.state.lock();
                for &key in newly_pinned.lock().iter() {
                    _ = self.unpin_block(state, key);
                }
            },
        )
    }

    /// Pins count by the slots they lie in, so that scattered small ones cannot keep large buffers from forming.
    pub(super) fn pin_block(&self, state: &mut CacheState, key: Key, slot: usize) -> bool {
        let has_room =
            state.pinned_slots.contains_key(&slot) || (state.pinned_slots.len() as u64) < self.pool.blocks() / 2;
        let has_room =
            has_room && (state.block_count - state.eviction_order.len()) < self.pool.blocks() / 2 + MOST_SMALL_PINS;
        let Some(block) = state.block_mut(key).filter(|_| has_room) else { return false };
        block.pin = Some(Pin { slot, size: block.size });
        self.stats.pinned_bytes.add(block.size);
        *state.pinned_slots.entry(slot).or_default() += 1;
        state.eviction_order.remove(&key);
        true
    }

    /// True if it was pinned.
    pub(super) fn unpin_block(&self, state: &mut CacheState, key: Key) -> bool {
        let Some(Pin { slot, size }) = state.block_mut(key).and_then(|block| block.pin.take()) else {
            return false;
        };
        self.stats.pinned_bytes.subtract(size);
        if let Some(count) = state.pinned_slots.remove(&slot).filter(|&count| count > 1) {
            state.pinned_slots.insert(slot, count - 1);
        }
        state.eviction_order.place(key, NextUse::Unknown, None);
        state.demand_waiters.wake();
        true
    }

    pub fn unpin(&self, id: u64, span: &Span) {
        for index in self.resident_blocks(id, span) {
            self.unpin_block(&mut self.state.lock(), (id, index));
        }
    }

    /// Forgets whole pages, dirty or not. The caller holds them exclusively.
    pub async fn discard(&self, id: u64, pages: &Span) {
        for index in self.resident_blocks(id, pages) {
            self.wait_until(|state, waker| {
                let Some(block) = state.block_mut((id, index)) else { return Some(()) };
                if block.writing || block.buffer.is_none() {
                    return block.waiters.add(waker);
                }
                let dirty: u64 = block.dirty.within(pages).map(|span| length(&span)).sum();
                self.stats.dirty_bytes.subtract(dirty);
                self.stats.discarded_bytes.add(dirty);
                block.dirty.remove(pages);
                block.valid.remove(pages);
                if block.valid.is_empty() {
                    self.remove_block(state, (id, index));
                } else {
                    state.changed((id, index));
                }
                Some(())
            })
            .await;
        }
    }

    /// The parts of `span` whose pages are valid, or on their way in.
    pub fn cached(&self, id: u64, span: &Span) -> Ranges {
        self.select(id, span, |block, whole| if block.buffer.is_none() { whole.into() } else { block.valid.clone() })
    }

    /// The parts of `span` that lie in pinned blocks.
    pub fn pinned(&self, id: u64, span: &Span) -> Ranges {
        self.select(id, span, |block, whole| if block.pin.is_some() { whole.into() } else { Ranges::default() })
    }

    fn select(&self, id: u64, span: &Span, part_of: impl Fn(&Block, Span) -> Ranges) -> Ranges {
        let (state, mut selected) = (self.state.lock(), Ranges::default());
        for (index, block) in state.files.get(&id).into_iter().flat_map(|file| file.blocks.range(self.indices_of(span)))
        {
            let whole = index * self.block_size()..(index + 1) * self.block_size();
            selected.extend(part_of(block, whole).within(span));
        }
        selected
    }
}
