//! The inodes that the kernel or a handle refers to, and the end of those that lose their last name.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::Volume;
use super::page_cache::KernelPages;
use crate::base::error::{Errno, Result};
use crate::base::global_lock::{GlobalLock, Subject};
use crate::base::range_lock::RangeLock;
use crate::base::ranges::EVERYTHING;
use crate::base::task;
use crate::store::{Attributes, Entry};

/// How long the kernel may take to tell us that an unlinked file is closed and forgotten.
pub(super) const FORGET_DELAY: Duration = Duration::from_millis(100);
const LONGEST_PURGE: Duration = Duration::from_secs(5);

pub(super) struct Node {
    pub entry: Arc<Entry>,
    pub lookups: u64,
    pub handles: u32,
    pub kernel_handles: u32,
    pub executions: u32,
    /// Handles that made the file anew or emptied it, and so expect nothing of an earlier file in its holes.
    pub authors: u32,
    /// While there are handles, or the kernel keeps pages.
    pub kernel_pages: Option<Arc<KernelPages>>,
    /// A task waits to commit it.
    pub awaits_commit: bool,
    /// Keeps the control commands on one file in order.
    pub order: Option<RangeLock>,
}

impl Node {
    fn new(entry: &Arc<Entry>) -> Self {
        let entry = entry.clone();
        Self {
            entry,
            lookups: 0,
            handles: 0,
            kernel_handles: 0,
            executions: 0,
            authors: 0,
            kernel_pages: None,
            awaits_commit: false,
            order: None,
        }
    }
}

pub(super) struct Nodes(GlobalLock<HashMap<u64, Node>>);

impl Nodes {
    pub fn new(root: &Arc<Entry>) -> Self {
        Self(GlobalLock::new(
            Subject::Nodes,
            HashMap::from([(root.id, Node { lookups: u64::MAX / 2, ..Node::new(root) })]),
        ))
    }

    /// A node lasts for as long as `change` leaves something referring to it.
    pub fn update<T>(&self, entry: &Arc<Entry>, change: impl FnOnce(&mut Node) -> T) -> T {
        let mut nodes = self.0.lock();
        let node = nodes.entry(entry.id).or_insert_with(|| Node::new(entry));
        let result = change(node);
        if node.lookups == 0 && node.handles == 0 && !node.awaits_commit {
            nodes.remove(&entry.id);
        }
        result
    }

    fn entry(&self, id: u64) -> Option<Arc<Entry>> {
        Some(self.0.lock().get(&id)?.entry.clone())
    }

    pub fn open_in_kernel(&self) -> Vec<u64> {
        self.0.lock().iter().filter(|(_, node)| node.kernel_handles > 0).map(|(id, _)| *id).collect()
    }
}

impl Volume {
    /// The kernel answers ESTALE by looking the path up again.
    pub fn entry(&self, id: u64) -> Result<Arc<Entry>> {
        Ok(self.nodes.entry(id).filter(|entry| !entry.is_evicted.load(SeqCst)).ok_or(Errno::STALE)?)
    }

    /// Hands an entry to the kernel, which will `forget` it.
    pub fn add_lookup(&self, entry: &Arc<Entry>) -> Result<Attributes> {
        let is_gone = entry.is_evicted.load(SeqCst) && entry.is_unlinked();
        // Counted first, so that a transfer that ends meanwhile tells the kernel.
        self.nodes.update(entry, |node| {
            if entry.is_deleted.load(SeqCst) || is_gone {
                return Err(Errno::NOENT);
            }
            node.lookups += 1;
            Ok(())
        })?;
        self.attributes(entry)
            .inspect_err(|_| self.nodes.update(entry, |node| node.lookups = node.lookups.saturating_sub(1)))
    }

    pub fn forget(self: &Arc<Self>, id: u64, lookups: u64) {
        let Some(entry) = self.nodes.entry(id) else { return };
        self.nodes.update(&entry, |node| node.lookups = node.lookups.saturating_sub(lookups));
        self.reap_later(entry);
    }

    pub fn attributes(&self, entry: &Entry) -> Result<Attributes> {
        // Looking before and after catches a file that opens, or closes, in between.
        let file = self.cache.find(entry.id);
        let mut attributes = entry.attributes()?;
        if let Some(file) = file.or_else(|| self.cache.find(entry.id)) {
            file.stored.overlay(&mut attributes);
        }
        Ok(attributes)
    }

    pub(super) fn reap_later(self: &Arc<Self>, entry: Arc<Entry>) {
        if entry.is_unlinked() {
            let volume = self.clone();
            task::spawn(async move { volume.reap(&entry).await });
        }
    }

    /// Deletes an unlinked file that nobody has open. While the kernel knows it, a call that found it by name
    /// may still be on its way, and must get the old file, unless that was evicted.
    pub(super) async fn reap(&self, entry: &Arc<Entry>) {
        let is_unused = |node: &Node| node.handles == 0 && (node.lookups == 0 || entry.is_evicted.load(SeqCst));
        let mark_deleted = |node: &mut Node| is_unused(node) && !entry.is_deleted.swap(true, SeqCst);
        if !entry.is_unlinked() || !self.nodes.update(entry, mark_deleted) {
            return;
        }
        let mut _no_prefetch = None;
        if let Some(file) = self.cache.find(entry.id) {
            _no_prefetch = Some(file.ranges.exclusive(EVERYTHING).await);
            self.cache.discard(&file, &EVERYTHING).await;
            task::leave_io_thread().await;
            file.stored.abandon();
            self.uncommitted.lock().remove(&file.id);
            self.recent_files.remove(file.id);
        }
        task::leave_io_thread().await;
        entry.purge();
    }

    /// Blocks until deleted files have been purged. The kernel tells us of a close or an unlink after the call
    /// has returned, so this waits a moment for each unlinked file that `may_go`.
    pub(super) fn await_purges(&self, may_go: impl Fn(&Node) -> bool) {
        let started = Instant::now();
        let is_going = |entry: &Arc<Entry>| match entry.is_deleted.load(SeqCst) {
            true => started.elapsed() < LONGEST_PURGE,
            false => started.elapsed() < FORGET_DELAY && self.nodes.update(entry, |node| may_go(node)),
        };
        while self.store.unlinked_entries().iter().any(is_going) {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
