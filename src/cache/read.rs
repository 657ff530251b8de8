//! Reading through the cache.

use std::io::IoSlice;
use std::sync::Arc;

use super::guards::{ExclusiveBlock, SharedBlock};
use super::reclaim::Purpose;
use super::state::CacheState;
use super::{Cache, CachedFile};
use crate::base::error::Result;
use crate::base::ranges::{Ranges, Span, cut, length, widen};
use crate::base::size::MIB;
use crate::engine::{PAGE, Pool};

/// The longest read that is answered straight from the cache's buffers.
pub const LONGEST_READ: u64 = MIB;

pub(super) fn most_wide_reads(pool: &Pool) -> usize {
    (pool.blocks() / 4 / (LONGEST_READ.div_ceil(pool.block_size) + 1)) as usize
}

enum Found<'a> {
    Ready(SharedBlock<'a>),
    Missing(ExclusiveBlock),
}

impl Cache {
    /// The buffer size for a block, so that a small file takes little room.
    pub(super) fn size_for(&self, index: u64, file_size: u64) -> (u64, u64) {
        (index, file_size.saturating_sub(index * self.block_size()).min(self.block_size()))
    }

    /// Makes `piece`, inside one block and the file, valid and holds it. Says whether that took no wait.
    pub(super) async fn share(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        piece: &Span,
    ) -> Result<(SharedBlock<'_>, bool)> {
        let (key, pages) = ((file.id, piece.start / self.block_size()), widen(piece, PAGE));
        let share = |state: &CacheState| {
            let block = state.block(key).filter(|block| block.valid.covers(&pages))?;
            Some(SharedBlock { cache: self, key, buffer: Some(block.buffer.clone()?) })
        };
        let mut attempts = 0;
        let found = self.wait_until(|state, waker| {
            attempts += 1;
            if let Some(block) = state.block_mut(key).filter(|block| block.wanted) {
                return block.waiters.add(waker);
            }
            if let Some(guard) = share(state) {
                return Some(Found::Ready(guard));
            }
            let shape = self.size_for(key.1, file.stored.size());
            self.try_take(state, file, shape, Purpose::Demand, Some(waker)).map(Found::Missing)
        });
        let taken = match found.await {
            Found::Ready(guard) => return Ok((guard, attempts == 1)),
            Found::Missing(taken) => taken,
        };
        let missing: Ranges = taken.valid.gaps(&pages).into_iter().collect();
        let (taken, result) = self.fill(file, taken, &missing).await;
        let mut state = self.state.lock();
        self.put_back(&mut state, taken, 0..0);
        result?;
        Ok((share(&state).expect("the pages were just made valid"), false))
    }

    async fn share_for_client(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        piece: &Span,
        waited: &mut bool,
    ) -> Result<SharedBlock<'_>> {
        let (guard, was_ready) = self.share(file, piece).await?;
        *waited |= !was_ready;
        let stats = &self.stats;
        let (count, bytes) = if *waited { (&stats.misses, &stats.miss_bytes) } else { (&stats.hits, &stats.hit_bytes) };
        count.add(1);
        bytes.add(length(piece));
        stats.prefetch_used_bytes.add(self.state.lock().unread.remove(guard.key));
        // Only now is it certain that no failed write-back left stale bytes to be read.
        file.stored.check_intact(piece)?;
        Ok(guard)
    }

    /// A read that went from the drive to the client is a miss too.
    pub fn count_bypassing_read(&self, bytes: u64) {
        self.stats.misses.add(bytes.div_ceil(self.block_size()));
        self.stats.miss_bytes.add(bytes);
    }

    /// Hands over `span` a block at a time, with each piece's offset. True if it was all in the cache.
    pub async fn read_each(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        span: &Span,
        mut take: impl FnMut(u64, &[u8]),
    ) -> Result<bool> {
        let mut waited = false;
        for piece in cut(span, self.block_size()) {
            take(piece.start, self.share_for_client(file, &piece, &mut waited).await?.bytes(&piece));
        }
        Ok(!waited)
    }

    /// Hands over all of `span` at once. True if it was all in the cache.
    pub async fn read(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        span: &Span,
        take: impl FnOnce(&[IoSlice]),
    ) -> Result<bool> {
        let is_wide = length(&self.indices_of(span)) > 1;
        let _permit = if is_wide { Some(self.wide_reads.acquire().await) } else { None };
        if is_wide {
            self.start_reading(file, span);
        }
        if is_wide && (most_wide_reads(&self.pool) == 0 || length(span) > LONGEST_READ) {
            let mut copy = Vec::with_capacity(length(span) as usize);
            let hit = self.read_each(file, span, |_, bytes| copy.extend_from_slice(bytes)).await?;
            take(&[IoSlice::new(&copy)]);
            return Ok(hit);
        }
        let (mut guards, mut waited) = (Vec::new(), false);
        for piece in cut(span, self.block_size()) {
            guards.push((self.share_for_client(file, &piece, &mut waited).await?, piece));
        }
        take(&guards.iter().map(|(guard, piece)| IoSlice::new(guard.bytes(piece))).collect::<Vec<_>>());
        Ok(!waited)
    }
}
