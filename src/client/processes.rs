//! The processes around a mount: its daemon, and those that keep it busy. Only processes that /proc shows are found.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, StatxFlags};
use serde_json::Value;

use crate::base::mounts::{self, Mount};
use crate::base::process::{pid_namespace_of, status_of};
use crate::base::text::quoted;

const MOST_NAMED: usize = 12;

/// Oldest first, as a rule.
pub(super) fn all() -> impl Iterator<Item = u32> {
    std::fs::read_dir("/proc").into_iter().flatten().filter_map(|item| item.ok()?.file_name().to_str()?.parse().ok())
}

/// The daemon's pid in this process's namespace, which differs from the pid in its stats if it runs in another.
pub fn daemon_process(stats: &Value) -> Option<u32> {
    let (own_number, namespace) = (stats["pid"].as_u64()? as u32, stats["pid_namespace"].as_str());
    if namespace.is_none() || namespace == pid_namespace_of("self").as_deref() {
        return Some(own_number);
    }
    let innermost = |pid| status_of(pid)?.nspid?.pop();
    all().find(|&pid| pid_namespace_of(pid).as_deref() == namespace && innermost(pid) == Some(own_number as i32))
}

fn describe(pid: u32) -> String {
    format!("process {pid} ({})", quoted(status_of(pid).map(|status| status.name).unwrap_or_default()))
}

fn listed(mut items: Vec<String>) -> Option<String> {
    let unnamed = items.len().saturating_sub(MOST_NAMED);
    items.truncate(MOST_NAMED);
    items.extend((unnamed > 0).then(|| format!("and {unnamed} more")));
    (!items.is_empty()).then(|| items.join("; "))
}

/// What keeps a mount from being unmounted.
pub fn users_of(mount: &Mount) -> Option<String> {
    let inner =
        mounts::all().into_iter().filter(|other| other.point.parent().is_some_and(|up| up.starts_with(&mount.point)));
    let inner = inner.map(|other| format!("something is mounted at {}", quoted(other.point)));
    let processes = all().filter_map(|pid| Some(format!("{} {}", describe(pid), use_by(pid, mount.device)?)));
    listed(inner.chain(processes).collect())
}

fn use_by(pid: u32, device: (u32, u32)) -> Option<String> {
    let directory = PathBuf::from(format!("/proc/{pid}"));
    // This asks no filesystem for anything, since one that is stuck would hang us.
    let target_on_mount = |link: &Path| {
        let status = fs::statx(fs::CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::empty()).ok()?;
        ((status.stx_dev_major, status.stx_dev_minor) == device).then(|| std::fs::read_link(link).ok())?
    };
    let mut descriptors = std::fs::read_dir(directory.join("fd")).into_iter().flatten().flatten();
    if let Some(file) = descriptors.find_map(|link| target_on_mount(&link.path())) {
        return Some(format!("has {} open", quoted(file)));
    }
    if let Some(place) = ["cwd", "root"].into_iter().find_map(|link| target_on_mount(&directory.join(link))) {
        return Some(format!("works in {}", quoted(place)));
    }
    let (maps, wanted) = (std::fs::read(directory.join("maps")).ok()?, format!("{:02x}:{:02x}", device.0, device.1));
    let is_mapped = String::from_utf8_lossy(&maps).lines().any(|line| line.split(' ').nth(3) == Some(&wanted));
    is_mapped.then(|| "has a file mapped".into())
}

/// Where a filesystem is still mounted, in any namespace.
pub fn other_mounts_of(device: (u32, u32)) -> Option<String> {
    let namespace = |pid: u32| std::fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
    let (ours, mut seen) = (namespace(std::process::id()), HashSet::new());
    let one_of_each = all().filter(|&pid| namespace(pid).is_some_and(|namespace| seen.insert(namespace)));
    let place = |pid| {
        let point = quoted(mounts::seen_by(pid).into_iter().find(|mount| mount.device == device)?.point);
        Some(match namespace(pid) == ours {
            true => format!("it is also mounted at {point}"),
            false => format!("{} has it at {point}, in another mount namespace", describe(pid)),
        })
    };
    listed(one_of_each.filter_map(place).collect())
}
