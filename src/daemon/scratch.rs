//! What a scratch volume has outside its daemon, and clearing away what killed ones have left.

use std::path::{Path, PathBuf};

use super::options::DaemonOptions;
use crate::base::error::{Context, Error, Result};
use crate::base::text::{escaped, quoted, unescaped};
use crate::client::mountpoint::{self, IfBusy, MountState};
use crate::store::{ScratchDirectory, ScratchMountpoint};

/// Removed on drop.
pub struct ScratchSpace {
    directories: Vec<ScratchDirectory>,
    temporary_mountpoint: Option<PathBuf>,
}

impl ScratchSpace {
    pub fn create(options: &DaemonOptions) -> Result<Self> {
        let parents = &options.set.paths;
        clear_abandoned(parents);
        let is_temporary = options.job.as_ref().is_some_and(|job| job.has_temporary_mountpoint);
        let mountpoint = ScratchMountpoint { path: escaped(&options.mountpoint), is_temporary };
        let create = |(index, parent): (usize, &PathBuf)| {
            let made = match parents[..index].contains(parent) {
                true => Err(Error::invalid("it is given twice")),
                false => ScratchDirectory::create(parent, &mountpoint),
            };
            made.context(|| format!("store {}", quoted(parent)))
        };
        Ok(Self {
            directories: parents.iter().enumerate().map(create).collect::<Result<_>>()?,
            temporary_mountpoint: is_temporary.then(|| options.mountpoint.clone()),
        })
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.directories.iter().map(|directory| directory.path.clone()).collect()
    }
}

impl Drop for ScratchSpace {
    fn drop(&mut self) {
        _ = self.temporary_mountpoint.as_ref().map(std::fs::remove_dir);
    }
}

pub fn clear_abandoned(parents: &[PathBuf]) {
    for (directory, left) in parents.iter().flat_map(|parent| ScratchDirectory::abandoned_in(parent)) {
        tracing::info!("removing {}, which a killed daemon left", quoted(&directory.path));
        if let Err(error) = unescaped(&left.path).and_then(|path| clear_mountpoint(path.as_ref(), &left)) {
            tracing::warn!("cannot clear the dead mount at \"{}\": {error}", left.path);
        }
    }
}

fn clear_mountpoint(path: &Path, left: &ScratchMountpoint) -> Result<()> {
    if mountpoint::state(path) == MountState::Dead {
        mountpoint::detach(path, IfBusy::Detach)?;
    }
    if left.is_temporary {
        _ = std::fs::remove_dir(path);
    }
    Ok(())
}
