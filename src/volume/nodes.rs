//! The inodes that the kernel or a handle refers to, and the deletion of those that lose their last name.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use event_listener::{Event, Listener};

use super::commits::Commits;
use super::kernel::{Kernel, Retention};
use super::mapped_files::MappedFiles;
use super::open_mode::{AccessMode, OpenMode};
use super::page_cache::KernelPages;
use super::recent::RecentFiles;
use crate::base::error::{Errno, Result};
use crate::base::global_lock::{GlobalLock, Subject};
use crate::base::range_lock::RangeLock;
use crate::base::ranges::{EVERYTHING, Span};
use crate::base::task;
use crate::cache::{Cache, CachedFile};
use crate::store::{Attributes, Entry};

/// How long the kernel may take to tell us that an unlinked file is closed and forgotten.
pub(super) const FORGET_DELAY: Duration = Duration::from_millis(100);
const LONGEST_PURGE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Node {
    lookups: u64,
    handles: u32,
    kernel_handles: u32,
    executions: u32,
    /// Handles that made the file anew or emptied it, and so expect zeros in its holes, and not an evicted file's data.
    authors: u32,
    /// While there are handles, or the kernel keeps pages or may come to.
    kernel_pages: Option<Arc<KernelPages>>,
    /// Keeps the control commands on one file in order.
    order: Option<RangeLock>,
}

/// Which unlinked files are worth a moment's wait, since the kernel tells us of a close or an unlink after the call
/// has returned.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Expected {
    OnlyDeleted,
    Closed,
    EvenOpen,
}

pub struct Nodes {
    table: GlobalLock<HashMap<u64, (Arc<Entry>, Node)>>,
    cache: Arc<Cache>,
    kernel: Arc<Kernel>,
    commits: Arc<Commits>,
    root: Arc<Entry>,
    pub(super) recent_files: RecentFiles,
    pub(super) mapped_files: MappedFiles,
    /// A file was purged, or may now be evicted.
    pub(super) space_freed: Event,
}

impl Nodes {
    pub(super) fn new(root: &Arc<Entry>, cache: Arc<Cache>, kernel: Arc<Kernel>, commits: Arc<Commits>) -> Self {
        let known = HashMap::from([(root.id, (root.clone(), Node { lookups: u64::MAX / 2, ..Node::default() }))]);
        let (table, recent_files) =
            (GlobalLock::new(Subject::Nodes, known), RecentFiles::new(root.store.most_open_files));
        let (root, mapped_files) = (root.clone(), MappedFiles::new());
        Self { table, cache, kernel, commits, root, recent_files, mapped_files, space_freed: Event::new() }
    }

    /// A node lasts for as long as `change` leaves something referring to it.
    fn update<T>(&self, entry: &Arc<Entry>, change: impl FnOnce(&mut Node) -> T) -> T {
        let mut table = self.table.lock();
        let (_, node) = table.entry(entry.id).or_insert_with(|| (entry.clone(), Node::default()));
        let result = change(node);
        debug_assert!(node.kernel_handles.max(node.executions).max(node.authors) <= node.handles);
        if node.lookups == 0 && node.handles == 0 {
            if node.kernel_pages.is_some() {
                self.mapped_files.remove(entry.id);
            }
            table.remove(&entry.id);
        }
        result
    }

    fn known(&self, id: u64) -> Option<Arc<Entry>> {
        Some(self.table.lock().get(&id)?.0.clone())
    }

    /// The kernel answers ESTALE by looking the path up again.
    pub fn entry(&self, id: u64) -> Result<Arc<Entry>> {
        Ok(self.known(id).filter(|entry| !entry.is_evicted()).ok_or(Errno::STALE)?)
    }

    /// Hands an entry to the kernel, which will `forget` it.
    pub fn add_lookup(&self, entry: &Arc<Entry>) -> Result<Attributes> {
        let is_gone = entry.is_evicted() && entry.is_unlinked();
        // Counted first, so that a transfer that ends meanwhile tells the kernel.
        self.update(entry, |node| {
            if entry.is_deleted() || is_gone {
                return Err(Errno::NOENT);
            }
            node.lookups += 1;
            Ok(())
        })?;
        self.attributes(entry).inspect_err(|_| self.update(entry, |node| node.lookups = node.lookups.saturating_sub(1)))
    }

