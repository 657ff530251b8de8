//! Making a directory expendable, lifting that, and keeping both across mounts.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use rustix::fs::FileType;
use rustix::thread::CapabilitySet;

use super::{Directory, DirectoryStats};
use crate::base::credentials::Credentials;
use crate::base::error::{Errno, Error, Result, if_exists};
use crate::base::quota::Share;
use crate::base::size::{format_size, parse_size};
use crate::base::text::quoted;
use crate::store::{Entry, Expendable};
use crate::volume::{RootedPath, Volume};

const SMALLEST_LIMIT: u64 = 64 << 10;

/// What a directory's limit is to be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    /// None, unless it is expendable already.
    Unchanged,
    None,
    Bytes(u64),
}

impl std::str::FromStr for Limit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self::None);
        }
        // A size that has lost its unit would empty the directory.
        let bytes = Some(parse_size(text)?).filter(|&bytes| bytes >= SMALLEST_LIMIT);
        bytes.map(Self::Bytes).ok_or_else(|| "a limit is at least 64K, or \"none\"".into())
    }
}

/// The user and group whose rights will bound what is deleted, unless the caller may delete anything.
fn permit_setting(caller: &Credentials, entry: &Entry) -> Result<Option<(u32, u32)>> {
    if entry.kind != FileType::Directory {
        return Err(Errno::NOTDIR.into());
    }
    let (owner, uid, daemon) = (entry.owner(), caller.caller.uid, rustix::process::geteuid());
    let is_capable = caller.is_capable(CapabilitySet::DAC_OVERRIDE) && caller.is_capable(CapabilitySet::FOWNER);
    // The daemon's own user can delete anything in the stores.
    if is_capable || (uid == daemon.as_raw() && !daemon.is_root()) {
        return Ok(None);
    }
    if uid != owner.uid {
        return Err(Error::new(Errno::PERM, "only its owner may say whether it is expendable"));
    }
    Ok(Some((uid, if caller.is_in_group(owner.gid) == Some(true) { owner.gid } else { caller.caller.gid })))
}

impl Volume {
    /// Makes the directory if it is missing. [`Self::until_settled`] waits for the limit to hold.
    pub fn make_expendable(
        self: &Arc<Self>,
        caller: &Credentials,
        path: RootedPath,
        limit: Limit,
    ) -> Result<Arc<Entry>> {
        self.check_writable()?;
        let entry = &self.find_or_make_directory(caller, path)?;
        let declarer = permit_setting(caller, entry)?;
        // A setting of its own would take it out of the limit of a directory above it.
        if limit == Limit::Unchanged
            && entry.expendable().is_none()
            && let Some(place) = self.expendables.place_in(entry, "".as_ref())
        {
            return Ok(place.directory.entry.clone());
        }
        let limit = match limit {
            Limit::Unchanged => entry.expendable().and_then(|setting| setting.limit),
            Limit::None => None,
            Limit::Bytes(bytes) => Some(bytes),
        };
        let setting = Expendable { limit, declarer };
        let is_new = self.expendables.get(entry).is_none();
        let share = is_new.then(|| self.expendables.quota.take(caller.caller.uid, 1)).transpose()?;
        self.change_setting(entry, Some(setting), share).map(|()| entry.clone())
    }

    pub fn lift_expendable(self: &Arc<Self>, caller: &Credentials, path: RootedPath) -> Result<()> {
        self.check_writable()?;
        let entry = &self.find(caller, path, 0)?;
        permit_setting(caller, entry)?;
        if entry.expendable().is_none() {
            let above = self.expendables.hold(entry).then_some(" itself, though a directory above it is");
            return Err(Error::invalid(format!("it is not expendable{}", above.unwrap_or_default())));
        }
        self.change_setting(entry, None, None)
    }

    fn change_setting(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        setting: Option<Expendable>,
        share: Option<Share>,
    ) -> Result<()> {
        let (expendables, before) = (&self.expendables, entry.expendable());
        let save = || {
            let _no_eviction = expendables.hold_tree();
            let saved = entry.set_expendable(setting);
            // As the record has it, even if that could not be synced.
            match (entry.expendable(), expendables.get(entry)) {
                (Some(setting), Some(directory)) => *directory.setting.lock() = setting,
                (None, _) => _ = expendables.directories.write().remove(&entry.id),
                (Some(_), None) => {}
            }
            saved
        };
        let saved = self.with_room(|| 0, save);
        // What is on record counts even if that could not be synced, since the next mount may find it.
        let setting = entry.expendable();
        match setting.map(|setting| setting.limit.map_or("none".into(), format_size)) {
            _ if setting == before => {}
            Some(limit) => tracing::info!("{} is expendable, with limit={limit}", entry.describe()),
            None => tracing::info!("{} is no longer expendable", entry.describe()),
        }
        let is_new = self.activate(entry, share);
        if setting.is_none() {
            self.count_below(entry);
        } else if is_new || before.map(|before| before.declarer) != setting.map(|setting| setting.declarer) {
            expendables.place_of(entry).inspect(|place| place.uncount_below());
            self.scan_later([entry.clone()]);
        }
        self.wake_upkeep();
        saved
    }

