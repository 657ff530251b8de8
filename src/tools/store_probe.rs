//! Tries out a store, and leaves nothing in it. Any call here may hang, so `probe` runs it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{self, Advice, AtFlags, Mode, OFlags, StatVfsMountFlags};
use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Errno, Error, Result};
use crate::base::mounts::shared_filesystem;
use crate::base::text::escaped;
use crate::client::mountpoint::resolved;
use crate::store::{MANIFEST, SCRATCH_MARKER, nearest_existing, probe_direct_io, read_manifest, refuse_if_mistyped};

#[derive(Serialize, Deserialize)]
pub struct StoreReport {
    /// Absolute, free of links, and escaped.
    pub path: String,
    /// If false, the directory that the store would be made in was tried.
    pub exists: bool,
    pub device: Option<u64>,
    /// The type of its filesystem, if other machines may have that mounted too.
    pub shared_filesystem: Option<String>,
    /// It is the first of a set that has no checksums.
    pub lacks_checksums: bool,
    /// For a sound store, whether it takes O_DIRECT.
    pub outcome: Result<bool>,
}

pub fn examine_mounted(store: &Path) -> StoreReport {
    let outcome = open_directory(store).and_then(|directory| match read_manifest(store)? {
        Some(_) => try_out(&directory),
        None if store.join(SCRATCH_MARKER).exists() => try_out(&directory),
        None => Err(Error::new(Errno::NOENT, format!("its {MANIFEST} is gone"))),
    });
    report(store, store, outcome)
}

/// Fails if `mount` would refuse the path itself.
pub fn examine_given(store: &Path) -> Result<StoreReport> {
    refuse_if_mistyped(store)?;
    let store = resolved(store)?;
    let tried = nearest_existing(&store);
    let outcome = open_directory(tried).and_then(|directory| read_manifest(&store).and_then(|_| try_out(&directory)));
    Ok(report(&store, tried, outcome))
}

fn report(store: &Path, tried: &Path, outcome: Result<bool>) -> StoreReport {
    let device = tried.metadata().ok().map(|status| status.dev());
    let manifest = read_manifest(store).ok().flatten().unwrap_or_default();
    let lacks_checksums = manifest["index"] == 0 && manifest["checksum"] == false;
    let shared_filesystem = shared_filesystem(tried);
    StoreReport { path: escaped(store), exists: store == tried, device, shared_filesystem, lacks_checksums, outcome }
}

fn open_directory(path: &Path) -> Result<OwnedFd> {
    fs::open(path, OFlags::PATH | OFlags::DIRECTORY, Mode::empty()).context(|| "cannot open it")
}

fn try_out(directory: &OwnedFd) -> Result<bool> {
    if fs::fstatvfs(directory).context(|| "cannot ask its filesystem")?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return Err(Error::new(Errno::ROFS, "its filesystem is read-only"));
    }
    write_and_read_back(&scratch_file(directory).context(|| "cannot make a file in it")?)?;
    Ok(probe_direct_io(directory).context(|| "cannot try O_DIRECT")?.is_some())
}

/// A file with no name.
fn scratch_file(directory: &OwnedFd) -> Result<File> {
    let private = Mode::from(0o600);
    match fs::openat(directory, ".", OFlags::RDWR | OFlags::TMPFILE, private) {
        Err(Errno::OPNOTSUPP) => {}
        other => return Ok(other?.into()),
    }
    let name = format!(".spillfs-probe-{:016x}", fastrand::u64(..));
    let file = fs::openat(directory, &name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, private)?;
    fs::unlinkat(directory, &name, AtFlags::empty())?;
    Ok(file.into())
}

fn write_and_read_back(file: &File) -> Result<()> {
    let (mut written, mut read) = ([0; 4096], [0; 4096]);
    fastrand::fill(&mut written);
    file.write_all_at(&written, 0).context(|| "cannot write to it")?;
    file.sync_all().context(|| "cannot sync a write")?;
    // So that the drive answers the read, and not the page cache.
    _ = fs::fadvise(file, 0, None, Advice::DontNeed);
    file.read_exact_at(&mut read, 0).context(|| "cannot read back a write")?;
    if read == written { Ok(()) } else { Err(Error::io("a write read back changed")) }
}
