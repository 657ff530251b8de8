//! The flags that `mount` and `run` share.

use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use clap::builder::{OsStringValueParser, TypedValueParser};

use super::options::EngineArguments;
use crate::base::error::{Context, Error, Result};
use crate::base::memory::memory_limit;
use crate::base::mounts;
use crate::base::quota::Users;
use crate::base::size::{format_size, parse_size};
use crate::base::text::quoted;
use crate::cache::{CacheSize, FEWEST_BLOCKS};
use crate::client::mountpoint::resolved;
use crate::control::has_swallowed_a_limit;
use crate::daemon::DaemonOptions;
use crate::fuse::MountOptions;
use crate::gpu::GpuOptions;
use crate::store::{SetAccess, SetOptions, default_store, refuse_if_mistyped, refuse_if_unexpanded};
use crate::volume::{FlushMode, Limit, VolumeOptions};

#[derive(Debug, clap::Args)]
pub struct MountFlags {
    /// A directory for the data; give one on each drive to stripe across them
    /// [default: one under ~/.local/share/spillfs; for a scratch volume, $TMPDIR or /var/tmp]
    #[arg(long = "store", value_name = "DIR")]
    stores: Vec<PathBuf>,

    /// The most host memory for the cache, or "auto" for what is spare, which it gives back when anybody needs it
    #[arg(long, value_name = "SIZE", default_value = "auto")]
    cache: CacheSize,

    /// The most that the volume may hold, or "none"; unless it is scratch, the stores remember it
    #[arg(long, value_name = "SIZE", value_parser = parse_capacity)]
    capacity: Option<Capacity>,

    /// When written data goes to the drive [default: close; for a scratch volume, lazy]
    #[arg(long, value_name = "MODE", ignore_case = true)]
    flush: Option<FlushMode>,

    /// Add checksums to a volume that has none, so that damage reads as EIO; a new volume has them anyway
    #[arg(long)]
    checksum: bool,

    /// Keep no checksums, and drop those that the volume has; the stores remember it
    #[arg(long, conflicts_with = "checksum")]
    no_checksum: bool,

    /// A directory of the volume whose files are deleted to make room, oldest first, as in kv=2T; may be repeated
    #[arg(long, value_name = "DIR[=LIMIT]", value_parser = OsStringValueParser::new().try_map(parse_expendable))]
    expendable: Vec<(PathBuf, Limit)>,

    /// Do not learn the order of accesses; keep what was used last
    #[arg(long)]
    no_learn: bool,

    /// Let other users in, under normal permissions
    #[arg(long)]
    allow_other: bool,

    /// Refuse to run programs from the volume
    #[arg(long)]
    no_exec: bool,

    /// Let the kernel also cache what is read without O_DIRECT: faster tiny reads, unbounded memory
    #[arg(long)]
    page_cache: bool,

    /// Where a background daemon logs [default: spillfs.log in the first store, which goes with a scratch volume]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,

    /// Serve /metrics over HTTP, on loopback unless an address is given, as in 0.0.0.0:9464
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = parse_listen_address)]
    metrics: Option<SocketAddr>,

    #[command(flatten)]
    engine: EngineArguments,

    #[command(flatten, next_help_heading = "GPU")]
    gpu: GpuOptions,
}

#[derive(Clone, Copy, Debug)]
struct Capacity(Option<u64>);

fn parse_capacity(text: &str) -> Result<Capacity, String> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok(Capacity(None));
    }
    let size = parse_size(text)?;
    (size >= 64 << 10).then_some(Capacity(Some(size))).ok_or_else(|| "a capacity is at least 64K, or \"none\"".into())
}

fn parse_expendable(given: OsString) -> Result<(PathBuf, Limit), String> {
    let mut parts = given.as_bytes().rsplitn(2, |&byte| byte == b'=');
    let (path, limit) = match (parts.next().unwrap_or_default(), parts.next()) {
        (limit, Some(path)) => (path.trim_ascii_end(), String::from_utf8_lossy(limit).parse()?),
        (path, None) => (path, Limit::Unchanged),
    };
    let path = PathBuf::from(OsStr::from_bytes(path));
    if path.as_os_str().is_empty() || has_swallowed_a_limit(&path.to_string_lossy()) {
        return Err("give one directory of the volume, and after = its limit: kv=2T".into());
    }
    Ok((path, limit))
}

fn parse_listen_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim().to_ascii_lowercase();
    let on_loopback = text.trim_start_matches("localhost:").parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or_else(|_| text.parse())
        .map_err(|_| "give a port, or an IP address and a port: 9464, 0.0.0.0:9464".into())
}

/// `spillfs` under one of the user's XDG directories.
fn user_directory(variable: &str, under_home: &str) -> Option<PathBuf> {
    let set = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(set.or_else(|| Some(std::env::home_dir()?.join(under_home)))?.join("spillfs"))
}

