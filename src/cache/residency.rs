//! Explicit control of what is in the cache: loading, pinning and dropping ranges.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::{StreamExt, stream};

use super::block::{Block, Key, Pin};
use super::{Cache, CachedFile};
use crate::base::error::{Errno, Error, Result};
use crate::base::ranges::{Ranges, Span, cut, length};
use crate::base::size::format_size;
use crate::base::task::run_all;
use crate::engine::Requester;
use crate::policy::Forecast;

/// Leaves room for other blocks under the cache's limit on their number.
const MOST_SMALL_PINS: u64 = 8192;

#[derive(Default)]
pub struct Pins {
    blocks: u64,
    /// The number of pinned blocks in each slot of the pool that has any.
    by_slot: HashMap<usize, u32>,
}

/// The pins of one command, which are undone unless `keep` is called. Such commands run one at a time. Otherwise two
/// that fit alone could both be refused, and one could undo a pin that the other had found in place.
pub struct NewPins<'a> {
    cache: &'a Cache,
    blocks: parking_lot::Mutex<Vec<Key>>,
    enlarge_pool: Box<dyn Fn() + Send + Sync + 'a>,
    _alone: async_lock::MutexGuard<'a, ()>,
}

impl NewPins<'_> {
    pub fn keep(mut self) {
        self.blocks.get_mut().clear();
    }

    fn add(&self, block: Key) {
        self.blocks.lock().push(block);
        if self.cache.room_for_pins() > self.cache.pool.size() {
            (self.enlarge_pool)();
        }
    }
}

impl Drop for NewPins<'_> {
    fn drop(&mut self) {
        self.cache.unpin_each(self.blocks.get_mut().drain(..));
    }
}

impl Cache {
    /// `enlarge_pool` is called whenever the pins take more than half of the pool.
    pub async fn begin_pinning<'a>(&'a self, enlarge_pool: impl Fn() + Send + Sync + 'a) -> NewPins<'a> {
        let _alone = self.pinning.lock().await;
        NewPins { cache: self, blocks: Default::default(), enlarge_pool: Box::new(enlarge_pool), _alone }
    }

    /// The least size of the pool at which pins take no more than half.
    pub(super) fn room_for_pins(&self) -> u64 {
        2 * self.pins.lock().by_slot.len() as u64 * self.block_size()
    }

    /// The most that may be pinned, or loaded by one command.
    pub fn holding_limit(&self) -> u64 {
        self.pool.size().max(self.whole_size.load(Relaxed)) / self.block_size() / 2 * self.block_size()
    }

    pub fn pin_refusal(&self) -> Error {
        let hint =
            if self.pool.shape.offers_frames { "; unless --cache is given, that follows the spare memory" } else { "" };
        let (most, block) = (format_size(self.holding_limit()), format_size(self.block_size()));
        let limit = format!("at most half the cache, {most}, may be pinned, counted in whole blocks of {block}");
        Error::new(Errno::NOMEM, limit + hint)
    }

    /// Brings `span` into the cache, and adds it to `pins` if there are any.
    pub async fn load(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        span: &Span,
        pins: Option<&NewPins<'_>>,
        client: Requester,
    ) -> Result<()> {
        let load_piece = async |piece: Span| {
            let (guard, was_there) = self.share(file, &piece, client, |_| ()).await?;
            let pool_slot = guard.buffer.as_ref().map_or(0, |buffer| buffer.slot());
            let mut slot = self.slot(guard.key);
            let Some(block) = slot.block() else { return Ok(()) };
            if !was_there {
                self.stats.prefetched_bytes.add(length(&piece));
                (block.unread_bytes, block.is_awaited) = (block.unread_bytes + length(&piece), true);
            }
            block.forecast = Forecast::unknown(self.now());
            if let Some(pins) = pins.filter(|_| block.pin.is_none()) {
                if !self.pin_block(block, pool_slot) {
                    return Err(self.pin_refusal());
                }
                drop(slot);
                pins.add(guard.key);
            }
            Ok(())
        };
        run_all(stream::iter(cut(span, self.block_size())).map(load_piece).buffer_unordered(16)).await
    }

