//! The background work: scanning directories, trimming them, and saving the order of use.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use parking_lot::{Condvar, Mutex};
use rustix::fs::FileType;

use super::Expendables;
use super::counting::as_access_time;
use super::eviction::{Evictor, Patience};
use super::{Directory, DirectoryStats, Place};
use crate::base::allocator::release_freed_memory;
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::task;
use crate::store::Entry;

const INTERVAL: Duration = Duration::from_secs(1);
const SAVE_INTERVAL: Duration = Duration::from_secs(30);
/// A filesystem may show space as free only after its next journal commit.
const FREEING_TIME: Duration = Duration::from_secs(6);

#[derive(Default)]
pub(super) struct Upkeep {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    has_thread: bool,
    is_due: bool,
    has_stopped: bool,
    /// Directories that wait for a scan. The first is being scanned.
    unscanned: VecDeque<Arc<Entry>>,
    waiters: Vec<oneshot::Sender<()>>,
}

impl Upkeep {
    pub fn is_scanning(&self) -> bool {
        !self.state.lock().unscanned.is_empty()
    }

    pub fn has_stopped(&self) -> bool {
        self.state.lock().has_stopped
    }
}

impl Expendables {
    /// The mount's scan ends when the queue is empty, so all that it has left to do must be queued in one call.
    pub(super) fn scan_later(self: &Arc<Self>, directories: impl IntoIterator<Item = Arc<Entry>>) {
        self.upkeep.state.lock().unscanned.extend(directories);
        self.wake_upkeep();
    }

    /// Returns once the directory is counted, and as far within its limit as it can be.
    pub async fn until_settled(self: &Arc<Self>, entry: &Entry) -> Result<DirectoryStats> {
        self.await_upkeep().await?;
        Ok(self.get(entry).ok_or_else(|| Error::new(Errno::CANCELED, "it was removed or lifted meanwhile"))?.stats())
    }

    /// Returns after a round that began after the call.
    async fn await_upkeep(self: &Arc<Self>) -> Result<()> {
        let (waiter, round) = oneshot::channel();
        self.upkeep.state.lock().waiters.push(waiter);
        self.wake_upkeep();
        _ = round.await;
        self.lifecycle.check_writable()
    }

    pub(super) fn wake_upkeep(self: &Arc<Self>) {
        let (upkeep, expendables) = (&self.upkeep, self.clone());
        let state = &mut *upkeep.state.lock();
        state.is_due = true;
        upkeep.changed.notify_all();
        if !std::mem::replace(&mut state.has_thread, true) {
            task::in_background(move || expendables.keep_up());
        }
    }

    /// The volume must be closing.
    pub(super) fn stop_upkeep(&self) {
        let upkeep = &self.upkeep;
        let mut state = upkeep.state.lock();
        state.has_stopped = true;
        upkeep.changed.notify_all();
        upkeep.changed.wait_while(&mut state, |state| state.has_thread);
        drop(state);
        self.all().iter().for_each(save_uses);
        if self.store.set.is_durable {
            self.remove_all_emptied_directories();
        }
    }

    fn keep_up(self: &Arc<Self>) {
        let (upkeep, mut last_saved, mut next_look) = (&self.upkeep, Instant::now(), Instant::now());
        let is_closing = || self.lifecycle.is_closing();
        let mut state = upkeep.state.lock();
        while !is_closing() {
            let waiters = std::mem::take(&mut state.waiters);
            state.is_due = false;
            drop(state);
            task::scope(|| {
                self.scan_all();
                self.all().into_iter().for_each(|directory| self.trim(directory));
                drop(waiters);
            });
            if next_look < Instant::now() && self.bytes() > 0 && self.keep_headroom() {
                next_look = Instant::now() + FREEING_TIME;
            }
            self.remove_emptied_directories();
            if last_saved.elapsed() > SAVE_INTERVAL {
                self.all().iter().for_each(save_uses);
                last_saved = Instant::now();
            }
            state = upkeep.state.lock();
            upkeep.changed.wait_while_for(&mut state, |state| !state.is_due && !is_closing(), INTERVAL);
        }
        state.has_thread = false;
        state.waiters.clear();
        upkeep.changed.notify_all();
    }

    /// True if it evicted.
    fn keep_headroom(self: &Arc<Self>) -> bool {
        self.store.await_deletions(INTERVAL);
        self.evict_for_space(0, 0)
    }

