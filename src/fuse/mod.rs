//! The fuser adapter. It translates, and decides nothing.

mod attributes;
mod convert;
mod files;
mod kernel;
mod listing;
mod names;
mod opened;
mod operations;
mod reply;
mod special;
mod special_inodes;
mod stream;
mod write_backs;

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fuser::{Config, InitFlags, KernelConfig, MountOption, ReplyEmpty, Session, SessionACL};

use crate::base::blocking_limit::BlockingLimit;
use crate::base::error::{Errno, Error, Result};
use crate::base::quota::Quota;
use crate::base::{mounts, task};
use crate::cache::LONGEST_READ;
use crate::control::Control;
use crate::volume::{Retention, Volume};

pub const FUSE_DEVICE: &str = "/dev/fuse";
/// The kernel's read-ahead, which only mapped files use.
pub const MAPPED_READ_AHEAD_KB: u32 = 8192;
/// Bounds memory, since each thread has a buffer for a whole request.
const MOST_BLOCKING_THREADS: usize = 32;
const FREE_THREADS: usize = 1;

#[derive(Clone, Debug, Default)]
pub struct MountOptions {
    pub allow_other: bool,
    pub no_exec: bool,
    /// Let the kernel cache what buffered readers read, as it must before Linux 6.6.
    pub page_cache: bool,
}

#[derive(Clone)]
pub struct Adapter {
    volume: Arc<Volume>,
    control: Arc<Control>,
    opened: Arc<opened::HandleTable>,
    specials: Arc<special_inodes::SpecialInodes>,
    blocked_reads: Arc<stream::BlockedReads>,
    write_backs: Arc<write_backs::WriteBacks>,
    /// Open stats and metrics, each of which holds its text.
    reports: Arc<Quota>,
    /// The threads that serve requests, of which some are always kept free for requests that wait for no drive.
    threads: Arc<BlockingLimit>,
    /// Whether a handle that bypasses the page cache can be mapped.
    maps_direct_handles: bool,
}

impl Adapter {
    /// For work that changes a store, and so blocks for as long as its drive is stuck.
    fn changing(&self, work: impl FnOnce(&Self) + Send + 'static) {
        match self.threads.turn() {
            Some(_turn) => task::scope_with_io(|| work(self)),
            None => {
                let adapter = self.clone();
                task::in_background(move || task::scope_with_io(|| work(&adapter)));
            }
        }
    }

    /// Like `changing`, for a task, which answers from whichever thread completes it.
    fn change_and_finish(&self, reply: ReplyEmpty, work: impl Future<Output = Result<()>> + Send + 'static) {
        self.changing(|_| task::spawn(async { reply::finish(reply, work.await) }));
    }

    fn negotiate(&mut self, config: &mut KernelConfig) {
        let wanted = [
            InitFlags::FUSE_ASYNC_DIO,
            InitFlags::FUSE_ATOMIC_O_TRUNC,
            InitFlags::FUSE_PARALLEL_DIROPS,
            InitFlags::FUSE_CACHE_SYMLINKS,
            InitFlags::FUSE_HANDLE_KILLPRIV_V2,
        ];
        for flag in wanted {
            _ = config.add_capabilities(flag);
        }
        self.maps_direct_handles = config.add_capabilities(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP).is_ok();
        // `--page-cache` has set it already.
        self.volume.kernel.set_retention(match self.maps_direct_handles {
            true => Retention::MappedFiles,
            false => Retention::Nothing,
        });
        if !self.maps_direct_handles {
            self.control.page_cache.store(true, Relaxed);
            self.volume.notices.add(
                "this kernel cannot map files that bypass its page cache, so files opened for reading without O_DIRECT pass through it; \
                 Linux 6.6 lifts that"
                    .into(),
            );
        }
        _ = config.set_max_write(LONGEST_READ as u32);
        _ = config.set_max_background(write_backs::MOST_BACKGROUND_REQUESTS);
    }
}

pub fn check_device() -> Result<()> {
    let advice = match std::fs::File::options().read(true).write(true).open(FUSE_DEVICE).map_err(Error::from) {
        Ok(_) => return Ok(()),
        Err(error) if matches!(error.errno, Errno::NOENT | Errno::NODEV | Errno::NXIO) => {
            (error, "run `modprobe fuse`, or start the container with `--device /dev/fuse --cap-add SYS_ADMIN`")
        }
        Err(error) => (error, "it must be open to all, as after `chmod 666 /dev/fuse`, and allowed in the container"),
    };
    Err(Error::new(advice.0.errno, format!("cannot open {FUSE_DEVICE}: {}; {}", advice.0, advice.1)))
}

pub fn read_ahead_setting(device: (u32, u32)) -> String {
    format!("/sys/class/bdi/{}:{}/read_ahead_kb", device.0, device.1)
}

/// Mounts. Requests queue up until the session runs.
pub fn mount(control: &Arc<Control>, mountpoint: &Path, options: &MountOptions) -> Result<Session<Adapter>> {
    let volume = &control.volume;
    if options.page_cache {
        volume.kernel.set_retention(Retention::Everything);
    }
    let mut config = Config::default();
    config.mount_options = vec![
        MountOption::FSName("spillfs".into()),
        MountOption::Subtype("spillfs".into()),
        MountOption::DefaultPermissions,
        MountOption::NoAtime,
    ];
    config.mount_options.extend(volume.options.read_only.then_some(MountOption::RO));
    config.mount_options.extend(options.no_exec.then_some(MountOption::NoExec));
    config.acl = if options.allow_other { SessionACL::All } else { SessionACL::Owner };
    // A writer may block its thread while it waits for a buffer, so even a small machine gets several threads that may
    // block.
    let blocking_threads = task::cores().clamp(4, 16).max(task::cores() / 4).min(MOST_BLOCKING_THREADS);
    config.n_threads = Some(blocking_threads + FREE_THREADS);
    control.page_cache.store(options.page_cache, Relaxed);
    let write_backs = write_backs::WriteBacks::new();
    let adapter = Adapter {
        volume: volume.clone(),
        control: control.clone(),
        opened: Arc::default(),
        specials: Arc::new(special_inodes::SpecialInodes::new(&volume.root)),
        blocked_reads: Arc::default(),
        write_backs: write_backs.clone(),
        reports: Quota::new(1024, volume.options.users, "stats and metrics files may be open", Errno::MFILE),
        threads: Arc::new(BlockingLimit::new(blocking_threads)),
        maps_direct_handles: false,
    };
    let session = Session::new(adapter, mountpoint, &config).map_err(|error| Error::io(error.to_string().trim()))?;
    // The threads share this one descriptor, so whoever keeps it open keeps every request from being aborted.
    let connection = Arc::new(session.as_fd().try_clone_to_owned()?);
    _ = control.connection.descriptor.set(connection.clone());
    if let Some(mount) = mounts::spillfs_at(mountpoint) {
        // Only root may raise the read-ahead. `spillfs doctor` tells other users how to have it raised.
        _ = std::fs::write(read_ahead_setting(mount.device), MAPPED_READ_AHEAD_KB.to_string());
        _ = control.mount.set(mount);
    }
    let (notifier, connection_number) = (session.notifier(), control.device().map_or(0, |device| device.1));
    volume.kernel.attach(kernel::Kernel { notifier, connection, connection_number, write_backs });
    Ok(session)
}
