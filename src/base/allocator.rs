//! Keeps glibc's allocator inside the daemon's memory bound.
#![allow(unsafe_code)]

/// By default glibc raises its mmap and trim thresholds when large blocks are freed, until each thread's arena may keep
/// 64 MiB unused. Setting the thresholds turns that off.
pub fn bound_unused_memory() {
    // Larger than a request's buffer, so that request buffers are still reused without a page fault.
    #[cfg(target_env = "gnu")]
    for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it takes no pointer, and leaves all live allocations alone.
        unsafe { libc::mallopt(threshold, 2 << 20) };
    }
    // Each arena reserves 64 MiB of address space, and a failed allocation ends the daemon.
    #[cfg(target_env = "gnu")]
    if rustix::process::getrlimit(rustix::process::Resource::As).current.is_some() {
        // SAFETY: as above.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 2) };
    }
}

/// Returns free pages to the kernel. Otherwise memory that is freed between live allocations stays in its thread's
/// arena, and short-lived structures add up.
pub fn release_freed_memory() {
    // SAFETY: it takes no pointer, and leaves all live allocations alone.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
