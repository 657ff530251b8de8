//! Reads and writes through the cache.

use std::io::IoSlice;

use super::Handle;
use super::foresight::Route;
use crate::base::error::{Errno, Result};
use crate::base::ranges::{Span, cut, overlap, widen};
use crate::base::task;
use crate::cache::Claim;
use crate::engine::{PAGE, copy_bulk};
use crate::policy::Outlook;

/// Leaves room to round any offset up to a block.
const LARGEST_FILE: u64 = 1 << 62;

pub(super) fn checked_span(offset: u64, len: u64) -> Result<Span> {
    Ok(offset..offset.checked_add(len).filter(|&end| end <= LARGEST_FILE).ok_or(Errno::FBIG)?)
}

/// A write that has its place in the file's queue.
pub struct QueuedWrite {
    span: Span,
    claim: Claim,
}

impl QueuedWrite {
    /// Whether another operation, perhaps a slow transfer, has the range.
    pub fn must_wait(&self) -> bool {
        !self.claim.is_granted()
    }
}

impl Handle {
    /// Hands the bytes, fewer at the end of the file, to `take`, unless it fails.
    pub async fn read(&self, offset: u64, len: u64, take: impl FnOnce(&[IoSlice])) -> Result<()> {
        let wanted = offset..offset.saturating_add(len);
        let _claim = self.file.ranges.shared(wanted.clone()).await;
        let span = overlap(&wanted, &(0..self.size()));
        if span.is_empty() {
            take(&[]);
            return Ok(());
        }
        self.file.stored.check_intact(&span)?;
        let mut watch = self.watch(&span, self.size(), false, Route::Mount);
        if !watch.foresees() {
            self.read_ahead(&span);
        }
        watch.hit = self.volume.cache.read(&self.file, &span, take).await?;
        Ok(())
    }

    fn read_ahead(&self, read: &Span) {
        let cache = &self.volume.cache;
        let mut streams = self.streams.lock();
        let ahead = overlap(&streams.observe(read, self.volume.foresight.read_ahead), &(0..self.size()));
        let blocks = cut(&ahead, cache.block_size()).map(|piece| widen(&piece, cache.block_size()));
        for block in blocks {
            if !cache.prefetch(&self.file, block.start / cache.block_size(), Outlook::Unknown).is_on() {
                return;
            }
            streams.fetched_to(block.end);
        }
    }

    pub fn queue_write(&self, offset: u64, len: u64) -> Result<QueuedWrite> {
        let span = checked_span(offset, len)?;
        Ok(QueuedWrite { claim: self.file.ranges.claim_for_write(widen(&span, PAGE)), span })
    }

    /// `data` has the length that was queued. Where nothing can refuse the write any more, `acknowledge`
    /// is called before the copy, so that a blocking client prepares its next write meanwhile.
    pub async fn write(
        &self,
        QueuedWrite { span, claim }: QueuedWrite,
        data: &[u8],
        acknowledge: impl FnOnce(),
    ) -> Result<()> {
        if span.is_empty() {
            return Ok(());
        }
        let (stored, pages, size_before) = (&self.file.stored, widen(&span, PAGE), self.size());
        let must_read = [pages.start..span.start, span.end..pages.end].iter().any(|edge| stored.may_hold_data(edge));
        // An open that follows the acknowledgement must find a loss healed.
        let is_early = !must_read && stored.lost().is_empty() && claim.follows_only_writes();
        let _claim = if is_early {
            self.prepare_write(&span, true).await?;
            stored.foresee_write(&span);
            acknowledge();
            claim.granted().await
        } else {
            let claim = claim.granted().await;
            self.prepare_write(&span, true).await?;
            claim
        };
        let _watch = self.watch(&span, size_before, true, Route::Mount);
        let supply = |offset: u64, into: &mut [u8]| {
            let len = into.len();
            copy_bulk(into, &data[(offset - span.start) as usize..][..len]);
        };
        let written = self.volume.cache.write(&self.file, &span, supply).await;
        written.inspect_err(|error| stored.lose(&if is_early { span.clone() } else { 0..0 }.into(), error))
    }

    pub(super) async fn prepare_write(&self, span: &Span, more_may_follow: bool) -> Result<()> {
        self.volume.check_writable()?;
        task::leave_io_thread().await;
        self.volume.with_room(|| self.file.stored.prepare_write(span, more_may_follow))
    }
}
