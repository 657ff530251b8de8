//! Truncation, `fallocate` and holes.

use std::sync::Arc;
use std::time::Duration;

use rustix::fs::FallocateFlags;

use super::io::checked_span;
use super::{Handle, Volume};
use crate::base::error::{Errno, Result};
use crate::base::ranges::{EVERYTHING, Span, narrow, overlap, round_up};
use crate::base::task;
use crate::cache::CachedFile;
use crate::engine::PAGE;

impl Volume {
    /// Tries `action` again after ENOSPC, once all space that is only held loosely has been freed.
    pub(super) fn with_room<T>(&self, action: impl Fn() -> Result<T>) -> Result<T> {
        let is_full = |result: &Result<T>| result.as_ref().is_err_and(|error| error.errno == Errno::NOSPC);
        let result = action();
        if !is_full(&result) {
            return result;
        }
        self.cache.all_files().iter().for_each(|file| _ = file.stored.release_guess());
        // The kernel tells us of a close after it has returned, so a deleted file may be about to go.
        for _ in 0..10 {
            if self.store.unlinked_usage().0 > 0 {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        action()
    }

    /// With `for_rewrite`, the file stays marked until it is closed.
    pub(super) async fn truncate(&self, file: &Arc<CachedFile>, size: u64, for_rewrite: bool) -> Result<()> {
        checked_span(size, 0)?;
        let _alone = file.ranges.exclusive(EVERYTHING).await;
        self.check_writable()?;
        task::leave_io_thread().await;
        let (stored, old) = (&file.stored, file.stored.size());
        let stays_marked = stored.is_marked() || for_rewrite;
        if for_rewrite && old > 0 { stored.expect_rewrite() } else { stored.prepare_truncate(size) }?;
        let steps = async {
            let tail = size..round_up(size, PAGE).min(old);
            // Otherwise the drive's own truncation zeroes it.
            if self.store.set.checksum || !self.cache.cached(file.id, &tail).is_empty() {
                self.zero_in_cache(file, &tail).await?;
            }
            if size < old {
                self.cache.discard(file.id, &(round_up(size, PAGE)..u64::MAX)).await;
                self.cache.flush(file, &tail).await;
                task::leave_io_thread().await;
            }
            stored.truncate(size)
        };
        let outcome = steps.await;
        task::leave_io_thread().await;
        if stays_marked { outcome } else { stored.commit().and(outcome) }
    }

    /// Zeroes part of one page, unless it is a hole. The file is marked.
    async fn zero_in_cache(&self, file: &Arc<CachedFile>, span: &Span) -> Result<()> {
        if span.is_empty() || file.stored.occupied(span).is_empty() {
            return Ok(());
        }
        self.cache.write(file, span, |_, bytes| bytes.fill(0)).await
    }
}

impl Handle {
    pub async fn allocate(&self, offset: u64, len: u64, flags: FallocateFlags) -> Result<()> {
        let zeroing = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        if !(zeroing | FallocateFlags::KEEP_SIZE).contains(flags) {
            return Err(Errno::OPNOTSUPP.into());
        }
        let (volume, stored, span) = (&self.volume, &self.file.stored, checked_span(offset, len)?);
        let _alone = self.file.ranges.exclusive(EVERYTHING).await;
        volume.check_writable()?;
        task::leave_io_thread().await;
        let was_marked = stored.is_marked();
        let steps = async {
            if flags.intersects(zeroing) {
                self.zero(&overlap(&span, &(0..self.size()))).await?;
            }
            task::leave_io_thread().await;
            if flags.contains(FallocateFlags::PUNCH_HOLE) {
                return Ok(());
            }
            volume.with_room(|| stored.preallocate(&span, !flags.contains(FallocateFlags::KEEP_SIZE)))
        };
        let outcome = steps.await;
        task::leave_io_thread().await;
        if was_marked || !volume.cache.is_clean(self.file.id) { outcome } else { stored.commit().and(outcome) }
    }

    async fn zero(&self, span: &Span) -> Result<()> {
        let (cache, pages) = (&self.volume.cache, narrow(span, PAGE));
        let edges = [span.start..pages.start.min(span.end), pages.end.max(pages.start)..span.end];
        if !pages.is_empty() {
            // Written first, so that nothing is lost if the drive cannot punch holes.
            cache.flush(&self.file, &pages).await;
            task::leave_io_thread().await;
            let punched = self.file.stored.punch(&pages);
            cache.discard(self.file.id, &pages).await;
            punched?;
        }
        for edge in edges.iter().filter(|edge| !self.file.stored.occupied(edge).is_empty()) {
            self.prepare_write(edge, false).await?;
            self.volume.zero_in_cache(&self.file, edge).await?;
        }
        Ok(())
    }

    /// `SEEK_DATA`, or else `SEEK_HOLE`.
    pub fn seek(&self, offset: u64, to_data: bool) -> Result<u64> {
        let rest = offset..self.size();
        let data = self.file.stored.occupied(&rest).iter().next();
        match data {
            _ if rest.is_empty() => Err(Errno::NXIO.into()),
            _ if to_data => Ok(data.ok_or(Errno::NXIO)?.start),
            Some(data) if data.start == offset => Ok(data.end),
            _ => Ok(offset),
        }
    }
}
