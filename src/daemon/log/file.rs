//! A log file that is moved aside when it is full.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Mode, OFlags};
use signal_hook::consts::SIGXFSZ;

use crate::base::error::{Errno, Result};
use crate::base::size::MIB;

const LONGEST_LOG: u64 = 16 * MIB;

pub struct LogFile {
    /// Held open, so that a new file never lands under a drive that was unmounted meanwhile.
    directory: OwnedFd,
    name: PathBuf,
    file: File,
    is_stderr: bool,
}

fn open_for_appending(directory: &OwnedFd, name: &Path) -> Result<File> {
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat(directory, name, flags, Mode::from(0o600))?.into())
}

impl LogFile {
    /// `path` is absolute.
    pub fn open(path: &Path) -> Result<Self> {
        // Unless SIGXFSZ is caught, a log longer than `ulimit -f` kills the process.
        signal_hook::flag::register(SIGXFSZ, std::sync::Arc::default())?;
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
        let directory = fs::open(parent, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let file = open_for_appending(&directory, name.as_ref())?;
        Ok(Self { directory, name: name.into(), file, is_stderr: false })
    }

    pub fn become_stderr(&mut self) -> Result<()> {
        self.is_stderr = true;
        Ok(rustix::stdio::dup2_stderr(&self.file)?)
    }

    pub fn append(&mut self, lines: &[u8]) -> Result<()> {
        // The size is read each time, since others write to the file too, and logrotate may have emptied it.
        let status = self.file.metadata()?;
        if status.is_file() && status.len() + lines.len() as u64 > LONGEST_LOG {
            self.start_afresh(&status)?;
        }
        Ok(self.file.write_all(lines)?)
    }

    fn start_afresh(&mut self, full: &std::fs::Metadata) -> Result<()> {
        let Self { directory, name, .. } = &*self;
        let named = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW);
        let has_the_name = named.is_ok_and(|named| (named.st_dev, named.st_ino) == (full.dev(), full.ino()));
        if has_the_name && fs::renameat(directory, name, directory, name.with_extension("log.old")).is_err() {
            // The log cannot be renamed, so empty it: the newest lines matter most.
            return Ok(self.file.set_len(0)?);
        }
        self.file = open_for_appending(directory, name)?;
        if self.is_stderr { self.become_stderr() } else { Ok(()) }
    }
}
