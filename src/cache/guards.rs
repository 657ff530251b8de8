//! The two ways to hold a block's buffer.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use super::block::{Block, Contents, Key};
use super::reclaim::Purpose;
use super::shard::Slot;
use super::{Cache, CachedFile};
use crate::base::error::Result;
use crate::base::ranges::{Ranges, Span, length};
use crate::base::size::KIB;
use crate::base::task;
use crate::engine::{Buffer, Requester};

/// An I/O thread copies this much in less time than it takes to move the task to another thread.
const SMALL_COPY: u64 = 128 * KIB;

pub async fn leave_io_thread_to_copy(piece: &Span) {
    if length(piece) > SMALL_COPY && task::is_io_waiting_for_this_thread() {
        task::leave_io_thread().await;
    }
}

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
        let mut slot = self.cache.slot(self.key);
        self.buffer = None;
        if let Some(block) = slot.block().filter(|block| block.is_idle()) {
            block.wanted = false;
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
    /// Copies the old, smaller buffer into the new one. Call it with no shard locked.
    pub fn carry_over(&mut self) {
        if let Some(old) = self.smaller_buffer.take() {
            self.buffer[..old.len()].copy_from_slice(&old);
        }
    }

    pub fn bytes_mut(&mut self, span: &Span) -> &mut [u8] {
        &mut self.buffer[(span.start - self.base) as usize..(span.end - self.base) as usize]
    }
}

/// Why a block cannot be had now.
#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    Busy,
    NoBuffer,
}

/// A block that someone asks for.
pub struct Request<'a> {
    pub file: &'a Arc<CachedFile>,
    pub index: u64,
    /// The least that its buffer must hold.
    pub size: u64,
    /// A buffer for the block, allocated beforehand because allocating needs the shard unlocked.
    pub spare: Option<Buffer>,
}

impl Cache {
    /// The buffer is sized by the file, so that a small file takes little room.
    pub(super) fn request<'a>(&self, file: &'a Arc<CachedFile>, index: u64, file_size: u64) -> Request<'a> {
        let size = file_size.saturating_sub(index * self.block_size()).min(self.block_size());
        Request { file, index, size, spare: None }
    }

    pub(super) fn try_take(&self, slot: &mut Slot, request: &mut Request) -> Result<ExclusiveBlock, Obstacle> {
        let key = slot.key;
        if slot.block().is_none() && request.spare.is_some() {
            slot.insert(Block::new(request.file.clone(), self.now()));
        } else if slot.block().is_some_and(|block| !block.is_idle()) {
            return Err(Obstacle::Busy);
        }
        let block = slot.block().ok_or(Obstacle::NoBuffer)?;
        block.wanted = false;
        let (buffer, smaller_buffer) = if block.size >= request.size.max(1) {
            (block.take_buffer().ok_or(Obstacle::Busy)?, None)
        } else {
            (request.spare.take().ok_or(Obstacle::NoBuffer)?, block.take_buffer())
        };
        self.stats.used_bytes.add(buffer.len() as u64 - block.size);
        block.size = buffer.len() as u64;
        if smaller_buffer.is_some() && self.unpin_block(block) {
            self.pin_block(block, buffer.slot());
        }
        Ok(ExclusiveBlock { key, base: key.1 * self.block_size(), buffer, valid: block.valid.clone(), smaller_buffer })
    }

    pub(super) fn return_spare(&self, request: &mut Request) {
        if request.spare.take().is_some() {
            self.announce_room();
        }
    }

    /// Retries `attempt` until the block is free and has a buffer. `None` if `purpose` does not wait for room.
    pub(super) async fn acquire<T>(
        self: &Arc<Self>,
        mut request: Request<'_>,
        purpose: Purpose,
        mut attempt: impl FnMut(&mut Slot, &mut Request) -> Result<T, Obstacle>,
    ) -> Option<T> {
        loop {
            let outcome = poll_fn(|context| {
                let mut slot = self.slot((request.file.id, request.index));
                let outcome = attempt(&mut slot, &mut request);
                let is_busy = outcome.as_ref().is_err_and(|obstacle| *obstacle == Obstacle::Busy);
                if let Some(block) = slot.block().filter(|_| is_busy) {
                    block.wanted |= !block.is_taken() && !block.writing;
                    slot.wait(context.waker());
                }
                drop(slot);
                // Hold no buffer while waiting: the task that has the block may need one to finish.
                self.return_spare(&mut request);
                if is_busy { Poll::Pending } else { Poll::Ready(outcome.ok()) }
            });
            match outcome.await {
                None => request.spare = Some(self.allocate(request.size, purpose).await?),
                acquired => return acquired,
            }
        }
    }

    /// Reads `pages` from the drive into a taken block.
    pub(super) async fn fill(
        &self,
        file: &CachedFile,
        mut taken: ExclusiveBlock,
        pages: &Ranges,
        requester: Requester,
    ) -> (ExclusiveBlock, Result<()>) {
        taken.carry_over();
        if pages.is_empty() {
            return (taken, Ok(()));
        }
        let result;
        (taken.buffer, result) = file.stored.read(taken.buffer, taken.base, pages, requester).await;
        if result.is_ok() {
            taken.valid.extend(pages.iter());
        }
        (taken, result)
    }

    /// Returns a taken buffer to its block.
    pub(super) fn put_back(&self, taken: ExclusiveBlock) -> Slot<'_> {
        let (buffer, mut slot) = (Arc::new(taken.buffer), self.slot(taken.key));
        if let Some(block) = slot.block() {
            (block.contents, block.valid, block.is_in_background) = (Contents::Held(buffer), taken.valid, false);
        }
        slot
    }
}
