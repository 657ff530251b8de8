//! A task's share of its job's mount: starting the daemon or joining it, and leaving.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use procfs_core::{FromRead, Locks};
use serde_json::Value;

use super::{background, scratch};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::mounts::{self, Mount};
use crate::base::process::is_running;
use crate::base::text::quoted;
use crate::client::mountpoint::{self, IfBusy, MountState};
use crate::client::{ControlClient, daemon_process, end_stuck_daemons, field, read_stats, watch_for_stuck_daemons};
use crate::control::JobIdentity;

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A process that holds the lock for this long is named in a warning.
const NOTABLE_HOLD: Duration = Duration::from_secs(10);
/// How long a mount whose job has ended may take to go.
const LONGEST_ENDING: Duration = Duration::from_secs(30);

pub struct JobMountRequest {
    pub mountpoint: PathBuf,
    /// Whether other tasks may name the same mountpoint.
    pub is_shared: bool,
    pub identity: JobIdentity,
    pub stores: Vec<PathBuf>,
    pub daemon: Command,
}

pub struct JobMount {
    /// Kept in place of a path, since the job may rename a directory above the mountpoint.
    mount: Option<Mount>,
    stores: Vec<PathBuf>,
    /// The task is a member of the job while this session is open, so it leaves however this process ends.
    pub session: ControlClient,
    daemon: Option<u32>,
}

pub enum Departure {
    OthersRemain,
    /// With the mount's final stats.
    Last(Value),
    DaemonWasGone,
}

impl JobMount {
    /// `None` if the daemon could not start, and has said why.
    pub fn enter(request: JobMountRequest) -> Result<Option<Self>> {
        let JobMountRequest { mountpoint, is_shared, identity, stores, mut daemon } = request;
        let about = || format!("mountpoint {}", quoted(&mountpoint));
        let _one_at_a_time = is_shared.then(|| lock_parent(&mountpoint));
        let session = match join_if_mounted(&mountpoint, &identity).context(about)? {
            Some(session) => session,
            None => {
                // The daemon stops when its job has no task, and this task cannot join before the mount exists. So the
                // daemon counts the open pipe on its standard input as a task.
                daemon.stdin(Stdio::piped());
                let Some(_with_its_pipe) = background::start(daemon)? else { return Ok(None) };
                join(&mountpoint, &identity).context(about)?
            }
        };
        let daemon = daemon_process(&read_stats(&mountpoint)?);
        if daemon.is_some() {
            watch_for_stuck_daemons(daemon)?;
        }
        Ok(Some(Self { mount: mounts::spillfs_at(&mountpoint), stores, session, daemon }))
    }

    /// The last to leave returns once nothing is left of the volume.
    pub fn leave(self) -> Departure {
        let Self { mount, stores, mut session, daemon } = self;
        let is_served = session.call(b"hello").is_ok();
        let present_point = || mount.as_ref().and_then(Mount::present_point);
        let stats = present_point().and_then(|point| read_stats(&point).ok()).unwrap_or_default();
        // The daemon may be gone before its answer to the last task is read.
        if session.call(b"leave").is_ok_and(|fields| field(&fields, "remaining") != Some("0")) {
            return Departure::OthersRemain;
        }
        drop(session);
        while daemon.is_some_and(is_running) {
            std::thread::sleep(POLL_INTERVAL);
        }
        end_stuck_daemons();
        if let Some(point) = present_point().filter(|point| mountpoint::state(point) == MountState::Dead) {
            _ = mountpoint::detach(&point, IfBusy::Detach);
        }
        scratch::clear_abandoned(&stores);
        if is_served { Departure::Last(stats) } else { Departure::DaemonWasGone }
    }
}

/// Lets one process at a time look for a mount and make it. The mountpoint itself cannot carry the lock, since mounting
/// puts another directory in its place.
pub fn lock_parent(mountpoint: &Path) -> Option<File> {
    _ = std::fs::create_dir_all(mountpoint.parent()?);
    let (path, directory) = mountpoint.ancestors().skip(1).find_map(|path| Some((path, File::open(path).ok()?)))?;
    let mut last_look = Some((Instant::now(), lock_holder(&directory)));
    while let Err(TryLockError::WouldBlock) = directory.try_lock() {
        if let Some((_, then)) = last_look.take_if(|(when, _)| when.elapsed() > NOTABLE_HOLD) {
            match lock_holder(&directory) {
                // A queue of tasks that moves is no reason to warn.
                now if now != then => last_look = Some((Instant::now(), now)),
                now => {
                    let holder = now.map_or("a process".into(), |pid| format!("process {pid}"));
                    tracing::warn!(
                        "waiting for {holder}, which holds a lock on {}, perhaps to mount there",
                        quoted(path)
                    );
                }
            }
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Some(directory)
}

/// By inode number alone, since /proc and `stat` differ on the device of some filesystems.
fn lock_holder(directory: &File) -> Option<i32> {
    let (inode, locks) = (directory.metadata().ok()?.ino(), Locks::from_file("/proc/locks").ok()?);
    locks.0.into_iter().find(|lock| lock.inode == inode)?.pid.filter(|&pid| pid > 0)
}

fn join_if_mounted(mountpoint: &Path, identity: &JobIdentity) -> Result<Option<ControlClient>> {
    let started = Instant::now();
    while mountpoint::state(mountpoint) == MountState::Served {
        match join(mountpoint, identity) {
            Err(Error { errno: Errno::SHUTDOWN | Errno::NOENT | Errno::NOTCONN | Errno::CONNABORTED, .. })
                if started.elapsed() < LONGEST_ENDING => {}
            joined => return joined.map(Some).context(|| "spillfs is mounted there already"),
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(None)
}

fn join(mountpoint: &Path, identity: &JobIdentity) -> Result<ControlClient> {
    let mut session = ControlClient::open(mountpoint)?;
    let fields = session.call(b"join")?;
    if let Some(other) = field(&fields, "job").filter(|&job| job != identity.id) {
        let owner = if other == "none" { "a job outside Slurm".into() } else { format!("Slurm job {other}") };
        return Err(Error::new(Errno::BUSY, format!("it belongs to {owner}; give each job its own --mountpoint")));
    }
    if field(&fields, "flags") != Some(&identity.flags) {
        tracing::warn!("another task mounted {} with other flags, and those hold", quoted(mountpoint));
    }
    Ok(session)
}
