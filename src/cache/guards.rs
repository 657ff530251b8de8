//! The two ways to hold a block's buffer.

use std::sync::Arc;
use std::task::Waker;

use super::block::{Block, Key, Waiters};
use super::reclaim::Purpose;
use super::state::{CacheState, ResidentFile};
use super::{Cache, CachedFile};
use crate::base::error::Result;
use crate::base::ranges::{Ranges, Span};
use crate::engine::Buffer;
use crate::policy::NextUse;

/// A block's buffer, shared for reading.
pub struct SharedBlock<'a> {
    pub cache: &'a Cache,
    pub key: Key,
    pub buffer: Option<Arc<Buffer>>,
}

impl SharedBlock<'_> {
    pub fn bytes(&self, span: &Span) -> &[u8] {
        let base = self.key.1 * self.cache.block_size();
        self.buffer.as_ref().map_or(&[], |buffer| &buffer[(span.start - base) as usize..(span.end - base) as usize])
    }
}

impl Drop for SharedBlock<'_> {
    fn drop(&mut self) {
        let mut state = self.cache.state.lock();
        self.buffer = None;
        if state.block(self.key).is_none_or(Block::is_idle) {
            if let Some(block) = state.block_mut(self.key) {
                block.wanted = false;
            }
            state.changed(self.key);
        }
    }
}

/// A block's buffer, taken out to be changed. It must go back through [`Cache::put_back`].
#[must_use]
pub struct ExclusiveBlock {
    pub key: Key,
    pub base: u64,
    pub buffer: Buffer,
    pub valid: Ranges,
    /// The smaller buffer that the block had, whose contents are not yet carried over.
    smaller_buffer: Option<Buffer>,
}

impl ExclusiveBlock {
    /// Done outside the lock, since it copies.
    pub fn carry_over(&mut self) {
        if let Some(old) = self.smaller_buffer.take() {
            self.buffer[..old.len()].copy_from_slice(&old);
        }
    }

    pub fn bytes_mut(&mut self, span: &Span) -> &mut [u8] {
        &mut self.buffer[(span.start - self.base) as usize..(span.end - self.base) as usize]
    }
}

impl Cache {
    /// Takes a block, with a buffer of at least `size` bytes. Otherwise leaves `waker`, if given, to be woken.
    pub(super) fn try_take(
        self: &Arc<Self>,
        state: &mut CacheState,
        file: &Arc<CachedFile>,
        (index, size): (u64, u64),
        purpose: Purpose,
        waker: Option<&Waker>,
    ) -> Option<ExclusiveBlock> {
        let (key, base) = ((file.id, index), index * self.block_size());
        let (mut old, mut valid) = (None, Ranges::default());
        if let Some(block) = state.block_mut(key) {
            if !block.is_idle() {
                let waker = waker?;
                block.wanted |= block.buffer.is_some() && !block.writing;
                return block.waiters.add(waker);
            }
            block.wanted = false;
            (old, valid) = (block.take_buffer(), block.valid.clone());
        }
        if let Some(buffer) = old.take_if(|buffer| buffer.len() as u64 >= size) {
            return Some(ExclusiveBlock { key, base, buffer, valid, smaller_buffer: None });
        }
        let Some(buffer) = self.allocate(state, size, purpose) else {
            if let Some(block) = state.block_mut(key) {
                block.buffer = old.map(Arc::new);
            }
            return state.demand_waiters.add(waker?);
        };
        let resident = state.files.entry(file.id).or_insert_with(|| ResidentFile {
            file: file.clone(),
            blocks: Default::default(),
            unclean: Default::default(),
            waiting_until_clean: Waiters::default(),
        });
        let block = resident.blocks.entry(index).or_default();
        self.stats.used_bytes.add(buffer.len() as u64 - block.size);
        block.size = buffer.len() as u64;
        if old.is_none() {
            state.block_count += 1;
            state.eviction_order.place(key, NextUse::Unknown, None);
        } else if self.unpin_block(state, key) {
            self.pin_block(state, key, buffer.slot());
        }
        Some(ExclusiveBlock { key, base, buffer, valid, smaller_buffer: old })
    }

    /// Reads `pages` from the drive into a taken block.
    pub(super) async fn fill(
        &self,
        file: &CachedFile,
        mut taken: ExclusiveBlock,
        pages: &Ranges,
    ) -> (ExclusiveBlock, Result<()>) {
        taken.carry_over();
        if pages.is_empty() {
            return (taken, Ok(()));
        }
        self.state.lock().bandwidth.begin();
        let result;
        (taken.buffer, result) = file.stored.read(taken.buffer, taken.base, pages).await;
        self.state.lock().bandwidth.end(pages.total());
        if result.is_ok() {
            taken.valid.extend(pages.iter());
        }
        (taken, result)
    }

    /// Ends a change, which made `dirtied` dirty.
    pub(super) fn put_back(&self, state: &mut CacheState, taken: ExclusiveBlock, dirtied: Span) {
        let key = taken.key;
        let Some(block) = state.block_mut(key) else { return };
        let dirty_before = block.dirty.total();
        block.dirty.insert(dirtied);
        self.stats.dirty_bytes.add(block.dirty.total() - dirty_before);
        (block.buffer, block.valid) = (Some(Arc::new(taken.buffer)), taken.valid);
        if block.valid.is_empty() {
            self.remove_block(state, key);
        } else {
            state.changed(key);
        }
    }
}
