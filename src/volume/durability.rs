//! Recovery after a crash, and the periodic syncs that bound what a power loss or a failed sync can lose.

use std::sync::Arc;
use std::time::Instant;

use super::commits::Commits;
use super::expendable::Expendables;
use super::lifecycle::Lifecycle;
use crate::base::error::{Errno, Error, Result};
use crate::base::process::start_thread;
use crate::base::task;
use crate::cache::Cache;
use crate::store::{EPOCH_LENGTH, Entry, Recovery, Scan, Store};

pub struct Durability {
    pub(super) store: Arc<Store>,
    pub(super) root: Arc<Entry>,
    pub(super) cache: Arc<Cache>,
    pub(super) lifecycle: Arc<Lifecycle>,
    pub(super) commits: Arc<Commits>,
    pub(super) expendables: Arc<Expendables>,
}

impl Durability {
    /// Must come before any change. With `Scan::IfNeeded`, expendable directories are scanned while clients are served.
    pub fn recover(&self, scan: Scan, progress: impl FnMut(&Recovery)) -> Result<Recovery> {
        let mut recovery = self.root.recover(scan, &|| self.lose_unsynced(), progress)?;
        if self.store.set.writable {
            self.expendables.restore(&self.root, std::mem::take(&mut recovery.expendable))?;
        }
        Ok(recovery)
    }

    /// Starts the thread that ends epochs, which makes committed files durable once they are left alone.
    pub fn start_ending_epochs(self: &Arc<Self>) -> Result<()> {
        if !self.store.set.is_durable {
            return Ok(());
        }
        let (this, mut due) = (self.clone(), Instant::now());
        start_thread(move || {
            loop {
                // Keep a fixed schedule, so that a slow sync does not delay the next epochs.
                due += EPOCH_LENGTH;
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                if this.lifecycle.is_closing() {
                    return;
                }
                this.end_epoch().unwrap_or_else(|error| tracing::warn!("files may not survive a power loss: {error}"));
            }
        })
    }

    pub fn end_epoch(&self) -> Result<()> {
        self.store.end_epoch(&|| self.lose_unsynced())
    }

    /// Makes the whole volume durable.
    pub async fn sync_all(self: &Arc<Self>) -> Result<()> {
        let (flushed, this) = (self.commits.flush_all().await, self.clone());
        task::unblock(move || this.store.sync(&|| this.lose_unsynced())).await.and(flushed)
    }

    /// Records all unsynced data as lost. Call this after a sync of a store's filesystem has failed.
    pub(super) fn lose_unsynced(&self) -> Result<()> {
        let cause = Error::io("a sync of the stores failed before it was durable");
        let lose = |entry: &Arc<Entry>| match entry.first_unsynced_byte() {
            Some(start) => self.cache.open(entry)?.stored.try_to_lose(&(start..u64::MAX).into(), &cause),
            None => Ok(()),
        };
        let no_directory_moves = self.expendables.hold_tree();
        let mut failures = self.root.walk(lose);
        drop(no_directory_moves);
        // The live entries include unlinked files, and files that the walk missed because they were renamed.
        failures.extend(self.store.live_entries().iter().filter_map(|entry| lose(entry).err()));
        failures.into_iter().find(|error| !matches!(error.errno, Errno::NOENT | Errno::STALE)).map_or(Ok(()), Err)
    }
}
