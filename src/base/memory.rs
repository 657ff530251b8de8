//! How much memory this process may use, and how much of that is spare: on the machine, and in each control group that
//! it is in.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};

use super::mounts::{self, Mount};

/// The kernel gives its first namespace of control groups this inode.
const FIRST_NAMESPACE: u64 = 0xEFFF_FFFB;

/// The names of what one version of control groups says about memory.
struct GroupFiles {
    limits: &'static [&'static str],
    usage: &'static str,
    /// The fields of `memory.stat` that count the groups below as well.
    prefix: &'static str,
    page_cache: &'static str,
    unwritten: [&'static str; 2],
}

const VERSION_1: GroupFiles = GroupFiles {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    prefix: "total_",
    page_cache: "cache",
    unwritten: ["dirty", "writeback"],
};
const VERSION_2: GroupFiles = GroupFiles {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    prefix: "",
    page_cache: "file",
    unwritten: ["file_dirty", "file_writeback"],
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Headroom {
    /// Free memory, and clean page cache that has not been used lately.
    pub unused: u64,
    /// What a process could get without anything being written: also the rest of the clean page cache, and the pages
    /// that processes have offered to the kernel.
    pub reclaimable: u64,
}

/// The memory of the machine or of one group.
struct Usage {
    free: u64,
    /// Without shared memory.
    page_cache: u64,
    /// The kernel's two lists of file pages. Offered pages are on them too, though they are not page cache.
    active: u64,
    inactive: u64,
    unwritten: u64,
}

impl Usage {
    fn headroom(&self) -> Headroom {
        let cold = self.page_cache.saturating_sub(self.active).min(self.inactive);
        let [unused, reclaimable] =
            [cold, self.active + self.inactive].map(|pages| self.free + pages.saturating_sub(self.unwritten));
        Headroom { unused, reclaimable }
    }
}

/// Reads lines such as `MemFree: 12 kB` or `file 4096`.
fn fields_of(text: &str) -> impl Fn(&str) -> u64 {
    let field = |line| {
        let mut words = str::split_whitespace(line);
        Some((words.next()?.trim_end_matches(':'), words.next()?.parse().ok()?))
    };
    let fields: HashMap<&str, u64> = text.lines().filter_map(field).collect();
    move |name| fields.get(name).copied().unwrap_or(0)
}

fn usage_of_machine(meminfo: &str) -> Usage {
    let kibibytes = fields_of(meminfo);
    let bytes = |name| kibibytes(name) << 10;
    let (active, inactive) = (bytes("Active(file)"), bytes("Inactive(file)"));
    Usage {
        // Unlike MemFree, this leaves out the kernel's reserves.
        free: bytes("MemAvailable").saturating_sub(active + inactive + bytes("SReclaimable")),
        page_cache: (bytes("Cached") + bytes("Buffers")).saturating_sub(bytes("Shmem")),
        active,
        inactive,
        unwritten: bytes("Dirty") + bytes("Writeback"),
    }
}

struct Group {
    directory: PathBuf,
    files: &'static GroupFiles,
}

impl Group {
    /// `None` for a file that is missing, as in a group without the memory controller, or that says "max".
    fn number(&self, name: &str) -> io::Result<Option<u64>> {
        match std::fs::read_to_string(self.directory.join(name)) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => Ok(None),
            text => Ok(text?.trim().parse().ok()),
        }
    }

    fn limit(&self) -> io::Result<u64> {
        self.files.limits.iter().try_fold(u64::MAX, |least, name| Ok(self.number(name)?.unwrap_or(least).min(least)))
    }

    fn usage(&self, limit: u64) -> io::Result<Usage> {
        let stat = std::fs::read_to_string(self.directory.join("memory.stat"))?;
        let (field, files) = (fields_of(&stat), self.files);
        let bytes = |name| field(&format!("{}{name}", files.prefix));
        Ok(Usage {
            free: limit.saturating_sub(self.number(files.usage)?.unwrap_or(limit)),
            page_cache: bytes(files.page_cache).saturating_sub(bytes("shmem")),
            active: bytes("active_file"),
            inactive: bytes("inactive_file"),
            unwritten: files.unwritten.map(bytes).iter().sum(),
        })
    }
}

