//! A memfd that another process may change at any time, so it is copied and never borrowed.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{self, MemfdFlags, SealFlags};

use super::copy::copy_raw;
use super::mapping::Mapping;
use crate::base::error::{Context, Errno, Error, Result};

pub struct SharedMemory {
    mapping: Mapping,
    /// Its owner can free a hugetlb page that then cannot be had again. So the kernel makes the copies, which
    /// fail where ours would raise SIGBUS.
    may_fault: bool,
    has_faulted: AtomicBool,
}

impl SharedMemory {
    /// Makes a sealed memfd for another process to map.
    pub fn create(len: usize) -> Result<(Self, OwnedFd)> {
        let file = fs::memfd_create("spillfs", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok((Self::map(&file)?, file))
    }

    /// Maps a whole memfd.
    pub fn map(file: impl AsFd) -> Result<Self> {
        if !fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(Error::invalid("the memory must be a memfd sealed with F_SEAL_SHRINK"));
        }
        let (len, filesystem) = (fs::fstat(&file)?.st_size as usize, fs::fstatfs(&file)?);
        if len == 0 {
            return Err(Error::invalid("the memfd is empty"));
        }
        let mapping = Mapping::shared(file, len, filesystem.f_bsize as usize);
        let mapping = mapping.context(|| "cannot map the memfd for writing")?;
        let memory = Self { mapping, may_fault: filesystem.f_type != libc::TMPFS_MAGIC, has_faulted: false.into() };
        if memory.may_fault {
            memory.copy_out(0, &mut [0]);
        }
        memory.check().map(|()| memory)
    }

    pub fn len(&self) -> usize {
        self.mapping.len()
    }

    pub fn pointer(&self, at: usize, len: usize) -> *mut u8 {
        self.mapping.pointer(at, len)
    }

    /// Fails if any copy so far has.
    pub fn check(&self) -> Result<()> {
        let cause = "a hugetlb page of the buffer is gone, or seccomp forbids process_vm_readv";
        if self.has_faulted.load(Relaxed) { Err(Error::new(Errno::FAULT, cause)) } else { Ok(()) }
    }

    pub fn copy_in(&self, at: usize, from: &[u8]) {
        // SAFETY: the range is checked, and no slice ever points into shared memory.
        unsafe { self.copy(self.pointer(at, from.len()), from.as_ptr(), from.len()) };
    }

    pub fn copy_out(&self, at: usize, to: &mut [u8]) {
        // SAFETY: as in `copy_in`. Whatever bytes another process leaves there are valid.
        if !unsafe { self.copy(to.as_mut_ptr(), self.pointer(at, to.len()), to.len()) } {
            // It may hold another file's bytes.
            to.fill(0);
        }
    }

    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`], except that pages of this memory may be missing.
    unsafe fn copy(&self, to: *mut u8, from: *const u8, len: usize) -> bool {
        if !self.may_fault {
            // SAFETY: the caller's promise, and no page is missing.
            unsafe { copy_raw(to, from, len) };
            return true;
        }
        let [to, from] = [to, from.cast_mut()].map(|start| libc::iovec { iov_base: start.cast(), iov_len: len });
        // SAFETY: the caller's promise.
        let is_whole = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) } == len as isize;
        self.has_faulted.fetch_or(!is_whole, Relaxed);
        is_whole
    }
}
