//! Checks a machine, a mount and its stores.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, geteuid, getrlimit};
use rustix::thread::CapabilitySet;
use serde_json::Value;

use super::probe::{MountReport, Probe, Subject};
use super::store_probe::StoreReport;
use crate::base::error::{Errno, Error, Result};
use crate::base::mounts;
use crate::base::process::{kernel_release, version_of};
use crate::base::size::format_size;
use crate::base::terminal::say;
use crate::base::text::{escaped, quoted, unescaped};
use crate::cache::CORE;
use crate::client::{items, notices};
use crate::engine::{IO_URING_FIX, MEMLOCK_FIX, probe_io_uring};
use crate::fuse::{self, MAPPED_READ_AHEAD_KB};

const PASSES: &str = "takes a write, syncs it and reads it back";
const CHECK_DRIVE: &str = "see `dmesg`, repair or replace the drive, and run `spillfs check`";

/// Prints findings as they come.
#[derive(Default)]
struct Doctor {
    has_failed: bool,
    /// The stores seen so far, by escaped path, with their devices.
    stores: BTreeMap<String, Option<u64>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Grade {
    Info,
    Warning,
    Failure,
}

impl Doctor {
    fn fine(&self, topic: &str, finding: &str) {
        say(format_args!("ok    {topic:<14} {finding}"));
    }

    fn problem(&mut self, grade: Grade, topic: &str, finding: &str, fix: &str) {
        self.has_failed |= grade == Grade::Failure;
        let label = match grade {
            Grade::Info => "info",
            Grade::Warning => "warn",
            Grade::Failure => "FAIL",
        };
        say(format_args!("{label}  {topic:<14} {finding}\n{:21}fix: {fix}", ""));
    }

    /// For the daemon's own messages, which end with their fix.
    fn relay(&mut self, grade: Grade, topic: &str, message: &str) {
        let (finding, fix) = message.rsplit_once("; ").unwrap_or((message, "see the daemon's log"));
        self.problem(grade, topic, finding, fix);
    }

    fn check_fuse(&mut self) {
        match fuse::check_device() {
            Ok(()) => self.fine("FUSE device", &format!("{} opens", fuse::FUSE_DEVICE)),
            Err(error) => self.relay(Grade::Failure, "FUSE device", &error.to_string()),
        }
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        let mut helpers = std::env::split_paths(&search_path).map(|directory| directory.join("fusermount3"));
        match helpers.find(|path| path.metadata().is_ok_and(|file| file.permissions().mode() & 0o111 != 0)) {
            Some(path) => self.fine("fusermount3", &escaped(path)),
            None => {
                let grade = if geteuid().is_root() { Grade::Warning } else { Grade::Failure };
                self.problem(grade, "fusermount3", "not on PATH, so only root can mount", "install the fuse3 package");
            }
        }
        let release = kernel_release();
        if version_of(&release) >= [6, 6] {
            self.fine("kernel", &release);
        } else {
            let finding = format!("on {release}, reads without O_DIRECT fill the page cache");
            self.problem(Grade::Warning, "kernel", &finding, "use Linux 6.6 or later");
        }
    }

    fn check_io_uring(&mut self) {
        match probe_io_uring() {
            Ok(()) => self.fine("io_uring", "available"),
            Err(error) => {
                let finding = format!("unavailable ({error}), so threads do the I/O");
                self.problem(Grade::Warning, "io_uring", &finding, IO_URING_FIX);
            }
        }
    }

    fn check_locked_memory(&mut self, cache: u64) {
        let is_exempt =
            rustix::thread::capabilities(None).is_ok_and(|set| set.effective.contains(CapabilitySet::IPC_LOCK));
        // The daemon raises its soft limit to the hard one.
        match getrlimit(Resource::Memlock).maximum.filter(|_| !is_exempt) {
            None => self.fine("locked memory", "no limit applies"),
            Some(limit) if limit >= cache => self.fine("locked memory", &format!("up to {}", format_size(limit))),
            Some(limit) => {
                let finding =
                    format!("a limit of {} cannot hold a cache of {}", format_size(limit), format_size(cache));
                self.problem(Grade::Warning, "locked memory", &finding, MEMLOCK_FIX);
            }
        }
    }

