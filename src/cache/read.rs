//! Reading through the cache.

use std::io::IoSlice;
use std::sync::Arc;

use super::block::Block;
use super::guards::{ExclusiveBlock, Obstacle, SharedBlock, leave_io_thread_to_copy};
use super::reclaim::Purpose;
use super::shard::Slot;
use super::{Cache, CachedFile};
use crate::base::error::Result;
use crate::base::measure::Counter;
use crate::base::ranges::{Ranges, Span, cut, length, widen};
use crate::base::size::MIB;
use crate::base::task;
use crate::engine::{PAGE, Requester};

/// The longest read that is answered straight from the cache's buffers.
pub const LONGEST_READ: u64 = MIB;

/// How much of the cache must be there for each reader that holds several blocks at once.
pub(super) fn room_for_a_wide_read(block_size: u64) -> u64 {
    4 * (LONGEST_READ.div_ceil(block_size) + 1) * block_size
}

enum Found<'a> {
    Ready(SharedBlock<'a>),
    Missing(ExclusiveBlock),
}

impl Cache {
    /// Reads `piece` into the cache if need be, and holds its block. `piece` must lie inside one block and inside the
    /// file. The flag is true if the call did not wait. `on_share` sees the block as it is handed over.
    pub(super) async fn share(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        piece: &Span,
        requester: Requester,
        mut on_share: impl FnMut(&mut Block),
    ) -> Result<(SharedBlock<'_>, bool)> {
        let (index, pages) = (piece.start / self.block_size(), widen(piece, PAGE));
        let mut share = |slot: &mut Slot| {
            let block = slot.block()?;
            let buffer = Some(block.hold().filter(|_| block.valid.covers(&pages))?);
            on_share(block);
            Some(SharedBlock { cache: self, key: slot.key, buffer })
        };
        let finding = self.acquire(self.request(file, index, file.stored.size()), Purpose::Read, |slot, request| {
            if slot.block().is_some_and(|block| block.wanted) {
                return Err(Obstacle::Busy);
            }
            share(slot).map(Found::Ready).map_or_else(|| self.try_take(slot, request).map(Found::Missing), Ok)
        });
        let taken = match task::noting_waits(finding).await {
            (Some(Found::Ready(guard)), has_waited) => return Ok((guard, !has_waited)),
            (Some(Found::Missing(taken)), _) => taken,
            (None, _) => unreachable!("a read waits for room"),
        };
        let missing: Ranges = taken.valid.gaps(&pages).into_iter().collect();
        let (taken, result) = self.fill(file, taken, &missing, requester).await;
        let mut slot = self.put_back(taken);
        result?;
        Ok((share(&mut slot).expect("the pages were just made valid"), false))
    }

    async fn share_for_client(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        piece: &Span,
        requester: Requester,
        waited: &mut bool,
    ) -> Result<SharedBlock<'_>> {
        let (stats, prefetched) = (&self.stats, Counter::default());
        let count_use = |block: &mut Block| {
            stats.prefetch_used_bytes.add(block.unread_bytes);
            block.unmatched_bytes += std::mem::take(&mut block.unread_bytes);
            let matched = block.unmatched_bytes.min(length(piece) - prefetched.get());
            block.unmatched_bytes -= matched;
            prefetched.add(matched);
            block.is_awaited = false;
        };
        let (guard, was_ready) = self.share(file, piece, requester, count_use).await?;
        *waited |= !was_ready;
        let (count, bytes) = if *waited { (&stats.misses, &stats.miss_bytes) } else { (&stats.hits, &stats.hit_bytes) };
        count.add(1);
        bytes.add(length(piece));
        stats.prefetch_hit_bytes.add(if *waited { 0 } else { prefetched.get() });
        // Check again with the block held: a write-back may have failed meanwhile, which leaves stale bytes on the
        // drive.
        file.stored.check_intact(piece)?;
        leave_io_thread_to_copy(piece).await;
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
        requester: Requester,
        mut take: impl FnMut(u64, &[u8]),
    ) -> Result<bool> {
        let mut waited = false;
        for piece in cut(span, self.block_size()) {
            take(piece.start, self.share_for_client(file, &piece, requester, &mut waited).await?.bytes(&piece));
        }
        Ok(!waited)
    }

    /// Hands over all of `span` at once. True if it was all in the cache.
    pub async fn read(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        span: &Span,
        requester: Requester,
        take: impl FnOnce(&[IoSlice]),
    ) -> Result<bool> {
        let is_wide = length(&self.indices_of(span)) > 1;
        let _permit = if is_wide { Some(self.wide_reads.acquire().await) } else { None };
        if is_wide {
            self.start_reading(file, span, requester);
        }
        if is_wide && (self.pool.size() < room_for_a_wide_read(self.block_size()) || length(span) > LONGEST_READ) {
            let mut copy = Vec::with_capacity(length(span) as usize);
            let hit = self.read_each(file, span, requester, |_, bytes| copy.extend_from_slice(bytes)).await?;
            take(&[IoSlice::new(&copy)]);
            return Ok(hit);
        }
        let (mut guards, mut waited) = (Vec::new(), false);
        for piece in cut(span, self.block_size()) {
            guards.push((self.share_for_client(file, &piece, requester, &mut waited).await?, piece));
        }
        take(&guards.iter().map(|(guard, piece)| IoSlice::new(guard.bytes(piece))).collect::<Vec<_>>());
        Ok(!waited)
    }
}
