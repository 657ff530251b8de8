//! Making a directory expendable, lifting that, and keeping both across mounts.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use rustix::fs::FileType;
use rustix::thread::CapabilitySet;

use super::Directory;
use super::Expendables;
use crate::base::credentials::Credentials;
use crate::base::error::{Errno, Error, Result, if_exists};
use crate::base::quota::Share;
use crate::base::size::{format_size, parse_size};
use crate::base::text::quoted;
use crate::store::{Entry, Expendable};

/// Runs a change to a record, and again once space has been made if the drive was full.
type WithRoom<'a> = &'a dyn Fn(&dyn Fn() -> Result<()>) -> Result<()>;

const SMALLEST_LIMIT: u64 = 64 << 10;

/// What a directory's limit is to be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    /// Keeps the limit of a directory that is already expendable. A new one gets no limit.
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
        // A tiny limit is most likely a size whose unit was forgotten, and would empty the directory.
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

impl Expendables {
    /// Gives the directory whose limit now holds for `entry`. [`Self::until_settled`] waits until it is within that
    /// limit.
    pub(in crate::volume) fn declare(
        self: &Arc<Self>,
        caller: &Credentials,
        entry: &Arc<Entry>,
        limit: Limit,
        with_room: WithRoom,
    ) -> Result<Arc<Entry>> {
        let declarer = permit_setting(caller, entry)?;
        // A setting of its own would take the directory out of the limit of a directory above it.
        if limit == Limit::Unchanged
            && entry.expendable().is_none()
            && let Some(place) = self.place_in(entry, "".as_ref())
        {
            return Ok(place.directory.entry.clone());
        }
        let limit = match limit {
            Limit::Unchanged => entry.expendable().and_then(|setting| setting.limit),
            Limit::None => None,
            Limit::Bytes(bytes) => Some(bytes),
        };
        let setting = Expendable { limit, declarer };
        let is_new = self.get(entry).is_none();
        let share = is_new.then(|| self.quota.take(caller.caller.uid, 1)).transpose()?;
        self.change_setting(entry, Some(setting), share, with_room).map(|()| entry.clone())
    }

    pub(in crate::volume) fn lift(
        self: &Arc<Self>,
        caller: &Credentials,
        entry: &Arc<Entry>,
        with_room: WithRoom,
    ) -> Result<()> {
        permit_setting(caller, entry)?;
        if entry.expendable().is_none() {
            let above = self.covers(entry).then_some(" itself, though a directory above it is");
            return Err(Error::invalid(format!("it is not expendable{}", above.unwrap_or_default())));
        }
        self.change_setting(entry, None, None, with_room)
    }

    fn change_setting(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        setting: Option<Expendable>,
        share: Option<Share>,
        with_room: WithRoom,
    ) -> Result<()> {
        let before = entry.expendable();
        let save = || {
            let _no_eviction = self.hold_tree();
            let saved = entry.set_expendable(setting);
            // Follow the record, even if that could not be synced.
            match (entry.expendable(), self.get(entry)) {
                (Some(setting), Some(directory)) => *directory.setting.lock() = setting,
                (None, _) => _ = self.directories.write().remove(&entry.id),
                (Some(_), None) => {}
            }
            saved
        };
        let saved = with_room(&save);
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
            self.place_of(entry).inspect(|place| place.uncount_below());
            self.scan_later([entry.clone()]);
        }
        self.wake_upkeep();
        saved
    }

    /// Starts to treat a directory as its record says. True if it was not active yet, and so must be scanned.
    pub(super) fn activate(&self, entry: &Arc<Entry>, share: Option<Share>) -> bool {
        let _no_change = self.tree.read();
        let Some(setting) = entry.expendable().filter(|_| self.get(entry).is_none()) else { return false };
        // Only a new declaration comes with a share. Any other setting was made by an earlier mount.
        self.may_have_evicted.fetch_or(share.is_none(), SeqCst);
        let user = setting.declarer.map_or(0, |(uid, _)| uid);
        let directory = Directory {
            entry: entry.clone(),
            setting: Mutex::new(setting),
            files: Mutex::default(),
            is_counted: AtomicBool::new(false),
            unsaved: Mutex::default(),
            counters: Default::default(),
            _share: share.or_else(|| self.quota.take(user, 1).ok()),
        };
        entry.begin_evictions();
        self.directories.write().entry(entry.id).or_insert(directory.into());
        true
    }

    /// Queues a scan of a directory that has moved, or has lost its own setting, if an expendable one covers it.
    pub(super) fn count_below(self: &Arc<Self>, directory: &Arc<Entry>) {
        if self.get(directory).is_none() && self.covers(directory) {
            self.scan_later([directory.clone()]);
        }
    }

    /// At mount: activates the directories that the scan `met`, and those that the last unmount listed.
    pub(in crate::volume) fn restore(self: &Arc<Self>, root: &Arc<Entry>, mut met: Vec<Arc<Entry>>) -> Result<()> {
        for path in self.store.listed_expendable()? {
            match if_exists(root.at_path(&path)) {
                Ok(entry) => met.extend(entry),
                Err(error) => self.store.note_scan_failure(&error.while_doing(quoted(path))),
            }
        }
        met.retain(|entry| self.activate(entry, None));
        if !met.is_empty() {
            self.scan_later(met);
        }
        self.are_restored.store(true, SeqCst);
        Ok(())
    }

    /// Every directory that a client reaches passes through here, so a setting in a record is always activated before
    /// the directory is used.
    pub(super) fn note_directory_lookup(self: &Arc<Self>, directory: &Arc<Entry>) {
        if self.covers(directory) {
            self.emptied.note_seen(directory);
        }
        if directory.expendable().is_some() && self.get(directory).is_none() && self.activate(directory, None) {
            self.scan_later([directory.clone()]);
        }
    }

    /// Saves the list of expendable directories. Call it after the last change. A mount that follows a crash finds the
    /// directories without the list.
    pub(in crate::volume) fn close(&self) {
        self.stop_upkeep();
        if !self.are_restored.load(SeqCst) {
            // This mount failed before it had found the directories, so the next one must scan if this one had to.
            return if self.store.set.was_unclean {
                self.store.scan_at_next_mount()
            };
        }
        let directories = self.all();
        let paths: BTreeSet<PathBuf> = directories.iter().filter_map(|directory| directory.entry.path()).collect();
        if self.store.list_expendable(&paths).is_err() {
            self.store.scan_at_next_mount();
        }
    }
}
