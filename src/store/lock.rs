//! The locks that allow one daemon on a store at a time. Taking them waits for a daemon that is shutting down.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::fs::{self, FlockOperation, Mode, OFlags};

use super::state::Holder;
use crate::base::error::{Errno, Result};

pub const LOCK_FILE: &str = "spillfs.lock";
/// A daemon learns of `umount` a moment after `umount` returns.
const GRACE: Duration = Duration::from_secs(2);
/// How long the kernel may take to finish a killed daemon's I/O.
const TEARDOWN: Duration = Duration::from_secs(30);

/// Keeps out this machine's other processes. It needs no space, and no right to write.
pub fn lock_directory(store: &OwnedFd) -> Result<()> {
    acquire(store, store, FlockOperation::NonBlockingLockExclusive)
}

/// Keeps out other machines: NFS and Lustre pass a lock on to their servers only if it is on a regular file. `None` if
/// there can be no such lock, and then the [heartbeat](super::state) alone keeps them out.
pub fn lock_file(store: &OwnedFd, writable: bool) -> Result<Option<OwnedFd>> {
    let (flags, operation) = match writable {
        true => (OFlags::RDWR | OFlags::CREATE, FlockOperation::NonBlockingLockExclusive),
        false => (OFlags::RDONLY, FlockOperation::NonBlockingLockShared),
    };
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = match fs::openat(store, LOCK_FILE, flags, Mode::from(0o644)) {
        Err(Errno::NOENT | Errno::NOSPC | Errno::DQUOT) => return Ok(None),
        other => other?,
    };
    match acquire(store, &file, operation) {
        Err(error) if matches!(error.errno, Errno::NOLCK | Errno::NOSYS | Errno::OPNOTSUPP) => Ok(None),
        other => other.map(|()| Some(file)),
    }
}

fn acquire(store: &OwnedFd, file: &OwnedFd, operation: FlockOperation) -> Result<()> {
    let mut since = Instant::now();
    let mut announced = false;
    loop {
        match fs::flock(file, operation) {
            Err(Errno::WOULDBLOCK) => {}
            other => return Ok(other?),
        }
        let holder = Holder::read(store);
        let is_dead = holder.as_ref().is_some_and(Holder::is_known_to_be_dead);
        match holder {
            Some(holder) if holder.closing && !is_dead => {
                if !std::mem::replace(&mut announced, true) {
                    tracing::info!("waiting for {} to finish writing", holder.describe());
                }
                since = Instant::now();
            }
            _ if since.elapsed() < if is_dead { TEARDOWN } else { GRACE } => {}
            holder => return Err(Holder::refusal(holder)),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}