    fn check_mount(&mut self, path: &Path) -> Result<MountReport> {
        let report: MountReport = Probe::start(Subject::Mount, path)?.finish()?;
        let mountpoint = PathBuf::from(unescaped(&report.mountpoint)?);
        self.fine("mount", &format!("{} is served by process {}", quoted(&mountpoint), report.stats["pid"]));
        notices(&report.stats).for_each(|notice| self.relay(Grade::Warning, "daemon", notice));
        if let Some(mount) = mounts::spillfs_at(&mountpoint) {
            self.check_read_ahead(&fuse::read_ahead_setting(mount.device));
        }
        match report.stats["modes"]["checksum"] == true {
            true => self.fine("checksums", "on"),
            false => self.warn_of_no_checksums("the volume"),
        }
        self.check_faults(&report.stats);
        Ok(report)
    }

    fn warn_of_no_checksums(&mut self, subject: &str) {
        let finding = format!("{subject} has none, so bytes that a drive has changed read without an error");
        self.problem(Grade::Warning, "checksums", &finding, "mount it once with --checksum, which reads every file");
    }

    fn check_locality(&mut self, StoreReport { path, shared_filesystem, .. }: &StoreReport) {
        if let Some(kind) = shared_filesystem {
            let finding =
                format!("\"{path}\" is not local: it lies on {}, which other machines may share", escaped(kind));
            self.problem(Grade::Warning, "store", &finding, "give --store a directory on this machine's own drive");
        }
    }

    fn mount_failed(&mut self, error: &Error) {
        let fix = match error.errno {
            Errno::TIMEDOUT => "see whether its daemon is stopped, or a drive of its stores hangs",
            _ => "mount it with `spillfs mount`, or check a directory with --store",
        };
        self.problem(Grade::Failure, "mount", &error.to_string(), fix);
    }

    fn check_faults(&mut self, stats: &Value) {
        let count = |value: &Value| value.as_u64().filter(|&count| count > 0);
        let mut faults = Vec::new();
        for store in items(&stats["stores"]) {
            let finding = |errors| format!("store \"{}\" has had {errors} drive errors", path_of(store));
            faults.extend(count(&store["errors"]).map(|errors| (finding(errors), CHECK_DRIVE)));
        }
        let rewrite = "rewrite or remove the files that the daemon's log names; this count lasts until the next mount";
        let [damaged, lost] = ["checksum_failures", "lost_bytes"].map(|field| count(&stats["faults"][field]));
        faults.extend(damaged.map(|failures| (format!("there were {failures} checksum failures"), rewrite)));
        faults.extend(lost.map(|bytes| (format!("{} of data was lost", format_size(bytes)), rewrite)));
        if faults.is_empty() {
            self.fine("faults", "none since mounting");
        }
        for (finding, fix) in faults {
            self.problem(Grade::Failure, "faults", &format!("{finding} since mounting"), fix);
        }
    }

    fn check_read_ahead(&mut self, setting: &str) {
        let fix = format!("echo {MAPPED_READ_AHEAD_KB} | sudo tee {setting}");
        match std::fs::read_to_string(setting).ok().and_then(|text| text.trim().parse::<u32>().ok()) {
            Some(size @ MAPPED_READ_AHEAD_KB..) => self.fine("read-ahead", &format!("{size} KiB")),
            Some(size) => self.problem(Grade::Warning, "read-ahead", &format!("{size} KiB slows mapped files"), &fix),
            None => self.problem(Grade::Info, "read-ahead", "the setting cannot be read from here", &fix),
        }
    }

