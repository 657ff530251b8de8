//! Moving a lease's bytes: directly to or from the drives where possible, and through the cache where that is needed or
//! saves waiting.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::Either;
use futures::{StreamExt, TryFutureExt, future, stream};

use super::lease::Lease;
use super::{FlushMode, Handle};
use crate::base::error::Result;
use crate::base::quota::Share;
use crate::base::ranges::{Ranges, Span, cut, length, narrow, overlap};
use crate::base::size::MIB;
use crate::base::task::{self, run_all};
use crate::cache::{Room, Supply};
use crate::engine::{PAGE, Segment, SharedMemory};
use crate::gpu::{FileRange, GpuRoute};

/// A copy up to this size is not worth another thread, and a larger one is shared out in `COPY_SHARE`s.
const LARGEST_INLINE_COPY: u64 = MIB;
const COPY_SHARE: u64 = 4 * MIB;
const COPIES_IN_FLIGHT: usize = 16;
/// With checksums, each such part is summed as soon as it has moved, on a thread of its own.
const CHECKSUM_SHARE: u64 = 2 * MIB;
/// The engine cuts a block into pieces of its own, which take memory too.
const MOST_PIECES_A_BLOCK: u64 = 64;

/// How a transfer shares the drives: it is cut into blocks, of which only so many are in flight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Chunking {
    pub block: u64,
    pub depth: usize,
    /// All blocks in flight must finish before more start.
    pub in_batches: bool,
}

impl Default for Chunking {
    fn default() -> Self {
        Self { block: 16 * MIB, depth: 8, in_batches: false }
    }
}

struct Copied {
    end: u64,
    waited_for_drive: bool,
}

impl Handle {
    /// Moves whole pages between the drives and a client's memory. False if a read fails its checksums.
    async fn bypass_cache(
        self: Arc<Self>,
        memory: Arc<SharedMemory>,
        at: usize,
        pages: Span,
        is_write: bool,
    ) -> Result<bool> {
        let stored = &self.file.stored;
        if !is_write {
            return stored.read_shared(&memory, at, &pages, self.requester()).await;
        }
        let written = stored.write_shared(&memory, at, &pages, self.requester()).await;
        stored.note_written(&pages.into(), &written);
        written.map(|()| true)
    }

    /// Copies between the cache and a client's memory: into the cache if `room` is given.
    async fn copy(
        self: Arc<Self>,
        memory: Arc<SharedMemory>,
        at: usize,
        span: Span,
        room: Option<Room>,
    ) -> Result<Copied> {
        let (cache, file, client) = (&self.volume.cache, &self.file, self.requester());
        let place = |offset: u64| at + (offset - span.start) as usize;
        if let Some(room) = room {
            let end = cache.write(file, &span, client, room, Supply::Shared(&memory, at)).await?;
            return Ok(Copied { end, waited_for_drive: false });
        }
        let hit = cache.read_each(file, &span, client, |offset, bytes| memory.copy_in(place(offset), bytes)).await?;
        Ok(Copied { end: span.end, waited_for_drive: !hit })
    }
}

impl Lease {
    /// Moves part of the lease to or from `memory`, which holds the first byte of `span` at `at`.
    pub async fn move_host(
        &self,
        memory: &Arc<SharedMemory>,
        at: usize,
        span: &Span,
        chunking: Chunking,
    ) -> Result<()> {
        self.has_changed_data.fetch_or(self.is_write, Relaxed);
        // Chunking is for the drives. What only has to be copied is shared out among the cores.
        let copied = match self.is_write {
            true if self.stays_in_cache() => span.clone().into(),
            true => Ranges::default(),
            false => self.handle.volume.cache.cached(&self.handle.file, span),
        };
        // The usual small transfer, for which the streams below would cost more than its I/O.
        if copied.is_empty()
            && length(span) <= chunking.block.min(CHECKSUM_SHARE)
            && self.is_aligned(at, span)
            && self.bypassable(span).covers(span)
            && !span.is_empty()
        {
            let _turn = self.handle.volume.transfers.take_turn(&self.turns).await;
            let moved = self.move_direct(memory, at, span.clone()).await;
            return memory.check(at + length(span) as usize).and(moved);
        }
        Box::pin(self.move_in_parts(memory, at, span, chunking, copied)).await
    }

