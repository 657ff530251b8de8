//! Keeps glibc's allocator inside the daemon's memory bound.
#![allow(unsafe_code)]

/// Left alone, it raises its thresholds after large blocks were freed, until each thread may keep 64 MiB unused.
pub fn bound_unused_memory() {
    // Above a request's buffer, so that those are still reused without a page fault.
    #[cfg(target_env = "gnu")]
    for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it takes no pointer, and leaves all live allocations alone.
        unsafe { libc::mallopt(threshold, 2 << 20) };
    }
}

/// What a thread has freed between live allocations stays that thread's, so structures that come and go would add up.
pub fn release_freed_memory() {
    // SAFETY: it takes no pointer, and leaves all live allocations alone.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
