//! Keeps the kernel's cached pages and sizes true across transfers that bypass it.

use super::Handle;
use crate::base::error::Result;
use crate::base::ranges::Span;

impl Handle {
    pub(super) async fn drop_kernel_pages(&self, span: &Span) {
        if self.kernel_pages.may_hold(span) {
            let (id, span) = (self.file.id, span.clone());
            self.volume.kernel.tell_in_background(move |kernel| kernel.drop_pages(id, &span)).await;
        }
    }

    /// Whoever takes `span` next sees everything that was stored there through a mapping.
    pub(super) async fn collect_mapped_writes(&self, span: &Span) -> Result<()> {
        if !self.kernel_pages.may_hold(span) {
            return Ok(());
        }
        self.drop_kernel_pages(span).await;
        self.volume.kernel.tell_in_background(|kernel| kernel.await_write_backs()).await.unwrap_or(Ok(()))
    }

    pub(super) async fn tell_kernel_of_write(&self, span: &Span, size_before: u64) {
        let id = self.file.id;
        // The kernel asks for a closed file's size when it is next opened.
        if !span.is_empty() && span.end > size_before && self.volume.nodes.is_open_in_kernel(self.entry()) {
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
                self.volume.kernel.tell_in_background(move |kernel| kernel.note_growth(id, last.end, byte)).await;
            }
        }
        self.drop_kernel_pages(span).await;
        self.volume.nodes.drop_known_attributes(self.entry());
    }
}
