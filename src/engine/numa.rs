//! Where memory and threads go on a machine with several NUMA nodes.

use std::fs;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Reads a list such as `0-3,8`.
fn numbers_in(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

fn listed_in(path: impl AsRef<Path>) -> Vec<usize> {
    numbers_in(&fs::read_to_string(path).unwrap_or_default())
}

/// A node with memory and no cores is a GPU's, as on GH200, or slow memory on an expansion card.
pub(super) fn nodes_with_host_memory(nodes: &Path) -> Vec<usize> {
    let with_cores = listed_in(nodes.join("has_cpu"));
    listed_in(nodes.join("has_memory")).into_iter().filter(|node| with_cores.contains(node)).collect()
}

/// The node that a block device is attached to. A RAID or multipath device has a node only if all its members are on
/// the same one.
pub fn node_of_device(device: u64) -> Option<usize> {
    node_at(format!("/sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device)).as_ref())
}

fn node_at(device: &Path) -> Option<usize> {
    let device = fs::canonicalize(device).ok()?;
    if let Some(node) = device.ancestors().find_map(|parent| listed_in(parent.join("numa_node")).pop()) {
        return Some(node);
    }
    let disk = if device.join("partition").exists() { device.parent()? } else { &device };
    let parts = ["slaves", "multipath"].into_iter().flat_map(|name| fs::read_dir(disk.join(name)));
    parts.flatten().map(|part| node_at(&part.ok()?.path())).reduce(|a, b| a.filter(|_| a == b))?
}

/// Keeps this thread to those cores of `node` that it may use, if there are any.
pub(super) fn run_on(node: usize) {
    let (Ok(allowed), mut near) = (sched_getaffinity(None), CpuSet::new()) else { return };
    for core in listed_in(format!("/sys/devices/system/node/node{node}/cpulist")) {
        if core < CpuSet::MAX_CPU && allowed.is_set(core) {
            near.set(core);
        }
    }
    _ = sched_setaffinity(None, &near);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_keeps_out_of_a_gpus_memory() {
        let nodes = tempfile::tempdir().unwrap();
        fs::write(nodes.path().join("has_cpu"), "0-2\n").unwrap();
        fs::write(nodes.path().join("has_memory"), "0-1,4,12\n").unwrap();
        assert_eq!(nodes_with_host_memory(nodes.path()), [0, 1]);
    }

    #[test]
    fn a_partition_of_an_array_is_on_the_node_that_all_its_drives_are_on() {
        let sys = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            fs::create_dir_all(sys.path().join(path).parent().unwrap()).unwrap();
            fs::write(sys.path().join(path), text).unwrap();
        };
        let add_to_array = |slot: &str, node: &str| {
            write(&format!("{slot}/numa_node"), node);
            write(&format!("{slot}/disk/size"), "1");
            let link = sys.path().join("array/slaves").join(slot);
            std::os::unix::fs::symlink(sys.path().join(slot).join("disk"), link).unwrap();
            node_at(&sys.path().join("array/first"))
        };
        write("array/first/partition", "1");
        fs::create_dir(sys.path().join("array/slaves")).unwrap();
        assert_eq!(
            [add_to_array("a", "1\n"), add_to_array("b", "1\n"), add_to_array("c", "-1\n")],
            [Some(1), Some(1), None]
        );
        assert_eq!(numbers_in("0-2,8\n"), [0, 1, 2, 8]);
    }
}
