//! Notifications to the kernel about its caches.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier};
use procfs_core::{FromRead, process::Stat};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::base::process::NOTIFYING_THREAD;
use crate::base::ranges::{Span, length};
use crate::volume::KernelCache;

/// Threads that are never seen asleep for this long have served far more than what was queued.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

/// How many write-backs have been read from the kernel, and are not yet in their file's queue.
#[derive(Default)]
pub struct ArrivingWriteBacks(AtomicU32);

impl ArrivingWriteBacks {
    pub fn while_queueing<T>(&self, queue: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, SeqCst);
        let queued = queue();
        self.0.fetch_sub(1, SeqCst);
        queued
    }
}

pub struct Kernel {
    pub notifier: Notifier,
    pub connection: Arc<OwnedFd>,
    /// The minor number of the mount's device.
    pub connection_number: u32,
    pub arriving_write_backs: Arc<ArrivingWriteBacks>,
}

impl Kernel {
    /// If the daemon is killed meanwhile, the thread's name tells `end_stuck_daemons` which connection to abort.
    fn waiting_for_pages(&self, notify: impl FnOnce() -> std::io::Result<()>) {
        let usual_name = rustix::thread::name().unwrap_or_default();
        let name = CString::new(format!("{NOTIFYING_THREAD}{}", self.connection_number)).unwrap_or_default();
        _ = rustix::thread::set_name(&name);
        _ = notify();
        _ = rustix::thread::set_name(&usual_name);
    }
}

impl KernelCache for Kernel {
    fn drop_pages(&self, id: u64, span: &Span) {
        let start = span.start.min(i64::MAX as u64 / 2);
        // A length of zero means "to the end".
        let len = if span.end > i64::MAX as u64 { 0 } else { length(span) };
        self.waiting_for_pages(|| self.notifier.inval_inode(INodeNo(id), start as i64, len as i64));
    }

    /// No notification waits for these, so this follows them: out of the kernel's queue, through the threads
    /// that read it, and into the volume.
    fn await_write_backs(&self) {
        let deadline = Instant::now() + LONGEST_WAIT;
        let wait_while = |condition: &dyn Fn() -> bool| {
            while condition() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_micros(20));
            }
        };
        wait_while(&|| {
            let mut queue = [PollFd::new(&self.connection, PollFlags::IN)];
            poll(&mut queue, Some(&Timespec::default())).is_ok() && queue[0].revents() == PollFlags::IN
        });
        for thread in std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
            wait_while(&|| is_running_fuse_thread(&thread.path()));
        }
        wait_while(&|| self.arriving_write_backs.0.load(SeqCst) > 0);
    }

    fn drop_attributes(&self, id: u64) {
        _ = self.notifier.inval_inode(INodeNo(id), -1, 0);
    }

    /// fuser lacks this notification, and kernels before 6.18 refuse it.
    fn prune(&self, id: u64) {
        const NOTIFY_PRUNE: u32 = 9;
        // The header's length, code and request; the count of ids, and spare fields.
        let head = [40, NOTIFY_PRUNE, 0, 0, 1, 0, 0, 0].map(u32::to_ne_bytes);
        _ = rustix::io::write(&self.connection, &[head.as_flattened(), &id.to_ne_bytes()].concat());
    }

    fn note_growth(&self, id: u64, size: u64, last_byte: u8) {
        // Appends and asynchronous reads trust the cached size even when it is marked stale.
        // Storing data at the new end is the one notification that sets it.
        self.waiting_for_pages(|| self.notifier.store(INodeNo(id), size - 1, &[last_byte]));
    }
}

fn is_running_fuse_thread(thread: &Path) -> bool {
    Stat::from_file(thread.join("stat")).is_ok_and(|stat| stat.comm.starts_with("fuser-") && stat.state != 'S')
}
