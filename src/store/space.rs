//! How much the volume holds, and may hold.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustix::fs::{self, AtFlags, FileType};

use super::Store;
use super::entry::{Entry, allocated, data_name};
use super::manifest::{read_small_file, replace_small_file};
use crate::base::error::{Errno, Error, Result, if_exists};
use crate::base::size::{GIB, format_size};

/// Expendable files leave one part in this many of each drive free, for metadata and for other programs.
const HEADROOM_SHARE: u64 = 50;
const MOST_HEADROOM: u64 = GIB;
const FEWEST_FREE_INODES: u64 = 16;
const USED_FILE: &str = "data/used";

pub(super) struct Space {
    capacity: Option<u64>,
    /// Starts from a scan's count, or from the count saved at the last clean unmount.
    used: AtomicU64,
}

impl Space {
    pub fn new(capacity: Option<u64>) -> Self {
        Self { capacity, used: AtomicU64::new(0) }
    }

    pub fn charge(&self, bytes: u64) -> Result<()> {
        let limit = self.capacity.unwrap_or(u64::MAX);
        let fits = |used: u64| used.checked_add(bytes).filter(|&total| total <= limit || bytes == 0);
        let full = |_| Error::new(Errno::NOSPC, format!("the volume is at its capacity of {}", format_size(limit)));
        self.used.fetch_update(Relaxed, Relaxed, fits).map(drop).map_err(full)
    }

    /// Adds space that is already in use, without checking the capacity.
    pub fn count(&self, bytes: u64) {
        self.used.fetch_add(bytes, Relaxed);
    }

    pub fn release(&self, bytes: u64) {
        _ = self.used.fetch_update(Relaxed, Relaxed, |used| Some(used.saturating_sub(bytes)));
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub total: u64,
    pub used: u64,
    pub available: u64,
    pub files: u64,
    pub free_files: u64,
}

impl Store {
    /// The space that the volume's own files take, which is less than `df` shows where the drives hold other things.
    pub fn stored_bytes(&self) -> u64 {
        self.space.used.load(Relaxed)
    }

    /// Takes over the count of the last clean unmount. False if there is none.
    pub(super) fn restore_stored_bytes(&self) -> bool {
        let saved = read_small_file(&self.set.members[0].directory, USED_FILE).ok().flatten();
        saved.and_then(|text| serde_json::from_slice(&text).ok()).map(|bytes| self.space.count(bytes)).is_some()
    }

    /// Saves the count for the next mount. If saving fails, or a scan has not finished counting, the next mount counts
    /// anew.
    pub(super) fn save_stored_bytes(&self) {
        let (directory, text) = (&self.set.members[0].directory, self.stored_bytes().to_string());
        if self.is_being_scanned() || replace_small_file(directory, USED_FILE, text.as_bytes()).is_err() {
            _ = fs::unlinkat(directory, USED_FILE, AtFlags::empty());
        }
    }

    pub fn usage(&self) -> Result<Usage> {
        let mut usage = self.drive_usage()?;
        if let Some(capacity) = self.space.capacity {
            (usage.total, usage.used) = (capacity, self.space.used.load(Relaxed));
            usage.available = usage.available.min(capacity.saturating_sub(usage.used));
        }
        usage.available = usage.available.min(usage.total);
        Ok(usage)
    }

    /// How many bytes must be freed for `needed` more to fit the capacity, and the drives with headroom.
    pub fn shortfall(&self, needed: u64) -> Result<u64> {
        let used = self.space.used.load(Relaxed);
        let of_capacity = used.saturating_add(needed).saturating_sub(self.space.capacity.unwrap_or(u64::MAX));
        Ok(self.drive_shortfall(needed)?.max(of_capacity))
    }

    /// Like [`Self::shortfall`], but ignores the capacity.
    pub fn drive_shortfall(&self, needed: u64) -> Result<u64> {
        let drives = self.drive_usage()?;
        let headroom = (drives.total / HEADROOM_SHARE).min(MOST_HEADROOM * self.set.layout.stores);
        let of_drives = needed.saturating_add(headroom).saturating_sub(drives.available);
        let mut lacks_inodes = false;
        for member in &self.set.members {
            let drive = fs::fstatvfs(&member.directory)?;
            lacks_inodes |= drive.f_files > 0 && drive.f_ffree < FEWEST_FREE_INODES;
        }
        Ok(of_drives.max(lacks_inodes.into()))
    }

