//! Deleting the stripes and sums of a file that has lost its last name.
//!
//! Until the removal of that name is durable, a power loss brings the name back. So the data of a file
//! that would then be trusted goes only after its directory has been synced, in the background and in groups.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::fs::{self, AtFlags};

use super::Store;
use super::entry::{Entry, data_name};
use super::record::Record;
use crate::base::error::{Errno, Result, if_exists};
use crate::base::task;

#[derive(Default)]
pub(super) struct Deletions {
    /// The identity and number of lanes of each file, and the directory that it was last in.
    waiting: Mutex<Vec<(u64, u64, Arc<Entry>)>>,
    running: Mutex<()>,
}

impl Store {
    pub(super) fn delete_data(
        self: &Arc<Self>,
        record: &Record,
        lanes: u64,
        last_directory: Option<Arc<Entry>>,
    ) -> Result<()> {
        let Some(identity) = record.identity else { return Ok(()) };
        let never_synced = |epoch, synced_size| epoch == self.epochs.current() && synced_size == 0;
        let is_distrusted = record.unsynced.is_some_and(|since| never_synced(since.epoch, since.synced_size));
        let Some(directory) = last_directory.filter(|_| self.set.is_durable && !is_distrusted) else {
            return self.unlink_data(identity, lanes);
        };
        let mut waiting = self.deletions.waiting.lock();
        waiting.push((identity, lanes, directory));
        if waiting.len() == 1 {
            let store = self.clone();
            task::in_background(move || store.finish_deletions());
        }
        Ok(())
    }

    /// Returns once the space of every file deleted so far is free.
    pub fn finish_deletions(&self) {
        let _running = self.deletions.running.lock();
        let waiting = std::mem::take(&mut *self.deletions.waiting.lock());
        let directories: HashMap<u64, &Arc<Entry>> = waiting.iter().map(|(.., entry)| (entry.id, entry)).collect();
        let deleted = self
            .sync_directories(directories.into_values())
            .and_then(|()| waiting.iter().try_for_each(|&(identity, lanes, _)| self.unlink_data(identity, lanes)));
        if let Err(error) = deleted {
            tracing::warn!("cannot free the space of {} deleted files before the next mount: {error}", waiting.len());
            self.needs_scan.store(true, Relaxed);
        }
    }

    fn sync_directories<'a>(&self, directories: impl Iterator<Item = &'a Arc<Entry>>) -> Result<()> {
        let backend = self.engine.backend();
        for directory in directories {
            match directory.descriptor() {
                // It has been removed too.
                Err(error) if error.errno == Errno::STALE => return backend.sync_filesystem(&self.set.files),
                descriptor => backend.sync_now(&*descriptor?)?,
            }
        }
        Ok(())
    }

    fn unlink_data(&self, identity: u64, lanes: u64) -> Result<()> {
        let mut areas = self.set.stripe_areas(identity, lanes).chain(self.set.checksum.then_some(&self.set.sums));
        areas.try_for_each(|area| if_exists(fs::unlinkat(area, data_name(identity), AtFlags::empty())).map(drop))
    }
}
