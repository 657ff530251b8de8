//! Follows the memory that is spare, and shares the cache's size between its pool and the pages of mapped files.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::nodes::Nodes;
use super::prefetcher::Prefetcher;
use crate::base::allocator::release_freed_memory;
use crate::base::error::{Context, Result};
use crate::base::memory::{Headroom, MemoryGauge, may_have_hidden_limit};
use crate::base::notices::Notices;
use crate::base::process::start_thread;
use crate::base::task;
use crate::cache::Cache;
use crate::policy::{Allowance, Situation};

/// Without an access for this long, everything that is clean is offered to the kernel.
const IDLE_AFTER: Duration = Duration::from_secs(30);
const AT_FIXED_SIZE: Allowance =
    Allowance { size: u64::MAX, most_held: u64::MAX, most_kept: u64::MAX, interval: Duration::from_secs(1) };
/// How often memory that has been freed is given back.
const TIDYING_INTERVAL: Duration = Duration::from_secs(5);
/// The bookkeeping of so many blocks is worth a search of the heap for free pages.
const BLOCKS_WORTH_A_TRIM: u64 = 8192;

pub struct Sizer {
    cache: Arc<Cache>,
    nodes: Arc<Nodes>,
    prefetcher: Arc<Prefetcher>,
    /// Held while the size is shared out. Its `size` includes the core.
    allowance: Mutex<Allowance>,
    peak_taken_bytes: AtomicU64,
}

/// What the sizer's thread remembers from one decision to the next.
struct Watch {
    /// `None` for a cache of fixed size.
    gauge: Option<MemoryGauge>,
    may_have_hidden_limit: bool,
    headroom: Headroom,
    reclaims: Reclaims,
    /// The tick of the latest access, and when it was noticed.
    last_access: (u64, Instant),
    tidied: Instant,
    /// Since then. Files that are deleted and made again in each step should find their memory.
    most_used: u64,
    /// The most blocks that the cache has had since the heap was last trimmed.
    most_blocks: u64,
    /// When the heap was last trimmed because the cache had to shrink.
    trimmed_to_shrink: Option<Instant>,
    /// Whether the heap has been trimmed since the latest access, because no other came.
    is_trimmed_at_rest: bool,
}

/// A sum of the bytes that the kernel has taken, which fades.
struct Reclaims {
    total: u64,
    recent: f64,
    updated: Instant,
}

impl Reclaims {
    const HALF_LIFE: Duration = Duration::from_secs(300);

    fn lately(&mut self, total: u64, most: u64) -> u64 {
        let faded = self.recent * 0.5f64.powf(self.updated.elapsed().div_duration_f64(Self::HALF_LIFE));
        let recent = (faded + (total - self.total) as f64).min(most as f64);
        *self = Self { total, recent, updated: Instant::now() };
        recent as u64
    }
}

impl Sizer {
    pub(super) fn new(cache: Arc<Cache>, nodes: Arc<Nodes>, prefetcher: Arc<Prefetcher>) -> Self {
        let allowance = Mutex::new(Allowance { size: cache.pool.size(), ..AT_FIXED_SIZE });
        Self { allowance, peak_taken_bytes: AtomicU64::new(0), cache, nodes, prefetcher }
    }

    /// The most that the pool and the pages of mapped files may take now.
    pub(super) fn size(&self) -> u64 {
        self.allowance.lock().size
    }

    /// By the pool and the pages of mapped files.
    pub(super) fn taken_bytes(&self) -> u64 {
        let _not_changing = self.allowance.lock();
        self.cache.pool.taken_bytes() + self.nodes.mapped_files.kept_bytes()
    }

    /// Gives the most that has been taken so far.
    pub(super) fn update_peak(&self) -> u64 {
        let taken = self.taken_bytes().max(self.cache.pool.peak_taken_bytes());
        self.peak_taken_bytes.fetch_max(taken, Relaxed).max(taken)
    }

    /// Call it before the first access.
    pub fn start(self: &Arc<Self>, notices: &Notices) -> Result<()> {
        let gauge = self.cache.pool.shape.offers_frames.then(MemoryGauge::open).transpose();
        let gauge = gauge.context(|| "--cache auto cannot read /proc; give it a size")?;
        let may_have_hidden_limit = gauge.is_some() && may_have_hidden_limit();
        if may_have_hidden_limit {
            notices.add(
                "this container may hide a limit on its memory, so the cache holds little unwritten data; \
                 give the container a limit of its own, or --cache a size"
                    .into(),
            );
        }
        let (sizer, now) = (self.clone(), Instant::now());
        let reclaims = Reclaims { total: 0, recent: 0.0, updated: now };
        let mut watch = Watch {
            gauge,
            may_have_hidden_limit,
            reclaims,
            headroom: Headroom::default(),
            last_access: (0, now),
            tidied: now,
            most_used: 0,
            most_blocks: 0,
            trimmed_to_shrink: None,
            is_trimmed_at_rest: false,
        };
        self.decide(&mut watch);
        start_thread(move || {
            _ = rustix::thread::set_name(c"sizer");
            loop {
                sizer.decide_and_wait(&mut watch);
            }
        })
    }

