//! Processes, ours and our callers', and the machine that they run on.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::LazyLock;

use procfs_core::process::{Stat, Status};
use procfs_core::{FromBufRead, FromRead};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::error::{Context, Result};

/// While a thread of the daemon is in a page invalidation, which can block until other threads answer the kernel, its
/// name is this prefix and the number of the FUSE connection.
pub const NOTIFYING_THREAD: &str = "notify-";

/// What a FUSE request says of its sender.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    /// Zero from outside the daemon's pid namespace.
    pub thread: u32,
}

/// False if /proc belongs to an outer pid namespace, where our pids would name other processes.
static HAS_OWN_PROC: LazyLock<bool> =
    LazyLock::new(|| status_of("self").is_some_and(|status| status.nspid.is_none_or(|numbers| numbers.len() == 1)));

impl Caller {
    pub fn new(uid: u32, gid: u32, thread: u32) -> Self {
        Self { uid, gid, thread: if *HAS_OWN_PROC { thread } else { 0 } }
    }

    pub(super) fn status(&self) -> Option<Status> {
        status_of(self.thread)
    }

    pub fn process(&self) -> u32 {
        self.status().map_or(self.thread, |status| status.tgid as u32)
    }
}

/// Converts the text lossily, since the process's name in it may hold any byte and the parser takes only UTF-8.
pub fn status_of(pid: impl std::fmt::Display) -> Option<Status> {
    let bytes = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    Status::from_buf_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

/// As in `pid:[4026531836]`, which is the same seen from any namespace.
pub fn pid_namespace_of(pid: impl std::fmt::Display) -> Option<String> {
    std::fs::read_link(format!("/proc/{pid}/ns/pid")).ok()?.into_os_string().into_string().ok()
}

pub fn boot_id() -> Option<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A command that runs this same executable, even if its file has been replaced since it started.
pub fn own_subcommand(name: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("spillfs").arg(name);
    command
}

pub fn start_thread(work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().spawn(work).map(drop).context(|| "cannot start threads; raise `ulimit -u`")
}

/// For a thread that waits for signals, which whoever started this process may have left blocked.
pub fn unblock_signals() {
    _ = nix::sys::signal::SigSet::all().thread_unblock();
}

pub fn stat_of(pid: impl std::fmt::Display) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

/// False for a process that has exited, even if nobody has reaped it.
pub fn is_running(pid: u32) -> bool {
    stat_of(pid).is_some_and(|stat| !matches!(stat.state, 'Z' | 'X'))
}

/// The major and minor number of a kernel's release.
pub fn version_of(release: &str) -> [u32; 2] {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    [(); 2].map(|()| numbers.next().unwrap_or(0))
}

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// Raises the soft limits on open files and locked memory to the hard limits.
pub fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_versions_compare_as_numbers() {
        assert_eq!(["6.12.3-arch1", "5.15.0", "6.6-rc1"].map(version_of), [[6, 12], [5, 15], [6, 6]]);
    }
}
