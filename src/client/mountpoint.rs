//! Finding and removing mounts, including dead ones.

use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::mount::UnmountFlags;

use crate::base::error::{Context, Errno, Error, Result};
use crate::base::mounts;
use crate::base::text::quoted;

/// Absolute and free of links, even if it does not exist yet or is a dead mount.
pub fn resolved(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path).context(|| quoted(path))?;
    path.canonicalize().or_else(|error| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => Ok(resolved(parent)?.join(name)),
        _ => Err(error).context(|| quoted(&path)),
    })
}

#[derive(PartialEq)]
pub enum MountState {
    NotMounted,
    Served,
    /// Its daemon was killed.
    Dead,
}

pub fn state(mountpoint: &Path) -> MountState {
    if mounts::spillfs_at(mountpoint).is_none() {
        return MountState::NotMounted;
    }
    // Unlike `stat`, this is never answered from the kernel's cache.
    match rustix::fs::statfs(mountpoint) {
        Err(Errno::NOTCONN | Errno::CONNABORTED) => MountState::Dead,
        _ => MountState::Served,
    }
}

/// The live mount that `path` is, or lies in.
pub fn served(path: &Path) -> Result<PathBuf> {
    let mount = mounts::holding(&resolved(path)?).filter(|mount| mount.is_spillfs());
    match mount.map(|mount| (state(&mount.point), mount.point)) {
        Some((MountState::Served, mountpoint)) => Ok(mountpoint),
        Some((_, mountpoint)) => {
            Err(Error::new(Errno::NOTCONN, format!("the daemon of {} is gone; mount it again", quoted(mountpoint))))
        }
        None => Err(Error::invalid(format!("{} is not a spillfs mount", quoted(path)))),
    }
}

/// The mount that `given` lies in; or else the one that `SPILLFS_DIR` names, or this user's only one.
pub fn served_or_default(given: Option<&Path>) -> Result<PathBuf> {
    let of_job = std::env::var_os("SPILLFS_DIR").filter(|path| !path.is_empty()).map(PathBuf::from);
    if let Some(path) = given.or(of_job.as_deref()) {
        return served(path);
    }
    let user = rustix::process::getuid().as_raw();
    let mut own = mounts::all();
    own.retain(|mount| mount.is_spillfs() && mount.owner == Some(user));
    // A bind shows the same volume again.
    own.sort_by_key(|mount| (mount.device, mount.root.as_os_str().len()));
    own.dedup_by_key(|mount| mount.device);
    match &own[..] {
        [] => Err(Error::invalid("you have no spillfs mount here; name another user's, or start one")),
        [only] => served(&only.point),
        several => {
            let points: Vec<String> = several.iter().map(|mount| quoted(&mount.point)).collect();
            Err(Error::invalid(format!("you have several mounts; name one of {}", points.join(", "))))
        }
    }
}

#[derive(Clone, Copy)]
pub enum IfBusy {
    Refuse,
    /// The mount leaves the tree at once, and lasts until its last file is closed.
    Detach,
}

pub fn detach(mountpoint: &Path, if_busy: IfBusy) -> Result<()> {
    let (flags, option) = match if_busy {
        IfBusy::Refuse => (UnmountFlags::empty(), "-u"),
        IfBusy::Detach => (UnmountFlags::DETACH, "-uz"),
    };
    let busy = || Error::new(Errno::BUSY, "it is busy");
    match rustix::mount::unmount(mountpoint, flags) {
        Err(Errno::PERM) => {}
        Err(Errno::BUSY) => return Err(busy()),
        other => return Ok(other?),
    }
    let mut helper = Command::new("fusermount3");
    helper.env("LC_ALL", "C").arg(option).arg("--").arg(mountpoint);
    let output = helper.output().context(|| "cannot run fusermount3; install the fuse3 package")?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => Ok(()),
        message if message.ends_with("busy") => Err(busy()),
        message => Err(Error::io(message)),
    }
}

/// Makes the directory, or clears a dead mount from it.
pub fn prepare(mountpoint: &Path) -> Result<()> {
    loop {
        match state(mountpoint) {
            MountState::NotMounted => break,
            MountState::Served => return Err(Error::new(Errno::BUSY, "spillfs is mounted there already")),
            MountState::Dead => detach(mountpoint, IfBusy::Detach).context(|| "cannot clear the dead mount")?,
        }
        tracing::info!("cleared the mount that a killed daemon left at {}", quoted(mountpoint));
    }
    if !mountpoint.exists() {
        std::fs::create_dir_all(mountpoint)?;
    }
    if std::fs::read_dir(mountpoint)?.next().is_some() {
        tracing::warn!(
            "{} is not empty; what it holds is hidden, and untouched, until it is unmounted",
            quoted(mountpoint)
        );
    }
    Ok(())
}
