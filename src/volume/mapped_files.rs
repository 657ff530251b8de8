//! Counts the pages that the kernel keeps of mapped files between one open and the next.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use crate::base::measure::Counter;

/// After this, the memory serves the cache better. The kernel may also have taken the pages, which it does not tell us.
pub(super) const LONGEST_UNUSED: Duration = Duration::from_secs(60);

struct Pages {
    bytes: u64,
    used: Instant,
}

pub(super) struct MappedFiles {
    files: Mutex<LruCache<u64, Pages>>,
    wanted_bytes: Counter,
    room: AtomicU64,
}

impl MappedFiles {
    pub fn new() -> Self {
        Self { files: Mutex::new(LruCache::unbounded()), wanted_bytes: Counter::default(), room: AtomicU64::new(0) }
    }

    /// Of all pages that are worth keeping, whether or not there is room for them.
    pub fn wanted_bytes(&self) -> u64 {
        self.wanted_bytes.get()
    }

    pub fn set_room(&self, room: u64) {
        self.room.store(room, Relaxed);
    }

    /// Of the pages that there is room for. Any others go when their file is closed.
    pub fn kept_bytes(&self) -> u64 {
        self.wanted_bytes().min(self.room.load(Relaxed))
    }

    pub fn contains(&self, id: u64) -> bool {
        self.files.lock().contains(&id)
    }

    /// The file has been read or closed, and now has `bytes` of pages.
    pub fn note_use(&self, id: u64, bytes: u64) {
        let mut files = self.files.lock();
        let before = files.put(id, Pages { bytes, used: Instant::now() }).map_or(0, |pages| pages.bytes);
        self.wanted_bytes.add(bytes);
        self.wanted_bytes.subtract(before);
    }

    pub fn note_trimmed(&self, id: u64, rest: u64) {
        if let Some(pages) = self.files.lock().peek_mut(&id) {
            self.wanted_bytes.add(rest);
            self.wanted_bytes.subtract(std::mem::replace(&mut pages.bytes, rest));
        }
    }

    pub fn remove(&self, id: u64) {
        self.wanted_bytes.subtract(self.files.lock().pop(&id).map_or(0, |pages| pages.bytes));
    }

    /// The files that must give up pages, and how many bytes each, for the rest to fit their room.
    pub fn due_for_trimming(&self) -> Vec<(u64, u64)> {
        let files = self.files.lock();
        let mut excess = self.wanted_bytes() - self.kept_bytes();
        let due = |(&id, pages): (&u64, &Pages)| {
            let bytes = if pages.used.elapsed() > LONGEST_UNUSED { u64::MAX } else { excess };
            excess = excess.saturating_sub(pages.bytes);
            (bytes > 0).then_some((id, bytes))
        };
        files.iter().rev().map_while(due).collect()
    }
}
