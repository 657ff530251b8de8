//! Handing descriptors to another copy of this program by their numbers.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};

use super::error::Result;

/// Duplicates `file` without close-on-exec, so every program that is started while the duplicate is open inherits it.
pub fn inheritable(file: impl AsFd) -> Result<OwnedFd> {
    let copy = fcntl_dupfd_cloexec(file, 3)?;
    fcntl_setfd(&copy, FdFlags::empty())?;
    Ok(copy)
}

/// Takes ownership of an inherited descriptor, and sets close-on-exec on it. Call this once for each number.
pub fn take_inherited(number: RawFd) -> Result<OwnedFd> {
    // SAFETY: the first call fails for a number that is not open, and nothing else owns an inherited descriptor.
    unsafe {
        if libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) != 0 {
            return Err(std::io::Error::last_os_error().into());
        }
        Ok(OwnedFd::from_raw_fd(number))
    }
}
