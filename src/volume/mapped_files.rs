//! Counts the pages that the kernel keeps of mapped files between one open and the next.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use event_listener::Event;
use lru::LruCache;
use parking_lot::Mutex;

use crate::base::measure::Counter;

/// After this, the memory serves the cache better. The kernel may also have taken the pages, which it does not tell us.
pub(super) const LONGEST_UNUSED: Duration = Duration::from_secs(60);

struct Kept {
    bytes: u64,
    closed: Instant,
}

pub(super) struct MappedFiles {
    files: Mutex<LruCache<u64, Kept>>,
    bytes: Counter,
    limit: AtomicU64,
    pub has_grown: Event,
    /// Held from `due_for_trimming` until that is done, so that no excess is dropped twice.
    pub trimming: Mutex<()>,
}

impl MappedFiles {
    pub fn new() -> Self {
        let (bytes, limit, trimming) = Default::default();
        Self { files: Mutex::new(LruCache::unbounded()), bytes, limit, trimming, has_grown: Event::new() }
    }

    pub fn set_limit(&self, limit: u64) {
        self.limit.store(limit, Relaxed);
    }

    pub fn excess(&self) -> u64 {
        self.bytes().saturating_sub(self.limit.load(Relaxed))
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.get()
    }

    pub fn contains(&self, id: u64) -> bool {
        self.files.lock().contains(&id)
    }

    pub fn note_close(&self, id: u64, bytes: u64) {
        let mut files = self.files.lock();
        let before = files.put(id, Kept { bytes, closed: Instant::now() }).map_or(0, |kept| kept.bytes);
        self.bytes.add(bytes);
        self.bytes.subtract(before);
        if bytes > before {
            self.has_grown.notify(1);
        }
    }

    pub fn note_trimmed(&self, id: u64, rest: u64) {
        if let Some(kept) = self.files.lock().peek_mut(&id) {
            self.bytes.add(rest);
            self.bytes.subtract(std::mem::replace(&mut kept.bytes, rest));
        }
    }

    pub fn remove(&self, id: u64) {
        self.bytes.subtract(self.files.lock().pop(&id).map_or(0, |kept| kept.bytes));
    }

    /// The files that must give up pages, and how many bytes each, for the rest to be within the limit.
    pub fn due_for_trimming(&self) -> Vec<(u64, u64)> {
        let (files, mut excess) = (self.files.lock(), self.excess());
        let due = |(&id, kept): (&u64, &Kept)| {
            let bytes = if kept.closed.elapsed() > LONGEST_UNUSED { u64::MAX } else { excess };
            excess = excess.saturating_sub(kept.bytes);
            (bytes > 0).then_some((id, bytes))
        };
        files.iter().rev().map_while(due).collect()
    }
}
