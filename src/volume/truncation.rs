//! Changing a file's size.

use std::sync::Arc;

use super::commits::Commits;
use super::expendable::{Change, Expendables};
use super::lifecycle::Lifecycle;
use super::space::Space;
use crate::base::error::{Errno, Result};
use crate::base::ranges::{EVERYTHING, Span, round_up};
use crate::base::task;
use crate::cache::{Cache, CachedFile, Room, Supply};
use crate::engine::{PAGE, Requester};
use crate::store::Writer;

/// Leaves room to round any offset up to a block.
const LARGEST_FILE: u64 = 1 << 62;

pub(super) fn checked_span(offset: u64, len: u64) -> Result<Span> {
    Ok(offset..offset.checked_add(len).filter(|&end| end <= LARGEST_FILE).ok_or(Errno::FBIG)?)
}

pub(super) struct Truncation {
    pub lifecycle: Arc<Lifecycle>,
    pub cache: Arc<Cache>,
    pub commits: Arc<Commits>,
    pub expendables: Arc<Expendables>,
    pub space: Arc<Space>,
}

impl Truncation {
    /// A `rewriter` opened the file with `O_TRUNC`, and is unfinished until it closes it.
    pub async fn truncate(&self, file: &Arc<CachedFile>, size: u64, rewriter: Option<Writer>) -> Result<()> {
        checked_span(size, 0)?;
        let _alone = file.ranges.exclusive(EVERYTHING).await;
        self.lifecycle.check_writable()?;
        task::leave_io_thread().await;
        let (stored, old) = (&file.stored, file.stored.size());
        let is_part_of_a_change = stored.has_intent() || rewriter.is_some();
        let prepare =
            || rewriter.map_or_else(|| stored.prepare_truncate(size), |writer| stored.prepare_rewrite(writer));
        let prepared = self.space.with_room_in(file, &(size..size), prepare);
        let steps = async {
            prepared?;
            let tail = size..round_up(size, PAGE).min(old);
            // The tail of the last page is zeroed in the cache, so that its checksum and cached copy follow. With
            // neither, the backing file's truncation zeroes it.
            if stored.entry.store.set.checksum || !self.cache.cached(file, &tail).is_empty() {
                self.zero_in_cache(file, &tail).await?;
            }
            if size < old {
                self.cache.discard(file, &(round_up(size, PAGE)..u64::MAX)).await;
                self.cache.flush(file, &tail).await;
                task::leave_io_thread().await;
            }
            self.space.with_room(|| 0, || stored.truncate(size))
        };
        let outcome = steps.await;
        task::leave_io_thread().await;
        self.expendables.note(Change::Resized(&stored.entry, stored.size()));
        if is_part_of_a_change { outcome } else { outcome.and(self.commits.end_reshaping(file)) }
    }

    /// Zeroes part of one page, unless it is a hole. An intent must be on record.
    pub async fn zero_in_cache(&self, file: &Arc<CachedFile>, span: &Span) -> Result<()> {
        if span.is_empty() || file.stored.occupied(span).is_empty() {
            return Ok(());
        }
        self.cache.write(file, span, Requester::DAEMON, Room::WaitForIt, Supply::Zeros).await.map(drop)
    }
}
