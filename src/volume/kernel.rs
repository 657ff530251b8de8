//! Telling the kernel of changes that did not come through it.

use std::sync::{Arc, OnceLock};

use async_lock::Semaphore;

use crate::base::error::Result;
use crate::base::ranges::Span;
use crate::base::task;

/// The kernel's own caches, which must hear of changes that did not come through it.
pub trait KernelCache: Send + Sync {
    /// Writes dirty mapped pages back through the volume, and drops the pages. It blocks.
    fn drop_pages(&self, id: u64, span: &Span);
    /// Before Linux 6.16 a page counts as clean once its write-back is queued, so `drop_pages` does not wait for that.
    /// This blocks until every queued write-back has claimed its range, or fails.
    fn await_write_backs(&self) -> Result<()>;
    fn drop_attributes(&self, id: u64);
    /// Has the kernel forget an inode that nobody uses, where it can.
    fn prune(&self, id: u64);
    /// Sets the kernel's cached size. It blocks, and puts the last page into the page cache, which the caller must
    /// drop.
    fn note_growth(&self, id: u64, size: u64, last_byte: u8);
}

/// Which files the kernel may keep pages of after their last close.
#[derive(Clone, Copy, PartialEq)]
pub enum Retention {
    /// For a kernel on which a mapping cannot be told from any other read.
    Nothing,
    /// Within a bound that counts towards the cache.
    MappedFiles,
    Everything,
}

fn most_invalidators() -> usize {
    task::cores().max(16)
}

/// Until a cache is attached there is no mount, and every call does nothing.
pub struct Kernel {
    cache: OnceLock<Box<dyn KernelCache>>,
    retention: OnceLock<Retention>,
    /// Bounds the threads that wait on the kernel's page locks.
    invalidators: Semaphore,
}

impl Kernel {
    pub(super) fn new() -> Self {
        Self { cache: OnceLock::new(), retention: OnceLock::new(), invalidators: Semaphore::new(most_invalidators()) }
    }

    pub fn attach(&self, cache: impl KernelCache + 'static) {
        _ = self.cache.set(Box::new(cache));
    }

    /// Only the first call counts.
    pub fn set_retention(&self, retention: Retention) {
        _ = self.retention.set(retention);
    }

    pub(super) fn retention(&self) -> Retention {
        self.retention.get().copied().unwrap_or(Retention::Nothing)
    }

    /// Waits for the invalidations under way, and allows no more. A daemon that exits while one of its threads is in a
    /// page invalidation can never finish exiting.
    pub fn stop_notifying(&self) {
        (0..most_invalidators()).for_each(|_| task::block_on(self.invalidators.acquire()).forget());
    }

    /// For an action that does not block, or a caller that may.
    pub(super) fn tell<T>(&self, action: impl FnOnce(&dyn KernelCache) -> T) -> Option<T> {
        self.cache.get().map(|cache| action(&**cache))
    }

    /// For an action that blocks. The caller must hold no range, since the kernel may come back with reads and writes.
    pub(super) async fn tell_in_background<T: Send + 'static>(
        self: &Arc<Self>,
        action: impl FnOnce(&dyn KernelCache) -> T + Send + 'static,
    ) -> Option<T> {
        let (_permit, kernel) = (self.invalidators.acquire().await, self.clone());
        task::unblock(move || kernel.tell(action)).await
    }
}
