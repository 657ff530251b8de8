//! A bounded cache of open backing files.

use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use lru::LruCache;
use rustix::process::{Resource, getrlimit};

use crate::base::error::Result;
use crate::base::global_lock::{GlobalLock, Subject};
use crate::base::task;

const MOST_A_STORE: u64 = 8192;

/// One of the backing files of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    /// The file or directory under `files`.
    Head,
    Lane(u64),
    Sums,
}

/// The cache and the transfers in flight may each hold this many descriptors.
pub fn budget(stores: usize) -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 3).clamp(8, MOST_A_STORE * stores as u64) as usize
}

pub struct Descriptors(GlobalLock<LruCache<(u64, Part), Arc<OwnedFd>>>);

impl Descriptors {
    pub fn new(most: usize) -> Self {
        Self(GlobalLock::new(
            Subject::Descriptors,
            LruCache::sparse(NonZeroUsize::new(most).unwrap_or(NonZeroUsize::MIN)),
        ))
    }

    pub fn get(&self, id: u64, part: Part) -> Option<Arc<OwnedFd>> {
        self.0.lock().get(&(id, part)).cloned()
    }

    pub fn get_or_open(&self, id: u64, part: Part, open: impl FnOnce() -> Result<OwnedFd>) -> Result<Arc<OwnedFd>> {
        if let Some(file) = self.get(id, part) {
            return Ok(file);
        }
        task::assert_may_block();
        let file = Arc::new(open()?);
        let _closed_outside_the_lock = self.0.lock().push((id, part), file.clone());
        Ok(file)
    }

    pub fn close(&self, id: u64, lanes: u64) {
        for part in [Part::Head, Part::Sums].into_iter().chain((0..lanes).map(Part::Lane)) {
            let _closed_outside_the_lock = self.0.lock().pop(&(id, part));
        }
    }
}
