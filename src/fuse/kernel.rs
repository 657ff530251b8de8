//! Notifications to the kernel about its caches.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use fuser::{INodeNo, Notifier};

use super::write_backs::WriteBacks;
use crate::base::error::Result;
use crate::base::process::NOTIFYING_THREAD;
use crate::base::ranges::{Span, length};
use crate::volume::KernelCache;

pub struct Kernel {
    pub notifier: Notifier,
    pub connection: Arc<OwnedFd>,
    /// The minor number of the mount's device.
    pub connection_number: u32,
    pub write_backs: Arc<WriteBacks>,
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

    fn await_write_backs(&self) -> Result<()> {
        self.write_backs.await_all(&self.connection)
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
