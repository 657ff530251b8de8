//! The few bytes kept beside a file: its identity, the intent to change it, and what it has lost.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, XattrFlags};

use super::manifest::{read_small_file, replace_small_file};
use crate::base::error::{Errno, Result, if_exists};
use crate::base::ranges::{EVERYTHING, Ranges};

pub const RECORD_XATTR: &str = "user.spillfs";
const MOST_LOST_RANGES: usize = 200;
const LONGEST_RECORD: usize = 64 + 16 * MOST_LOST_RANGES;
/// With every field, and one lost range.
const FULL_RECORD: usize = 69;

const HAS_IDENTITY: u8 = 1;
const HAS_OWNER: u8 = 2;
const HAS_INTENT: u8 = 4;
/// Set in the start of a range that is no loss, since it ends before it starts. Every reader skips such a range.
const IS_EPOCH: u64 = 1 << 63;
/// The same for the two ranges of an expendable directory.
const IS_EXPENDABLE: u64 = 0b110 << 61;
const IS_DECLARER: u64 = 0b111 << 61;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    /// Permission, set-id and sticky bits.
    pub mode: u32,
}

impl Owner {
    pub(super) fn of(status: &fs::Stat) -> Self {
        Self { uid: status.st_uid, gid: status.st_gid, mode: status.st_mode & 0o7777 }
    }
}

/// What a crash turns a file into: `size` bytes long, and lost from `keep` on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Intent {
    pub keep: u64,
    pub size: u64,
}

/// The file was changed in `epoch`, and not synced since.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unsynced {
    pub epoch: u32,
    /// The size that was last synced, if the file has only been appended to since. Otherwise zero.
    pub synced_size: u64,
}

impl Unsynced {
    /// What a power loss in that epoch turns a file of `size` bytes into.
    pub fn after_power_loss(self, size: u64) -> Intent {
        Intent { keep: self.synced_size, size: if self.synced_size > 0 { self.synced_size } else { size.max(1) } }
    }
}

/// The setting of a directory whose files may be deleted to make room.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expendable {
    /// In bytes, and not zero.
    pub limit: Option<u64>,
    /// The user and group whose rights bound what is deleted, unless that user may delete anything.
    pub declarer: Option<(u32, u32)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// Names the file's stripes and sums.
    pub identity: Option<u64>,
    /// Set where the backing file cannot carry the true owner and mode.
    pub owner: Option<Owner>,
    pub intent: Option<Intent>,
    pub unsynced: Option<Unsynced>,
    pub lost: Ranges,
    pub expendable: Option<Expendable>,
}

impl Record {
    fn encode(&self, most_lost_ranges: usize) -> Vec<u8> {
        let mut bytes = vec![0];
        if let Some(identity) = self.identity {
            bytes[0] |= HAS_IDENTITY;
            bytes.extend(identity.to_le_bytes());
        }
        if let Some(Owner { uid, gid, mode }) = self.owner {
            bytes[0] |= HAS_OWNER;
            bytes.extend([uid, gid, mode].iter().flat_map(|field| field.to_le_bytes()));
        }
        if let Some(Intent { keep, size }) = self.intent {
            bytes[0] |= HAS_INTENT;
            bytes.extend([keep, size].iter().flat_map(|field| field.to_le_bytes()));
        }
        let epoch = self.unsynced.map(|since| IS_EPOCH | u64::from(since.epoch)..since.synced_size);
        let limit = self.expendable.map(|setting| IS_EXPENDABLE..setting.limit.unwrap_or(0));
        let declarer = self.expendable.and_then(|setting| setting.declarer);
        let declarer = declarer.map(|(uid, gid)| IS_DECLARER | u64::from(uid)..gid.into());
        for span in [epoch, limit, declarer].into_iter().flatten().chain(self.lost.coarsened(most_lost_ranges).iter()) {
            bytes.extend([span.start, span.end].iter().flat_map(|field| field.to_le_bytes()));
        }
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
            rest.split_off(..N)?.try_into().ok()
        }
        let long = |rest: &mut &[u8]| take(rest).map(u64::from_le_bytes);
        let short = |rest: &mut &[u8]| take(rest).map(u32::from_le_bytes);
        let (&flags, mut rest) = bytes.split_first().filter(|(flags, _)| **flags < HAS_INTENT << 1)?;
        let rest = &mut rest;
        let mut record = Self::default();
        if flags & HAS_IDENTITY != 0 {
            record.identity = Some(long(rest)?);
        }
        if flags & HAS_OWNER != 0 {
            record.owner = Some(Owner { uid: short(rest)?, gid: short(rest)?, mode: short(rest)? });
        }
        if flags & HAS_INTENT != 0 {
            let intent = Intent { keep: long(rest)?, size: long(rest)? };
            record.intent = Some((intent.keep <= intent.size && intent.size <= i64::MAX as u64).then_some(intent)?);
        }
        while !rest.is_empty() {
            match (long(rest)?, long(rest)?) {
                (start @ IS_DECLARER.., gid @ ..IS_EPOCH) => {
                    record.expendable.as_mut()?.declarer = Some((start as u32, gid as u32));
                }
                (IS_EXPENDABLE, limit @ ..IS_EPOCH) => {
                    record.expendable = Some(Expendable { limit: (limit > 0).then_some(limit), declarer: None });
                }
                (start @ IS_EPOCH.., synced_size @ ..IS_EPOCH) => {
                    record.unsynced = Some(Unsynced { epoch: start as u32, synced_size });
                }
                (start, end) => record.lost.insert(start..end),
            }
        }
        Some(record)
    }

    /// A record that cannot be read may have held an intent, so its file is not trusted.
    fn unreadable() -> Self {
        Self { lost: EVERYTHING.into(), ..Self::default() }
    }
}

