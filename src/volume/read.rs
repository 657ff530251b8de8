//! Reads through the cache.

use std::io::IoSlice;

use super::Handle;
use super::access::{Direction, Origin};
use crate::base::error::Result;
use crate::base::ranges::{Span, cut, overlap, widen};
use crate::cache::Prefetch;

/// Where the bytes of a read go.
#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    Client,
    PageCache,
}

impl Handle {
    /// Hands the bytes, fewer at the end of the file, to `take`, unless it fails.
    pub async fn read(&self, wanted: Span, destination: Destination, take: impl FnOnce(&[IoSlice])) -> Result<()> {
        if destination == Destination::PageCache && self.kernel_pages.add_read(&wanted) {
            self.volume.nodes.mapped_files.note_use(self.file.id, self.kernel_pages.bytes());
            self.volume.sizer.share_out_now();
        }
        let _claim = self.file.ranges.shared(wanted.clone()).await;
        if destination == Destination::PageCache {
            self.kernel_pages.note_current(&wanted);
        }
        let span = overlap(&wanted, &(0..self.size()));
        if span.is_empty() {
            take(&[]);
            return Ok(());
        }
        self.file.stored.check_readable(&span)?;
        let mut guard = self.begin_access(&span, self.size(), Direction::Read, Origin::Mount);
        self.read_ahead(&span, guard.expected_end().unwrap_or(u64::MAX).min(self.size()));
        guard.access.hit = self.volume.cache.read(&self.file, &span, self.requester(), take).await?;
        Ok(())
    }

    fn read_ahead(&self, read: &Span, end: u64) {
        let cache = &self.volume.cache;
        let mut read_ahead = self.read_ahead.lock();
        let ahead = overlap(&read_ahead.observe(read, self.volume.prefetcher.read_ahead()), &(0..end));
        let how = Prefetch { requester: self.requester(), distance: None };
        let blocks = cut(&ahead, cache.block_size()).map(|piece| widen(&piece, cache.block_size()));
        for block in blocks {
            if cache.prefetch(&self.file, block.start / cache.block_size(), how).is_err() {
                return;
            }
            read_ahead.fetched_to(block.end);
        }
    }
}