    async fn move_in_parts(
        &self,
        memory: &Arc<SharedMemory>,
        at: usize,
        span: &Span,
        chunking: Chunking,
        copied: Ranges,
    ) -> Result<()> {
        let place = |part: &Span| at + (part.start - span.start) as usize;
        let shares: Vec<Span> = copied.iter().flat_map(|part| cut(&part, COPY_SHARE)).collect();
        let copies = stream::iter(shares).map(|share| self.copy_or_bypass(memory, place(&share), share));
        let chunked = async {
            if copied.covers(span) {
                return Ok(());
            }
            let _turn = self.handle.volume.transfers.take_turn(&self.turns).await;
            let (chunking, _depth) = self.within_depth_limit(chunking, span);
            let batch_size =
                if chunking.in_batches { chunking.block.saturating_mul(chunking.depth as u64) } else { u64::MAX };
            for batch in cut(span, batch_size) {
                let chunks = copied.gaps(&batch).into_iter().flat_map(move |gap| cut(&gap, chunking.block));
                let moves = stream::iter(chunks).map(|chunk| self.move_chunk(memory, place(&chunk), chunk));
                run_all(moves.buffer_unordered(chunking.depth)).await?;
            }
            Ok(())
        };
        let both = future::join(chunked, run_all(copies.buffer_unordered(COPIES_IN_FLIGHT))).await;
        memory.check(at + length(span) as usize).and(both.0).and(both.1)
    }

    /// The part of a write that finds no room in the cache goes straight to the drives, since waiting for room would
    /// mean waiting for them anyway.
    async fn copy_or_bypass(&self, memory: &Arc<SharedMemory>, at: usize, span: Span) -> Result<()> {
        let end = self.move_cached(memory, at, span.clone(), Room::StopWithout).await?;
        if end == span.end {
            return Ok(());
        }
        let _turn = self.handle.volume.transfers.take_turn(&self.turns).await;
        self.move_chunk(memory, at + (end - span.start) as usize, end..span.end).await
    }

    fn within_depth_limit(&self, wanted: Chunking, span: &Span) -> (Chunking, Option<Share>) {
        let volume = &self.handle.volume;
        let block = wanted.block.min(MOST_PIECES_A_BLOCK * volume.cache.block_size());
        let (depth, share) = volume.transfers.take_depth((wanted.depth as u64).min(length(span) / block + 2));
        (Chunking { block, depth: wanted.depth.min(depth), ..wanted }, share)
    }

    async fn move_chunk(&self, memory: &Arc<SharedMemory>, at: usize, chunk: Span) -> Result<()> {
        let direct = if self.is_aligned(at, &chunk) { self.bypassable(&chunk) } else { Ranges::default() };
        let place = |part: &Span| at + (part.start - chunk.start) as usize;
        let cached = direct.gaps(&chunk).into_iter().flat_map(|gap| cut(&gap, COPY_SHARE));
        let share = if self.handle.volume.store.set.checksum { CHECKSUM_SHARE } else { u64::MAX };
        let parts: Vec<_> = direct
            .iter()
            .flat_map(|part| cut(&part, share))
            .map(Either::Left)
            .chain(cached.map(Either::Right))
            .collect();
        let moves = stream::iter(parts).map(|part| match part {
            Either::Left(part) => Either::Left(self.move_direct(memory, place(&part), part)),
            Either::Right(part) => {
                Either::Right(self.move_cached(memory, place(&part), part, Room::WaitForIt).map_ok(drop))
            }
        });
        run_all(moves.buffer_unordered(COPIES_IN_FLIGHT)).await
    }