pub enum Records {
    InXattrs,
    /// For filesystems without extended attributes: a directory of files named by inode number.
    InFiles(OwnedFd),
}

impl Records {
    pub fn load(&self, path: &Path, inode: u64) -> Result<Record> {
        let bytes = match self {
            Self::InFiles(directory) => read_small_file(directory, &inode.to_string())?,
            Self::InXattrs => {
                let mut bytes = [0; LONGEST_RECORD];
                match fs::lgetxattr(path, RECORD_XATTR, &mut bytes) {
                    Err(Errno::NODATA) => None,
                    Err(Errno::RANGE) => Some(Vec::new()),
                    len => Some(bytes[..len?].to_vec()),
                }
            }
        };
        Ok(bytes.map_or_else(Record::default, |bytes| Record::decode(&bytes).unwrap_or_else(Record::unreadable)))
    }

    pub fn save(&self, file: &OwnedFd, inode: u64, record: &Record) -> Result<()> {
        match (self, *record == Record::default()) {
            (Self::InXattrs, false) => {
                let save = |bytes: Vec<u8>| fs::fsetxattr(file, RECORD_XATTR, &bytes, XattrFlags::empty());
                // A short record fits inside the inode, and so needs no space.
                match save(record.encode(MOST_LOST_RANGES)).or_else(|_| save(record.encode(1))) {
                    Err(Errno::NOSPC) if !record.lost.is_empty() => {
                        let all_lost =
                            Record { identity: record.identity, owner: record.owner, ..Record::unreadable() };
                        Ok(save(all_lost.encode(1))?)
                    }
                    other => Ok(other?),
                }
            }
            (Self::InXattrs, true) => match fs::fremovexattr(file, RECORD_XATTR) {
                Err(Errno::NODATA) => Ok(()),
                other => Ok(other?),
            },
            (Self::InFiles(directory), false) => {
                replace_small_file(directory, &inode.to_string(), &record.encode(MOST_LOST_RANGES))
            }
            (Self::InFiles(_), true) => self.forget(inode),
        }
    }

    /// Runs `action` while the record takes as much room as it may ever need, so that `action` cannot take that.
    pub fn reserving_room<T>(&self, file: &OwnedFd, record: &Record, action: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Self::InFiles(_) = self {
            return action();
        }
        let mut padded = record.encode(MOST_LOST_RANGES);
        while padded.len() < FULL_RECORD {
            // An empty range, which says nothing.
            padded.extend([0; 16]);
        }
        fs::fsetxattr(file, RECORD_XATTR, &padded, XattrFlags::empty())?;
        let outcome = action();
        _ = self.save(file, 0, record);
        outcome
    }

    /// Called when an inode number is freed or taken anew.
    pub fn forget(&self, inode: u64) -> Result<()> {
        match self {
            Self::InXattrs => Ok(()),
            Self::InFiles(directory) => {
                if_exists(fs::unlinkat(directory, inode.to_string(), AtFlags::empty())).map(drop)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn survives_a_round_trip_and_notices_a_cut() {
        let record = Record {
            identity: Some(7),
            owner: Some(Owner { uid: 1, gid: 2, mode: 0o444 }),
            intent: Some(Intent { keep: 3, size: 9 }),
            unsynced: Some(Unsynced { epoch: 4, synced_size: 3 }),
            lost: Ranges::from_iter([0..1, 5..6]),
            expendable: None,
        };
        assert_eq!(record.encode(1).len(), FULL_RECORD);
        let bytes = record.encode(MOST_LOST_RANGES);
        assert_eq!(Record::decode(&bytes), Some(record));
        assert_eq!(Record::decode(&bytes[..bytes.len() - 1]), None);
    }

    #[test]
    fn an_expendable_directory_has_only_ranges_that_every_release_skips() {
        for (limit, declarer) in [(None, None), (Some(i64::MAX as u64), Some((u32::MAX, 7)))] {
            let record = Record { expendable: Some(Expendable { limit, declarer }), ..Record::default() };
            let bytes = record.encode(1);
            let fields: Vec<u64> = bytes[1..].as_chunks().0.iter().map(|field| u64::from_le_bytes(*field)).collect();
            assert!(bytes[0] == 0 && fields.chunks(2).all(|range| range[1] < range[0]));
            assert_eq!(Record::decode(&bytes), Some(record));
        }
    }
}
