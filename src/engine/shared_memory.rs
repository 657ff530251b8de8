//! Memory that another process may change at any time, so no slice of it is ever handed out.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{self, MemfdFlags, SealFlags};

use super::PAGE;
use super::copy::copy_raw;
use super::mapping::Mapping;
use crate::base::error::{Context, Errno, Error, Result};

/// A copy of this size is worth its system call, and stays in the processor's cache.
const CACHED_COPY: usize = 128 << 10;

pub struct SharedMemory {
    mapping: Mapping,
    /// The file, if it is not sealed against shrinking. Its size must then be checked, because after a truncation the
    /// rest of the last page reads as zeros and does not fault.
    shrinkable_file: Option<OwnedFd>,
    /// The memory's owner can shrink it, or free a hugetlb page that then cannot be allocated again. Copies then use
    /// `process_vm_readv`, which returns an error where a plain copy would raise SIGBUS.
    may_fault: bool,
    has_faulted: AtomicBool,
}

/// Also tests for shared memory: no other kind of file has seals, and asking one for them has no side effect.
pub fn seals_of(file: impl AsFd) -> Result<SealFlags> {
    fs::fcntl_get_seals(file).map_err(|_| Error::invalid("it is neither a memfd nor a file on tmpfs or hugetlbfs"))
}

pub(super) fn missing_page() -> Error {
    let causes = "it was shrunk, its tmpfs or the hugetlb pool is full, or seccomp forbids process_vm_readv";
    Error::new(Errno::FAULT, format!("a page of the buffer cannot be reached: {causes}"))
}

impl SharedMemory {
    /// Makes a sealed memfd for another process to map.
    pub fn create(len: usize) -> Result<(Self, OwnedFd)> {
        let file = fs::memfd_create("spillfs", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok((Self::map(&file)?, file))
    }

    /// Maps the whole of a memfd, or of a file on tmpfs or hugetlbfs.
    pub fn map(file: impl AsFd) -> Result<Self> {
        let is_sealed = seals_of(&file)?.contains(SealFlags::SHRINK);
        let (len, filesystem) = (fs::fstat(&file)?.st_size as usize, fs::fstatfs(&file)?);
        if len == 0 {
            return Err(Error::invalid("the memory is empty"));
        }
        let mapping = Mapping::shared(&file, len, filesystem.f_bsize as usize);
        let memory = Self {
            mapping: mapping.context(|| "cannot map the memory for writing")?,
            shrinkable_file: (!is_sealed).then(|| file.as_fd().try_clone_to_owned()).transpose()?,
            may_fault: !is_sealed || filesystem.f_type != libc::TMPFS_MAGIC,
            has_faulted: false.into(),
        };
        if memory.may_fault {
            memory.copy_out(0, &mut [0]);
        }
        memory.check(0).map(|()| memory)
    }

    pub fn can_shrink(&self) -> bool {
        self.shrinkable_file.is_some()
    }

    pub fn len(&self) -> usize {
        self.mapping.len()
    }

    pub fn pointer(&self, at: usize, len: usize) -> *mut u8 {
        self.mapping.pointer(at, len)
    }

    /// Fails if the memory no longer reaches to `end`, or if any copy so far has failed.
    pub fn check(&self, end: usize) -> Result<()> {
        let size = self.shrinkable_file.as_ref().map(fs::fstat).transpose()?.map(|status| status.st_size as usize);
        if let Some(size) = size.filter(|&size| size < end) {
            return Err(Error::new(Errno::FAULT, format!("the buffer was shrunk to {size} bytes")));
        }
        if self.has_faulted.load(Relaxed) { Err(missing_page()) } else { Ok(()) }
    }

    pub fn copy_in(&self, at: usize, from: &[u8]) {
        // SAFETY: the range is checked, and nothing relies on shared memory staying as it is.
        unsafe { self.copy(self.pointer(at, from.len()), from.as_ptr(), from.len()) };
    }

    pub fn copy_out(&self, at: usize, to: &mut [u8]) {
        // SAFETY: as in `copy_in`. Whatever bytes another process leaves there are valid.
        if !unsafe { self.copy(to.as_mut_ptr(), self.pointer(at, to.len()), to.len()) } {
            // `to` may still hold another file's bytes.
            to.fill(0);
        }
    }

    /// The CRC-32 of each page. A page that another process changes meanwhile gets an arbitrary CRC.
    pub fn page_crcs(&self, at: usize, len: usize) -> Vec<u32> {
        let crcs_of = |bytes: &[u8]| bytes.chunks(PAGE as usize).map(crc32fast::hash).collect::<Vec<_>>();
        if !self.may_fault {
            // SAFETY: the range is checked, and no page is missing. The slice serves only the CRC, which is mere
            // arithmetic, and so stays within it whatever bytes it meets. A copy would cost a third as much again.
            return crcs_of(unsafe { std::slice::from_raw_parts(self.pointer(at, len), len) });
        }
        let mut copy = vec![0; len.min(CACHED_COPY)];
        let crcs_from = |start: usize| {
            let part = &mut copy[..CACHED_COPY.min(len - start)];
            self.copy_out(at + start, part);
            crcs_of(part)
        };
        (0..len).step_by(CACHED_COPY).flat_map(crcs_from).collect()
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
