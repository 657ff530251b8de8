//! Handing descriptors to another copy of this program by their numbers.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};

use super::error::Result;

/// A duplicate that every program inherits which is started while it is open.
pub fn inheritable(file: impl AsFd) -> Result<OwnedFd> {
    let copy = fcntl_dupfd_cloexec(file, 3)?;
    fcntl_setfd(&copy, FdFlags::empty())?;
    Ok(copy)
}

/// Takes one over, and keeps it from this process's own children. Call it once for each number.
pub fn take_inherited(number: RawFd) -> Result<OwnedFd> {
    // SAFETY: the first call fails for a number that is not open, and nothing else owns an inherited descriptor.
    unsafe {
        if libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) != 0 {
            return Err(std::io::Error::last_os_error().into());
        }
        Ok(OwnedFd::from_raw_fd(number))
    }
}
