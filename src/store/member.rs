//! One store directory of a set.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, Mode, OFlags, StatxFlags};

use crate::base::error::{Context, Errno, Result};
use crate::base::notices::Notices;
use crate::base::text::quoted;
use crate::engine::PAGE;

pub const DATA: &str = "data";

/// What a filesystem asks of O_DIRECT transfers.
#[derive(Clone, Copy, Debug)]
pub struct DirectIo {
    pub alignment: u64,
}

pub struct Member {
    pub path: PathBuf,
    /// Holds the store's lock.
    pub directory: OwnedFd,
    pub device: u64,
    pub direct: Option<DirectIo>,
    pub(super) stripes: Arc<OwnedFd>,
}

pub fn open_directory(parent: impl AsFd, name: impl rustix::path::Arg) -> Result<OwnedFd> {
    Ok(fs::openat(
        parent,
        name,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

/// Opens a directory under the store's private part.
pub fn open_area(store: &OwnedFd, name: &str) -> Result<OwnedFd> {
    open_directory(open_directory(store, DATA)?, name).context(|| format!("cannot open its {DATA}/{name}"))
}

/// An empty file, open for O_DIRECT. Its name goes on drop.
pub struct ScratchFile<D: AsFd> {
    pub file: Arc<OwnedFd>,
    directory: D,
    name: String,
}

impl<D: AsFd> ScratchFile<D> {
    fn create(directory: D) -> Result<Self> {
        let name = format!(".spillfs-probe-{:016x}", fastrand::u64(..));
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::DIRECT | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        // A filesystem that refuses O_DIRECT may have made the file first.
        let remove = |_: &Errno| _ = fs::unlinkat(&directory, &name, AtFlags::empty());
        let file = fs::openat(&directory, &name, flags, Mode::from(0o600)).inspect_err(remove)?;
        Ok(Self { file: file.into(), directory, name })
    }
}

impl<D: AsFd> Drop for ScratchFile<D> {
    fn drop(&mut self) {
        _ = fs::unlinkat(&self.directory, &self.name, AtFlags::empty());
    }
}

/// Asks the filesystem of `directory`. `None` if it refuses O_DIRECT.
pub fn probe_direct_io(directory: impl AsFd) -> Result<Option<DirectIo>> {
    let file = match ScratchFile::create(directory) {
        Err(error) if error.errno == Errno::INVAL => return Ok(None),
        other => other?.file.clone(),
    };
    let alignment = match fs::statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
        Ok(status) if status.stx_mask & StatxFlags::DIOALIGN.bits() != 0 => {
            u64::from(status.stx_dio_offset_align.max(status.stx_dio_mem_align))
        }
        _ => PAGE,
    };
    Ok((1..=PAGE).contains(&alignment).then_some(DirectIo { alignment }))
}

impl Member {
    pub fn open(path: &Path, directory: OwnedFd, writable: bool, notices: &Notices) -> Result<Self> {
        let stripes = open_area(&directory, "stripes")?;
        let direct = match writable.then(|| probe_direct_io(&stripes)) {
            // A drive that is out of inodes must still mount, so that files can be deleted.
            Some(Err(error)) if error.errno == Errno::NOSPC => Some(DirectIo { alignment: PAGE }),
            probed => probed.transpose()?.flatten(),
        };
        if writable && direct.is_none() {
            notices.add(format!(
                "store {} refuses O_DIRECT, so its data passes through the page cache; put it on ext4 or XFS",
                quoted(path)
            ));
        }
        let device = fs::fstat(&directory)?.st_dev;
        Ok(Self { path: path.into(), directory, device, direct, stripes: stripes.into() })
    }

    pub fn scratch_file(&self) -> Result<ScratchFile<Arc<OwnedFd>>> {
        ScratchFile::create(self.stripes.clone()).context(|| "cannot make a file for O_DIRECT")
    }
}
