//! Finding space for a change that the volume or a drive has refused.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Volume;
use crate::base::error::{Errno, Result};
use crate::base::ranges::{Span, length};
use crate::cache::CachedFile;
use crate::gpu::DELETED_FILE_CHECK;
use crate::store::Usage;

fn is_full<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.errno == Errno::NOSPC)
}

impl Volume {
    /// Tries `action` again after ENOSPC, once expendable files have made way for the bytes that it `needs`, and
    /// then once all space that is only held loosely has been freed.
    pub(super) fn with_room<T>(self: &Arc<Self>, needs: impl Fn() -> u64, action: impl Fn() -> Result<T>) -> Result<T> {
        let mut outcome = action();
        // A round that evicts nothing may still find room that another has made.
        let mut idle_rounds = 0;
        while is_full(&outcome) && self.expendables.are_in_use() && idle_rounds < 2 {
            self.await_deletions(|node| node.handles == 0);
            idle_rounds = if self.evict_for_space(needs()) { 0 } else { idle_rounds + 1 };
            self.await_deletions(|_| false);
            outcome = action();
        }
        if !is_full(&outcome) {
            return outcome;
        }
        for file in self.cache.all_files().iter() {
            _ = file.stored.release_preallocation();
        }
        self.await_deletions(|_| true);
        if self.has_lent_files.load(SeqCst) {
            std::thread::sleep(2 * DELETED_FILE_CHECK);
        }
        action()
    }

    /// The same for reserving `span` of a file, which must also fit the limit of its expendable directory.
    pub(super) fn with_room_in(
        self: &Arc<Self>,
        file: &CachedFile,
        span: &Span,
        action: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let stored = &file.stored;
        self.count_growth(&stored.entry, span.end)?;
        let reserved = self.with_room(|| length(span) - stored.occupied(span).total().min(length(span)), action);
        reserved.inspect_err(|_| self.count_size(&stored.entry, stored.size()))
    }

    /// As `df` shows it: a file that has just been deleted no longer counts.
    pub fn usage(&self) -> Result<Usage> {
        self.await_deletions(|node| node.handles == 0);
        self.usage_now()
    }

    /// What expendable files hold is available to others.
    pub(super) fn usage_now(&self) -> Result<Usage> {
        let usage = self.store.usage()?;
        let available = usage.available.saturating_add(self.expendables.bytes().min(usage.used)).min(usage.total);
        Ok(Usage { available, ..usage })
    }
}
