//! Making files and directories durable.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::OFlags;

use super::Store;
use super::entry::Entry;
use super::file::StoredFile;
use crate::base::error::{Errno, Result, if_exists};
use crate::base::ranges::Ranges;
use crate::base::task;

impl Store {
    /// The files come with the numbers of their stores. Returns on a thread that may block.
    async fn sync_files(&self, files: Vec<(usize, Arc<OwnedFd>)>) -> Result<()> {
        if self.set.is_scratch() {
            return Ok(());
        }
        let synced = self.engine.sync(files).await;
        task::leave_io_thread().await;
        synced.map_err(|failure| self.drive_error(failure))
    }
}

impl StoredFile {
    /// Every backing file, and the directories that its stripes and sums are in.
    fn backing_files(&self) -> Result<Vec<(usize, Arc<OwnedFd>)>> {
        let set = &self.store().set;
        let lanes = (0..set.layout.stores).filter_map(|lane| if_exists(self.lane(lane, OFlags::empty())).transpose());
        let mut files = lanes.collect::<Result<Vec<_>>>()?;
        if set.layout.is_striped() {
            files.push((0, self.entry.descriptor()?));
            files.extend(set.members.iter().map(|member| member.stripes.clone()).enumerate());
        }
        if let Some(sums) = self.sums_file(OFlags::empty())? {
            files.extend([(0, sums), (0, set.sums.clone())]);
        }
        Ok(files)
    }

    /// Makes the file durable, with every directory entry it depends on. No write may be under way.
    pub async fn sync(&self) -> Result<()> {
        let store = self.store();
        let permit = self.io_permit().await;
        task::leave_io_thread().await;
        let at_stake = self.state.lock().unsynced.clone();
        // After a failed flush the drive may have dropped anything it had not yet made durable.
        store.sync_files(self.backing_files()?).await.inspect_err(|error| self.lose(&at_stake, error))?;
        self.state.lock().unsynced = Ranges::default();
        // The record changes only after the data is synced, since it could otherwise become durable ahead of the data.
        self.record_synced()?;
        store.sync_files(vec![(0, self.entry.descriptor()?)]).await?;
        drop(permit);
        self.entry.sync_ancestors().await
    }
}

impl Entry {
    pub async fn sync_directory(&self) -> Result<()> {
        self.unsynced.store(true, Relaxed);
        self.sync_names().await?;
        self.sync_ancestors().await
    }

    async fn sync_ancestors(&self) -> Result<()> {
        let parents: Vec<_> = self.links.lock().names.iter().map(|name| name.parent.clone()).collect();
        for parent in parents {
            for directory in std::iter::successors(Some(parent), |entry| entry.parent()) {
                directory.sync_names().await?;
            }
        }
        Ok(())
    }

    fn take_unsynced(&self) -> bool {
        task::assert_may_block();
        let _no_change_under_way = self.listing.read();
        self.unsynced.swap(false, Relaxed)
    }

    async fn sync_names(&self) -> Result<()> {
        // One at a time, or a second caller would return while the first is still syncing.
        let _syncing = self.syncing.lock().await;
        task::leave_io_thread().await;
        if !self.take_unsynced() {
            return Ok(());
        }
        let directory = match self.descriptor() {
            Err(error) if error.errno == Errno::STALE => return Ok(()),
            other => other,
        };
        let synced = async { self.store.sync_files(vec![(0, directory?)]).await };
        synced.await.inspect_err(|_| self.unsynced.store(true, Relaxed))
    }
}
