//! Notes of which filesystem each store was last seen on.
//!
//! When every drive of a set fails to mount, nothing inside the stores can tell that from a first run. So the notes are
//! kept outside the stores, in the user's state directory.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use crate::base::error::{Error, Result};
use crate::base::mounts;
use crate::base::text::{quoted, stable_hash};

fn note_path(notes: &Path, store: &Path) -> PathBuf {
    notes.join(format!("{:016x}", stable_hash(store)))
}

pub fn note_drive(notes: &Path, store: &Path) {
    let note = note_path(notes, store);
    // A read-only home must not stop a mount.
    _ = match mounts::holding(store).filter(|mount| mount.point != Path::new("/")) {
        Some(mount) => {
            std::fs::create_dir_all(notes).and_then(|()| std::fs::write(note, mount.point.as_os_str().as_bytes()))
        }
        None => std::fs::remove_file(note),
    };
}

pub fn refuse_if_drive_is_absent(notes: &Path, store: &Path) -> Result<()> {
    let Ok(drive) = std::fs::read(note_path(notes, store)) else { return Ok(()) };
    let drive = PathBuf::from(OsString::from_vec(drive));
    if mounts::holding(store).is_none_or(|mount| mount.point.starts_with(&drive)) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "it was on a drive mounted at {}, which is not mounted now; mount it, or pass --new-store to start afresh",
        quoted(drive)
    )))
}