    fn decide_and_wait(&self, watch: &mut Watch) {
        let cache = &self.cache;
        let next_decision = Instant::now() + self.decide(watch);
        self.update_peak();
        watch.most_used = watch.most_used.max(cache.stats.used_bytes.get());
        if watch.tidied.elapsed() > TIDYING_INTERVAL {
            if cache.pool.shape.offers_frames {
                cache.pool.release_empty_frames(watch.most_used);
            }
            (watch.tidied, watch.most_used) = (Instant::now(), 0);
        }
        if cache.now() != watch.last_access.0 {
            (watch.last_access, watch.is_trimmed_at_rest) = ((cache.now(), Instant::now()), false);
        } else if watch.last_access.1.elapsed() > IDLE_AFTER {
            cache.pool.offer_all();
        }
        std::thread::sleep(next_decision.saturating_duration_since(Instant::now()));
    }

    /// Gives the time until the next decision.
    fn decide(&self, watch: &mut Watch) -> Duration {
        let (cache, pool, core) = (&self.cache, &self.cache.pool, self.cache.pool.shape.core);
        let allowance = match &mut watch.gauge {
            None => AT_FIXED_SIZE,
            Some(gauge) => {
                watch.headroom = gauge.read().unwrap_or(watch.headroom);
                let unpinned = |bytes: u64| bytes.saturating_sub(cache.stats.pinned_bytes.get());
                let situation = Situation {
                    headroom: watch.headroom,
                    taken: pool.taken_bytes() - core,
                    kept: unpinned(pool.kept_bytes()),
                    held: unpinned(pool.held_bytes()),
                    withdrawn: pool.withdrawn_bytes(),
                    reclaimed: watch.reclaims.lately(pool.reclaimed_bytes(), pool.peak_taken_bytes()),
                    offered_bytes_per_second: pool.offered_bytes_per_second(),
                    drive_bytes_per_second: cache.drive_bytes_per_second(),
                    cores: gauge.cores,
                    may_have_hidden_limit: watch.may_have_hidden_limit,
                };
                situation.allowance()
            }
        };
        let size = allowance.size.saturating_add(core).min(pool.shape.ceiling);
        *self.allowance.lock() = Allowance { size, ..allowance };
        self.trim_heap_if_due(watch);
        let has_more_to_evict = task::scope(|| self.share_out());
        self.prefetcher.follow_cache_size();
        if has_more_to_evict { Duration::ZERO } else { allowance.interval }
    }

    /// Call it when the kernel reads more pages that are worth keeping, when their file is closed, and when pins need
    /// their room.
    pub(super) fn share_out_now(&self) {
        self.share_out();
        self.update_peak();
    }

    /// The pages of mapped files may take half of the size, but gain only memory that the pool has already given up.
    /// True if the pool has more to evict.
    fn share_out(&self) -> bool {
        let (pool, mapped, allowance) = (&self.cache.pool, &self.nodes.mapped_files, self.allowance.lock());
        let Allowance { size, most_held, most_kept, .. } = *allowance;
        let wanted = mapped.wanted_bytes().min(size / 2);
        self.cache.set_whole_size(size);
        let has_more_to_evict = self.cache.resize(size - wanted, most_held, most_kept);
        let unused = size.saturating_sub(pool.taken_bytes());
        mapped.set_room(unused.max(mapped.kept_bytes()).min(size.saturating_sub(pool.size())));
        self.nodes.trim_mapped_files();
        has_more_to_evict
    }

    /// The copies of parked writes and the bookkeeping of evicted blocks leave free pages in the heap. They go back
    /// before the cache shrinks, when the volume comes to rest, and when many blocks have gone.
    fn trim_heap_if_due(&self, watch: &mut Watch) {
        let (cache, is_long_ago) = (&self.cache, |time: Instant| time.elapsed() > TIDYING_INTERVAL);
        let must_shrink = self.taken_bytes() > self.size();
        watch.most_blocks = watch.most_blocks.max(cache.block_count());
        if must_shrink && watch.trimmed_to_shrink.is_none_or(is_long_ago) {
            watch.trimmed_to_shrink = Some(Instant::now());
        } else if is_long_ago(watch.last_access.1) && !watch.is_trimmed_at_rest {
            watch.is_trimmed_at_rest = true;
        } else if cache.block_count() + BLOCKS_WORTH_A_TRIM >= watch.most_blocks {
            return;
        }
        release_freed_memory();
        watch.most_blocks = cache.block_count();
    }
}