    /// Pins are charged by the pool slots that they lie in. Otherwise scattered small pins could keep the buddy
    /// allocator from ever forming a whole block.
    pub(super) fn pin_block(&self, block: &mut Block, slot: usize) -> bool {
        let (pins, most_slots) = (&mut *self.pins.lock(), self.holding_limit() / self.block_size());
        let has_slot = pins.by_slot.contains_key(&slot) || (pins.by_slot.len() as u64) < most_slots;
        if !has_slot || pins.blocks >= most_slots + MOST_SMALL_PINS {
            return false;
        }
        block.pin = Some(Pin { slot, size: block.size });
        self.stats.pinned_bytes.add(block.size);
        pins.blocks += 1;
        *pins.by_slot.entry(slot).or_default() += 1;
        true
    }

    /// True if it was pinned.
    pub(super) fn unpin_block(&self, block: &mut Block) -> bool {
        let Some(Pin { slot, size }) = block.pin.take() else { return false };
        let pins = &mut *self.pins.lock();
        self.stats.pinned_bytes.subtract(size);
        pins.blocks -= 1;
        if let Some(count) = pins.by_slot.remove(&slot).filter(|&count| count > 1) {
            pins.by_slot.insert(slot, count - 1);
        }
        block.forecast = Forecast::unknown(self.now());
        true
    }

    pub fn unpin(&self, file: &CachedFile, span: &Span) {
        self.unpin_each(self.candidates(file, &self.indices_of(span)).into_iter().map(|index| (file.id, index)));
    }

    fn unpin_each(&self, blocks: impl Iterator<Item = Key>) {
        for key in blocks {
            self.slot(key).block().map(|block| self.unpin_block(block));
        }
    }

    /// Forgets whole pages, dirty or not. The caller holds them exclusively.
    pub async fn discard(&self, file: &CachedFile, pages: &Span) {
        for index in self.candidates(file, &self.indices_of(pages)) {
            self.wait_until((file.id, index), |block| {
                if block.writing || block.is_taken() {
                    return false;
                }
                let dirty: u64 = block.dirty.within(pages).map(|span| length(&span)).sum();
                self.stats.dirty_bytes.subtract(dirty);
                self.stats.discarded_bytes.add(dirty);
                block.dirty.remove(pages);
                block.valid.remove(pages);
                true
            })
            .await;
        }
    }

    /// Frees the file's blocks that are clean and that nobody holds, pins or has fetched early.
    pub fn drop_unused(&self, file: &CachedFile) {
        for index in self.candidates(file, &self.indices_of(&(0..file.stored.size()))) {
            let is_unused =
                |block: &&mut Block| block.is_idle() && !block.is_unclean() && block.pin.is_none() && !block.is_awaited;
            if let Some(block) = self.slot((file.id, index)).block().filter(is_unused) {
                block.valid = Ranges::default();
            }
        }
    }

    /// The parts of `span` whose pages are valid, or on their way in.
    pub fn cached(&self, file: &CachedFile, span: &Span) -> Ranges {
        self.select(file, span, |block, whole| if block.is_taken() { whole.into() } else { block.valid.clone() })
    }

    /// The parts of `span` that lie in pinned blocks.
    pub fn pinned(&self, file: &CachedFile, span: &Span) -> Ranges {
        if self.stats.pinned_bytes.get() == 0 {
            return Ranges::default();
        }
        self.select(file, span, |block, whole| if block.pin.is_some() { whole.into() } else { Ranges::default() })
    }

    fn select(&self, file: &CachedFile, span: &Span, part_of: impl Fn(&Block, Span) -> Ranges) -> Ranges {
        let mut parts = Vec::new();
        self.for_each_block(file, &self.indices_of(span), |index, block| {
            parts.extend(part_of(block, index * self.block_size()..(index + 1) * self.block_size()).within(span));
        });
        parts.into_iter().collect()
    }
}