fn store_in_home(mountpoint: &Path) -> Result<PathBuf> {
    let data = user_directory("XDG_DATA_HOME", ".local/share");
    let data = data.ok_or_else(|| Error::invalid("there is no home directory to keep a store in; give --store"))?;
    default_store(&data, mountpoint)
}

/// Schedulers point $TMPDIR at a node's own drive. Swap space in memory would be of no use.
fn default_scratch_store() -> PathBuf {
    let named = std::env::var_os("TMPDIR").and_then(|path| Path::new(&path).canonicalize().ok());
    let is_on_a_drive =
        |path: &PathBuf| mounts::holding(path).is_some_and(|mount| mount.kind != "tmpfs" && !mount.is_spillfs());
    named.filter(is_on_a_drive).unwrap_or("/var/tmp".into())
}

impl MountFlags {
    fn cache_size(&self) -> Result<CacheSize> {
        let CacheSize::Fixed(size) = self.cache else { return Ok(self.cache) };
        let (memory, least) = (memory_limit(), FEWEST_BLOCKS * self.engine.block_size);
        let why = match size {
            _ if size < least => format!("it must hold {FEWEST_BLOCKS} blocks, {}", format_size(least)),
            _ if size > memory / 10 * 9 => format!("there is only {} of memory", format_size(memory)),
            _ => return Ok(self.cache),
        };
        Err(Error::invalid(format!("--cache {} will not do: {why}", format_size(size))))
    }

    fn store_paths(&self, mountpoint: &Path, access: SetAccess) -> Result<Vec<PathBuf>> {
        self.stores.iter().try_for_each(|store| refuse_if_mistyped(store))?;
        let given = match access {
            _ if !self.stores.is_empty() => self.stores.clone(),
            SetAccess::Scratch => vec![default_scratch_store()],
            _ => vec![store_in_home(mountpoint)?],
        };
        let check = |path: &PathBuf| {
            let path = resolved(path)?;
            let why = match mounts::holding(&path) {
                _ if path.starts_with(mountpoint) => "it is inside the mountpoint",
                _ if mountpoint.starts_with(&path) && access != SetAccess::Scratch => "the mountpoint is inside it",
                Some(mount) if mount.is_spillfs() => "it is inside another spillfs mount",
                _ => return Ok(path),
            };
            Err(Error::invalid(format!("store {}: {why}", quoted(&path))))
        };
        given.iter().map(check).collect()
    }

    fn expendable_directories(&self, mountpoint: &Path) -> Result<Vec<(PathBuf, Limit)>> {
        let inside = |(path, limit): &(PathBuf, Limit)| {
            let about = || format!("--expendable {}", quoted(path));
            refuse_if_unexpanded(path).context(about)?;
            let relative = path.strip_prefix(mountpoint).unwrap_or(path);
            let stays_inside =
                relative.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            let outside = || Error::invalid("it is not in the volume; give a path relative to the mountpoint");
            stays_inside.then(|| (relative.into(), *limit)).ok_or_else(outside).context(about)
        };
        self.expendable.iter().map(inside).collect()
    }

    pub fn options(&self, mountpoint: &Path, access: SetAccess) -> Result<DaemonOptions> {
        let (mountpoint, is_scratch) = (resolved(mountpoint)?, access == SetAccess::Scratch);
        let state = user_directory("XDG_STATE_HOME", ".local/state").filter(|_| !is_scratch);
        let set = SetOptions {
            checksum: (self.checksum || self.no_checksum).then_some(self.checksum),
            capacity: self.capacity.map(|capacity| capacity.0),
            drive_notes: state.map(|state| state.join("drives")),
            ..SetOptions::new(
                self.store_paths(&mountpoint, access)?,
                access,
                &format!("mounted at {}", quoted(&mountpoint)),
            )
        };
        let log = self.log.as_deref().map(resolved).transpose()?;
        if log.as_ref().is_some_and(|log| log.starts_with(&mountpoint)) {
            return Err(Error::invalid("--log cannot be inside the mountpoint"));
        }
        Ok(DaemonOptions {
            volume: VolumeOptions {
                cache_size: self.cache_size()?,
                flush: self.flush.unwrap_or(if is_scratch { FlushMode::Lazy } else { FlushMode::Close }),
                learns: !self.no_learn,
                read_only: false,
                users: if self.allow_other { Users::Many } else { Users::One },
                clock: std::time::Instant::elapsed,
            },
            engine: (&self.engine).into(),
            fuse: MountOptions { allow_other: self.allow_other, no_exec: self.no_exec, page_cache: self.page_cache },
            gpu: self.gpu.clone(),
            metrics: self.metrics,
            job: None,
            expendable: self.expendable_directories(&mountpoint)?,
            log,
            set,
            mountpoint,
        })
    }
}