/// The kind of mount, its files and our group, for each hierarchy that may limit memory, given /proc/self/cgroup.
fn memberships(text: &str) -> impl Iterator<Item = (&'static str, &'static GroupFiles, &Path)> {
    text.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("", own) => Some(("cgroup2", &VERSION_2, Path::new(own))),
        (controllers, own) if controllers.split(',').any(|it| it == "memory") => {
            Some(("cgroup", &VERSION_1, own.as_ref()))
        }
        _ => None,
    })
}

/// Our groups and those above them. A container's mount may show only a subtree.
fn groups_in(membership: &str, mounts: &[Mount]) -> Vec<Group> {
    let mut groups = Vec::new();
    for (kind, files, own) in memberships(membership) {
        for mount in mounts.iter().filter(|mount| mount.kind == kind) {
            let below = own.strip_prefix(&mount.root).unwrap_or(Path::new(""));
            groups.extend(below.ancestors().map(|group| Group { directory: mount.point.join(group), files }));
        }
    }
    groups
}

/// Whether `groups_in` finds every group above ours, outside a namespace. Version 1 has the memory if it is listed.
fn shows_every_group(membership: &str, mounts: &[Mount]) -> bool {
    let top = Path::new("/");
    let with_memory = memberships(membership).min_by_key(|(kind, ..)| *kind == "cgroup2");
    with_memory.is_none_or(|(kind, _, own)| own == top || mounts.iter().any(|it| it.kind == kind && it.root == top))
}

fn own_membership() -> io::Result<String> {
    match std::fs::read("/proc/self/cgroup") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        bytes => Ok(String::from_utf8_lossy(&bytes?).into()),
    }
}

fn own_groups(mounts: &[Mount]) -> io::Result<Vec<Group>> {
    Ok(groups_in(&own_membership()?, mounts))
}

/// True in a container that shows no limit, and hides groups that may have one.
pub fn may_have_hidden_limit() -> bool {
    let is_in_namespace = rustix::fs::stat("/proc/self/ns/cgroup").is_ok_and(|status| status.st_ino != FIRST_NAMESPACE);
    let sees_all = !is_in_namespace && shows_every_group(&own_membership().unwrap_or_default(), &mounts::all());
    !sees_all && memory_limit() == machine_memory()
}

/// Linux ignores `ulimit -m`. A scheduler that sets it, and no such limit on a control group, ends a job by the resident
/// size of its processes.
pub fn polled_limit() -> Option<u64> {
    getrlimit(Resource::Rss).current.filter(|&limit| limit < memory_limit())
}

pub fn machine_memory() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
}

/// All of the machine's, since a job may have more than this process.
fn machine_cores() -> io::Result<u64> {
    let is_core = |line: &&str| line.strip_prefix("cpu").is_some_and(|rest| !rest.starts_with(' '));
    Ok(std::fs::read_to_string("/proc/stat")?.lines().filter(is_core).count().max(1) as u64)
}

/// The machine's memory, or the limit of our control group or one above it if that is lower.
pub fn memory_limit() -> u64 {
    let groups = own_groups(&mounts::all()).unwrap_or_default();
    groups.iter().filter_map(|group| group.limit().ok()).fold(machine_memory(), u64::min)
}

