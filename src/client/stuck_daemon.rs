//! Aborting the FUSE connection of a killed daemon that cannot exit.
//!
//! A thread that invalidates pages sleeps uninterruptibly until the daemon has read or written them. If the daemon is
//! killed meanwhile, that thread keeps the connection open, and whatever touches the mount hangs.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use procfs_core::process::{StatFlags, Status};
use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, UnmountFlags, fsconfig_create, fsmount, fsopen};
use rustix::process::{Signal, geteuid};

use super::processes;
use crate::base::error::{Errno, Result};
use crate::base::mounts;
use crate::base::process::{NOTIFYING_THREAD, start_thread, stat_of, status_of};
use crate::base::text::quoted;

/// An abort tells clients of the death at once, so transfers to their memory get this long to end first.
const GRACE: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// Daemons whose connection this process could not abort, and has warned of.
static GIVEN_UP: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

/// This user's daemons only.
pub fn end_stuck_daemons() {
    processes::all().for_each(end_if_stuck);
}

/// Keeps checking in the background, for one daemon or for all, so that this process gets errors from a mount and never
/// hangs.
pub fn watch_for_stuck_daemons(only: Option<u32>) -> Result<()> {
    start_thread(move || {
        loop {
            std::thread::sleep(WATCH_INTERVAL);
            only.map_or_else(end_stuck_daemons, end_if_stuck);
        }
    })
}

/// Judged by the main thread alone, which is cheap.
fn may_be_stuck(pid: u32) -> bool {
    stat_of(pid).is_some_and(|main| {
        let is_dying = main.state == 'Z' || main.flags & StatFlags::PF_SIGNALED.bits() != 0;
        (is_dying && main.num_threads > 1) || main.comm.starts_with(NOTIFYING_THREAD)
    })
}

fn end_if_stuck(pid: u32) {
    if !may_be_stuck(pid) || GIVEN_UP.lock().contains(&pid) {
        return;
    }
    let (started, mut is_aborted) = (Instant::now(), false);
    while started.elapsed() < LONGEST_WAIT {
        let threads = live_threads(pid);
        let Some(connection) = threads.iter().find_map(awaited_connection) else { break };
        // For a core dump, as after a panic, every thread stays until all have stopped.
        let has_stopped = |thread: &Status| awaited_connection(thread).is_some() || thread.core_dumping == Some(true);
        if !is_aborted && threads.iter().all(has_stopped) && started.elapsed() > GRACE {
            is_aborted = abort(connection, pid);
            if !is_aborted {
                GIVEN_UP.lock().insert(pid);
                return;
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    // Its locks go with its last thread, which is a moment after that has taken its signal.
    while is_aborted && !live_threads(pid).is_empty() && started.elapsed() < LONGEST_WAIT {
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn live_threads(pid: u32) -> Vec<Status> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let statuses = threads.filter_map(|thread| status_of(format!("{pid}/task/{}", thread.file_name().display())));
    statuses.filter(|status| !status.state.starts_with(['Z', 'X'])).collect()
}

/// The number of the connection that a killed thread of this user's is notifying.
fn awaited_connection(thread: &Status) -> Option<u32> {
    let is_killed = thread.sigpnd >> (Signal::KILL.as_raw() - 1) & 1 == 1;
    let is_ours = [thread.ruid, thread.euid] == [geteuid().as_raw(); 2];
    thread.name.strip_prefix(NOTIFYING_THREAD)?.parse().ok().filter(|_| is_killed && is_ours)
}

/// A mount's owner may abort it where fusectl is mounted. Root mounts its own, or else forces an unmount.
fn abort(connection: u32, pid: u32) -> bool {
    let control_file = format!("/sys/fs/fuse/connections/{connection}/abort");
    let mount = mounts::all().into_iter().find(|mount| mount.is_spillfs() && mount.device == (0, connection));
    // Another mount may have taken the path.
    let point = mount.map(|mount| mount.point);
    let point = point.filter(|point| mounts::spillfs_at(point).is_some_and(|top| top.device == (0, connection)));
    let force = |point| matches!(rustix::mount::unmount(point, UnmountFlags::FORCE), Ok(()) | Err(Errno::BUSY));
    let is_aborted = std::fs::write(&control_file, "1").is_ok()
        || abort_in_private_fusectl(connection).is_ok()
        || point.as_ref().is_some_and(force);
    let daemon = point.as_ref().map_or("a daemon".into(), |point| format!("the daemon of {}", quoted(point)));
    let cause = format!("process {pid}, {daemon}, died while the kernel waited for it");
    match point {
        _ if is_aborted => tracing::info!("{cause}; its connection is now aborted"),
        Some(point) => tracing::warn!("{cause}; its mount hangs until root runs `umount -lf {}`", quoted(point)),
        None => tracing::warn!("{cause}; it stays until root mounts fusectl and writes 1 to {control_file}"),
    }
    is_aborted
}

/// The mount is attached nowhere, and goes with its descriptor.
fn abort_in_private_fusectl(connection: u32) -> rustix::io::Result<()> {
    let filesystem = fsopen("fusectl", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&filesystem)?;
    let root = fsmount(&filesystem, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    let file = openat(&root, format!("{connection}/abort"), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, b"1").map(drop)
}
