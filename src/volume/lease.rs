//! Leasing a range of a file to a transfer that bypasses the kernel.
//!
//! A read first collects what was written through mappings. A write invalidates the kernel's pages afterwards.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::access::{Direction, Origin};
use super::handle::new_writer_id;
use super::observation::AccessGuard;
use super::truncation::checked_span;
use super::{AssuredTurns, FlushMode, Handle, Opener};
use crate::base::error::Result;
use crate::base::range_lock::Claim;
use crate::base::ranges::{Span, length, widen};
use crate::base::task;
use crate::engine::PAGE;
use crate::store::Writer;

#[derive(Clone, Copy, Debug, Default)]
pub struct Moved {
    /// Straight between the drive and the client's memory.
    pub direct: u64,
    pub through_cache: u64,
    pub waited_for_drive: bool,
}

pub struct Lease {
    /// For a read, cut off at the end of the file.
    pub span: Span,
    pub(super) handle: Arc<Handle>,
    pub(super) is_write: bool,
    size_before: u64,
    pub(super) has_changed_data: AtomicBool,
    pub(super) moved: Mutex<Moved>,
    /// Set if the transfer overwrites.
    writer: Option<Writer>,
    pub(super) turns: Arc<AssuredTurns>,
    claim: Claim,
    guard: AccessGuard,
}

impl Handle {
    /// The lease must be ended with [`Lease::finish`].
    pub async fn lease(
        self: &Arc<Self>,
        offset: u64,
        len: u64,
        direction: Direction,
        turns: Arc<AssuredTurns>,
    ) -> Result<Lease> {
        let (wanted, is_write) = (checked_span(offset, len)?, direction.is_write());
        if !is_write {
            self.collect_mapped_writes(&wanted).await?;
        }
        let claim = self.file.ranges.claim(widen(&wanted, PAGE), direction.lock_mode()).granted().await;
        let size_before = self.size();
        let span = if is_write { wanted } else { offset..wanted.end.min(size_before).max(offset) };
        let overwrites = is_write && !span.is_empty() && span.end <= size_before;
        let writer = overwrites.then(|| Writer { id: new_writer_id(), only_appends: false });
        if !is_write {
            self.file.stored.check_readable(&span)?;
        } else if !span.is_empty() {
            self.prepare_write(&span, writer).await?;
            self.distrust_gap_before(span.start);
            self.kernel_pages.note_outdated(&span);
        }
        // Drafts and expendable files are mostly moved whole and once, so keeping them open gains nothing.
        if self.mode.opener != Opener::Draft && !self.entry().has_single_use_id() {
            self.volume.nodes.recent_files.note_use(&self.file);
        }
        let guard = self.begin_access(&span, size_before, direction, Origin::Transfer);
        Ok(Lease {
            span,
            handle: self.clone(),
            is_write,
            size_before,
            has_changed_data: false.into(),
            moved: Mutex::default(),
            writer,
            turns,
            claim,
            guard,
        })
    }

    /// Whether a write is left in the cache as far as there is room, so that its client need not wait for the drives.
    pub(super) fn keeps_transfer_in_cache(&self, span: &Span) -> bool {
        let volume = &self.volume;
        volume.options.flush == FlushMode::Lazy
            && self.mode.opener != Opener::Draft
            && length(span) <= volume.cache.holding_limit()
    }
}

impl Lease {
    pub(super) fn stays_in_cache(&self) -> bool {
        self.is_write && self.handle.keeps_transfer_in_cache(&self.span)
    }

    pub(super) fn count_direct(&self, pages: &Span) {
        let moved = &mut *self.moved.lock();
        (moved.direct, moved.waited_for_drive) = (moved.direct + length(pages), true);
    }

    pub(super) async fn begin_direct_write(&self, pages: &Span) {
        self.has_changed_data.store(true, Relaxed);
        self.handle.volume.cache.discard(&self.handle.file, pages).await;
        self.handle.file.stored.accept_write(pages);
    }

    /// Releases the range. A write is then as durable as one that was followed by `close`.
    pub async fn finish(self, outcome: Result<()>) -> Result<Moved> {
        let Self { span, handle, is_write, size_before, has_changed_data, moved, writer, claim, mut guard, .. } = self;
        let stored = &handle.file.stored;
        if is_write {
            task::leave_io_thread().await;
        }
        if let Some(error) = outcome.as_ref().err().filter(|_| has_changed_data.into_inner()) {
            // Part of the range may be new and part old.
            stored.lose(&stored.lost().gaps(&span).into_iter().collect(), error);
        }
        let intact = stored.check_intact(&span);
        if let Some(writer) = writer {
            stored.finish_writer(Some(writer.id));
        }
        drop(claim);
        let mut closed = Ok(());
        if is_write {
            closed = handle.finish_transfer(&span).await;
            handle.tell_kernel_of_write(&span, size_before).await;
        }
        outcome.and(intact).and(closed)?;
        let moved = moved.into_inner();
        guard.access.hit = !moved.waited_for_drive;
        if !is_write {
            handle.volume.cache.count_bypassing_read(moved.direct);
        }
        Ok(moved)
    }
}
