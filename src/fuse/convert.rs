//! Between fuser's types and ours.

use std::time::{Duration, SystemTime};

use fuser::{FileAttr, INodeNo, Request, TimeOrNow};
use rustix::fs::FileType;

use crate::base::error::Error;
use crate::base::process::Caller;
use crate::engine::PAGE;
use crate::store::{Attributes, Owner};

/// Every change passes through the kernel or is announced to it, so what it caches stays true.
pub const TTL: Duration = Duration::from_secs(3600);
/// Short, because an invalidation can miss an inode that the kernel is still making from a lookup's reply.
pub const FIRST_ATTRIBUTES_TTL: Duration = Duration::from_secs(1);

impl From<Error> for fuser::Errno {
    fn from(error: Error) -> Self {
        tracing::debug!("a request failed: {error}");
        Self::from_i32(error.errno.raw_os_error())
    }
}

pub fn caller(request: &Request) -> Caller {
    Caller::new(request.uid().unwrap_or(u32::MAX), request.gid().unwrap_or(u32::MAX), request.pid())
}

/// The kernel has applied the umask.
pub fn owner(owner: fuser::Owner, mode: u32) -> Owner {
    Owner { uid: owner.uid, gid: owner.gid, mode: mode & 0o7777 }
}

pub fn time(time: TimeOrNow) -> SystemTime {
    match time {
        TimeOrNow::SpecificTime(time) => time,
        TimeOrNow::Now => SystemTime::now(),
    }
}

pub fn kind(kind: FileType) -> fuser::FileType {
    match kind {
        FileType::Directory => fuser::FileType::Directory,
        FileType::Symlink => fuser::FileType::Symlink,
        FileType::Fifo => fuser::FileType::NamedPipe,
        FileType::Socket => fuser::FileType::Socket,
        FileType::CharacterDevice => fuser::FileType::CharDevice,
        FileType::BlockDevice => fuser::FileType::BlockDevice,
        FileType::RegularFile | FileType::Unknown => fuser::FileType::RegularFile,
    }
}

pub fn attributes(ours: &Attributes) -> FileAttr {
    FileAttr {
        ino: INodeNo(ours.id),
        size: ours.size,
        blocks: ours.held_bytes / 512,
        atime: ours.accessed,
        mtime: ours.modified,
        ctime: ours.changed,
        crtime: ours.changed,
        kind: kind(ours.kind),
        perm: ours.owner.mode as u16,
        nlink: ours.links as u32,
        uid: ours.owner.uid,
        gid: ours.owner.gid,
        rdev: ours.device as u32,
        // Buffered I/O libraries size their buffers by this, and each call is a round trip.
        blksize: if ours.kind == FileType::RegularFile { 128 << 10 } else { PAGE as u32 },
        flags: 0,
    }
}
