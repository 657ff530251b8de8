//! One object for each file that is open or has blocks in the cache.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use event_listener::Event;
use parking_lot::Mutex;

use super::Cache;
use crate::base::error::Result;
use crate::base::range_lock::RangeLock;
use crate::store::{Entry, StoredFile};

const OPENING_LOCKS: usize = 64;

pub struct CachedFile {
    pub id: u64,
    pub stored: StoredFile,
    pub ranges: RangeLock,
    /// A close or a sync holds this, inside a claim on `ranges`, from finishing its writer until it commits. Otherwise
    /// a second close in between would record the change as closed, and a crash would then lose the change where it
    /// should undo it.
    pub finishing: async_lock::Mutex<()>,
    /// How many of its blocks are in the cache.
    pub(super) blocks: AtomicU64,
    unclean_blocks: AtomicU64,
    became_clean: Event,
    registry: Arc<Registry>,
}

pub(super) struct Registry {
    files: Mutex<HashMap<u64, Weak<CachedFile>>>,
    /// Keeps two threads from opening one file, without making all others wait.
    opening: [Mutex<()>; OPENING_LOCKS],
}

impl Default for Registry {
    fn default() -> Self {
        Self { files: Mutex::default(), opening: std::array::from_fn(|_| Mutex::default()) }
    }
}

impl Cache {
    pub fn find(&self, id: u64) -> Option<Arc<CachedFile>> {
        self.files.files.lock().get(&id)?.upgrade()
    }

    pub fn open(&self, entry: &Arc<Entry>) -> Result<Arc<CachedFile>> {
        let _alone = self.files.opening[entry.id as usize % OPENING_LOCKS].lock();
        if let Some(file) = self.find(entry.id) {
            return Ok(file);
        }
        let stored = StoredFile::open(entry.clone())?;
        let file = Arc::new(CachedFile {
            id: entry.id,
            stored,
            ranges: RangeLock::default(),
            finishing: async_lock::Mutex::new(()),
            blocks: 0.into(),
            unclean_blocks: 0.into(),
            became_clean: Event::new(),
            registry: self.files.clone(),
        });
        self.files.files.lock().insert(entry.id, Arc::downgrade(&file));
        Ok(file)
    }

    pub fn all_files(&self) -> Vec<Arc<CachedFile>> {
        self.files.files.lock().values().filter_map(Weak::upgrade).collect()
    }
}

impl CachedFile {
    /// One of its blocks has become unclean, or clean.
    pub(super) fn count_unclean(&self, is_unclean: bool) {
        if is_unclean {
            self.unclean_blocks.fetch_add(1, SeqCst);
        } else if self.unclean_blocks.fetch_sub(1, SeqCst) == 1 {
            self.became_clean.notify(usize::MAX);
        }
    }

    /// No block of the file is dirty or being written.
    pub fn is_clean(&self) -> bool {
        self.unclean_blocks.load(SeqCst) == 0
    }

    /// Waits, without writing anything, until the file has been clean for a moment.
    pub async fn until_clean(&self) {
        let change = self.became_clean.listen();
        if !self.is_clean() {
            change.await;
        }
    }
}

impl Drop for CachedFile {
    fn drop(&mut self) {
        let mut files = self.registry.files.lock();
        if files.get(&self.id).is_some_and(|known| known.strong_count() == 0) {
            files.remove(&self.id);
        }
    }
}