    fn drive_usage(&self) -> Result<Usage> {
        let members = &self.set.members;
        let mut usage = Usage { total: 0, used: 0, available: u64::MAX, files: 0, free_files: 0 };
        for (index, member) in members.iter().enumerate() {
            let drive = fs::fstatvfs(&member.directory)?;
            let sharing = members.iter().filter(|other| other.device == member.device).count() as u64;
            let share = |blocks: u64| blocks.saturating_mul(drive.f_frsize) / sharing;
            usage.total += share(drive.f_blocks);
            usage.used += share(drive.f_blocks.saturating_sub(drive.f_bfree));
            // Stripes are even, so the fullest drive decides. A filesystem that reports no size has no limit.
            if drive.f_blocks > 0 {
                usage.available = usage.available.min(share(drive.f_bavail).saturating_mul(members.len() as u64));
            }
            if index == 0 {
                (usage.files, usage.free_files) = (drive.f_files, drive.f_ffree);
            }
        }
        Ok(usage)
    }

    /// The files that have no name, and are still in use.
    pub fn unlinked_entries(&self) -> Vec<Arc<Entry>> {
        let entries: Vec<_> = self.unlinked.lock().values().cloned().collect();
        entries.iter().filter_map(Weak::upgrade).collect()
    }

    /// The number of [`Self::unlinked_entries`], and the space they hold.
    pub fn unlinked_usage(&self) -> (usize, u64) {
        let entries = self.unlinked_entries();
        (entries.len(), entries.iter().filter_map(|entry| entry.held_bytes().ok()).sum())
    }
}

impl Entry {
    fn measure(&self) -> Result<u64> {
        if self.kind != FileType::RegularFile {
            return Ok(0);
        }
        if !self.store.set.layout.is_striped() {
            return Ok(allocated(&self.status()?));
        }
        let Some(identity) = self.record.lock().identity else { return Ok(0) };
        let status_of = |area| if_exists(fs::statat(area, data_name(identity), AtFlags::SYMLINK_NOFOLLOW));
        let areas = self.store.set.stripe_areas(identity, self.lanes.load(Relaxed));
        areas.map(|area| Ok(status_of(area)?.as_ref().map_or(0, allocated))).sum()
    }

    /// If a scan is under way, counts this file in it, once.
    pub(super) fn enter_census(&self) -> Result<()> {
        let (store, mut outcome) = (&self.store, Ok(()));
        let count = || {
            let (record, size) = (self.record.lock().clone(), self.status()?.st_size);
            store.space.count(self.held_bytes()?);
            store.census.update(|tally| {
                tally.files += 1;
                tally.interrupted += u64::from(record.intent.is_some());
                tally.identities.extend(record.identity);
                tally.has_unknown_owners |= record.identity.is_none() && size > 0 && store.set.layout.is_striped();
            });
            Ok(())
        };
        if self.kind == FileType::RegularFile && store.census.is_running() {
            self.in_census.call_once(|| outcome = if store.census.claim(self.inode) { count() } else { Ok(()) });
        }
        outcome.inspect_err(|error| store.note_scan_failure(error))
    }

    /// The space charged for this file.
    pub(super) fn held_bytes(&self) -> Result<u64> {
        let mut charged = self.charged.lock();
        match *charged {
            Some(bytes) => Ok(bytes),
            None => Ok(*charged.insert(self.measure()?)),
        }
    }

    pub(super) fn charge(&self, bytes: u64) -> Result<()> {
        let held = self.held_bytes()?;
        self.store.space.charge(bytes)?;
        *self.charged.lock() = Some(held + bytes);
        Ok(())
    }

    /// Replaces the charge by what the drives really hold.
    pub(super) fn recount_charge(&self) -> Result<()> {
        let (held, measured) = (self.held_bytes()?, self.measure()?);
        self.store.space.count(measured.saturating_sub(held));
        self.store.space.release(held.saturating_sub(measured));
        *self.charged.lock() = Some(measured);
        Ok(())
    }
}
