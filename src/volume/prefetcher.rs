//! Shows each access to the policy, and acts on its prediction.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use super::access::{Direction, FileAccess, Origin};
use super::{Handle, OpenMode, Volume, VolumeOptions};
use crate::base::allocator::release_freed_memory;
use crate::base::error::{Error, Result};
use crate::base::ranges::{Span, length};
use crate::base::size::MIB;
use crate::base::task;
use crate::cache::{Cache, CachedFile, Prefetch};
use crate::engine::{PAGE, Requester};
use crate::policy::{Access, Client, Fetch, PlannedAccess, Prediction, Predictor, PredictorLimits, PredictorStats};

/// Blocks are fetched whole, which is not worth it for a client that reads little of them.
const MOST_FETCHED_A_BYTE_READ: u64 = 8;

pub(super) struct Prefetcher {
    /// The most that is read ahead of a sequential reader.
    pub read_ahead: u64,
    predictor: Predictor,
}

impl Prefetcher {
    pub fn new(cache: &Cache, stores: usize, options: &VolumeOptions) -> Self {
        let (cache_size, block_size) = (cache.pool.size(), cache.block_size());
        let enough_for_the_drives = (16 * MIB).max(4 * block_size) * stores as u64;
        // Whatever is fetched early displaces a block that could have been a hit.
        let least_window = enough_for_the_drives.min(cache_size / 32).max(block_size);
        let limits = PredictorLimits { block_size, cache_size, least_window, learns: options.learns };
        Self { read_ahead: enough_for_the_drives.min(cache_size / 4), predictor: Predictor::new(limits, options.users) }
    }

    pub fn stats(&self) -> PredictorStats {
        self.predictor.stats()
    }
}

/// An access under way. It is ranked, counted and traced when dropped.
pub(super) struct AccessGuard {
    pub access: FileAccess,
    volume: Arc<Volume>,
    file: Arc<CachedFile>,
    client: Client,
    prediction: Prediction,
    started: Instant,
}

impl Handle {
    pub(super) fn begin_access(
        &self,
        span: &Span,
        size_before: u64,
        direction: Direction,
        origin: Origin,
    ) -> AccessGuard {
        let (volume, client, started) = (self.volume.clone(), self.mode.client, Instant::now());
        let access = Access {
            client,
            path: &self.path,
            path_hash: self.path_hash,
            file_size: size_before,
            span: span.clone(),
            is_write: direction.is_write(),
            is_transfer: origin == Origin::Transfer,
            bypasses_cache: origin == Origin::Transfer && direction.is_write() && !self.keeps_transfer_in_cache(span),
            time: (volume.options.clock)(&volume.started),
            drive_bytes_per_second: volume.store.engine.queues.bytes_per_second(),
        };
        let (model, prediction) = volume.prefetcher.predictor.observe(&access);
        volume.cache.advance_to(prediction.tick + length(span));
        volume.start_fetching(&model, client);
        let access = FileAccess {
            client,
            path: self.path.clone(),
            span: span.clone(),
            direction,
            origin,
            hit: direction.is_write(),
        };
        AccessGuard { access, volume, file: self.file.clone(), client: model, prediction, started }
    }
}

impl AccessGuard {
    /// If the access was foreseen: the offset at which the run that it belongs to will end.
    pub fn expected_end(&self) -> Option<u64> {
        self.prediction.expected_end
    }
}

impl Drop for AccessGuard {
    fn drop(&mut self) {
        let (volume, access, wait) = (&self.volume, &self.access, self.started.elapsed());
        let label = volume.labels.of(&access.path);
        volume.cache.apply_prediction(&self.file, &self.prediction, label.priority());
        self.client.finish((volume.options.clock)(&volume.started));
        volume.start_fetching(&self.client, access.client);
        volume.trace.record(access, &label, wait, volume.started.elapsed());
        volume.counters.count(access, wait);
    }
}

impl Volume {
    fn start_fetching(self: &Arc<Self>, client: &Client, process: u32) {
        if client.start_fetching() {
            task::spawn(self.clone().fetch_for(client.clone(), process));
        }
    }

    /// Fetches what the client is expected to read, until it is far enough ahead.
    async fn fetch_for(self: Arc<Self>, client: Client, process: u32) {
        let mut open: Option<(PathBuf, Arc<CachedFile>)> = None;
        while let Some(fetch) = client.next_fetch() {
            open.take_if(|(path, file)| *path != fetch.path || file.stored.entry.is_deleted.load(SeqCst));
            if open.is_none() {
                task::leave_io_thread().await;
                open = self.file_at(&fetch.path).map(|file| (fetch.path.clone(), file));
            }
            let (change, wanted) = (self.cache.next_change(), length(&fetch.blocks));
            if self.closing.load(SeqCst) {
                return;
            }
            let started = open.as_ref().map_or(wanted, |(_, file)| self.start_fetch(file, &fetch, process));
            client.fetched(&fetch, started);
            if started < wanted {
                change.await;
            }
        }
    }

    /// Gives how many of its blocks the cache took on.
    fn start_fetch(&self, file: &Arc<CachedFile>, fetch: &Fetch, process: u32) -> u64 {
        let requester = if fetch.is_urgent { Requester::Client(process) } else { Requester::Background };
        let block_size = self.cache.block_size();
        let start = |index: &u64| {
            let distance = Some(fetch.distance + (index - fetch.blocks.start) * block_size);
            let bytes = file.stored.size().saturating_sub(index.saturating_mul(block_size)).min(block_size);
            bytes > MOST_FETCHED_A_BYTE_READ * fetch.bytes_a_block.max(PAGE)
                || self.cache.prefetch(file, *index, Prefetch { requester, distance }).is_ok()
        };
        fetch.blocks.clone().take_while(start).count() as u64
    }

    fn file_at(self: &Arc<Self>, path: &Path) -> Option<Arc<CachedFile>> {
        Some(self.open_file(&self.entry_at(path).ok()?, OpenMode::default()).ok()?.file.clone())
    }

    /// Without a number, the step after the last.
    pub fn mark_step(&self, client: u32, number: Option<u64>) -> u64 {
        self.prefetcher.predictor.mark_step(client);
        self.trace.mark(client, self.started.elapsed(), |marks| {
            (marks.step, marks.stage) = (number.or(Some(marks.step.map_or(0, |last| last.saturating_add(1)))), None);
        })
    }

    pub fn mark_stage(&self, client: u32, name: String) {
        self.trace.mark(client, self.started.elapsed(), |marks| marks.stage = Some(name));
    }

    /// Adds a plan, or replaces the owner's plan of that name. Gives how many accesses it has.
    pub fn load_plan(
        &self,
        owner: u32,
        name: &Path,
        accesses: impl Iterator<Item = Result<PlannedAccess>>,
    ) -> Result<u64> {
        let predictor = &self.prefetcher.predictor;
        let load = || {
            let (mut draft, mut count) = (predictor.draft_plan(owner), 0);
            for access in accesses {
                draft.add(&access?)?;
                predictor.bound_memory();
                count += 1;
            }
            if count == 0 {
                return Err(Error::invalid("it has no accesses"));
            }
            predictor.load_plan(name, draft);
            Ok(count)
        };
        let loaded = load();
        release_freed_memory();
        loaded
    }

    /// Without an owner, everyone's.
    pub fn clear_plans(&self, owner: Option<u32>) {
        self.prefetcher.predictor.clear_plans(owner);
        release_freed_memory();
    }
}
