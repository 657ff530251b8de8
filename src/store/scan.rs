//! The pass over a whole store that follows a crash, counts used space, or adds checksums.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, AtFlags, FileType};

use super::entry::{Entry, data_name};
use super::file::StoredFile;
use super::namespace::list_directory;
use crate::base::error::{Context, Error, Result};
use crate::base::text::quoted;

#[derive(Debug, Default)]
pub struct Recovery {
    pub files: u64,
    /// Files that a crash caught in a change.
    pub interrupted: u64,
    /// Stripes, sums and unlinked files that belonged to no file.
    pub orphans: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scan {
    Always,
    IfNeeded,
}

impl Entry {
    /// Visits everything below this directory, each directory before its contents. One bad entry does
    /// not hide the rest: the failures are given at the end.
    pub fn walk(self: &Arc<Self>, mut visit: impl FnMut(&Arc<Self>) -> Result<()>) -> Vec<Error> {
        let (mut directories, mut failures) = (vec![self.clone()], Vec::new());
        while let Some(directory) = directories.pop() {
            let listed = directory.list().context(|| directory.describe());
            for item in listed.map_err(|error| failures.push(error)).unwrap_or_default() {
                let visited = directory.lookup(&item.name).and_then(|entry| {
                    directories.extend((entry.kind == FileType::Directory).then(|| entry.clone()));
                    visit(&entry)
                });
                failures
                    .extend(visited.context(|| quoted(directory.path().unwrap_or_default().join(&item.name))).err());
            }
        }
        failures
    }

    /// Of the root. A read-only set is only counted.
    pub fn recover(self: &Arc<Self>, scan: Scan, progress: impl FnMut(&Recovery)) -> Result<Recovery> {
        let (store, set) = (&self.store, &self.store.set);
        let follows_power_loss = store.epochs.follows_power_loss();
        if follows_power_loss {
            tracing::warn!("the machine or a drive stopped uncleanly, so files that were not synced count as lost");
        } else if set.was_unclean {
            tracing::warn!("the last daemon stopped uncleanly or with files open, so the stores are scanned");
        }
        if set.is_durable {
            // Neither may keep a full or failing drive from mounting, so that files can be read and deleted.
            if let Err(error) = store.record_boot_identity() {
                tracing::warn!("{}: a power loss may go unnoticed: cannot save its epochs: {error}", set.describe(0));
            }
            // What a killed daemon removed must stay removed once its stripes are swept.
            if let Err(error) = if set.was_unclean { store.sync() } else { Ok(()) } {
                tracing::warn!("cannot sync {error}");
            }
        }
        let sums_change = set.checksum != set.manifest.checksum;
        if !(scan == Scan::Always || set.was_unclean || follows_power_loss || set.capacity.is_some() || sums_change) {
            return Ok(Recovery::default());
        }
        let recovery = self.scan(progress).inspect_err(|_| store.needs_scan.store(set.was_unclean, Relaxed))?;
        if set.was_unclean {
            let Recovery { files, interrupted, orphans } = recovery;
            tracing::info!("scanned {files} files: {interrupted} interrupted, {orphans} orphans");
        }
        if follows_power_loss && set.writable && !store.needs_scan.load(Relaxed) {
            store.forget_lost_epochs()?;
        }
        Ok(recovery)
    }

    fn scan(self: &Arc<Self>, mut progress: impl FnMut(&Recovery)) -> Result<Recovery> {
        let set = &self.store.set;
        let mut recovery = Recovery::default();
        let sums_change = set.checksum != set.manifest.checksum;
        recovery.orphans += self.sweep(&set.unlinked, &HashSet::new())?;
        if sums_change && set.checksum {
            tracing::info!("computing checksums for the files already in the store");
        }
        let (mut owned, mut linked) = (HashSet::new(), HashSet::new());
        let mut every_owner_is_known = true;
        let failures = self.walk(|entry| {
            if entry.kind != FileType::RegularFile {
                return Ok(());
            }
            let status = entry.status()?;
            if status.st_nlink > 1 && !linked.insert(status.st_ino) {
                return Ok(());
            }
            recovery.files += 1;
            self.store.space.count(entry.held_bytes()?);
            let record = entry.record.lock().clone();
            recovery.interrupted += u64::from(record.intent.is_some());
            every_owner_is_known &= record.identity.is_some() || status.st_size == 0 || !set.layout.is_striped();
            if record.intent.is_some() || (sums_change && set.checksum) {
                let file = StoredFile::open(entry.clone())?;
                if let Some(error) = file.check_intact(&(0..file.size())).err().filter(|_| record.intent.is_some()) {
                    tracing::error!("{}: {} was left unfinished: {error}", set.describe(0), entry.describe());
                }
                if sums_change && set.checksum {
                    file.compute_all_sums()?;
                }
            }
            owned.extend(entry.record.lock().identity.map(|identity| OsString::from(data_name(identity))));
            progress(&recovery);
            Ok(())
        });
        if let Some(failure) = failures.first().filter(|_| sums_change && set.checksum) {
            // A file without its sums would read as damaged.
            self.sweep(&set.sums, &HashSet::new())?;
            let advice = "no data was changed, and the stores still mount without --checksum";
            return Err(Error::new(failure.errno, format!("cannot turn checksums on: {failure}; {advice}")));
        }
        for failure in &failures {
            tracing::error!("{failure}");
            self.store.scan_at_next_mount();
            every_owner_is_known = false;
        }
        if !every_owner_is_known {
            tracing::warn!("some files cannot be told by their records, so stripes with no owner are kept");
        }
        for member in set.members.iter().filter(|_| every_owner_is_known) {
            recovery.orphans += self.sweep(&member.stripes, &owned)?;
        }
        if !set.checksum {
            owned.clear();
        }
        if every_owner_is_known || !set.checksum {
            recovery.orphans += self.sweep(&set.sums, &owned)?;
        }
        if sums_change {
            self.store.sync_filesystems()?;
            set.save_settings(set.checksum)?;
        }
        Ok(recovery)
    }

    fn sweep(&self, area: &OwnedFd, keep: &HashSet<OsString>) -> Result<u64> {
        let mut orphans = list_directory(area)?;
        orphans.retain(|item| !keep.contains(&item.name));
        for orphan in orphans.iter().filter(|_| self.store.set.writable) {
            fs::unlinkat(area, &orphan.name, AtFlags::empty())?;
        }
        Ok(orphans.len() as u64)
    }
}