    fn scan_all(self: &Arc<Self>) {
        let state = &self.upkeep.state;
        while let Some(top) = { state.lock().unscanned.front().cloned() } {
            let mut directories = vec![top.clone()];
            while let Some(directory) = directories.pop() {
                match self.scan(&directory, &mut directories).context(|| directory.describe()) {
                    _ if self.lifecycle.is_closing() => return,
                    Err(error) if !matches!(error.errno, Errno::NOENT | Errno::STALE) => {
                        self.store.note_scan_failure(&error)
                    }
                    _ => {}
                }
            }
            self.get(&top).inspect(|directory| directory.is_counted.store(true, SeqCst));
            state.lock().unscanned.pop_front();
            self.nodes.space_freed.notify(usize::MAX);
        }
        // A directory that is moved meanwhile is queued before its rename releases the `tree` lock.
        let has_seen_all = || (self.hold_tree(), state.lock().unscanned.is_empty()).1;
        if self.store.is_being_scanned() && has_seen_all() {
            _ = self.store.finish_scan().inspect_err(|error| tracing::warn!("cannot finish the scan: {error}"));
            release_freed_memory();
        }
    }

    /// Counts the files of one directory, and adds its subdirectories to `directories`.
    fn scan(self: &Arc<Self>, directory: &Arc<Entry>, directories: &mut Vec<Arc<Entry>>) -> Result<()> {
        let mut offset = Some(0);
        while let Some(start) = offset.filter(|_| !self.lifecycle.is_closing()) {
            let mut listed;
            (listed, offset) = directory.list_some(start)?;
            // Neighbouring inodes share a block of the drive.
            listed.sort_by_key(|item| item.id);
            for item in listed {
                match directory.lookup(&item.name).and_then(|entry| self.visit(entry, directories)) {
                    Err(error) if !matches!(error.errno, Errno::NOENT | Errno::STALE) => {
                        self.store.note_scan_failure(&error.while_doing(directory.describe()))
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn visit(self: &Arc<Self>, entry: Arc<Entry>, directories: &mut Vec<Arc<Entry>>) -> Result<()> {
        match entry.kind {
            FileType::Directory if self.activate(&entry, None) => self.scan_later([entry]),
            FileType::Directory if self.get(&entry).is_none() || self.store.is_being_scanned() => {
                directories.push(entry)
            }
            FileType::RegularFile if !self.discard_if_lost(&entry) => {
                // Opening a file finishes what a crash interrupted.
                entry.may_have_lost_data().then(|| self.cache.open(&entry)).transpose()?;
                // After a power loss an empty file is suspect: its name may have reached the drive without its record.
                let is_doubtful = self.store.is_being_scanned() && self.store.follows_power_loss();
                let is_left_empty = is_doubtful && self.is_empty_since_mount(&entry)?;
                if !(is_left_empty && self.discard_damaged(&entry)) {
                    self.count_found(&entry);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn is_empty_since_mount(&self, entry: &Entry) -> Result<bool> {
        let attributes = self.nodes.attributes(entry)?;
        let is_older = attributes.changed.elapsed().map_or(true, |age| age > self.lifecycle.started.elapsed());
        Ok(attributes.size == 0 && is_older && self.cache.find(entry.id).is_none())
    }

    fn trim(self: &Arc<Self>, directory: Arc<Directory>) {
        let (mut evictor, directories) = (Evictor::new(self, Patience::None), [directory]);
        let [directory] = &directories;
        let is_over = || directory.is_counted.load(SeqCst) && directory.limit() < directory.files.lock().bytes();
        while is_over() && evictor.evict_from(&directories).is_some() {}
    }
}

/// Saves the order of use as the files' access times, which nothing else changes on this mount.
fn save_uses(directory: &Arc<Directory>) {
    let mut unsaved = std::mem::take(&mut *directory.unsaved.lock());
    unsaved.sort_unstable();
    unsaved.dedup();
    let mut _keeps_directories_open = None;
    for path in unsaved {
        let Some(file) = directory.files.lock().get(&path) else { continue };
        if let Ok(entry) = (Place { directory: directory.clone(), path }).find() {
            _ = entry.set_times(Some(as_access_time(file)), None);
            _keeps_directories_open = Some(entry);
        }
    }
}