    fn check_mounted_stores(&mut self, mount: &MountReport) {
        let stores = items(&mount.stats["stores"]);
        // Started together, so that frozen drives share one wait.
        let start = |store| Probe::start(Subject::MountedStore, unescaped(path_of(store))?.as_ref());
        let probes: Vec<_> = stores.iter().map(start).collect();
        for (store, probe) in stores.iter().zip(probes) {
            let path = path_of(store);
            let report = probe.and_then(Probe::finish::<StoreReport>);
            self.stores.insert(path.into(), report.as_ref().ok().and_then(|report| report.device));
            report.iter().for_each(|report| self.check_locality(report));
            match report.and_then(|report| report.outcome) {
                Ok(_) => self.fine("store", &format!("\"{path}\" {PASSES}")),
                Err(error) if error.errno == Errno::ACCESS && mount.owner != geteuid().as_raw() => {
                    let finding = format!("\"{path}\" was not checked, since this user may not: {error}");
                    let fix = format!("run doctor as user {}, who mounted it", mount.owner);
                    self.problem(Grade::Warning, "store", &finding, &fix);
                }
                Err(error) => {
                    self.store_failed(path, &error);
                    continue;
                }
            }
            // A read-only daemon does not try O_DIRECT.
            if mount.stats["modes"]["read_only"] != true {
                self.check_direct_io(path, store["direct_io"] == true);
            }
        }
    }

    fn check_given_stores(&mut self, stores: &[PathBuf]) {
        let probes: Vec<_> = stores.iter().map(|store| Probe::start(Subject::GivenStore, store)).collect();
        for (store, probe) in stores.iter().zip(probes) {
            match probe.and_then(Probe::finish::<StoreReport>) {
                Ok(report) if self.stores.contains_key(&report.path) => {}
                Ok(report) => self.check_given_store(report),
                Err(mistyped) if mistyped.errno == Errno::INVAL => {
                    self.relay(Grade::Failure, "store", &mistyped.to_string());
                }
                Err(error) => self.store_failed(&escaped(store), &error),
            }
        }
    }

    fn check_given_store(&mut self, report: StoreReport) {
        self.check_locality(&report);
        let StoreReport { path, exists, device, lacks_checksums, outcome, .. } = report;
        if lacks_checksums {
            self.warn_of_no_checksums(&format!("the volume in \"{path}\""));
        }
        match outcome {
            Ok(takes_direct_io) => {
                let place = if exists { "" } else { "does not exist, and would be made in a directory that " };
                self.fine("store", &format!("\"{path}\" {place}{PASSES}"));
                self.check_direct_io(&path, takes_direct_io);
            }
            Err(error) => {
                self.store_failed(&path, &error);
                self.problem(Grade::Failure, "O_DIRECT", &format!("cannot try it in \"{path}\""), store_fix(&error));
            }
        }
        self.stores.insert(path, device);
    }

    fn store_failed(&mut self, path: &str, error: &Error) {
        self.problem(Grade::Failure, "store", &format!("\"{path}\": {error}"), store_fix(error));
    }

    fn check_direct_io(&mut self, path: &str, is_supported: bool) {
        if is_supported {
            self.fine("O_DIRECT", &format!("\"{path}\" supports it"));
        } else {
            let finding = format!("\"{path}\" refuses it, so data passes through the page cache");
            self.problem(Grade::Warning, "O_DIRECT", &finding, "put the store on ext4 or XFS");
        }
    }

    fn check_devices(&mut self) {
        let mut users: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for (path, device) in &self.stores {
            let Some(device) = *device else { continue };
            let number = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
            for disk in disks_under(&Path::new("/sys/dev/block").join(number)) {
                users.entry(disk).or_default().push(format!("\"{path}\""));
            }
        }
        users.retain(|_, stores| stores.len() > 1);
        for (disk, stores) in &users {
            let finding = format!("{} share device {disk}, so striping gains nothing", stores.join(" and "));
            self.problem(Grade::Warning, "devices", &finding, "give one store on each drive");
        }
        if users.is_empty() && self.stores.len() > 1 && self.stores.values().all(Option::is_some) {
            self.fine("devices", "each store has its own");
        }
    }

