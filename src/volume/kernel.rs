//! Keeps the kernel's cached pages and sizes true across transfers that bypass it.

use std::sync::Arc;

use super::{Handle, Volume};
use crate::base::error::Result;
use crate::base::ranges::Span;
use crate::base::task;
use crate::store::Entry;

/// The kernel's own caches, which must hear of changes that did not come through it.
pub trait KernelCache: Send + Sync {
    /// Writes dirty mapped pages back through the volume, and drops the pages. It blocks.
    fn drop_pages(&self, id: u64, span: &Span);
    /// Before Linux 6.16 a page counts as clean once its write-back is queued, so `drop_pages` does not wait
    /// for that. This blocks until all those have taken their ranges, or fails.
    fn await_write_backs(&self) -> Result<()>;
    fn drop_attributes(&self, id: u64);
    /// Has the kernel forget an inode that nobody uses, where it can.
    fn prune(&self, id: u64);
    /// It blocks, and leaves a page to be dropped.
    fn note_growth(&self, id: u64, size: u64, last_byte: u8);
}

pub(super) fn most_invalidators() -> usize {
    task::cores().max(16)
}

impl Volume {
    /// For good. A process that exits while the kernel drops pages for it can never finish exiting.
    pub fn stop_notifying_kernel(&self) {
        (0..most_invalidators()).for_each(|_| task::block_on(self.invalidators.acquire()).forget());
    }

    pub(super) fn drop_kernel_attributes(&self, id: u64) {
        if let Some(kernel) = self.kernel.get() {
            kernel.drop_attributes(id);
        }
    }

    pub(super) fn drop_known_attributes(&self, entry: &Arc<Entry>) {
        if self.nodes.update(entry, |node| node.lookups > 0) {
            self.drop_kernel_attributes(entry.id);
        }
    }

    /// The caller must hold no range, since the kernel may come back with reads and writes.
    pub(super) async fn on_kernel<T: Send + 'static>(
        self: Arc<Self>,
        action: impl FnOnce(&dyn KernelCache) -> T + Send + 'static,
    ) -> Option<T> {
        let _permit = self.invalidators.acquire().await;
        let volume = self.clone();
        task::unblock(move || volume.kernel.get().map(|kernel| action(&**kernel))).await
    }
}

impl Handle {
    /// The kernel asks for a closed file's size when it is next opened.
    fn is_open_in_kernel(&self) -> bool {
        self.volume.nodes.update(self.entry(), |node| node.kernel_handles > 0)
    }

    pub(super) async fn drop_kernel_pages(&self, span: &Span) {
        if self.kernel_pages.may_hold(span) {
            let (id, span) = (self.file.id, span.clone());
            self.volume.clone().on_kernel(move |kernel| kernel.drop_pages(id, &span)).await;
        }
    }

    /// Whoever takes `span` next sees everything that was stored there through a mapping.
    pub(super) async fn collect_mapped_writes(&self, span: &Span) -> Result<()> {
        if !self.kernel_pages.may_hold(span) {
            return Ok(());
        }
        self.drop_kernel_pages(span).await;
        self.volume.clone().on_kernel(|kernel| kernel.await_write_backs()).await.unwrap_or(Ok(()))
    }

    pub(super) async fn tell_kernel_of_write(&self, span: &Span, size_before: u64) {
        let id = self.file.id;
        if !span.is_empty() && span.end > size_before && self.is_open_in_kernel() {
            let (last, mut last_byte) = (span.end - 1..span.end, None);
            let claim = self.file.ranges.shared(last.clone()).await;
            if self.size() >= last.end {
                self.kernel_pages.add(&last);
                self.kernel_pages.note_outdated(&last);
                // The size must be told even if the byte was lost. The page is dropped right after.
                _ = self
                    .volume
                    .cache
                    .read_each(&self.file, &last, self.requester(), |_, bytes| last_byte = bytes.first().copied())
                    .await;
                last_byte.get_or_insert(0);
            }
            drop(claim);
            if let Some(byte) = last_byte {
                self.volume.clone().on_kernel(move |kernel| kernel.note_growth(id, last.end, byte)).await;
            }
        }
        self.drop_kernel_pages(span).await;
        self.volume.drop_known_attributes(self.entry());
    }
}
