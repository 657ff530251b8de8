//! What the stores keep of expendable directories: the setting in each one's record, and a list of where they are.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use super::Store;
use super::entry::Entry;
use super::manifest::{read_small_file, replace_small_file};
use super::member::{DATA, open_directory};
use super::record::Expendable;
use crate::base::error::Result;

const LIST: &str = "expendable";

impl Entry {
    pub fn expendable(&self) -> Option<Expendable> {
        self.record.lock().expendable
    }

    /// Durable when it returns: a setting that came back after it was lifted would delete files.
    pub fn set_expendable(&self, setting: Option<Expendable>) -> Result<()> {
        self.update_record(|record| record.expendable = setting)?;
        if self.store.set.is_durable { self.store.engine.backend().sync_now(&*self.descriptor()?) } else { Ok(()) }
    }

    /// Call this on an expendable directory. Files that are looked up below it afterwards get single-use ids.
    pub fn begin_evictions(&self) {
        self.store.has_expendable.store(true, Relaxed);
    }

    /// Whether it, or a directory above it, is expendable.
    pub(super) fn holds_expendable_files(&self) -> bool {
        let above = std::iter::successors(self.parent(), |entry| entry.parent());
        self.expendable().is_some() || above.into_iter().any(|entry| entry.expendable().is_some())
    }
}

pub(super) fn read_list(store: &OwnedFd) -> Result<BTreeSet<PathBuf>> {
    let list = read_small_file(open_directory(store, DATA)?, LIST)?.unwrap_or_default();
    let paths = list.split_inclusive(|&byte| byte == 0).filter_map(|path| path.strip_suffix(&[0]));
    Ok(paths.map(|path| OsStr::from_bytes(path).into()).collect())
}

impl Store {
    /// The directories that were expendable at the last clean unmount. Their records, and not this list, are
    /// authoritative.
    pub fn listed_expendable(&self) -> Result<BTreeSet<PathBuf>> {
        read_list(&self.set.members[0].directory)
    }

    pub fn list_expendable(&self, paths: &BTreeSet<PathBuf>) -> Result<()> {
        if !self.set.is_durable || self.listed_expendable()? == *paths {
            return Ok(());
        }
        let list: Vec<u8> = paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), &[0]].concat()).collect();
        replace_small_file(open_directory(&self.set.members[0].directory, DATA)?, LIST, &list)?;
        // `read_small_file` cuts off a very long list. The next mount must then find the directories by a scan.
        (self.listed_expendable()? != *paths).then(|| self.scan_at_next_mount());
        Ok(())
    }
}