/// Whether the kernel counts address space as used memory, and refuses processes more when that runs out.
pub fn has_strict_overcommit() -> bool {
    std::fs::read_to_string("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.trim() == "2")
}

pub struct MemoryGauge {
    /// How many cores could take memory at once.
    pub cores: u64,
    meminfo: File,
    hierarchies: Vec<Mount>,
}

impl MemoryGauge {
    pub fn open() -> io::Result<Self> {
        let has_memory = |mount: &Mount| mount.kind == "cgroup2" || mount.point.join(VERSION_1.usage).exists();
        let hierarchies = mounts::all().into_iter().filter(|it| it.kind.starts_with("cgroup") && has_memory(it));
        Ok(Self { cores: machine_cores()?, meminfo: File::open("/proc/meminfo")?, hierarchies: hierarchies.collect() })
    }

    /// The groups are looked up each time, since a scheduler may move a process or change its limit.
    pub fn read(&mut self) -> io::Result<Headroom> {
        let mut meminfo = String::new();
        self.meminfo.rewind().and_then(|()| self.meminfo.read_to_string(&mut meminfo))?;
        least_headroom(&meminfo, &own_groups(&self.hierarchies)?, machine_memory())
    }
}

fn least_headroom(meminfo: &str, groups: &[Group], machine: u64) -> io::Result<Headroom> {
    let mut least = usage_of_machine(meminfo).headroom();
    for group in groups {
        let limit = group.limit()?;
        if limit < machine {
            let Headroom { unused, reclaimable } = group.usage(limit)?.headroom();
            least = Headroom { unused: least.unused.min(unused), reclaimable: least.reclaimable.min(reclaimable) };
        }
    }
    Ok(least)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: &str = "MemAvailable: 1000 kB\nCached: 400 kB\nShmem: 100 kB\nActive(file): 200 kB\n\
                           Inactive(file): 500 kB\nDirty: 10 kB\nSReclaimable: 50 kB\n";

    fn mounted(kind: &str, root: &str, point: &Path) -> [Mount; 1] {
        let (root, point, kind, source) = (root.into(), point.into(), kind.into(), String::new());
        [Mount { id: 0, device: (0, 0), root, point, kind, source, owner: None }]
    }

    fn groups(membership: &str, kind: &str, root: &str, point: &Path) -> Vec<Group> {
        groups_in(membership, &mounted(kind, root, point))
    }

    #[test]
    fn groups_are_hidden_by_a_mount_of_a_subtree_or_by_none() {
        let shows = |membership, kind, root| shows_every_group(membership, &mounted(kind, root, "/c".as_ref()));
        assert!(shows("0::/a", "cgroup2", "/") && shows("0::/", "ext4", "/") && shows("", "ext4", "/"));
        assert!(shows("0::/a\n4:memory:/a", "cgroup", "/") && !shows("0::/a\n4:memory:/a", "cgroup2", "/"));
        assert!(!shows("4:memory:/docker/a", "cgroup", "/docker/a") && !shows("0::/a", "ext4", "/"));
    }

    #[test]
    fn every_level_of_either_version_may_set_the_limit() {
        let files = |membership, kind, root| {
            let limit_file = |group: Group| group.directory.join(group.files.limits[0]).display().to_string();
            groups(membership, kind, root, "/c".as_ref()).into_iter().map(limit_file).collect::<Vec<_>>().join(" ")
        };
        let slurm = "5:cpu:/other\n4:hugetlb,memory:/slurm/job_7\n0::/\n";
        let limit = "memory.limit_in_bytes";
        assert_eq!(files(slurm, "cgroup", "/"), format!("/c/slurm/job_7/{limit} /c/slurm/{limit} /c/{limit}"));
        assert_eq!(files(slurm, "cgroup", "/slurm"), format!("/c/job_7/{limit} /c/{limit}"));
        assert_eq!(files("0::/a:b\n", "cgroup2", "/"), "/c/a:b/memory.max /c/memory.max");
    }

    #[test]
    fn offered_pages_and_busy_page_cache_can_be_reclaimed_but_are_not_unused() {
        assert_eq!(least_headroom(MEMINFO, &[], 0).unwrap(), Headroom { unused: 340 << 10, reclaimable: 940 << 10 });
    }

    #[test]
    fn the_fullest_group_counts_and_not_the_one_with_the_lowest_limit() {
        let first = ("4:memory:/job/task", "cgroup", &VERSION_1, "cache 1\ntotal_cache 30\ntotal_inactive_file 80");
        for (membership, kind, files, stat) in
            [first, ("0::/job/task", "cgroup2", &VERSION_2, "file 30\ninactive_file 80")]
        {
            let home = tempfile::tempdir().unwrap();
            for (group, limit, usage) in [("job", "5000\n", "4900\n"), ("job/task", "2000\n", "100\n")] {
                let directory = home.path().join(group);
                std::fs::create_dir(&directory).unwrap();
                for (name, text) in [(files.limits[0], limit), (files.usage, usage), ("memory.stat", stat)] {
                    std::fs::write(directory.join(name), text).unwrap();
                }
            }
            let found = least_headroom(MEMINFO, &groups(membership, kind, "/", home.path()), 1 << 30).unwrap();
            assert_eq!(found, Headroom { unused: 130, reclaimable: 180 });
        }
    }
}
