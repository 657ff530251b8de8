//! Memory mappings: the pool's own, and those shared with other processes.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::ptr;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::copy::copy_raw;
use crate::base::error::{Context, Error, Result};

const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Readable, writable memory that starts on a huge page boundary.
pub(super) struct Mapping {
    reservation: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn reserve(len: usize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len + HUGE_PAGE, access, MapFlags::PRIVATE) }?;
        Ok(Self { reservation: start.cast(), len })
    }

    pub fn private(len: usize) -> Result<Self> {
        let mapping = Self::reserve(len, READ_WRITE)?;
        for advice in [Advice::LinuxHugepage, Advice::LinuxDontDump, Advice::LinuxDontFork] {
            // SAFETY: the range is ours, and none of this advice changes its contents.
            _ = unsafe { mm::madvise(mapping.pointer(0, len).cast(), len, advice) };
        }
        Ok(mapping)
    }

    fn shared(file: impl AsFd, len: usize) -> Result<Self> {
        let mapping = Self::reserve(len, ProtFlags::empty())?;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces only the reservation just made.
        unsafe { mm::mmap(mapping.pointer(0, len).cast(), len, READ_WRITE, flags, file, 0) }?;
        Ok(mapping)
    }

    pub fn lock(&self) -> Result<()> {
        // SAFETY: the range is ours, and locking leaves its contents alone.
        Ok(unsafe { mm::mlock(self.pointer(0, self.len).cast(), self.len) }?)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of `len` bytes at `at`, which must lie inside the mapping.
    pub fn pointer(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at <= self.len && len <= self.len - at, "access outside a mapping");
        self.reservation.map_addr(|address| address.next_multiple_of(HUGE_PAGE) + at)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: whoever uses a pointer into the mapping also keeps the mapping alive.
        _ = unsafe { mm::munmap(self.reservation.cast(), self.len + HUGE_PAGE) };
    }
}

/// A memfd that another process may change at any time, so it is copied and never borrowed.
pub struct SharedMemory(Mapping);

impl SharedMemory {
    /// Makes a sealed memfd for another process to map.
    pub fn create(len: usize) -> Result<(Self, OwnedFd)> {
        let file = fs::memfd_create("spillfs", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok((Self::map(&file)?, file))
    }

    /// Maps a whole memfd. Anything that could make an access fault later is refused.
    pub fn map(file: impl AsFd) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || fs::fstatfs(&file)?.f_type != libc::TMPFS_MAGIC {
            return Err(Error::invalid("the memory must be a memfd sealed with F_SEAL_SHRINK, without MFD_HUGETLB"));
        }
        match fs::fstat(&file)?.st_size {
            0 => Err(Error::invalid("the memfd is empty")),
            len => Mapping::shared(file, len as usize).map(Self).context(|| "cannot map the memfd for writing"),
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn pointer(&self, at: usize, len: usize) -> *mut u8 {
        self.0.pointer(at, len)
    }

    pub fn copy_in(&self, at: usize, from: &[u8]) {
        // SAFETY: the range is checked, and no slice ever points into shared memory.
        unsafe { copy_raw(self.pointer(at, from.len()), from.as_ptr(), from.len()) }
    }

    pub fn copy_out(&self, at: usize, to: &mut [u8]) {
        // SAFETY: as in `copy_in`. Whatever bytes another process leaves there are valid.
        unsafe { copy_raw(to.as_mut_ptr(), self.pointer(at, to.len()), to.len()) }
    }
}
