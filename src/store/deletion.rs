//! Deleting the stripes and sums of a file that has lost its last name.
//!
//! Stripes are deleted in the background, because the caller holds a directory's lock and their drives may be stuck.
//! Until the removal of the name is durable, a power loss brings the name back. So if the file would then be trusted,
//! its data is deleted only after its directory has been synced.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::fs::{self, AtFlags};

use super::Store;
use super::entry::{Entry, data_name};
use super::record::Record;
use crate::base::error::{Errno, Result, if_exists};
use crate::base::task;

struct Deletion {
    identity: u64,
    lanes: u64,
    /// The directory that must be synced first.
    last_directory: Option<Arc<Entry>>,
}

#[derive(Default)]
struct Queue {
    waiting: Vec<Deletion>,
    has_thread: bool,
    /// How many deletions have ever been queued, and how many of them have finished.
    queued: usize,
    finished: usize,
}

#[derive(Default)]
pub(super) struct Deletions {
    queue: Mutex<Queue>,
    has_finished: Condvar,
}

impl Store {
    pub(super) fn delete_data(
        self: &Arc<Self>,
        record: &Record,
        lanes: u64,
        last_directory: Option<Arc<Entry>>,
    ) -> Result<()> {
        let Some(identity) = record.identity else { return Ok(()) };
        let is_all_in_head = lanes == 0 && record.sums.is_some();
        let is_needed_after_power_loss =
            self.set.is_durable && !is_all_in_head && !self.epochs.distrusts_whole(record.unsynced);
        let deletion =
            Deletion { identity, lanes, last_directory: last_directory.filter(|_| is_needed_after_power_loss) };
        if lanes == 0 && deletion.last_directory.is_none() {
            return self.unlink_data(&deletion);
        }
        let queue = &mut *self.deletions.queue.lock();
        queue.waiting.push(deletion);
        queue.queued += 1;
        if !std::mem::replace(&mut queue.has_thread, true) {
            let store = self.clone();
            task::in_background(move || store.keep_deleting());
        }
        Ok(())
    }

    fn keep_deleting(&self) {
        let mut queue = self.deletions.queue.lock();
        while !queue.waiting.is_empty() {
            let waiting = std::mem::take(&mut queue.waiting);
            queue.finished += MutexGuard::unlocked(&mut queue, move || {
                self.delete_all(&waiting);
                waiting.len()
            });
            self.deletions.has_finished.notify_all();
        }
        queue.has_thread = false;
    }

    /// Returns once the space of every file deleted so far is free, or after `longest`.
    pub fn await_deletions(&self, longest: Duration) {
        let mut queue = self.deletions.queue.lock();
        let so_far = queue.queued;
        self.deletions.has_finished.wait_while_for(&mut queue, |queue| queue.finished < so_far, longest);
    }

    fn delete_all(&self, waiting: &[Deletion]) {
        let directories = waiting.iter().filter_map(|deletion| deletion.last_directory.as_ref());
        let directories: HashMap<u64, &Arc<Entry>> = directories.map(|entry| (entry.id, entry)).collect();
        let unlink_all = |()| waiting.iter().map(|deletion| self.unlink_data(deletion)).fold(Ok(()), Result::and);
        if let Err(error) = self.sync_directories(directories.into_values()).and_then(unlink_all) {
            tracing::warn!("cannot free the space of {} deleted files before the next mount: {error}", waiting.len());
            self.scan_at_next_mount();
        }
    }

    fn sync_directories<'a>(&self, directories: impl Iterator<Item = &'a Arc<Entry>>) -> Result<()> {
        for directory in directories {
            match directory.descriptor() {
                // The directory has been removed too, so only a sync of its filesystem can make the removal durable.
                Err(error) if error.errno == Errno::STALE => return self.sync_filesystems(),
                descriptor => self.engine.backend().sync_now(&*descriptor?)?,
            }
        }
        Ok(())
    }

    fn unlink_data(&self, &Deletion { identity, lanes, .. }: &Deletion) -> Result<()> {
        let mut areas = self.set.stripe_areas(identity, lanes).chain(self.set.checksum.then_some(&self.set.sums));
        areas.try_for_each(|area| if_exists(fs::unlinkat(area, data_name(identity), AtFlags::empty())).map(drop))
    }
}