    fn is_aligned(&self, at: usize, span: &Span) -> bool {
        (at as u64).wrapping_sub(span.start).is_multiple_of(self.handle.volume.store.set.alignment())
    }

    /// The whole pages of `span` that can skip the cache.
    fn bypassable(&self, span: &Span) -> Ranges {
        let (cache, file) = (&self.handle.volume.cache, &self.handle.file);
        let (held, reach) = match self.is_write {
            true => (cache.pinned(file, span), span.clone()),
            false => (cache.cached(file, span), overlap(span, &(0..file.stored.data_end()))),
        };
        held.gaps(&narrow(&reach, PAGE)).into_iter().collect()
    }

    async fn move_direct(&self, memory: &Arc<SharedMemory>, at: usize, pages: Span) -> Result<()> {
        if self.is_write {
            self.begin_direct_write(&pages).await;
        }
        let moving = self.handle.clone().bypass_cache(memory.clone(), at, pages.clone(), self.is_write);
        let is_worth_a_thread = self.handle.volume.store.set.checksum && length(&self.span) > CHECKSUM_SHARE;
        let is_sound = if is_worth_a_thread { task::in_parallel(moving).await } else { moving.await };
        if is_sound? {
            self.count_direct(&pages);
            return Ok(());
        }
        // The checksum failed, but the client may have written to its memory meanwhile. Only a read into the daemon's
        // own memory can tell whether the drive is at fault.
        Box::pin(self.move_cached(memory, at, pages, Room::WaitForIt)).await.map(drop)
    }

    /// Gives how far it got.
    async fn move_cached(&self, memory: &Arc<SharedMemory>, at: usize, span: Span, room: Room) -> Result<u64> {
        let volume = &self.handle.volume;
        let copy = self.handle.clone().copy(memory.clone(), at, span.clone(), self.is_write.then_some(room));
        let copied = if length(&span) <= LARGEST_INLINE_COPY {
            copy.await?
        } else {
            if !self.is_write {
                volume.cache.start_reading(&self.handle.file, &span, self.handle.requester());
            }
            volume.transfers.copiers.run(copy).await?
        };
        if self.is_write && volume.options.flush == FlushMode::Close {
            volume.cache.start_flush(&self.handle.file, &span);
        }
        let moved = &mut *self.moved.lock();
        moved.through_cache += copied.end - span.start;
        moved.waited_for_drive |= copied.waited_for_drive;
        Ok(copied.end)
    }
}

impl FileRange for Lease {
    fn span(&self) -> &Span {
        &self.span
    }

    fn external_pages(&self, part: &Span) -> Ranges {
        if self.stays_in_cache() { Ranges::default() } else { self.bypassable(part) }
    }

    async fn begin_external(&self, pages: &Span) -> Result<Vec<Segment>> {
        let segments = self.handle.file.stored.segments(pages, 0).await?;
        self.handle.volume.space.note_lent_files();
        if self.is_write {
            self.begin_direct_write(pages).await;
            self.handle.file.stored.forgo_sums(pages).await?;
        }
        Ok(segments)
    }

    fn end_external(&self, pages: &Ranges, outcome: &Result<Option<GpuRoute>>) {
        if self.is_write {
            self.handle.file.stored.note_written(pages, &outcome.clone().map(drop));
        }
        if let Ok(Some(_)) = outcome {
            pages.iter().for_each(|span| self.count_direct(&span));
            let (stored, unchecked) = (&self.handle.file.stored, &self.handle.volume.store.unchecked);
            let counter = if self.is_write { &unchecked.written_bytes } else { &unchecked.read_bytes };
            counter.add(if stored.has_sums() { pages.total() } else { 0 });
        }
    }

    async fn move_staged(&self, memory: &Arc<SharedMemory>, at: usize, span: &Span) -> Result<()> {
        self.move_host(memory, at, span, Chunking::default()).await
    }
}
