//! Blocks of files in the pool, with write-behind and prefetching.
//!
//! The bookkeeping is cut into shards, whose locks are taken one at a time and never held across a copy or I/O. A
//! block's buffer is either shared, by readers and write-back, or taken out by the one task that changes it.
//! A clean block that nobody uses is parked: the kernel may take its memory, which makes the next read a miss.
//! Callers hold the file's range lock, which keeps reads and writes of the same bytes apart.

mod block;
mod file;
mod guards;
mod prefetch;
mod read;
mod reclaim;
mod residency;
mod resize;
mod shard;
mod size;
mod write;
mod write_back;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use event_listener::Event;
use parking_lot::Mutex;
use serde::Serialize;

pub use file::CachedFile;
pub use prefetch::Prefetch;
pub use read::LONGEST_READ;
pub use residency::NewPins;
pub use size::{CORE, CacheSize, FEWEST_BLOCKS};
pub use write::{Room, Supply};

use crate::base::measure::Counter;
use crate::engine::Pool;
use crate::policy::{Prediction, Priority};
use crate::store::Store;

const MOST_SHARDS: u64 = 16;

#[derive(Default, Serialize)]
pub struct CacheStats {
    /// A hit is a block's share of a read that did not wait for the drive.
    pub hits: Counter,
    pub misses: Counter,
    pub hit_bytes: Counter,
    /// The part of `hit_bytes` that prefetching has just brought from the drive.
    pub prefetch_hit_bytes: Counter,
    pub miss_bytes: Counter,
    pub evictions: Counter,
    pub used_bytes: Counter,
    pub dirty_bytes: Counter,
    pub pinned_bytes: Counter,
    pub prefetched_bytes: Counter,
    pub prefetch_used_bytes: Counter,
    pub prefetch_wasted_bytes: Counter,
    /// Deleted while dirty, and so never written.
    pub discarded_bytes: Counter,
    /// Time that writers spent waiting for a buffer.
    #[serde(skip)]
    pub write_stall_ns: Counter,
}

pub struct Cache {
    pub pool: Arc<Pool>,
    pub stats: CacheStats,
    store: Arc<Store>,
    /// Whether a block is written as soon as a writer reaches its end.
    writes_behind: bool,
    shards: Vec<shard::Shard>,
    files: Arc<file::Registry>,
    pins: Mutex<residency::Pins>,
    /// Held by `NewPins`.
    pinning: async_lock::Mutex<()>,
    /// The policy's tick.
    now: AtomicU64,
    /// The pool's size, and what has been taken from that for the pages of mapped files.
    whole_size: AtomicU64,
    most_held: AtomicU64,
    block_count: Counter,
    writing_bytes: Counter,
    /// Bytes of fetches and write-backs in flight that no client waits for.
    background_bytes: Counter,
    /// How many bytes the cache has recently been short of. That much dirty data is worth writing back before its room
    /// is needed.
    shortage: AtomicU64,
    room_for_readers: Event,
    room_for_writers: Event,
    write_back_ended: Event,
    /// Something has changed that a declined prefetch may have been waiting for.
    progress: Event,
    /// Limits the readers that hold several blocks at once, which could otherwise hold every block and deadlock waiting
    /// for more.
    wide_reads: async_lock::Semaphore,
    wide_reads_allowed: Mutex<u64>,
}

impl Cache {
    pub fn new(pool: Arc<Pool>, store: Arc<Store>, writes_behind: bool) -> Arc<Self> {
        let cache = Self {
            stats: CacheStats::default(),
            store,
            writes_behind,
            shards: (0..MOST_SHARDS.min(pool.blocks())).map(|_| shard::Shard::default()).collect(),
            files: Arc::default(),
            pins: Mutex::default(),
            pinning: async_lock::Mutex::new(()),
            now: AtomicU64::new(0),
            whole_size: AtomicU64::new(0),
            most_held: u64::MAX.into(),
            block_count: Counter::default(),
            writing_bytes: Counter::default(),
            background_bytes: Counter::default(),
            shortage: AtomicU64::new(0),
            room_for_readers: Event::new(),
            room_for_writers: Event::new(),
            progress: Event::new(),
            write_back_ended: Event::new(),
            wide_reads: async_lock::Semaphore::new(0),
            wide_reads_allowed: Mutex::new(0),
            pool,
        };
        cache.fit_wide_reads(cache.pool.size());
        Arc::new(cache)
    }

    pub fn block_size(&self) -> u64 {
        self.pool.shape.block_size
    }

    pub fn block_count(&self) -> u64 {
        self.block_count.get()
    }

    pub fn drive_bytes_per_second(&self) -> u64 {
        self.store.engine.queues.bytes_per_second()
    }

    pub fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    pub fn advance_to(&self, tick: u64) {
        self.now.fetch_max(tick, Relaxed);
    }

    /// Ranks the blocks of a finished access to `file`.
    pub fn apply_prediction(self: &Arc<Self>, file: &CachedFile, prediction: &Prediction, priority: Priority) {
        for (indices, forecast) in &prediction.runs {
            for index in self.candidates(file, indices) {
                let mut slot = self.slot((file.id, index));
                // Accesses end in any order, so keep the forecast of the access that began last.
                if let Some(block) = slot.block().filter(|block| block.ranked_at <= prediction.tick) {
                    block.forecast = forecast.later_by((index - indices.start) * self.block_size());
                    (block.ranked_at, block.priority) = (prediction.tick, priority);
                }
            }
        }
        self.wake_prefetchers();
        self.clean_in_background();
    }
}
