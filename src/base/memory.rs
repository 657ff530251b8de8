//! How much memory this process may use.

use std::path::{Path, PathBuf};

use super::mounts::{self, Mount};

/// The machine's memory, or the limit of our control group or one above it if that is lower.
pub fn memory_limit() -> u64 {
    let system = rustix::system::sysinfo();
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let files = limit_files(&groups, &mounts::all());
    let limits = files.iter().filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok());
    limits.fold(system.totalram * u64::from(system.mem_unit), u64::min)
}

/// The cgroup files that may hold a memory limit, given the text of /proc/self/cgroup. A container's cgroup mount may
/// show only a subtree.
fn limit_files(groups: &str, mounts: &[Mount]) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for (controllers, own) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')) {
        let (kind, name) = match controllers {
            "" => ("cgroup2", "memory.max"),
            _ if controllers.split(',').any(|controller| controller == "memory") => ("cgroup", "memory.limit_in_bytes"),
            _ => continue,
        };
        for mount in mounts.iter().filter(|mount| mount.kind == kind) {
            let below = Path::new(own).strip_prefix(&mount.root).unwrap_or(Path::new(""));
            files.extend(below.ancestors().map(|group| mount.point.join(group).join(name)));
        }
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_of_either_version_may_set_the_limit() {
        let files = |groups: &str, kind: &str, root: &str| {
            let (root, point, kind, source) = (root.into(), "/c".into(), kind.into(), String::new());
            let files = limit_files(groups, &[Mount { id: 0, device: (0, 0), root, point, kind, source, owner: None }]);
            files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(" ")
        };
        let slurm = "5:cpu:/other\n4:hugetlb,memory:/slurm/job_7\n0::/\n";
        let limit = "memory.limit_in_bytes";
        assert_eq!(files(slurm, "cgroup", "/"), format!("/c/slurm/job_7/{limit} /c/slurm/{limit} /c/{limit}"));
        assert_eq!(files(slurm, "cgroup", "/slurm"), format!("/c/job_7/{limit} /c/{limit}"));
        assert_eq!(files("0::/a:b\n", "cgroup2", "/"), "/c/a:b/memory.max /c/memory.max");
    }
}