    /// Starts to treat a directory as its record says. True if that is news, and it must be scanned.
    pub(super) fn activate(&self, entry: &Arc<Entry>, share: Option<Share>) -> bool {
        let _no_change = self.expendables.tree.read();
        let Some(setting) = entry.expendable().filter(|_| self.expendables.get(entry).is_none()) else { return false };
        let user = setting.declarer.map_or(0, |(uid, _)| uid);
        let directory = Directory {
            entry: entry.clone(),
            setting: Mutex::new(setting),
            files: Mutex::default(),
            is_counted: AtomicBool::new(false),
            unsaved: Mutex::default(),
            counters: Default::default(),
            _share: share.or_else(|| self.expendables.quota.take(user, 1).ok()),
        };
        entry.begin_evictions();
        self.expendables.directories.write().entry(entry.id).or_insert(directory.into());
        true
    }

    /// The directory has moved, or has lost its own setting.
    pub(in crate::volume) fn count_below(self: &Arc<Self>, directory: &Arc<Entry>) {
        if self.expendables.get(directory).is_none() && self.expendables.hold(directory) {
            self.scan_later([directory.clone()]);
        }
    }

    /// The mount's scan may have passed the directory that `entry` has just been moved to.
    pub(in crate::volume) fn keep_in_scan(self: &Arc<Self>, entry: &Arc<Entry>) {
        if entry.kind == FileType::Directory && self.store.is_being_scanned() {
            self.scan_later([entry.clone()]);
        }
    }

    /// A directory has been removed.
    pub(in crate::volume) fn end_expendable(&self, entry: &Entry) {
        if self.expendables.get(entry).is_some() {
            self.expendables.directories.write().remove(&entry.id);
        }
    }

    /// Once the directory is counted, and as far within its limit as it can be.
    pub async fn until_settled(self: &Arc<Self>, entry: &Entry) -> Result<DirectoryStats> {
        self.await_upkeep().await?;
        let directory = self.expendables.get(entry);
        Ok(directory.ok_or_else(|| Error::new(Errno::CANCELED, "it was removed or lifted meanwhile"))?.stats())
    }

    /// At mount: activates the directories that the scan `met`, and those that the last unmount listed.
    pub(in crate::volume) fn restore_expendables(self: &Arc<Self>, mut met: Vec<Arc<Entry>>) -> Result<()> {
        for path in self.store.listed_expendable()? {
            match if_exists(self.entry_at(&path)) {
                Ok(entry) => met.extend(entry),
                Err(error) => self.store.note_scan_failure(&error.while_doing(quoted(path))),
            }
        }
        met.retain(|entry| self.activate(entry, None));
        if !met.is_empty() {
            self.scan_later(met);
        }
        self.expendables.are_restored.store(true, SeqCst);
        Ok(())
    }

    /// No client can reach a directory without this, so a setting is never in its record and yet unseen.
    pub(in crate::volume) fn note_directory_lookup(self: &Arc<Self>, directory: &Arc<Entry>) {
        if self.expendables.hold(directory) {
            self.expendables.emptied.note_seen(directory);
        }
        if directory.expendable().is_some()
            && self.expendables.get(directory).is_none()
            && self.activate(directory, None)
        {
            self.scan_later([directory.clone()]);
        }
    }

    /// Comes after the last change. A mount that follows a crash finds the directories without the list.
    pub(in crate::volume) fn save_expendables(&self) {
        self.stop_upkeep();
        if !self.expendables.are_restored.load(SeqCst) {
            // A mount that failed knows of none, so the next one must find them as this one would have.
            return if self.store.set.was_unclean {
                self.store.scan_at_next_mount()
            };
        }
        let directories = self.expendables.all();
        let paths: BTreeSet<PathBuf> = directories.iter().filter_map(|directory| directory.entry.path()).collect();
        if self.store.list_expendable(&paths).is_err() {
            self.store.scan_at_next_mount();
        }
    }
}
