//! `spillfs doctor`

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, geteuid, getrlimit};
use rustix::thread::CapabilitySet;

use super::client::read_stats;
use super::output::say;
use super::{mountpoint, stats};
use crate::base::error::{Error, Result};
use crate::base::mounts;
use crate::base::process::memory_limit;
use crate::base::size::{GIB, format_size};
use crate::base::text::{escaped, quoted, unescaped};
use crate::engine::{IO_URING_FIX, MEMLOCK_FIX, probe_io_uring};
use crate::fuse::{self, MAPPED_READ_AHEAD_KB};
use crate::store::probe_direct_io;

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if something would stop a mount. Warnings cost only speed.")]
pub struct Arguments {
    /// A running mount to check too, with its stores
    mountpoint: Option<PathBuf>,

    /// A store, or a directory meant to be one
    #[arg(long = "store", value_name = "DIR")]
    stores: Vec<PathBuf>,
}

/// Prints findings as they come.
#[derive(Default)]
struct Doctor {
    has_failed: bool,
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
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        if kernel_version(&release) >= [6, 6] {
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

    /// Gives the mount's stats.
    fn check_mount(&mut self, path: &Path) -> Result<serde_json::Value> {
        let mountpoint = mountpoint::served(path)?;
        let stats = read_stats(&mountpoint)?;
        self.fine("mount", &format!("{} is served by process {}", quoted(&mountpoint), stats["pid"]));
        stats::notices(&stats).for_each(|notice| self.relay(Grade::Warning, "daemon", notice));
        if let Some(mount) = mounts::spillfs_at(&mountpoint) {
            self.check_read_ahead(&fuse::read_ahead_setting(mount.device));
        }
        Ok(stats)
    }

    fn check_read_ahead(&mut self, setting: &str) {
        let fix = format!("echo {MAPPED_READ_AHEAD_KB} | sudo tee {setting}");
        match std::fs::read_to_string(setting).ok().and_then(|text| text.trim().parse::<u32>().ok()) {
            Some(size @ MAPPED_READ_AHEAD_KB..) => self.fine("read-ahead", &format!("{size} KiB")),
            Some(size) => self.problem(Grade::Warning, "read-ahead", &format!("{size} KiB slows mapped files"), &fix),
            None => self.problem(Grade::Info, "read-ahead", "the setting cannot be read from here", &fix),
        }
    }

    fn check_direct_io(&mut self, store: &Path, found: Result<bool>) {
        let name = quoted(store);
        match found {
            Ok(true) => self.fine("O_DIRECT", &format!("{name} supports it")),
            Ok(false) => {
                let finding = format!("{name} refuses it, so data passes through the page cache");
                self.problem(Grade::Warning, "O_DIRECT", &finding, "put the store on ext4 or XFS");
            }
            Err(error) => {
                let fix = "give a directory that this user can write to";
                self.problem(Grade::Failure, "O_DIRECT", &format!("cannot try it in {name}: {error}"), fix);
            }
        }
    }

    fn check_devices(&mut self, stores: &BTreeSet<PathBuf>) {
        let mut users: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for store in stores {
            let Ok(device) = nearest_existing(store).metadata().map(|status| status.dev()) else { continue };
            let number = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
            for disk in disks_under(&Path::new("/sys/dev/block").join(number)) {
                users.entry(disk).or_default().push(quoted(store));
            }
        }
        users.retain(|_, stores| stores.len() > 1);
        for (disk, stores) in &users {
            let finding = format!("{} share device {disk}, so striping gains nothing", stores.join(" and "));
            self.problem(Grade::Warning, "devices", &finding, "give one store on each drive");
        }
        if users.is_empty() && stores.len() > 1 {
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

fn kernel_version(release: &str) -> [u32; 2] {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    [(); 2].map(|()| numbers.next().unwrap_or(0))
}

/// `mount` makes a store that is missing, on the filesystem of this.
fn nearest_existing(store: &Path) -> &Path {
    store.ancestors().find(|path| path.exists()).unwrap_or(store)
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

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let mut doctor = Doctor::default();
    doctor.check_fuse();
    doctor.check_io_uring();
    let stats = arguments.mountpoint.as_ref().and_then(|path| {
        let fix = "mount it with `spillfs mount`, or check a directory with --store";
        doctor
            .check_mount(path)
            .inspect_err(|error| doctor.problem(Grade::Failure, "mount", &error.to_string(), fix))
            .ok()
    });
    let stats = stats.unwrap_or_default();
    match stats["modes"]["memory_locked"].as_bool() {
        Some(true) => doctor.fine("locked memory", "the daemon's cache is locked"),
        Some(false) => doctor.problem(Grade::Warning, "locked memory", "the daemon's cache is not locked", MEMLOCK_FIX),
        None => doctor.check_locked_memory(GIB.min(memory_limit() / 8)),
    }

    let mut stores = BTreeSet::new();
    for store in stats::items(&stats["stores"]) {
        let path = PathBuf::from(unescaped(store["path"].as_str().unwrap_or_default())?);
        // A read-only daemon does not try O_DIRECT.
        if stats["modes"]["read_only"] != true {
            doctor.check_direct_io(&path, Ok(store["direct_io"] == true));
        }
        stores.insert(path);
    }
    for store in &arguments.stores {
        let path = mountpoint::resolved(store)?;
        if stores.insert(path.clone()) {
            let opened = rustix::fs::open(nearest_existing(&path), OFlags::PATH | OFlags::DIRECTORY, Mode::empty());
            let directory = opened.map_err(Error::from);
            doctor.check_direct_io(&path, directory.and_then(probe_direct_io).map(|direct| direct.is_some()));
        }
    }
    doctor.check_devices(&stores);
    doctor.check_gpu();
    if arguments.mountpoint.is_none() {
        say("Give a MOUNTPOINT to check its read-ahead and stores too, or --store to check a directory.");
    }
    Ok(if doctor.has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_versions_compare_as_numbers() {
        assert_eq!(["6.12.3-arch1", "5.15.0", "6.6-rc1"].map(kernel_version), [[6, 12], [5, 15], [6, 6]]);
    }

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
