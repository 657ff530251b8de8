//! Expendable directories, whose files are deleted to make room, and disappear when they are damaged.
//!
//! The files are counted by path. A count may be stale, so an eviction finds its file anew from the directory.

mod changes;
mod counting;
mod damage;
mod emptied;
mod eviction;
mod setting;
mod upkeep;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use serde::Serialize;

pub(super) use changes::{Change, Name};
pub(super) use emptied::in_present;
pub use setting::Limit;

use super::lifecycle::Lifecycle;
use super::nodes::Nodes;
use crate::base::error::Errno;
use crate::base::measure::Counter;
use crate::base::quota::{Quota, Share, Users};
use crate::base::text::escaped;
use crate::cache::Cache;
use crate::policy::{RelativePath, UseOrder};
use crate::store::{Entry, Expendable, Owner, Store};

const MOST_DIRECTORIES: u64 = 256;
const LONGEST_PATH: usize = 4096;

pub struct Expendables {
    store: Arc<Store>,
    cache: Arc<Cache>,
    nodes: Arc<Nodes>,
    lifecycle: Arc<Lifecycle>,
    /// By the id of the directory.
    directories: RwLock<HashMap<u64, Arc<Directory>>>,
    /// `directories` includes those that earlier mounts declared.
    are_restored: AtomicBool,
    /// This mount has evicted a file, or an earlier one may have. Which names have gone is not kept.
    may_have_evicted: AtomicBool,
    /// Held to move a directory or change a setting, and for reading while a file is evicted.
    tree: RwLock<()>,
    quota: Arc<Quota>,
    last_use: AtomicU64,
    /// Writes that wait for space, which expendable files must not take meanwhile.
    waiting_for_space: Counter,
    emptied: emptied::EmptiedDirectories,
    upkeep: upkeep::Upkeep,
}

struct Directory {
    entry: Arc<Entry>,
    setting: Mutex<Expendable>,
    files: Mutex<UseOrder>,
    /// The directory's scan has ended. Until then the oldest files are not known, and the limit evicts none.
    is_counted: AtomicBool,
    /// Files whose last use is to be put on the drive.
    unsaved: Mutex<Vec<RelativePath>>,
    counters: DirectoryCounters,
    _share: Option<Share>,
}

#[derive(Default)]
struct DirectoryCounters {
    hits: Counter,
    evictions: Counter,
    evicted_bytes: Counter,
    damaged_files: Counter,
}

#[derive(Serialize)]
pub struct DirectoryStats {
    pub path: String,
    pub limit_bytes: Option<u64>,
    pub used_bytes: u64,
    pub files: u64,
    scanning: bool,
    hits: u64,
    evictions: u64,
    evicted_bytes: u64,
    damaged_files: u64,
}

/// Where a name lies below an expendable directory.
#[derive(Clone)]
struct Place {
    directory: Arc<Directory>,
    path: RelativePath,
}

impl PartialEq for Place {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.directory, &other.directory) && self.path == other.path
    }
}

/// Whether whoever made the setting could delete any file from a directory.
fn may_empty(setting: Expendable, Owner { uid, gid, mode }: Owner) -> bool {
    const STICKY: u32 = 0o1000;
    match setting.declarer {
        None => true,
        Some((user, _)) if user == uid => true,
        // The declarer's supplementary groups are not known. So unless the recorded group is the directory's, both
        // "group" and "other" must allow the deletion.
        Some((_, group)) => {
            let needed = if group == gid { 0o030 } else { 0o033 };
            mode & (STICKY | needed) == needed
        }
    }
}

fn nanoseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos().try_into().unwrap_or(u64::MAX))
}

impl Directory {
    fn limit(&self) -> u64 {
        self.setting.lock().limit.unwrap_or(u64::MAX)
    }

    fn stats(&self) -> DirectoryStats {
        let path = self.entry.path().filter(|path| !path.as_os_str().is_empty()).map_or(".".into(), escaped);
        let (limit_bytes, counters) = (self.setting.lock().limit, &self.counters);
        let files = self.files.lock();
        DirectoryStats {
            path,
            limit_bytes,
            used_bytes: files.bytes(),
            files: files.files(),
            scanning: !self.is_counted.load(SeqCst),
            hits: counters.hits.get(),
            evictions: counters.evictions.get(),
            evicted_bytes: counters.evicted_bytes.get(),
            damaged_files: counters.damaged_files.get(),
        }
    }
}

impl Expendables {
    pub(super) fn new(
        users: Users,
        store: Arc<Store>,
        cache: Arc<Cache>,
        nodes: Arc<Nodes>,
        lifecycle: Arc<Lifecycle>,
    ) -> Self {
        Self {
            store,
            cache,
            nodes,
            lifecycle,
            directories: RwLock::default(),
            are_restored: AtomicBool::new(false),
            may_have_evicted: AtomicBool::new(false),
            tree: RwLock::default(),
            quota: Quota::new(MOST_DIRECTORIES, users, "directories may be expendable", Errno::NOBUFS),
            last_use: AtomicU64::new(0),
            waiting_for_space: Counter::default(),
            emptied: Default::default(),
            upkeep: Default::default(),
        }
    }

    fn all(&self) -> Vec<Arc<Directory>> {
        self.directories.read().values().cloned().collect()
    }

    fn get(&self, entry: &Entry) -> Option<Arc<Directory>> {
        self.directories.read().get(&entry.id).cloned()
    }

    pub(super) fn are_in_use(&self) -> bool {
        !self.directories.read().is_empty()
    }

    /// No eviction is under way while this lasts.
    pub(super) fn hold_tree(&self) -> RwLockWriteGuard<'_, ()> {
        self.tree.write()
    }

    /// The time in nanoseconds, strictly increasing from call to call.
    fn now(&self) -> u64 {
        let now = nanoseconds(SystemTime::now());
        let next = |last: u64| now.max(last.saturating_add(1));
        next(self.last_use.fetch_update(SeqCst, SeqCst, |last| Some(next(last))).unwrap_or(0))
    }

    /// Where the name lies below the nearest expendable directory, if that directory's setting covers every directory
    /// on the way.
    fn place_in(&self, parent: &Arc<Entry>, name: &OsStr) -> Option<Place> {
        if !self.are_in_use() {
            return None;
        }
        let (mut here, mut names, mut passed) = (parent.clone(), vec![name.as_bytes().to_vec()], Vec::new());
        let directory = loop {
            passed.push(here.clone());
            if let Some(directory) = self.get(&here) {
                break directory;
            }
            let name;
            (here, name) = here.name()?;
            names.push(name.into_encoded_bytes());
        };
        names.reverse();
        let (path, setting) = (names.join(&b'/'), *directory.setting.lock());
        let is_covered = setting.declarer.is_none() || passed.iter().all(|entry| may_empty(setting, entry.owner()));
        (is_covered && path.len() < LONGEST_PATH).then(|| Place { directory, path: path.into() })
    }

    fn place_of(&self, entry: &Entry) -> Option<Place> {
        let (parent, name) = self.are_in_use().then(|| entry.name())??;
        self.place_in(&parent, &name)
    }

    /// Whether it lies below an expendable directory whose setting reaches it.
    pub(super) fn covers(&self, entry: &Entry) -> bool {
        self.place_of(entry).is_some()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.all().iter().fold(0, |sum, directory| sum.saturating_add(directory.files.lock().bytes()))
    }

    pub fn stats(&self) -> Vec<DirectoryStats> {
        let mut stats: Vec<_> = self.all().iter().map(|directory| directory.stats()).collect();
        stats.sort_by(|a, b| a.path.cmp(&b.path));
        stats
    }
}