    fn check_gpu(&mut self) {
        let probe = crate::gpu::probe();
        let module = probe.nvidia_fs.then_some(()).ok_or_else(|| "not loaded, so there is no GPUDirect".into());
        for (topic, found, fix) in [
            ("CUDA", probe.cuda, "for GPU transfers, install the NVIDIA driver; under Docker, add --gpus all"),
            ("cuFile", probe.cufile, "for GPUDirect, put libcufile.so.0 (GPUDirect Storage) on the library path"),
            ("nvidia-fs", module, "for GPUDirect, install nvidia-fs and run `modprobe nvidia-fs`"),
        ] {
            match found {
                Ok(()) => self.fine(topic, "loaded"),
                Err(why) => self.problem(Grade::Info, topic, &why, fix),
            }
        }
    }
}

/// The escaped path of a store in the stats.
fn path_of(store: &Value) -> &str {
    store["path"].as_str().unwrap_or_default()
}

fn store_fix(error: &Error) -> &'static str {
    match error.errno {
        Errno::ACCESS | Errno::PERM | Errno::NOTDIR => "give a directory that this user can write to",
        Errno::NOENT => "mount its drive or move it back, and then mount the volume again",
        Errno::ROFS => "see `dmesg` for the cause, and mount its drive read-write",
        Errno::NOSPC | Errno::DQUOT => "free some space on its drive",
        Errno::TIMEDOUT => "thaw its filesystem with `fsfreeze -u`, or see `dmesg` for a drive that hangs",
        _ => CHECK_DRIVE,
    }
}

/// The whole disks behind a device's directory in sysfs, through partitions, RAID and the device mapper.
/// A filesystem with no block device goes by its number.
fn disks_under(device: &Path) -> BTreeSet<String> {
    let mut device = device.canonicalize().unwrap_or_else(|_| device.into());
    if device.join("partition").exists() {
        device.pop();
    }
    let parts = std::fs::read_dir(device.join("slaves")).into_iter().flatten().flatten();
    let disks: BTreeSet<String> = parts.flat_map(|part| disks_under(&part.path())).collect();
    if disks.is_empty() { [escaped(device.file_name().unwrap_or_default())].into() } else { disks }
}

/// False if anything failed.
pub fn examine(mountpoint: Option<&Path>, stores: &[PathBuf]) -> bool {
    let mut doctor = Doctor::default();
    doctor.check_fuse();
    doctor.check_io_uring();
    let mount =
        mountpoint.and_then(|path| doctor.check_mount(path).inspect_err(|error| doctor.mount_failed(error)).ok());
    match mount.as_ref().and_then(|mount| mount.stats["modes"]["memory_locked"].as_bool()) {
        Some(true) => doctor.fine("locked memory", "the daemon's cache is locked"),
        Some(false) => doctor.problem(Grade::Warning, "locked memory", "the daemon's cache is not locked", MEMLOCK_FIX),
        None => doctor.check_locked_memory(CORE),
    }
    if let Some(mount) = &mount {
        doctor.check_mounted_stores(mount);
    }
    doctor.check_given_stores(stores);
    doctor.check_devices();
    doctor.check_gpu();
    !doctor.has_failed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_and_volumes_lead_to_their_disk() {
        let sysfs = tempfile::tempdir().unwrap();
        let at = |path: &str| sysfs.path().join(path);
        for directory in ["nvme0n1/p1/partition", "nvme0n1/p2/partition", "dm-0/slaves"] {
            std::fs::create_dir_all(at(directory)).unwrap();
        }
        std::os::unix::fs::symlink(at("nvme0n1/p2"), at("dm-0/slaves/p2")).unwrap();
        for device in ["nvme0n1", "nvme0n1/p1", "dm-0"] {
            assert_eq!(disks_under(&at(device)), ["nvme0n1".to_owned()].into());
        }
    }
}
