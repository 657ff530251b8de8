//! The mount table, read without touching any mount, since a stuck one would hang us.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// Filesystems that only this machine can have mounted. On any other, a lock may not reach other machines.
const LOCAL_FILESYSTEMS: [&str; 14] = [
    "ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "bcachefs", "tmpfs", "ramfs", "overlay", "vfat", "exfat",
    "ntfs3",
];

#[derive(Clone, Debug)]
pub struct Mount {
    /// Stays the same when a directory above the mountpoint is renamed.
    pub id: u32,
    /// Major and minor number.
    pub device: (u32, u32),
    /// The directory of the filesystem that appears at `point`. It is `/` unless this is a bind of a part.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub source: String,
    /// The user who made it, for FUSE.
    pub owner: Option<u32>,
}

impl Mount {
    pub fn is_spillfs(&self) -> bool {
        self.kind == "fuse.spillfs" || (self.kind == "fuse" && self.source == "spillfs")
    }

    /// The mount's current path. `None` if it has been unmounted, or covered by another mount.
    pub fn present_point(&self) -> Option<PathBuf> {
        let is_same = |other: &Self| (other.id, other.device) == (self.id, self.device);
        let point = all().into_iter().find(is_same)?.point;
        holding(&point).filter(is_same).map(|mount| mount.point)
    }
}

pub fn all() -> Vec<Mount> {
    seen_by("self")
}

/// The mounts in a process's namespace, with its paths.
pub fn seen_by(pid: impl std::fmt::Display) -> Vec<Mount> {
    let table = std::fs::read(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
    table.split(|&byte| byte == b'\n').filter_map(parse).collect()
}

/// The mount that `path`, absolute and free of links, lies on.
pub fn holding(path: &Path) -> Option<Mount> {
    let candidates = all().into_iter().filter(|mount| path.starts_with(&mount.point));
    candidates.max_by_key(|mount| mount.point.as_os_str().len())
}

/// The type of the filesystem that `path` lies on, if other machines may have that mounted too.
pub fn shared_filesystem(path: &Path) -> Option<String> {
    holding(path).map(|mount| mount.kind).filter(|kind| !LOCAL_FILESYSTEMS.contains(&kind.as_str()))
}

pub fn spillfs_at(path: &Path) -> Option<Mount> {
    holding(path).filter(|mount| mount.point == path && mount.is_spillfs())
}

fn parse(line: &[u8]) -> Option<Mount> {
    let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
    let (major, minor) = str::from_utf8(fields.get(2)?).ok()?.split_once(':')?;
    let separator = fields.iter().position(|field| field == b"-")?;
    let after_separator = |n: usize| Some(String::from_utf8_lossy(fields.get(separator + n)?).into_owned());
    Some(Mount {
        id: str::from_utf8(fields[0]).ok()?.parse().ok()?,
        device: (major.parse().ok()?, minor.parse().ok()?),
        root: unescape(fields.get(3)?),
        point: unescape(fields.get(4)?),
        kind: after_separator(1)?,
        source: after_separator(2)?,
        owner: after_separator(3)?.split(',').find_map(|option| option.strip_prefix("user_id=")?.parse().ok()),
    })
}

fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let [first, rest @ ..] = field {
        let octal = rest.get(..3).filter(|_| *first == b'\\');
        let byte = octal.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        path.push(byte.unwrap_or(*first));
        field = if byte.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_mountpoint_with_a_space() {
        let mount = parse(br"36 35 0:52 / /mnt/a\040b rw shared:1 - fuse.spillfs spillfs rw,user_id=7").unwrap();
        assert_eq!((mount.device, mount.point.to_str()), ((0, 52), Some("/mnt/a b")));
        assert!(mount.is_spillfs() && mount.owner == Some(7));
    }
}
