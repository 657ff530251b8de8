//! What a set of format 1 needs before its manifests say 2. It may be repeated, so a crash here does no harm.
//!
//! Files' records are not rewritten: both formats are read, and the first byte tells them apart.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType};

use super::expendable::read_list;
use super::member::{open_area, open_directory};
use super::namespace::read_directory;
use super::record::Record;
use super::records::Records;
use crate::base::error::Result;
use crate::base::text::quoted;
use crate::engine::descriptor_path;

/// Releases of format 1 could drop a directory from the list of expendable ones and leave the setting in its record.
/// Its user has taken it for an ordinary directory since, yet the scan after a crash would start to delete its files.
/// The store must have been closed cleanly, since only then is the list complete.
pub fn lift_unlisted_settings(store: &OwnedFd, records: &Records) -> Result<()> {
    let (listed, files, mut pending) = (read_list(store)?, open_area(store, "files")?, vec![PathBuf::new()]);
    while let Some(path) = pending.pop() {
        let mut visit = || {
            let directory = path.iter().try_fold(files.try_clone()?, open_directory)?;
            lift_if_unlisted(&directory, &path, &listed, records)?;
            read_directory(&directory, 0, |_, _, kind, name: &OsStr| {
                pending.extend((kind == FileType::Directory && name != "." && name != "..").then(|| path.join(name)));
                true
            })
        };
        // One bad directory must not keep the rest from mounting.
        visit().unwrap_or_else(|error| tracing::warn!("cannot look into {}: {error}", quoted(&path)));
    }
    Ok(())
}

fn lift_if_unlisted(directory: &OwnedFd, path: &Path, listed: &BTreeSet<PathBuf>, records: &Records) -> Result<()> {
    let inode = fs::fstat(directory)?.st_ino;
    let record = records.load(&descriptor_path(directory).join("."), inode)?;
    if record.expendable.is_some() && !listed.contains(path) {
        tracing::warn!("{} was once expendable, but is not listed as such; it stays ordinary", quoted(path));
        records.save(directory, inode, &Record { expendable: None, ..record })?;
        fs::fsync(directory)?;
    }
    Ok(())
}
