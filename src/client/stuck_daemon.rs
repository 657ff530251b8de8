//! Ending the connection of a killed daemon that cannot die.
//!
//! A thread that has the kernel drop pages waits, beyond the reach of signals, until the daemon has read or written
//! them. If the daemon is killed meanwhile, that thread keeps the connection open, and whatever touches the mount hangs.

use std::time::{Duration, Instant};

use procfs_core::process::Status;
use rustix::mount::UnmountFlags;
use rustix::process::{Signal, geteuid};

use super::processes;
use crate::base::error::Errno;
use crate::base::mounts;
use crate::base::process::{NOTIFYING_THREAD, stat_of, status_of};
use crate::base::text::quoted;

/// An abort tells clients of the death at once, so transfers to their memory get this long to end first.
const GRACE: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// This user's daemons only.
pub fn end_stuck_daemons() {
    let may_be_stuck = |pid: &u32| {
        stat_of(pid)
            .is_some_and(|main| (main.state == 'Z' && main.num_threads > 1) || main.comm.starts_with(NOTIFYING_THREAD))
    };
    processes::all().filter(may_be_stuck).for_each(end_if_stuck);
}

fn end_if_stuck(pid: u32) {
    let (started, mut is_aborted) = (Instant::now(), false);
    while started.elapsed() < LONGEST_WAIT {
        let threads = live_threads(pid);
        let Some(connection) = threads.iter().find_map(awaited_connection) else { break };
        let has_only_such = threads.iter().all(|thread| awaited_connection(thread).is_some());
        if !is_aborted && has_only_such && started.elapsed() > GRACE {
            is_aborted = abort(connection, pid);
            if !is_aborted {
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

/// A mount's owner may abort it where fusectl is mounted, and root wherever the mount can be seen.
fn abort(connection: u32, pid: u32) -> bool {
    let control_file = format!("/sys/fs/fuse/connections/{connection}/abort");
    let mount = mounts::all().into_iter().find(|mount| mount.is_spillfs() && mount.device == (0, connection));
    // Another mount may have taken the path.
    let point = mount.map(|mount| mount.point);
    let point = point.filter(|point| mounts::spillfs_at(point).is_some_and(|top| top.device == (0, connection)));
    let force = |point| matches!(rustix::mount::unmount(point, UnmountFlags::FORCE), Ok(()) | Err(Errno::BUSY));
    let is_aborted = std::fs::write(&control_file, "1").is_ok() || point.as_ref().is_some_and(force);
    let cause = format!("process {pid}, a daemon, was killed while the kernel waited for it");
    match point {
        _ if is_aborted => tracing::info!("{cause}; its connection is now aborted"),
        Some(point) => tracing::warn!("{cause}; its mount hangs until root runs `umount -f {}`", quoted(point)),
        None => tracing::warn!("{cause}; it stays until root mounts fusectl and writes 1 to {control_file}"),
    }
    is_aborted
}
