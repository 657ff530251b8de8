//! Keeps the files that were last used open, so that their next use need not ask the drives about them again.

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;

use crate::base::global_lock::{GlobalLock, Subject};
use crate::cache::CachedFile;

const MOST_FILES: usize = 4096;

pub(super) struct RecentFiles(GlobalLock<LruCache<u64, Arc<CachedFile>>>);

impl RecentFiles {
    pub fn new(most: usize) -> Self {
        let most = NonZeroUsize::new(most.min(MOST_FILES)).unwrap_or(NonZeroUsize::MIN);
        Self(GlobalLock::new(Subject::Nodes, LruCache::new(most)))
    }

    pub fn note_use(&self, file: &Arc<CachedFile>) {
        let _closed_outside_the_lock = self.0.lock().push(file.id, file.clone());
    }

    pub fn remove(&self, id: u64) {
        let _closed_outside_the_lock = self.0.lock().pop(&id);
    }
}
