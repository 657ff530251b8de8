//! One object for each file that is open or has blocks in the cache.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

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
        let file =
            Arc::new(CachedFile { id: entry.id, stored, ranges: RangeLock::default(), registry: self.files.clone() });
        self.files.files.lock().insert(entry.id, Arc::downgrade(&file));
        Ok(file)
    }

    pub fn all_files(&self) -> Vec<Arc<CachedFile>> {
        self.files.files.lock().values().filter_map(Weak::upgrade).collect()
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
