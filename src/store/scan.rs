//! The pass over a whole store that follows a crash, counts used space, or adds checksums.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, AtFlags, FileType};

use super::Store;
use super::entry::Entry;
use super::epochs::LoseUnsynced;
use super::file::StoredFile;
use super::namespace::names_in;
use crate::base::error::{Context, Error, Result, if_exists};
use crate::base::text::quoted;

#[derive(Default)]
pub struct Recovery {
    pub files: u64,
    /// Files that a crash caught in a change.
    pub interrupted: u64,
    /// Stripes, sums and unlinked files that belonged to no file.
    pub orphans: u64,
    /// The expendable directories that it met. If the store is still being scanned, the caller must scan these
    /// directories.
    pub expendable: Vec<Arc<Entry>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scan {
    Always,
    IfNeeded,
}

impl Entry {
    /// Visits everything below this directory, each directory before its contents. One bad entry does
    /// not hide the rest: the failures are given at the end.
    pub fn walk(self: &Arc<Self>, visit: impl FnMut(&Arc<Self>) -> Result<()>) -> Vec<Error> {
        self.walk_into(|_| true, visit)
    }

    fn walk_into(
        self: &Arc<Self>,
        mut enters: impl FnMut(&Arc<Self>) -> bool,
        mut visit: impl FnMut(&Arc<Self>) -> Result<()>,
    ) -> Vec<Error> {
        let (mut directories, mut failures) = (vec![self.clone()], Vec::new());
        while let Some(directory) = directories.pop() {
            if !enters(&directory) {
                continue;
            }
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

    /// Call this on the root. A read-only set is counted, but not repaired.
    pub fn recover(
        self: &Arc<Self>,
        scan: Scan,
        lose_unsynced: LoseUnsynced,
        progress: impl FnMut(&Recovery),
    ) -> Result<Recovery> {
        let (store, set) = (&self.store, &self.store.set);
        let follows_power_loss = store.epochs.follows_power_loss();
        if follows_power_loss {
            tracing::warn!("the machine or a drive stopped uncleanly, so files that were not synced count as lost");
        } else if set.was_unclean {
            tracing::warn!("the last daemon stopped uncleanly or with files open, so the stores are scanned");
        }
        if set.is_durable {
            // A failure of these two steps must not keep a full or failing drive from mounting, so that files can be
            // read and deleted.
            if let Err(error) = store.record_boot_identity() {
                tracing::warn!("{}: a power loss may go unnoticed: cannot save its epochs: {error}", set.describe(0));
            }
            // Make a killed daemon's unlinks durable before their stripes are swept, or a power loss could bring the
            // names back.
            if let Err(error) = if set.was_unclean { store.sync(lose_unsynced) } else { Ok(()) } {
                tracing::warn!("cannot sync {error}");
            }
        }
        let sums_change = set.checksum != set.manifest.checksum;
        let is_needed = set.was_unclean || follows_power_loss || set.capacity.is_some() || sums_change;
        if scan == Scan::IfNeeded && !is_needed && (!set.is_durable || store.restore_stored_bytes()) {
            return Ok(Recovery::default());
        }
        store.census.begin(store.next_identity.load(Relaxed));
        let scan = if sums_change { Scan::Always } else { scan };
        let recovery = self.scan(scan, progress);
        let recovery = recovery.inspect_err(|_| store.needs_scan.store(set.was_unclean, Relaxed))?;
        if scan == Scan::IfNeeded && !recovery.expendable.is_empty() {
            return Ok(recovery);
        }
        Ok(Recovery { orphans: store.finish_scan()?, ..recovery })
    }

    fn scan(self: &Arc<Self>, scan: Scan, mut progress: impl FnMut(&Recovery)) -> Result<Recovery> {
        let (store, set) = (&self.store, &self.store.set);
        let (mut recovery, unlinked) = (Recovery::default(), store.sweep(&set.unlinked, |_| false)?);
        store.census.update(|tally| tally.orphans = unlinked);
        let adds_sums = set.checksum && !set.manifest.checksum;
        if adds_sums {
            tracing::info!("computing checksums for the files already in the store");
        }
        let mut expendable = Vec::new();
        let enters = |directory: &Arc<Self>| {
            expendable.extend(directory.expendable().map(|_| directory.clone()));
            scan == Scan::Always || directory.expendable().is_none()
        };
        let failures = self.walk_into(enters, |entry| {
            let is_interrupted = entry.record.lock().intent.is_some();
            if entry.kind == FileType::RegularFile && (is_interrupted || adds_sums) {
                let file = StoredFile::open(entry.clone())?;
                if let Some(error) = file.check_intact(&(0..file.size())).err().filter(|_| is_interrupted) {
                    tracing::error!("{}: {} was left unfinished: {error}", set.describe(0), entry.describe());
                }
                if adds_sums {
                    file.compute_all_sums()?;
                }
            }
            (recovery.files, recovery.interrupted) = store.census.update(|tally| (tally.files, tally.interrupted));
            progress(&recovery);
            Ok(())
        });
        if let Some(failure) = failures.first().filter(|_| adds_sums) {
            // A file without its sums would read as damaged.
            store.sweep(&set.sums, |_| false)?;
            let advice = "no data was changed, and the stores still mount without --checksum";
            return Err(Error::new(failure.errno, format!("cannot turn checksums on: {failure}; {advice}")));
        }
        failures.iter().for_each(|failure| store.note_scan_failure(failure));
        Ok(Recovery { expendable, ..recovery })
    }
}

impl Store {
    /// Call it once every file has been looked up, and opened if it was interrupted. Gives how many orphans it removed.
    pub fn finish_scan(&self) -> Result<u64> {
        let (set, tally) = (&self.set, self.census.end());
        let is_owned = |name: &OsStr| {
            let given_out = self.next_identity.load(Relaxed).wrapping_sub(tally.first_new_identity);
            let identity = name.to_str().and_then(|name| u64::from_str_radix(name, 16).ok());
            identity.is_some_and(|identity| {
                tally.identities.contains(&identity) || identity.wrapping_sub(tally.first_new_identity) < given_out
            })
        };
        let sweep_all = || {
            let mut orphans = tally.orphans;
            for member in set.members.iter().filter(|_| !tally.has_unknown_owners) {
                orphans += self.sweep(&member.stripes, is_owned)?;
            }
            if !tally.has_unknown_owners || !set.checksum {
                orphans += self.sweep(&set.sums, |name| set.checksum && is_owned(name))?;
            }
            if set.checksum != set.manifest.checksum {
                self.sync_filesystems()?;
                set.save_settings(set.checksum)?;
            }
            Ok::<_, Error>(orphans)
        };
        if tally.has_unknown_owners {
            tracing::warn!("some files cannot be told by their records, so stripes with no owner are kept");
        }
        let orphans = sweep_all().inspect_err(|_| _ = self.needs_scan.fetch_or(set.was_unclean, Relaxed))?;
        if set.was_unclean {
            let (files, interrupted) = (tally.files, tally.interrupted);
            tracing::info!("scanned {files} files: {interrupted} interrupted, {orphans} orphans");
        }
        if self.epochs.follows_power_loss() && set.writable && !self.needs_scan.load(Relaxed) {
            self.forget_lost_epochs()?;
        }
        Ok(orphans)
    }

    pub fn follows_power_loss(&self) -> bool {
        self.epochs.follows_power_loss()
    }

    fn sweep(&self, area: &OwnedFd, is_kept: impl Fn(&OsStr) -> bool) -> Result<u64> {
        let orphans = names_in(area, |name| !is_kept(name))?;
        for orphan in orphans.iter().filter(|_| self.set.writable) {
            if_exists(fs::unlinkat(area, orphan, AtFlags::empty()))?;
        }
        Ok(orphans.len() as u64)
    }
}
