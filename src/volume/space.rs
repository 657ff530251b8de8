//! Finding space for a change that the volume or a drive has refused.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::expendable::{Change, Expendables};
use super::nodes::{Expected, Nodes};
use crate::base::error::{Errno, Result};
use crate::base::ranges::Span;
use crate::cache::{Cache, CachedFile};
use crate::gpu::DELETED_FILE_CHECK;
use crate::store::{Store, Usage};

/// A stuck drive must not hang `df`.
const LONGEST_WAIT_FOR_DF: Duration = Duration::from_secs(1);

fn is_full<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.errno == Errno::NOSPC)
}

pub struct Space {
    store: Arc<Store>,
    cache: Arc<Cache>,
    nodes: Arc<Nodes>,
    expendables: Arc<Expendables>,
    /// A GPU worker has had backing files, and so may hold the space of deleted ones for a moment.
    has_lent_files: AtomicBool,
}

impl Space {
    pub(super) fn new(
        store: Arc<Store>,
        cache: Arc<Cache>,
        nodes: Arc<Nodes>,
        expendables: Arc<Expendables>,
    ) -> Arc<Self> {
        let space = Arc::new(Self { store, cache, nodes, expendables, has_lent_files: false.into() });
        let weak = Arc::downgrade(&space);
        _ = space.store.free_space.set(Box::new(move |bytes| weak.upgrade().is_some_and(|space| space.free(bytes))));
        space
    }

    pub(super) fn note_lent_files(&self) {
        self.has_lent_files.store(true, SeqCst);
    }

    /// Tries `action` again after ENOSPC, once expendable files have made way for the bytes that it `needs`, and then
    /// once preallocations have been released and deleted files purged.
    pub(super) fn with_room<T>(&self, needs: impl Fn() -> u64, action: impl Fn() -> Result<T>) -> Result<T> {
        let mut outcome = action();
        // A round that evicts nothing may still find room that another thread has made.
        let mut idle_rounds = 0;
        while is_full(&outcome) && self.expendables.are_in_use() && idle_rounds < 2 {
            self.nodes.await_purges(Expected::Closed);
            // A deleted file stops counting against the capacity at once, but its stripes may still fill a drive.
            if self.store.drive_shortfall(needs()).is_ok_and(|bytes| bytes > 0) {
                self.store.await_deletions(Duration::MAX);
            }
            idle_rounds = if self.expendables.evict_for_space(needs(), 0) { 0 } else { idle_rounds + 1 };
            self.nodes.await_purges(Expected::OnlyDeleted);
            outcome = action();
        }
        if !is_full(&outcome) {
            return outcome;
        }
        for file in self.cache.all_files().iter() {
            _ = file.stored.release_preallocation();
        }
        self.nodes.await_purges(Expected::EvenOpen);
        self.store.await_deletions(Duration::MAX);
        if self.has_lent_files.load(SeqCst) {
            std::thread::sleep(2 * DELETED_FILE_CHECK);
        }
        action()
    }

    /// Like `with_room`, for reserving `span` of a file, which must also fit the limit of its expendable directory.
    pub(super) fn with_room_in(&self, file: &CachedFile, span: &Span, action: impl Fn() -> Result<()>) -> Result<()> {
        let stored = &file.stored;
        self.expendables.make_room_for_growth(&stored.entry, span.end)?;
        let reserved = self.with_room(|| stored.unreserved_bytes(span), action);
        reserved.inspect_err(|_| self.expendables.note(Change::Resized(&stored.entry, stored.size())))
    }

    /// For bytes that have been accepted, and that a drive has then refused. False if no file could make way.
    fn free(&self, bytes: u64) -> bool {
        let has_evicted = self.expendables.are_in_use() && self.expendables.evict_for_space(0, bytes);
        self.store.await_deletions(Duration::MAX);
        has_evicted
    }

    /// As `df` shows it: a file that has just been deleted no longer counts.
    pub fn usage(&self) -> Result<Usage> {
        self.nodes.await_purges(Expected::Closed);
        self.store.await_deletions(LONGEST_WAIT_FOR_DF);
        self.usage_now()
    }

    /// What expendable files hold is available to others.
    pub(super) fn usage_now(&self) -> Result<Usage> {
        let usage = self.store.usage()?;
        let available = usage.available.saturating_add(self.expendables.bytes().min(usage.used)).min(usage.total);
        Ok(Usage { available, ..usage })
    }
}
