//! How much the volume holds, and may hold.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustix::fs::{self, AtFlags, FileType, Stat};

use super::Store;
use super::entry::{Entry, data_name};
use crate::base::error::{Errno, Error, Result, if_exists};
use crate::base::ranges::round_up;
use crate::base::size::format_size;
use crate::engine::PAGE;

pub(super) struct Space {
    capacity: Option<u64>,
    /// Exact only with a capacity, which makes the mount count what is there.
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

    /// For space that is taken already.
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
    pub fn usage(&self) -> Result<Usage> {
        let members = &self.set.members;
        let mut usage = Usage { total: 0, used: 0, available: u64::MAX, files: 0, free_files: 0 };
        for (index, member) in members.iter().enumerate() {
            let drive = fs::fstatvfs(&member.directory)?;
            let sharing = members.iter().filter(|other| other.device == member.device).count() as u64;
            let share = |blocks: u64| blocks.saturating_mul(drive.f_frsize) / sharing;
            usage.total += share(drive.f_blocks);
            usage.used += share(drive.f_blocks.saturating_sub(drive.f_bfree));
            // Stripes are even, so the fullest drive decides. One that reports no size has no limit.
            if drive.f_blocks > 0 {
                usage.available = usage.available.min(share(drive.f_bavail).saturating_mul(members.len() as u64));
            }
            if index == 0 {
                (usage.files, usage.free_files) = (drive.f_files, drive.f_ffree);
            }
        }
        if let Some(capacity) = self.space.capacity {
            (usage.total, usage.used) = (capacity, self.space.used.load(Relaxed));
            usage.available = usage.available.min(capacity.saturating_sub(usage.used));
        }
        usage.available = usage.available.min(usage.total);
        Ok(usage)
    }

    /// The files that have no name, and are still in use.
    pub fn unlinked_entries(&self) -> Vec<Arc<Entry>> {
        let entries: Vec<_> = self.unlinked.lock().values().cloned().collect();
        entries.iter().filter_map(Weak::upgrade).collect()
    }

    /// How many those are, and the space they hold.
    pub fn unlinked_usage(&self) -> (usize, u64) {
        let entries = self.unlinked_entries();
        (entries.len(), entries.iter().filter_map(|entry| entry.held_bytes().ok()).sum())
    }
}

/// The data a backing file holds, less the filesystem's own index blocks.
fn allocated(status: &Stat) -> u64 {
    let (blocks, whole) = (status.st_blocks as u64 * 512, round_up(status.st_size as u64, PAGE));
    let index_allowance = whole / 256 + PAGE;
    if blocks <= whole + index_allowance { blocks.min(whole) } else { blocks }
}

impl Entry {
    fn measure(&self) -> Result<u64> {
        if self.kind != FileType::RegularFile {
            return Ok(0);
        }
        if !self.store.set.layout.is_striped() {
            return Ok(allocated(&self.status()?));
        }
        let Some(name) = self.record.lock().identity.map(data_name) else { return Ok(0) };
        let lanes = self.store.set.members.iter();
        let lanes = lanes.map(|member| if_exists(fs::statat(&member.stripes, &name, AtFlags::SYMLINK_NOFOLLOW)));
        lanes.map(|status| Ok(status?.as_ref().map_or(0, allocated))).sum()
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
