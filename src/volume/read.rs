//! Reads through the cache.

use std::io::IoSlice;

use super::Handle;
use super::foresight::Route;
use crate::base::error::Result;
use crate::base::ranges::{Span, cut, overlap, widen};
use crate::policy::Outlook;

/// Where the bytes of a read go.
#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    Client,
    PageCache,
}

impl Handle {
    /// Hands the bytes, fewer at the end of the file, to `take`, unless it fails.
    pub async fn read(&self, wanted: Span, destination: Destination, take: impl FnOnce(&[IoSlice])) -> Result<()> {
        if destination == Destination::PageCache {
            self.kernel_pages.add(&wanted);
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
}
