//! Owners, modes and times.

use std::os::fd::OwnedFd;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Timespec, Timestamps, UTIME_OMIT, Uid};

use super::entry::Entry;
use super::record::Owner;
use crate::base::error::{Errno, Result};
use crate::engine::descriptor_path;

#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    pub id: u64,
    pub kind: FileType,
    pub owner: Owner,
    pub links: u64,
    pub size: u64,
    pub held_bytes: u64,
    pub device: u64,
    pub accessed: SystemTime,
    pub modified: SystemTime,
    pub changed: SystemTime,
}

fn from_parts(seconds: i64, nanoseconds: u64) -> SystemTime {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let time = if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
    time.and_then(|time| time.checked_add(Duration::from_nanos(nanoseconds))).unwrap_or(UNIX_EPOCH)
}

fn to_timespec(time: Option<SystemTime>) -> Timespec {
    const BILLION: i128 = 1_000_000_000;
    let nanoseconds = match time.map(|time| time.duration_since(UNIX_EPOCH)) {
        None => return Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        Some(Ok(after)) => after.as_nanos() as i128,
        Some(Err(before)) => -(before.duration().as_nanos() as i128),
    };
    Timespec { tv_sec: nanoseconds.div_euclid(BILLION) as i64, tv_nsec: nanoseconds.rem_euclid(BILLION) as _ }
}

/// The mode for the backing file. A daemon without root leaves out set-id bits, which its own writes would clear, and
/// adds the permissions that it needs itself.
pub(super) fn backing_mode(kind: FileType, wanted: u32) -> u32 {
    static IS_ROOT: LazyLock<bool> = LazyLock::new(|| rustix::process::geteuid().is_root());
    match kind {
        FileType::RegularFile if !*IS_ROOT => wanted & !0o6000 | 0o600,
        FileType::Directory if !*IS_ROOT => wanted & !0o2000 | 0o700,
        _ => wanted,
    }
}

impl Entry {
    pub(super) fn status(&self) -> Result<Stat> {
        let current = self.at(|directory, name, links| {
            let mut status = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
            status.st_nlink -= u8::from(links.naming.has_retained_link()) as libc::nlink_t;
            Ok(status)
        });
        match current {
            Err(error) if error.errno == Errno::STALE => self.links.lock().last_seen.as_deref().copied().ok_or(error),
            other => other,
        }
    }

    pub fn owner(&self) -> Owner {
        let in_record = self.record.lock().owner;
        in_record.unwrap_or_else(|| *self.backing_owner.lock())
    }

    /// The attributes on the drive. For an open file, `StoredFile::overlay` supplies the current size and times.
    pub fn attributes(&self) -> Result<Attributes> {
        let status = self.status()?;
        let is_file = self.kind == FileType::RegularFile;
        let intent = self.record.lock().intent;
        Ok(Attributes {
            id: self.id,
            kind: self.kind,
            owner: self.owner(),
            links: status.st_nlink as _,
            size: intent.map_or(status.st_size as u64, |intent| intent.size),
            held_bytes: if is_file { self.held_bytes().unwrap_or(0) } else { status.st_blocks as u64 * 512 },
            device: status.st_rdev,
            accessed: from_parts(status.st_atime, status.st_atime_nsec),
            modified: from_parts(status.st_mtime, status.st_mtime_nsec),
            changed: from_parts(status.st_ctime, status.st_ctime_nsec),
        })
    }

    /// Gives a new entry its owner.
    pub(super) fn set_first_owner(&self, owner: Owner) -> Result<()> {
        if self.owner() == owner && backing_mode(self.kind, owner.mode) == owner.mode {
            return Ok(());
        }
        match self.set_owner(owner) {
            // Without root, other users' links and pipes stay the daemon's: they have no record.
            Err(error) if error.errno == Errno::PERM && !self.has_record() => {
                self.set_owner(Owner { mode: owner.mode, ..self.owner() })
            }
            other => other,
        }
    }

    pub fn set_owner(&self, wanted: Owner) -> Result<()> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let inode = self.at(|directory, name, _| Ok(fs::openat(directory, name, flags, Mode::empty())?))?;
        let outcome = self.set_owner_of(&inode, wanted);
        *self.backing_owner.lock() = Owner::of(&fs::fstat(&inode)?);
        outcome
    }

    fn set_owner_of(&self, inode: &OwnedFd, wanted: Owner) -> Result<()> {
        let backing_mode = backing_mode(self.kind, wanted.mode);
        let (uid, gid) = (Uid::from_raw_unchecked(wanted.uid), Gid::from_raw_unchecked(wanted.gid));
        let is_owned = match fs::chownat(inode, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH) {
            Err(Errno::PERM | Errno::INVAL) if self.has_record() => false,
            other => other.map(|()| true)?,
        };
        let in_record = (!is_owned || backing_mode != wanted.mode).then_some(wanted);
        self.update_record(|record| record.owner = in_record)?;
        if self.kind != FileType::Symlink {
            fs::chmod(descriptor_path(inode), Mode::from(backing_mode))?;
        }
        Ok(())
    }

    pub fn set_times(&self, accessed: Option<SystemTime>, modified: Option<SystemTime>) -> Result<()> {
        let times = Timestamps { last_access: to_timespec(accessed), last_modification: to_timespec(modified) };
        self.at(|directory, name, _| Ok(fs::utimensat(directory, name, &times, AtFlags::SYMLINK_NOFOLLOW)?))
    }
}
