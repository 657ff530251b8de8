//! The inodes that the kernel or a handle refers to, and the end of those that lose their last name.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Volume;
use crate::base::error::{Errno, Result};
use crate::base::ranges::EVERYTHING;
use crate::base::task;
use crate::cache::RangeLock;
use crate::store::{Attributes, Entry};

pub(super) struct Node {
    pub entry: Arc<Entry>,
    pub lookups: u64,
    pub handles: u32,
    pub kernel_handles: u32,
    pub writers: u32,
    /// A task waits to take its mark off.
    pub settling: bool,
    /// Its data is being deleted.
    pub condemned: bool,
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
            writers: 0,
            settling: false,
            condemned: false,
            order: None,
        }
    }
}

pub(super) struct Nodes(Mutex<HashMap<u64, Node>>);

impl Nodes {
    pub fn new(root: &Arc<Entry>) -> Self {
        Self(Mutex::new(HashMap::from([(root.id, Node { lookups: u64::MAX / 2, ..Node::new(root) })])))
    }

    /// A node lasts for as long as `change` leaves something referring to it.
    pub fn update<T>(&self, entry: &Arc<Entry>, change: impl FnOnce(&mut Node) -> T) -> T {
        let mut nodes = self.0.lock();
        let node = nodes.entry(entry.id).or_insert_with(|| Node::new(entry));
        let result = change(node);
        if node.lookups == 0 && node.handles == 0 && !node.settling {
            nodes.remove(&entry.id);
        }
        result
    }

    pub fn open_in_kernel(&self) -> Vec<u64> {
        self.0.lock().iter().filter(|(_, node)| node.kernel_handles > 0).map(|(id, _)| *id).collect()
    }
}

impl Volume {
    pub fn entry(&self, id: u64) -> Result<Arc<Entry>> {
        Ok(self.nodes.0.lock().get(&id).ok_or(Errno::STALE)?.entry.clone())
    }

    /// Hands an entry to the kernel, which will `forget` it.
    pub fn introduce(&self, entry: &Arc<Entry>) -> Result<Attributes> {
        // Counted first, so that a transfer that ends meanwhile tells the kernel.
        self.nodes.update(entry, |node| node.lookups += 1);
        self.attributes(entry).inspect_err(|_| self.nodes.update(entry, |node| node.lookups -= 1))
    }

    pub fn forget(self: &Arc<Self>, id: u64, lookups: u64) {
        let Ok(entry) = self.entry(id) else { return };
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
            task::spawn(async move { volume.reap(&entry, false).await });
        }
    }

    /// Deletes an unlinked file that nobody has open. The kernel may be about to open one that it
    /// still knows, which matters after a rename: that open must find the old file or the new.
    pub(super) async fn reap(&self, entry: &Arc<Entry>, even_if_known: bool) {
        let condemn = |node: &mut Node| {
            node.condemned |= node.handles == 0 && (even_if_known || node.lookups == 0);
            node.condemned
        };
        if !entry.is_unlinked() || !self.nodes.update(entry, condemn) {
            return;
        }
        let mut _no_prefetch = None;
        if let Some(file) = self.cache.find(entry.id) {
            _no_prefetch = Some(file.ranges.exclusive(EVERYTHING).await);
            self.cache.discard(file.id, &EVERYTHING).await;
            file.stored.abandon();
        }
        task::leave_io_thread().await;
        entry.purge();
    }
}
