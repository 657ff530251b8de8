//! Memory mappings: the pool's own, and those shared with other processes.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, MlockFlags, ProtFlags};

use super::numa;
use crate::base::error::Result;

pub const HUGE_PAGE: usize = 2 << 20;
const MOST_NODES: usize = 1024;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Readable, writable memory that starts on a huge page boundary.
pub(super) struct Mapping {
    reservation: *mut u8,
    len: usize,
    alignment: usize,
    /// This much of the start is locked.
    locked_len: usize,
}

// SAFETY: a mapping belongs to no thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn reserve(len: usize, alignment: usize, access: ProtFlags) -> Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len + alignment, access, flags) }?;
        Ok(Self { reservation: start.cast(), len, alignment, locked_len: 0 })
    }

    pub fn private(len: usize) -> Result<Self> {
        let mapping = Self::reserve(len, HUGE_PAGE, READ_WRITE)?;
        for advice in [Advice::LinuxHugepage, Advice::LinuxDontDump, Advice::LinuxDontFork] {
            // SAFETY: the range is ours, and none of this advice changes its contents.
            _ = unsafe { mm::madvise(mapping.pointer(0, len).cast(), len, advice) };
        }
        Ok(mapping)
    }

    pub fn shared(file: impl AsFd, len: usize, page_size: usize) -> Result<Self> {
        let mapping = Self::reserve(len, page_size.max(HUGE_PAGE), ProtFlags::empty())?;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces only the reservation just made.
        unsafe { mm::mmap(mapping.pointer(0, len).cast(), len, READ_WRITE, flags, file, 0) }?;
        Ok(mapping)
    }

    /// Interleaves the pages over the NUMA nodes that have cores, unless the process was started with a memory policy.
    pub fn interleave(&self) {
        let nodes = numa::nodes_with_host_memory("/sys/devices/system/node".as_ref());
        let (mut mask, mut policy) = ([0u64; MOST_NODES / 64], 0);
        nodes.iter().filter(|&&node| node < MOST_NODES).for_each(|node| mask[node / 64] |= 1 << (node % 64));
        // SAFETY: the first call writes one integer, and the second reads the mask and leaves our range's contents.
        unsafe {
            if nodes.len() > 1 && libc::syscall(libc::SYS_get_mempolicy, &mut policy, 0, 0, 0, 0) == 0 && policy == 0 {
                let start = self.pointer(0, self.len);
                libc::syscall(libc::SYS_mbind, start, self.len, libc::MPOL_INTERLEAVE, &mask, MOST_NODES, 0);
            }
        }
    }

    /// Locks each page of the first `len` bytes from its first use on.
    pub fn lock(&mut self, len: usize) -> Result<()> {
        // SAFETY: the range is ours, and locking leaves its contents alone.
        unsafe { mm::mlock_with(self.pointer(0, len).cast(), len, MlockFlags::ONFAULT) }?;
        self.locked_len = len;
        Ok(())
    }

    /// Gives pages of a private mapping back to the kernel. They read as zeros afterwards.
    ///
    /// # Safety
    /// Nothing may use `range` meanwhile, or rely on its contents.
    pub unsafe fn release(&self, range: &Range<usize>) {
        let (start, len) = (self.pointer(range.start, range.len()).cast(), range.len());
        let is_locked = range.start < self.locked_len;
        // SAFETY: the caller's promise. The kernel refuses to discard locked pages, so they are unlocked meanwhile.
        unsafe {
            if is_locked {
                _ = mm::munlock(start, len);
            }
            _ = mm::madvise(start, len, Advice::LinuxDontNeed);
            if is_locked {
                _ = mm::mlock_with(start, len, MlockFlags::ONFAULT);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of `len` bytes at `at`, which must lie inside the mapping.
    pub fn pointer(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at <= self.len && len <= self.len - at, "access outside a mapping");
        self.reservation.map_addr(|address| address.next_multiple_of(self.alignment) + at)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: whoever uses a pointer into the mapping also keeps the mapping alive.
        _ = unsafe { mm::munmap(self.reservation.cast(), self.len + self.alignment) };
    }
}
