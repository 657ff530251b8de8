//! Where records are kept: in an extended attribute of their file, or in a directory of their own.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, XattrFlags};

use super::manifest::{read_small_file, replace_small_file};
use super::record::Record;
use super::record_v1;
use crate::base::error::{Errno, Result, if_exists};

pub const RECORD_XATTR: &str = "user.spillfs";
const MOST_RANGES: usize = 200;
const LONGEST_RECORD: usize = 8192;
/// Enough for an identity, an owner, an intent, an epoch and one lost range.
const ROOM_BESIDE_SUMS: usize = 72;

pub enum Records {
    InXattrs,
    /// For filesystems without extended attributes: a directory of files named by inode number.
    InFiles(OwnedFd),
}

fn decode(bytes: &[u8]) -> Record {
    Record::decode(bytes).or_else(|| record_v1::decode(bytes)).unwrap_or_else(Record::unreadable)
}

impl Records {
    pub fn load(&self, path: &Path, inode: u64) -> Result<Record> {
        match self {
            Self::InFiles(directory) => {
                Ok(read_small_file(directory, &inode.to_string())?.as_deref().map(decode).unwrap_or_default())
            }
            Self::InXattrs => {
                let mut bytes = [0; LONGEST_RECORD];
                match fs::lgetxattr(path, RECORD_XATTR, &mut bytes) {
                    Err(Errno::NODATA) => Ok(Record::default()),
                    Err(Errno::RANGE) => Ok(Record::unreadable()),
                    len => Ok(decode(&bytes[..len?])),
                }
            }
        }
    }

    pub fn save(&self, file: &OwnedFd, inode: u64, record: &Record) -> Result<()> {
        match (self, *record == Record::default()) {
            (Self::InXattrs, false) => {
                let save = |bytes: Vec<u8>| fs::fsetxattr(file, RECORD_XATTR, &bytes, XattrFlags::empty());
                // A short record fits inside the inode, and so needs no space.
                match save(record.encode(MOST_RANGES)).or_else(|_| save(record.encode(1))) {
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
                replace_small_file(directory, &inode.to_string(), &record.encode(MOST_RANGES))
            }
            (Self::InFiles(_), true) => self.forget(inode),
        }
    }

    /// Pads the record to the size that it may come to need while `action` runs, so that the attribute which `action`
    /// sets cannot take that room.
    pub fn reserving_room<T>(&self, file: &OwnedFd, record: &Record, action: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Self::InFiles(_) = self {
            return action();
        }
        let mut padded = record.encode(MOST_RANGES);
        padded.resize(
            padded.len().max(ROOM_BESIDE_SUMS + record.sums.as_ref().map_or(0, |sums| size_of_val(&sums[..]))),
            0,
        );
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
