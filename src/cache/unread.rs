//! Prefetched blocks that nobody has read yet.

use lru::LruCache;

use super::block::Key;

pub struct UnreadPrefetches {
    /// The size of each, and when it was fetched.
    blocks: LruCache<Key, (u64, u64)>,
    pub bytes: u64,
}

impl Default for UnreadPrefetches {
    fn default() -> Self {
        Self { blocks: LruCache::unbounded(), bytes: 0 }
    }
}

impl UnreadPrefetches {
    pub fn has(&self, key: Key) -> bool {
        self.blocks.contains(&key)
    }

    pub fn add(&mut self, key: Key, bytes: u64, now: u64) {
        let bytes = bytes + self.remove(key);
        self.blocks.put(key, (bytes, now));
        self.bytes += bytes;
    }

    /// Gives the bytes that were unread.
    pub fn remove(&mut self, key: Key) -> u64 {
        let bytes = self.blocks.pop(&key).map_or(0, |(bytes, _)| bytes);
        self.bytes -= bytes;
        bytes
    }

    pub fn remove_older_than(&mut self, tick: u64) -> u64 {
        let mut bytes = 0;
        while let Some((&key, _)) = self.blocks.peek_lru().filter(|(_, (_, fetched))| *fetched < tick) {
            bytes += self.remove(key);
        }
        bytes
    }
}
