//! New directories for the bench's files, so that it cannot touch anything else.

use std::collections::HashMap;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use crate::base::error::{Context, Errno, Error, Result, if_exists};
use crate::base::size::{MIB, format_size};
use crate::base::terminal::complain;
use crate::base::text::quoted;

/// For a store's own files, and for the last stripe.
const HEADROOM: u64 = 4 * MIB;

/// Removed on drop.
pub struct Scratch {
    pub homes: Vec<PathBuf>,
}

impl Scratch {
    /// Makes a directory under each of `parents`, if `bytes` spread evenly over them will fit.
    pub fn make(parents: &[PathBuf], bytes: u64) -> Result<Self> {
        let mut needs: HashMap<u64, u64> = HashMap::new();
        let mut scratch = Self { homes: Vec::new() };
        for parent in parents {
            let need = needs.entry(parent.metadata().context(|| quoted(parent))?.dev()).or_default();
            *need = need.saturating_add(bytes / parents.len() as u64).saturating_add(HEADROOM);
            let space = rustix::fs::statvfs(parent).context(|| quoted(parent))?;
            let free = space.f_bavail.saturating_mul(space.f_frsize);
            // A filesystem with no limit reports no blocks at all.
            if space.f_blocks > 0 && *need > free {
                let (need, free, parent) = (format_size(*need), format_size(free), quoted(parent));
                let why = format!("{need} does not fit in {parent}, which has {free} free; lower --size");
                return Err(Error::new(Errno::NOSPC, why));
            }
            let home = parent.join(format!("spillfs-bench-{:016x}", fastrand::u64(..)));
            let made = std::fs::DirBuilder::new().mode(0o700).create(&home);
            made.context(|| format!("cannot make a directory in {}", quoted(parent)))?;
            scratch.homes.push(home);
        }
        Ok(scratch)
    }

    pub fn empty(&self) -> Result<()> {
        for home in &self.homes {
            for entry in std::fs::read_dir(home)? {
                let path = entry?.path();
                if path.is_dir() { std::fs::remove_dir_all(path) } else { std::fs::remove_file(path) }?;
            }
        }
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        for home in &self.homes {
            if let Err(error) = if_exists(std::fs::remove_dir_all(home)) {
                complain(format_args!("cannot remove {}: {error}", quoted(home)));
            }
        }
    }
}
