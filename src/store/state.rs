//! `data/state`, which exists from mount to clean unmount and says who has the store.
//!
//! A shared filesystem can be mounted so that no lock reaches other machines. So on such a filesystem the holder also
//! rewrites the file every second, and a process that finds the file watches it for changes before concluding that the
//! holder crashed.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::manifest::read_small_file;
use crate::base::error::{Errno, Error, Result, if_exists};
use crate::base::process::{boot_id, host_name, is_running, pid_namespace_of, start_thread};
use crate::base::text::quoted;

const STATE_FILE: &str = "data/state";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A holder whose heartbeat has stopped for this long is dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    pid: u32,
    /// The boot id and the pid namespace, in which `pid` has its meaning.
    pid_scope: Option<String>,
    host: Option<String>,
    /// What the store is used for, as a phrase.
    purpose: String,
    pub closing: bool,
    heartbeat: u64,
}

fn pid_scope() -> Option<String> {
    Some(format!("{} {}", boot_id()?.trim(), pid_namespace_of("self")?))
}

impl Holder {
    pub fn read(store: &OwnedFd) -> Option<Self> {
        serde_json::from_slice(&read_small_file(store, STATE_FILE).ok()??).ok()
    }

    /// Rewrites the file in place, at a fixed length, so that it works on a full drive.
    fn write(&self, store: &OwnedFd, creation: OFlags) -> Result<()> {
        let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC | creation;
        let file = File::from(fs::openat(store, STATE_FILE, flags, Mode::from(0o600))?);
        let text = serde_json::to_string(self).map_err(std::io::Error::from)?;
        // Even empty, the file does its main job: it tells the next mount to scan.
        _ = file.write_all_at(format!("{text:1023}\n").as_bytes(), 0);
        Ok(file.sync_all()?)
    }

    fn is(&self, other: &Self) -> bool {
        (self.pid, &self.pid_scope, &self.host) == (other.pid, &other.pid_scope, &other.host)
    }

    /// False for a process in another container or on another machine, which cannot be seen from here.
    pub fn is_known_to_be_dead(&self) -> bool {
        (self.pid_scope.is_none() || self.pid_scope == pid_scope()) && !is_running(self.pid)
    }

    pub fn describe(&self) -> String {
        let elsewhere = self.host.as_ref().filter(|host| **host != host_name());
        format!("process {}{}", self.pid, elsewhere.map_or(String::new(), |host| format!(" on host {}", quoted(host))))
    }

    pub fn refusal(holder: Option<Self>) -> Error {
        let user = holder.map_or("another process".into(), |it| format!("{}, {}", it.describe(), it.purpose));
        Error::new(Errno::BUSY, format!("it is in use by {user}"))
    }
}

pub fn has_state(store: &OwnedFd) -> Result<bool> {
    Ok(if_exists(fs::statat(store, STATE_FILE, AtFlags::SYMLINK_NOFOLLOW))?.is_some())
}

/// For a store on a shared filesystem.
pub fn refuse_if_heartbeat(store: &OwnedFd) -> Result<()> {
    let (started, mut first) = (Instant::now(), Holder::read(store));
    if !has_state(store)? || first.as_ref().is_some_and(Holder::is_known_to_be_dead) {
        return Ok(());
    }
    tracing::info!("the store is on a shared filesystem, so its last daemon is given {LONGEST_SILENCE:?} to show life");
    while started.elapsed() < LONGEST_SILENCE && has_state(store)? {
        std::thread::sleep(HEARTBEAT_INTERVAL / 10);
        match Holder::read(store) {
            Some(now) if first.as_ref().is_some_and(|first| *first != now) => return Err(Holder::refusal(Some(now))),
            now => first = first.or(now),
        }
    }
    Ok(())
}

/// This process's state files in all the stores of a set.
pub struct StateFiles {
    stores: Vec<OwnedFd>,
    /// `None` once they have been removed.
    holder: Mutex<Option<Holder>>,
    /// The previous holder did not remove its state files.
    pub were_there: bool,
}

impl StateFiles {
    pub fn create(stores: Vec<OwnedFd>, purpose: &str, is_shared: bool) -> Result<Arc<Self>> {
        let (pid, host, purpose) = (std::process::id(), Some(host_name()), purpose.into());
        let holder = Holder { pid, pid_scope: pid_scope(), host, purpose, ..Holder::default() };
        let were_there = match holder.write(&stores[0], OFlags::CREATE | OFlags::EXCL) {
            Err(error) if error.errno == Errno::EXIST => true,
            other => other.map(|()| false)?,
        };
        if were_there && is_shared {
            refuse_if_heartbeat(&stores[0])?;
        }
        stores.iter().skip(usize::from(!were_there)).try_for_each(|store| holder.write(store, OFlags::CREATE))?;
        let files = Arc::new(Self { stores, holder: Mutex::new(Some(holder)), were_there });
        if is_shared {
            if were_there {
                // Of several daemons that take over from a dead holder at the same time, the last to write wins.
                std::thread::sleep(HEARTBEAT_INTERVAL);
                files.beat()?;
            }
            let files = Arc::downgrade(&files);
            start_thread(move || keep_beating(&files))?;
        }
        Ok(files)
    }

    /// Fails only if another process has taken the store.
    fn beat(&self) -> Result<()> {
        let Some(holder) = &mut *self.holder.lock() else { return Ok(()) };
        if let Some(other) = Holder::read(&self.stores[0]).filter(|found| !found.is(holder)) {
            return Err(Holder::refusal(Some(other)));
        }
        holder.heartbeat += 1;
        _ = holder.write(&self.stores[0], OFlags::empty());
        Ok(())
    }

    /// Tells other processes that the set is being closed, so that they wait for its lock.
    pub fn announce_closing(&self) -> Result<()> {
        let Some(holder) = &mut *self.holder.lock() else { return Ok(()) };
        holder.closing = true;
        self.stores.iter().try_for_each(|store| holder.write(store, OFlags::CREATE))
    }

    /// The first store's file goes last, since that is the one that a mount looks at.
    pub fn remove(&self) -> Result<()> {
        *self.holder.lock() = None;
        let remove = |store| if_exists(fs::unlinkat(store, STATE_FILE, AtFlags::empty())).map(drop);
        self.stores.iter().rev().try_for_each(remove)
    }
}

fn keep_beating(files: &Weak<StateFiles>) {
    while let Some(outcome) = files.upgrade().map(|files| files.beat()) {
        if let Err(error) = outcome {
            tracing::error!("this daemon was taken for dead, and stops so as not to harm its store: {error}");
            std::process::exit(1);
        }
        std::thread::sleep(HEARTBEAT_INTERVAL);
    }
}