    pub fn forget(self: &Arc<Self>, id: u64, lookups: u64) {
        let Some(entry) = self.known(id) else { return };
        self.update(&entry, |node| node.lookups = node.lookups.saturating_sub(lookups));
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

    /// Counts a handle, until [`Self::close`].
    pub(super) fn open(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        mode: OpenMode,
    ) -> Result<(Arc<CachedFile>, Arc<KernelPages>)> {
        // Counted first, so that an unlink cannot delete the data while it is being opened.
        let kernel_pages = self.update(entry, |node| {
            if entry.is_deleted() || entry.is_evicted() {
                return Err(Errno::STALE);
            }
            node.handles += 1;
            node.kernel_handles += u32::from(mode.is_by_kernel());
            node.executions += u32::from(mode.access == AccessMode::Execute);
            Ok(node.kernel_pages.get_or_insert_default().clone())
        })?;
        Ok((self.cache.open(entry).inspect_err(|_| self.close(entry, mode))?, kernel_pages))
    }

    pub(super) fn close(self: &Arc<Self>, entry: &Arc<Entry>, mode: OpenMode) {
        let forgotten = self.update(entry, |node| {
            node.handles -= 1;
            node.kernel_handles -= u32::from(mode.is_by_kernel());
            node.executions -= u32::from(mode.access == AccessMode::Execute);
            let mapped = node.kernel_pages.as_ref().filter(|pages| pages.are_kept());
            match (self.kernel.retention(), mapped) {
                (Retention::Everything, _) => {}
                (Retention::MappedFiles, Some(_)) if !mode.is_by_kernel() => {}
                (Retention::MappedFiles, Some(pages)) => self.mapped_files.note_use(entry.id, pages.bytes()),
                _ => return self.forget_pages(entry.id, node),
            }
            None
        });
        if let Some(pages) = forgotten {
            // Free the kernel's pages at once, since the next open would drop them anyway.
            self.drop_leftovers_later(entry.id, pages);
        }
        self.space_freed.notify(usize::MAX);
        self.reap_later(entry.clone());
    }

    /// Unless the file is open in the kernel, makes its next open drop its pages. Gives them, if there may be any.
    fn forget_pages(&self, id: u64, node: &mut Node) -> Option<Arc<KernelPages>> {
        let pages = node.kernel_pages.clone()?;
        let had_pages = node.kernel_handles == 0 && pages.clear();
        if node.handles == 0 && !(self.kernel.retention() == Retention::MappedFiles && pages.may_be_mapped_again()) {
            node.kernel_pages = None;
        }
        if had_pages {
            self.mapped_files.remove(id);
        }
        had_pages.then_some(pages)
    }

    fn drop_leftovers_later(&self, id: u64, pages: Arc<KernelPages>) {
        let kernel = self.kernel.clone();
        task::spawn(async move {
            kernel.tell_in_background(move |it| pages.drop_leftovers(|| it.drop_pages(id, &EVERYTHING))).await;
        });
    }

    fn drop_pages_later(&self, id: u64, spans: Vec<Span>) {
        let kernel = self.kernel.clone();
        task::spawn(async move {
            kernel.tell_in_background(move |it| spans.iter().for_each(|span| it.drop_pages(id, span))).await;
        });
    }

    /// Has the kernel drop pages of the mapped files that were used longest ago, as far as they have no room.
    /// A file that is open keeps its pages. Two calls at once would drop the same excess twice.
    pub(super) fn trim_mapped_files(&self) {
        for (id, bytes) in self.mapped_files.due_for_trimming() {
            self.trim_mapped_file(id, bytes);
        }
    }

    pub(super) fn evict_mapped_file(&self, id: u64) {
        if self.mapped_files.contains(id) {
            self.trim_mapped_file(id, u64::MAX);
        }
    }

    fn trim_mapped_file(&self, id: u64, bytes: u64) {
        let Some(entry) = self.known(id) else { return };
        let (spans, forgotten) = self.update(&entry, |node| match node.kernel_pages.clone() {
            Some(_) if node.kernel_handles > 0 && bytes < u64::MAX => (Vec::new(), None),
            Some(pages) if bytes < pages.bytes() => {
                let spans = pages.trim(bytes);
                self.mapped_files.note_trimmed(id, pages.bytes());
                (spans, None)
            }
            _ => {
                self.mapped_files.remove(id);
                (Vec::new(), self.forget_pages(id, node))
            }
        });
        match forgotten {
            Some(pages) => self.drop_leftovers_later(id, pages),
            None if spans.is_empty() => {}
            None => self.drop_pages_later(id, spans),
        }
    }

    pub(super) fn count_authors(&self, entry: &Arc<Entry>, more: i32) {
        self.update(entry, |node| node.authors = node.authors.saturating_add_signed(more));
    }

    pub(super) fn has_authors(&self, entry: &Arc<Entry>) -> bool {
        self.update(entry, |node| node.authors > 0)
    }

    pub(super) fn is_executing(&self, entry: &Arc<Entry>) -> bool {
        self.update(entry, |node| node.executions > 0)
    }

    pub(super) fn is_open_in_kernel(&self, entry: &Arc<Entry>) -> bool {
        self.update(entry, |node| node.kernel_handles > 0)
    }

    pub(super) fn all_open_in_kernel(&self) -> Vec<u64> {
        self.table.lock().iter().filter(|(_, (_, node))| node.kernel_handles > 0).map(|(id, _)| *id).collect()
    }

    pub(super) fn command_order(&self, entry: &Arc<Entry>) -> RangeLock {
        self.update(entry, |node| node.order.get_or_insert_default().clone())
    }

    /// Runs `action`, which is told whether the file is open, while nobody can open it.
    pub(super) fn keeping_shut<T>(&self, entry: &Arc<Entry>, action: impl FnOnce(bool) -> T) -> T {
        self.update(entry, |node| action(node.handles > 0))
    }

    pub(super) fn drop_known_attributes(&self, entry: &Arc<Entry>) {
        if self.update(entry, |node| node.lookups > 0) {
            self.kernel.tell(|kernel| kernel.drop_attributes(entry.id));
        }
    }

    /// Invalidating the name would wait for the kernel's lock on its directory, for ever if the daemon were killed
    /// meanwhile. So the inode is invalidated instead: the kernel gets ESTALE when it next asks about it, and looks the
    /// name up again.
    pub(super) fn note_eviction(self: &Arc<Self>, entry: &Arc<Entry>, parent: &Arc<Entry>) {
        let (forgotten, is_known) = self.update(entry, |node| {
            let lookups = if entry.has_single_use_id() { std::mem::take(&mut node.lookups) } else { node.lookups };
            (self.forget_pages(entry.id, node), lookups > 0)
        });
        if let Some(pages) = forgotten {
            task::scope(|| self.drop_leftovers_later(entry.id, pages));
        }
        if is_known {
            self.kernel.tell(|kernel| (kernel.drop_attributes(entry.id), kernel.prune(entry.id)));
        }
        self.drop_known_attributes(parent);
        task::scope(|| self.reap_later(entry.clone()));
    }

    pub(super) fn prune(&self, id: u64) {
        self.kernel.tell(|kernel| kernel.prune(id));
    }

    fn reap_later(self: &Arc<Self>, entry: Arc<Entry>) {
        if entry.is_unlinked() {
            let nodes = self.clone();
            task::spawn(async move { nodes.reap(&entry).await });
        }
    }

    /// Deletes an unlinked file that nobody has open. While the kernel knows it, a call that found it by name
    /// may still be on its way, and must get the old file, unless that was evicted.
    pub(super) async fn reap(&self, entry: &Arc<Entry>) {
        let is_unused = |node: &Node| node.handles == 0 && (node.lookups == 0 || entry.is_evicted());
        if !entry.is_unlinked() || !self.update(entry, |node| is_unused(node) && entry.begin_deletion()) {
            return;
        }
        let mut _no_prefetch = None;
        if let Some(file) = self.cache.find(entry.id) {
            _no_prefetch = Some(file.ranges.exclusive(EVERYTHING).await);
            self.commits.abandon(&file).await;
            self.recent_files.remove(file.id);
        }
        task::leave_io_thread().await;
        entry.purge();
        self.space_freed.notify(usize::MAX);
    }

    /// Blocks until deleted files have been purged, and for a moment until the `expected` ones have been too.
    pub(super) fn await_purges(&self, expected: Expected) {
        let started = Instant::now();
        let is_going = |entry: &Arc<Entry>| match expected {
            _ if entry.is_deleted() => started.elapsed() < LONGEST_PURGE,
            _ if started.elapsed() >= FORGET_DELAY => false,
            Expected::Closed => self.update(entry, |node| node.handles == 0),
            other => other == Expected::EvenOpen,
        };
        loop {
            let freed = self.space_freed.listen();
            if !self.root.store.unlinked_entries().iter().any(is_going) {
                return;
            }
            freed.wait_timeout(FORGET_DELAY.checked_sub(started.elapsed()).unwrap_or(FORGET_DELAY));
        }
    }
}
