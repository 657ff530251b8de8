//! The directories of scratch volumes: made inside the given stores, and removed with their daemon or after it.
//!
//! Such a directory has a marker in place of a manifest, so nothing else takes it for a store, and no store is taken
//! for it. Its daemon keeps the marker locked.

use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{self, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::manifest::MANIFEST;
use super::member::DATA;
use crate::base::error::{Context, Error, Result, if_exists};
use crate::base::mounts;
use crate::base::process::boot_id;
use crate::base::text::{quoted, random_name};

pub const SCRATCH_MARKER: &str = "scratch.json";
const PREFIX: &str = "spillfs-scratch-";
const LOGS: [&str; 2] = ["spillfs.log", "spillfs.log.old"];
/// A directory that has had no marker for longer than this was abandoned while it was being made.
const LONGEST_CREATION: Duration = Duration::from_secs(600);

/// The volume's mountpoint, where a killed daemon leaves a dead mount to be removed.
#[derive(Clone, Serialize, Deserialize)]
pub struct ScratchMountpoint {
    /// Escaped.
    pub path: String,
    /// The directory was made for this volume alone.
    pub is_temporary: bool,
}

#[derive(Serialize, Deserialize)]
struct Marker {
    /// The directory's own name. A copy under another name does not match, and so is never removed.
    directory: String,
    boot: Option<String>,
    mountpoint: ScratchMountpoint,
}

/// Removed on drop.
pub struct ScratchDirectory {
    pub path: PathBuf,
    marker: File,
}

impl ScratchDirectory {
    pub fn create(parent: &Path, mountpoint: &ScratchMountpoint) -> Result<Self> {
        if let Some(store) = parent.ancestors().find(|above| above.join(MANIFEST).exists()) {
            let place = if store == parent { "is".into() } else { format!("lies in {}, which is", quoted(store)) };
            return Err(Error::invalid(format!(
                "it {place} an ordinary store; give a scratch volume another directory"
            )));
        }
        std::fs::create_dir_all(parent)?;
        let name = format!("{PREFIX}{}", random_name()?);
        let path = parent.join(&name);
        DirBuilder::new().mode(0o700).create(&path).context(|| "cannot make a directory in it")?;
        let marker = File::create_new(path.join(SCRATCH_MARKER)).inspect_err(|_| _ = std::fs::remove_dir(&path))?;
        let mut made = Self { path, marker };
        // The marker counts once it has its text, which is after it is locked.
        made.marker.lock().context(|| "cannot lock a file in it")?;
        let marker = Marker { directory: name, boot: boot_id(), mountpoint: mountpoint.clone() };
        made.marker.write_all(&serde_json::to_vec(&marker).map_err(std::io::Error::from)?)?;
        // Data that a power loss left without a marker would stay for ever.
        made.marker.sync_all()?;
        File::open(&made.path)?.sync_all()?;
        Ok(made)
    }

    /// This user's scratch directories in `parent` whose daemons are dead.
    pub fn abandoned_in(parent: &Path) -> impl Iterator<Item = (Self, ScratchMountpoint)> {
        std::fs::read_dir(parent).into_iter().flatten().flatten().filter_map(|item| {
            let name = item.file_name().into_string().ok().filter(|name| name.starts_with(PREFIX))?;
            let status = item.metadata().ok()?;
            if !status.is_dir() || status.uid() != rustix::process::geteuid().as_raw() {
                return None;
            }
            if status.modified().ok()?.elapsed().is_ok_and(|age| age > LONGEST_CREATION) {
                remove_if_unfinished(&item.path());
            }
            Self::take_over(item.path(), &name)
        })
    }

    fn take_over(path: PathBuf, name: &str) -> Option<(Self, ScratchMountpoint)> {
        let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(fs::open(path.join(SCRATCH_MARKER), flags, Mode::empty()).ok()?);
        file.try_lock().ok()?;
        let marker: Marker = serde_json::from_reader(&file).ok()?;
        // On a shared filesystem, a free lock does not show that a daemon on another machine is dead.
        let is_local = mounts::shared_filesystem(&path).is_none();
        let is_dead = is_local || (marker.boot.is_some() && marker.boot == boot_id());
        (is_dead && marker.directory == name && !path.join(MANIFEST).exists())
            .then(|| (Self { path, marker: file }, marker.mountpoint))
    }

    /// Removes only what a daemon makes. The marker goes last, so that the next daemon can finish an interrupted
    /// removal.
    fn remove(&self) -> Result<()> {
        if let Some(mount) = mounts::all().into_iter().find(|mount| mount.point.starts_with(&self.path)) {
            return Err(Error::invalid(format!("something is mounted at {}", quoted(mount.point))));
        }
        if_exists(std::fs::remove_dir_all(self.path.join(DATA)))?;
        for name in LOGS.into_iter().chain([SCRATCH_MARKER]) {
            if_exists(std::fs::remove_file(self.path.join(name)))?;
        }
        if_exists(std::fs::remove_dir(&self.path)).map(drop)
    }
}

impl Drop for ScratchDirectory {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            tracing::warn!("cannot remove the scratch directory {}: {error}", quoted(&self.path));
        }
    }
}

/// Removes a directory whose creation was interrupted. Such a directory holds at most an empty marker.
fn remove_if_unfinished(directory: &Path) {
    let marker = directory.join(SCRATCH_MARKER);
    if marker.symlink_metadata().is_ok_and(|status| status.len() == 0) {
        _ = std::fs::remove_file(marker);
    }
    _ = std::fs::remove_dir(directory);
}
