//! Writing into the cache, and from there to the drive.

use std::sync::Arc;
use std::time::Instant;

use super::block::Key;
use super::reclaim::Purpose;
use super::state::CacheState;
use super::{Cache, CachedFile};
use crate::base::error::Result;
use crate::base::ranges::{Ranges, Span, cut, widen};
use crate::base::task;
use crate::engine::PAGE;

impl Cache {
    /// Has `supply` fill `span` a piece at a time. The store must have prepared the write.
    pub async fn write(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        span: &Span,
        mut supply: impl FnMut(u64, &mut [u8]),
    ) -> Result<()> {
        for piece in cut(span, self.block_size()) {
            self.write_piece(file, &piece, |bytes| supply(piece.start, bytes)).await?;
        }
        Ok(())
    }

    async fn write_piece(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        piece: &Span,
        supply: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        let (index, size) = (piece.start / self.block_size(), file.stored.size());
        // A file that is growing past its first block will likely fill this one.
        let shape = self.size_for(
            index,
            if piece.end >= size && file.stored.data_end() < size.max(piece.end) && index > 0 {
                u64::MAX
            } else {
                size.max(piece.end)
            },
        );
        let mut stalled = None;
        let taking = self.wait_until(|state, waker| {
            let taken = self.try_take(state, file, shape, Purpose::Demand, Some(waker));
            stalled = stalled.or_else(|| taken.is_none().then(Instant::now));
            taken
        });
        let mut taken = taking.await;
        self.stats.write_stall_ns.add(stalled.map_or(0, |since| since.elapsed().as_nanos() as u64));
        let pages = widen(piece, PAGE);
        let edges = [pages.start..piece.start, piece.end..pages.end];
        let mut failure = None;
        taken.carry_over();
        for edge in &edges {
            if !taken.valid.covers(edge) && file.stored.may_hold_data(edge) {
                let result;
                (taken, result) = self.fill(file, taken, &Ranges::from(widen(edge, PAGE))).await;
                // A page that proved damaged is now recorded as lost, and can be written over.
                failure = failure.or(result.err().filter(|_| file.stored.may_hold_data(edge)));
            }
        }
        if let Some(error) = failure {
            self.put_back(&mut self.state.lock(), taken, 0..0);
            return Err(error);
        }
        for edge in &edges {
            if !taken.valid.covers(edge) {
                taken.bytes_mut(edge).fill(0);
            }
        }
        supply(taken.bytes_mut(piece));
        taken.valid.insert(pages.clone());
        file.stored.accept_write(piece);
        let (key, state) = (taken.key, &mut *self.state.lock());
        self.stats.prefetch_wasted_bytes.add(state.unread.remove(key));
        self.put_back(state, taken, pages);
        if self.writes_behind && piece.end.is_multiple_of(self.block_size()) {
            self.start_write_back(state, key);
        }
        Ok(())
    }

    /// Does nothing to a block that is clean, taken or being written.
    pub(super) fn start_write_back(self: &Arc<Self>, state: &mut CacheState, key: Key) {
        let Some(file) = state.files.get(&key.0).map(|resident| resident.file.clone()) else { return };
        let Some(block) = state.block_mut(key).filter(|block| !block.writing && !block.dirty.is_empty()) else {
            return;
        };
        let Some(buffer) = block.buffer.clone() else { return };
        let (cache, pages) = (self.clone(), std::mem::take(&mut block.dirty));
        block.writing = true;
        task::spawn(async move {
            let result = file.stored.write(buffer, key.1 * cache.block_size(), &pages).await;
            let state = &mut *cache.state.lock();
            cache.stats.dirty_bytes.subtract(pages.total());
            if let Some(block) = state.block_mut(key) {
                (block.writing, block.wanted) = (false, false);
                if result.is_err() {
                    pages.iter().for_each(|span| block.valid.remove(&span));
                }
            }
            state.changed(key);
        });
    }

    /// Starts to write what is dirty in `span`, and gives the blocks that are not yet clean.
    pub fn start_flush(self: &Arc<Self>, file: &CachedFile, span: &Span) -> Vec<u64> {
        let state = &mut *self.state.lock();
        let resident = state.files.get(&file.id).into_iter();
        let unclean: Vec<u64> =
            resident.flat_map(|resident| resident.unclean.range(self.indices_of(span))).copied().collect();
        unclean.iter().for_each(|&index| self.start_write_back(state, (file.id, index)));
        unclean
    }

    /// Returns once what was dirty in `span` is on the drive or recorded as lost.
    pub async fn flush(self: &Arc<Self>, file: &CachedFile, span: &Span) {
        // Last first: they finish roughly in order, so this waits once rather than for each.
        for index in self.start_flush(file, span).into_iter().rev() {
            self.wait_until(|state, waker| {
                self.start_write_back(state, (file.id, index));
                match state.block_mut((file.id, index)) {
                    Some(block) if block.is_unclean() => block.waiters.add(waker),
                    _ => Some(()),
                }
            })
            .await;
        }
    }

    pub fn is_clean(&self, id: u64) -> bool {
        self.state.lock().files.get(&id).is_none_or(|resident| resident.unclean.is_empty())
    }

    /// Waits, without writing anything, until nothing of a file is dirty.
    pub async fn until_clean(&self, id: u64) {
        self.wait_until(|state, waker| match state.files.get_mut(&id) {
            Some(resident) if !resident.unclean.is_empty() => resident.waiting_until_clean.add(waker),
            _ => Some(()),
        })
        .await;
    }
}
