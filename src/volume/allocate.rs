//! `fallocate` and holes.

use rustix::fs::FallocateFlags;

use super::Handle;
use super::truncation::checked_span;
use crate::base::error::{Errno, Result};
use crate::base::ranges::{EVERYTHING, Span, narrow, overlap};
use crate::base::task;
use crate::engine::PAGE;
use crate::store::Growth;

impl Handle {
    pub async fn allocate(&self, offset: u64, len: u64, flags: FallocateFlags) -> Result<()> {
        let zeroing = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        if !(zeroing | FallocateFlags::KEEP_SIZE).contains(flags) {
            return Err(Errno::OPNOTSUPP.into());
        }
        let (volume, stored, span) = (&self.volume, &self.file.stored, checked_span(offset, len)?);
        let _alone = self.file.ranges.exclusive(EVERYTHING).await;
        volume.lifecycle.check_writable()?;
        task::leave_io_thread().await;
        let had_intent = stored.has_intent();
        let steps = async {
            if flags.intersects(zeroing) {
                self.zero(&overlap(&span, &(0..self.size()))).await?;
            }
            task::leave_io_thread().await;
            if flags.contains(FallocateFlags::PUNCH_HOLE) {
                return Ok(());
            }
            let growth = if flags.contains(FallocateFlags::KEEP_SIZE) { Growth::KeepSize } else { Growth::Extend };
            volume.space.with_room_in(&self.file, &span, || stored.preallocate(&span, growth))
        };
        let outcome = steps.await;
        task::leave_io_thread().await;
        if had_intent { outcome } else { outcome.and(volume.commits.end_reshaping(&self.file)) }
    }

    async fn zero(&self, span: &Span) -> Result<()> {
        let (cache, pages) = (&self.volume.cache, narrow(span, PAGE));
        let edges = [span.start..pages.start.min(span.end), pages.end.max(pages.start)..span.end];
        if !span.is_empty() {
            self.file.stored.prepare_zeroing(span, self.as_overwriter())?;
        }
        if !pages.is_empty() {
            // Flush first, so that nothing is lost if the drive cannot punch holes.
            cache.flush(&self.file, &pages).await;
            task::leave_io_thread().await;
            let punched = self.file.stored.punch(&pages);
            cache.discard(&self.file, &pages).await;
            punched?;
        }
        for edge in edges.iter().filter(|edge| !self.file.stored.occupied(edge).is_empty()) {
            self.prepare_write(edge, None).await?;
            self.volume.truncation.zero_in_cache(&self.file, edge).await?;
        }
        Ok(())
    }

    /// `whence` is `SEEK_DATA` or `SEEK_HOLE`.
    pub fn seek(&self, offset: u64, whence: i32) -> Result<u64> {
        let rest = offset..self.size();
        let data = self.file.stored.first_occupied(&rest);
        match data {
            _ if rest.is_empty() => Err(Errno::NXIO.into()),
            _ if whence == libc::SEEK_DATA => Ok(data.ok_or(Errno::NXIO)?.start),
            Some(data) if data.start == offset => Ok(data.end),
            _ => Ok(offset),
        }
    }
}
