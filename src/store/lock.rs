//! One daemon to a store, and a wait for one that is on its way out.

use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustix::fs::{self, FlockOperation, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::manifest::read_small_file;
use crate::base::error::{Errno, Error, Result};
use crate::base::process::is_running;

/// Exists from mount to clean unmount.
pub const STATE_FILE: &str = "data/state";
/// A daemon learns of `umount` a moment after `umount` returns.
const GRACE: Duration = Duration::from_secs(2);
/// How long the kernel may take to finish a killed daemon's I/O.
const TEARDOWN: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub struct LockHolder {
    pub pid: u32,
    /// What the store is used for, as a phrase.
    pub purpose: String,
    pub closing: bool,
}

impl LockHolder {
    pub fn read(store: &OwnedFd) -> Option<Self> {
        serde_json::from_slice(&read_small_file(store, STATE_FILE).ok()??).ok()
    }

    /// Rewrites the file in place, at a fixed length, so that it works on a full drive.
    pub fn write(&self, store: &OwnedFd) -> Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = std::fs::File::from(fs::openat(store, STATE_FILE, flags, Mode::from(0o600))?);
        let text = serde_json::to_string(self).map_err(std::io::Error::from)?;
        // Even empty, the file does its main job: it tells the next mount to scan.
        _ = file.write_all_at(format!("{text:1023}\n").as_bytes(), 0);
        Ok(file.sync_all()?)
    }
}

pub fn acquire(store: &OwnedFd) -> Result<()> {
    let mut since = Instant::now();
    let mut announced = false;
    loop {
        match fs::flock(store, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => {}
            other => return Ok(other?),
        }
        let holder = LockHolder::read(store);
        let patience = if holder.as_ref().is_some_and(|holder| !is_running(holder.pid)) { TEARDOWN } else { GRACE };
        match holder {
            Some(holder) if holder.closing && is_running(holder.pid) => {
                if !std::mem::replace(&mut announced, true) {
                    tracing::info!("waiting for process {} to finish writing", holder.pid);
                }
                since = Instant::now();
            }
            _ if since.elapsed() < patience => {}
            Some(LockHolder { pid, purpose, .. }) => {
                return Err(Error::new(Errno::BUSY, format!("it is in use by process {pid}, {purpose}")));
            }
            None => return Err(Error::new(Errno::BUSY, "it is in use by another process")),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}
