//! Blocks of files in the pinned pool, with write-behind and prefetching.
//!
//! One lock guards the bookkeeping and is never held across a copy or I/O. A block's buffer is
//! either shared, by readers and write-back, or taken out by the one task that changes it.
//! Callers hold the file's range lock, which keeps reads and writes of the same bytes apart.

mod bandwidth;
mod block;
mod file;
mod guards;
mod prefetch;
mod read;
mod reclaim;
mod residency;
mod state;
mod unread;
mod write;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use serde::Serialize;

pub use file::CachedFile;
pub use read::LONGEST_READ;

use crate::base::measure::Counter;
use crate::base::process::memory_limit;
use crate::base::size::{GIB, MIB};
use crate::engine::Pool;
use crate::policy::{NextUse, Prediction, Priority};
use state::CacheState;

pub const FEWEST_BLOCKS: u64 = 4;

pub fn default_cache_size() -> u64 {
    GIB.min(memory_limit() / 8 / MIB * MIB)
}

#[derive(Default, Serialize)]
pub struct CacheStats {
    /// A hit is a block's share of a read that did not wait for the drive.
    pub hits: Counter,
    pub misses: Counter,
    pub hit_bytes: Counter,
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
    /// Whether a block is written as soon as a writer reaches its end.
    writes_behind: bool,
    state: Mutex<CacheState>,
    files: Arc<file::Registry>,
    /// Readers that hold several blocks at once are limited, or they could hold them all and starve.
    wide_reads: async_lock::Semaphore,
}

impl Cache {
    pub fn new(pool: Arc<Pool>, writes_behind: bool) -> Arc<Self> {
        let wide_reads = async_lock::Semaphore::new(read::most_wide_reads(&pool).max(1));
        let (stats, state, files) = Default::default();
        Arc::new(Self { pool, stats, writes_behind, state, files, wide_reads })
    }

    pub fn block_size(&self) -> u64 {
        self.pool.block_size
    }

    /// Retries `attempt` under the lock until it succeeds. When it fails it must leave the waker somewhere.
    async fn wait_until<T>(&self, mut attempt: impl FnMut(&mut CacheState, &Waker) -> Option<T>) -> T {
        poll_fn(|context| attempt(&mut self.state.lock(), context.waker()).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Ranks the blocks of a finished access to `file`.
    pub fn apply_prediction(&self, prediction: &Prediction, file: u64, priority: Priority) {
        let state = &mut *self.state.lock();
        state.eviction_order.advance_to(prediction.now);
        state.prefetch_waiters.wake();
        for &(id, index, next_use) in &prediction.next_uses {
            let block = state.block_mut((id, index));
            let Some(block) = block.filter(|block| block.pin.is_none() && block.prediction_serial <= prediction.serial)
            else {
                continue;
            };
            block.prediction_serial = prediction.serial;
            // Giving up a dirty block costs a write, which its overwrite or deletion may yet save.
            let next_use =
                if next_use == NextUse::Overwritten && !block.dirty.is_empty() { NextUse::Unknown } else { next_use };
            state.eviction_order.place((id, index), next_use, (id == file).then_some(priority));
        }
    }

    pub fn drive_bytes_per_second(&self) -> f64 {
        self.state.lock().bandwidth.bytes_per_second()
    }
}
