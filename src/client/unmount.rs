//! Unmounting, and waiting until everything is written.

use std::path::Path;
use std::time::{Duration, Instant};

use rustix::mount::UnmountFlags;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::mountpoint::{self, IfBusy, MountState};
use super::processes::{daemon_process, other_mounts_of, users_of};
use super::{ControlClient, read_stats};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::mounts::{self, Mount};
use crate::base::process::is_running;
use crate::base::text::quoted;

/// The daemon of `spillfs run` outlives SIGTERM, which schedulers send to every process of a job.
pub const STOP_JOB_DAEMON: Signal = Signal::POWER;
/// A process that has just closed a file may hold the mount a moment longer.
const BUSY_GRACE: Duration = Duration::from_secs(1);
/// How long a container that is ending may take to let go of the mount.
const OTHER_MOUNTS_GRACE: Duration = Duration::from_secs(10);

/// With [`IfBusy::Detach`], the daemon is stopped whoever uses the mount.
pub fn unmount(mountpoint: &Path, if_busy: IfBusy) -> Result<()> {
    let mount = mounts::spillfs_at(mountpoint);
    let mount = mount.ok_or_else(|| Error::invalid(format!("{} is not a spillfs mount", quoted(mountpoint))))?;
    let outcome = match mountpoint::state(mountpoint) {
        MountState::NotMounted => Ok(()),
        MountState::Dead => mountpoint::detach(mountpoint, IfBusy::Detach),
        // Unmounting a bind of one directory must not stop the whole volume.
        MountState::Served if mount.root != Path::new("/") => detach(&mount, if_busy),
        MountState::Served => stop(&mount, if_busy),
    };
    outcome.context(|| format!("unmounting {}", quoted(mountpoint)))
}

fn stop(mount: &Mount, if_busy: IfBusy) -> Result<()> {
    // Root may unmount another user's private mount, but cannot look inside it.
    let stats = read_stats(&mount.point).unwrap_or_default();
    let daemon = daemon_process(&stats);
    // The daemon writes everything out in any case. Asking first is the only way to hear how that went.
    let flushed = match ControlClient::open(&mount.point) {
        Ok(mut client) if stats["modes"]["scratch"] != true => client.call(b"sync").map(drop),
        _ => Ok(()),
    };
    let stop_signal = if stats["job_tasks"] == Value::Null { Signal::TERM } else { STOP_JOB_DAEMON };
    let awaited_mount = match if_busy {
        IfBusy::Refuse => detach(mount, if_busy).map(|()| Some(mount))?,
        IfBusy::Detach => force(mount, daemon, stop_signal).map(|()| None)?,
    };
    match daemon {
        Some(pid) => await_exit(pid, awaited_mount, stop_signal)?,
        None if stats.is_null() => {}
        None => tracing::info!("its daemon cannot be seen from this pid namespace, and so is not waited for"),
    }
    flushed.context(|| "it is unmounted, but not everything was written")
}

fn detach(mount: &Mount, if_busy: IfBusy) -> Result<()> {
    let started = Instant::now();
    loop {
        match mountpoint::detach(&mount.point, if_busy) {
            Err(error) if error.errno != Errno::BUSY => return Err(error),
            Err(_) if started.elapsed() < BUSY_GRACE => std::thread::sleep(Duration::from_millis(50)),
            Err(_) => break,
            Ok(()) => return Ok(()),
        }
    }
    let users = users_of(mount).unwrap_or("a process that cannot be seen from here uses it".into());
    Err(Error::new(Errno::BUSY, format!("it is busy: {users}; --force cuts them off")))
}

fn force(mount: &Mount, daemon: Option<u32>, stop_signal: Signal) -> Result<()> {
    if let Some(users) = users_of(mount) {
        tracing::warn!("cutting off: {users}");
    }
    let Some(pid) = daemon.and_then(|pid| Pid::from_raw(pid as i32)) else {
        let aborted = rustix::mount::unmount(&mount.point, UnmountFlags::FORCE | UnmountFlags::DETACH);
        return aborted.context(|| "only root can force it where its daemon cannot be seen");
    };
    mountpoint::detach(&mount.point, IfBusy::Detach)?;
    match kill_process(pid, stop_signal) {
        Ok(()) | Err(Errno::SRCH) => Ok(()),
        Err(errno) => Err(errno).context(|| "cannot stop its daemon"),
    }
}

/// The daemon may itself be waiting for the last user of `mount`.
fn await_exit(pid: u32, mount: Option<&Mount>, stop_signal: Signal) -> Result<()> {
    let (started, mut has_explained) = (Instant::now(), false);
    let mut next_look = BUSY_GRACE;
    while is_running(pid) {
        if started.elapsed() > next_look {
            next_look += BUSY_GRACE;
            let holders = mount.and_then(|mount| other_mounts_of(mount.device).or_else(|| users_of(mount)));
            if let Some(holders) = holders.as_ref().filter(|_| started.elapsed() > OTHER_MOUNTS_GRACE) {
                let signal = if stop_signal == Signal::TERM { "" } else { "-PWR " };
                let fix = format!("the daemon ends when they let go, or at `kill {signal}{pid}`");
                return Err(Error::new(Errno::BUSY, format!("it is unmounted here, but {holders}; {fix}")));
            }
            if !std::mem::replace(&mut has_explained, true) {
                let why = holders.unwrap_or("it is still writing, or the mount lives on out of sight".into());
                tracing::info!("waiting for the daemon, process {pid}: {why}");
            }
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}
