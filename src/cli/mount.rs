//! `spillfs mount`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::options::EngineArguments;
use crate::base::error::{Error, Result};
use crate::base::process::memory_limit;
use crate::base::quota::Users;
use crate::base::size::{format_size, parse_size};
use crate::base::text::{quoted, stable_hash};
use crate::cache::{FEWEST_BLOCKS, default_cache_size};
use crate::client::mountpoint::resolved;
use crate::daemon::{self, DaemonOptions};
use crate::fuse::{self, MountOptions};
use crate::gpu::GpuOptions;
use crate::store::{SetAccess, SetOptions, refuse_if_mistyped};
use crate::volume::{FlushMode, VolumeOptions};

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the volume appears; made if missing
    mountpoint: PathBuf,

    /// An empty directory or an existing store; give one on each drive to stripe across them
    /// [default: a directory under ~/.local/share/spillfs]
    #[arg(long = "store", value_name = "DIR")]
    stores: Vec<PathBuf>,

    /// Host memory for the cache [default: 1G, or an eighth of memory if that is less]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    cache: Option<u64>,

    /// The most that the volume may hold, or "none"; the stores remember it
    #[arg(long, value_name = "SIZE", value_parser = parse_capacity)]
    capacity: Option<Capacity>,

    /// When written data goes to the drive
    #[arg(long, value_name = "MODE", default_value = "close", ignore_case = true)]
    flush: FlushMode,

    /// Keep a checksum of every 4 KiB, so that damage reads as EIO; the stores remember it
    #[arg(long)]
    checksum: bool,

    /// Drop the checksums of stores that have them
    #[arg(long, conflicts_with = "checksum")]
    no_checksum: bool,

    /// Do not learn the order of accesses; keep what was used last
    #[arg(long)]
    no_learn: bool,

    /// Let other users in, under normal permissions
    #[arg(long)]
    allow_other: bool,

    /// Refuse every change
    #[arg(long)]
    read_only: bool,

    /// Refuse to run programs from the volume
    #[arg(long)]
    no_exec: bool,

    /// Let the kernel also cache what is read without O_DIRECT: faster tiny reads, unbounded memory
    #[arg(long)]
    page_cache: bool,

    /// Make a new store even where one used to be on a drive that is not mounted now
    #[arg(long)]
    new_store: bool,

    /// Stay in the foreground, and log to standard error
    #[arg(long)]
    foreground: bool,

    /// Where a background daemon logs [default: spillfs.log in the first store]
    #[arg(long, value_name = "FILE", conflicts_with = "foreground")]
    log: Option<PathBuf>,

    #[command(flatten)]
    engine: EngineArguments,

    #[command(flatten, next_help_heading = "GPU")]
    gpu: GpuOptions,
}

#[derive(Clone, Copy)]
struct Capacity(Option<u64>);

fn parse_capacity(text: &str) -> Result<Capacity, String> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok(Capacity(None));
    }
    let size = parse_size(text)?;
    (size >= 64 << 10).then_some(Capacity(Some(size))).ok_or_else(|| "a capacity is at least 64K, or \"none\"".into())
}

/// `spillfs` under one of the user's XDG directories.
fn user_directory(variable: &str, under_home: &str) -> Option<PathBuf> {
    let set = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(set.or_else(|| Some(std::env::home_dir()?.join(under_home)))?.join("spillfs"))
}

fn default_store(mountpoint: &Path) -> Result<PathBuf> {
    let data = user_directory("XDG_DATA_HOME", ".local/share");
    let data = data.ok_or_else(|| Error::invalid("there is no home directory to keep a store in; give --store"))?;
    let name = mountpoint.file_name().unwrap_or_default().to_string_lossy();
    Ok(data.join(format!("{name:.40}-{:016x}", stable_hash(mountpoint))))
}

impl Arguments {
    fn cache_size(&self) -> Result<u64> {
        let (memory, least) = (memory_limit(), FEWEST_BLOCKS * self.engine.block_size);
        let size = self.cache.unwrap_or(default_cache_size().max(least));
        let why = match size {
            _ if size < least => format!("it must hold {FEWEST_BLOCKS} blocks, {}", format_size(least)),
            _ if size > memory / 10 * 9 => format!("there is only {} of memory", format_size(memory)),
            _ => return Ok(size),
        };
        Err(Error::invalid(format!("--cache {} will not do: {why}", format_size(size))))
    }

    fn store_paths(&self, mountpoint: &Path) -> Result<Vec<PathBuf>> {
        self.stores.iter().try_for_each(|store| refuse_if_mistyped(store))?;
        let given = if self.stores.is_empty() { vec![default_store(mountpoint)?] } else { self.stores.clone() };
        let check = |path: &PathBuf| {
            let path = resolved(path)?;
            let why = match crate::base::mounts::holding(&path) {
                _ if path.starts_with(mountpoint) => "it is inside the mountpoint",
                _ if mountpoint.starts_with(&path) => "the mountpoint is inside it",
                Some(mount) if mount.is_spillfs() => "it is inside another spillfs mount",
                _ => return Ok(path),
            };
            Err(Error::invalid(format!("store {}: {why}", quoted(&path))))
        };
        given.iter().map(check).collect()
    }

    fn options(&self) -> Result<DaemonOptions> {
        let mountpoint = resolved(&self.mountpoint)?;
        let set = SetOptions {
            checksum: (self.checksum || self.no_checksum).then_some(self.checksum),
            capacity: self.capacity.map(|capacity| capacity.0),
            drive_notes: user_directory("XDG_STATE_HOME", ".local/state").map(|state| state.join("drives")),
            new_store: self.new_store,
            ..SetOptions::new(
                self.store_paths(&mountpoint)?,
                SetAccess::Create,
                &format!("mounted at {}", quoted(&mountpoint)),
            )
        };
        Ok(DaemonOptions {
            volume: VolumeOptions {
                cache_size: self.cache_size()?,
                flush: self.flush,
                learns: !self.no_learn,
                read_only: self.read_only,
                users: if self.allow_other { Users::Many } else { Users::One },
                clock: std::time::Instant::elapsed,
            },
            engine: (&self.engine).into(),
            fuse: MountOptions { allow_other: self.allow_other, no_exec: self.no_exec, page_cache: self.page_cache },
            gpu: self.gpu.clone(),
            log: self.log.as_deref().map(resolved).transpose()?,
            set,
            mountpoint,
        })
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let options = arguments.options()?;
    if options.log.as_ref().is_some_and(|log| log.starts_with(&options.mountpoint)) {
        return Err(Error::invalid("--log cannot be inside the mountpoint"));
    }
    fuse::check_device()?;
    if !arguments.foreground && !daemon::is_detached() {
        return daemon::detach();
    }
    daemon::serve(&options).map(|()| ExitCode::SUCCESS)
}

/// The same for the bench, except that it unmounts if the bench is killed.
pub fn run_as_child(arguments: &Arguments) -> Result<ExitCode> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
    run(arguments)
}
