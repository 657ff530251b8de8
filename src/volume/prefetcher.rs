//! Shows each access to the policy, and acts on its prediction.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use parking_lot::Mutex;

use super::access::{Direction, FileAccess, Origin};
use super::{Handle, OpenMode, Volume};
use crate::base::error::{Error, Result};
use crate::base::ranges::Span;
use crate::base::size::MIB;
use crate::base::task;
use crate::cache::{Cache, CachedFile};
use crate::policy::{
    Access, MOST_PLANNED_BLOCKS, NextUse, PlannedAccess, Prediction, Predictor, PredictorLimits, PredictorStats,
};

pub(super) struct Prefetcher {
    /// The most that is read ahead of a sequential reader.
    pub read_ahead: u64,
    state: Mutex<PrefetcherState>,
}

struct PrefetcherState {
    predictor: Predictor,
    /// The clients that have a task fetching for them.
    fetching: HashSet<u32>,
}

impl Prefetcher {
    pub fn new(cache: &Cache, stores: usize, learns: bool) -> Self {
        let (size, block_size) = (cache.pool.size(), cache.block_size());
        let enough_for_the_drives = (16 * MIB).max(4 * block_size) * stores as u64;
        // Whatever is fetched early displaces a block that could have been a hit.
        let least_window = enough_for_the_drives.min(size / 32).max(block_size);
        let limits = PredictorLimits { block_size, least_window, most_window: size / 2, learns };
        let state = Mutex::new(PrefetcherState { predictor: Predictor::new(limits), fetching: HashSet::new() });
        Self { read_ahead: enough_for_the_drives.min(size / 4), state }
    }

    pub fn stats(&self) -> PredictorStats {
        self.state.lock().predictor.stats()
    }
}

/// An access under way. It is ranked, counted and traced when dropped.
pub(super) struct AccessGuard {
    pub access: FileAccess,
    volume: Arc<Volume>,
    file: u64,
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
            file: self.file.id,
            file_size: size_before,
            span: span.clone(),
            is_write: direction.is_write(),
            is_transfer: origin == Origin::Transfer,
            time: (volume.options.clock)(&volume.started),
            drive_bytes_per_second: volume.cache.drive_bytes_per_second(),
        };
        let mut state = volume.prefetcher.state.lock();
        let prediction = state.predictor.observe(&access);
        volume.start_fetching(&mut state, client);
        drop(state);
        let access = FileAccess {
            client,
            path: self.path.clone(),
            span: span.clone(),
            direction,
            origin,
            hit: direction.is_write(),
        };
        AccessGuard { access, volume, file: self.file.id, prediction, started }
    }
}

impl AccessGuard {
    pub fn is_predicted(&self) -> bool {
        self.prediction.is_predicted
    }
}

impl Drop for AccessGuard {
    fn drop(&mut self) {
        let (volume, access, wait) = (&self.volume, &self.access, self.started.elapsed());
        let label = volume.labels.of(&access.path);
        volume.cache.apply_prediction(&self.prediction, self.file, label.priority());
        let mut state = volume.prefetcher.state.lock();
        state.predictor.finish(access.client, (volume.options.clock)(&volume.started));
        volume.start_fetching(&mut state, access.client);
        drop(state);
        volume.trace.record(access, &label, wait, volume.started.elapsed());
        volume.counters.count(access, wait);
    }
}

impl Volume {
    fn start_fetching(self: &Arc<Self>, state: &mut PrefetcherState, client: u32) {
        if !state.fetching.contains(&client) && state.predictor.next_fetch(client).is_some() {
            state.fetching.insert(client);
            task::spawn(self.clone().fetch_for(client));
        }
    }

    /// Fetches what the client is expected to read, until it is far enough ahead.
    async fn fetch_for(self: Arc<Self>, client: u32) {
        let mut last: Option<(Arc<Path>, Option<Arc<CachedFile>>)> = None;
        loop {
            let fetch = {
                let state = &mut *self.prefetcher.state.lock();
                let Some(fetch) = state.predictor.next_fetch(client).filter(|_| !self.closing.load(SeqCst)) else {
                    state.fetching.remove(&client);
                    return;
                };
                fetch
            };
            let (_, file) = match last.take().filter(|(path, _)| *path == fetch.path) {
                Some(same) => last.insert(same),
                None => last.insert((fetch.path.clone(), self.file_at(&fetch.path))),
            };
            if file.as_ref().is_none_or(|file| {
                self.cache.prefetch(file, fetch.block, NextUse::ReadIn(fetch.distance)).is_accepted()
            }) {
                self.prefetcher.state.lock().predictor.fetch_done(client);
            } else {
                last = None;
                self.cache.until_changed().await;
            }
        }
    }

    fn file_at(self: &Arc<Self>, path: &Path) -> Option<Arc<CachedFile>> {
        Some(self.open_file(&self.entry_at(path).ok()?, OpenMode::default()).ok()?.file.clone())
    }

    /// Without a number, the step after the last.
    pub fn mark_step(&self, client: u32, number: Option<u64>) -> u64 {
        self.prefetcher.state.lock().predictor.mark_step(client);
        self.trace.mark(client, self.started.elapsed(), |marks| {
            (marks.step, marks.stage) = (number.or(Some(marks.step.map_or(0, |last| last.saturating_add(1)))), None);
        })
    }

    pub fn mark_stage(&self, client: u32, name: String) {
        self.trace.mark(client, self.started.elapsed(), |marks| marks.stage = Some(name));
    }

    pub fn load_plan(&self, owner: u32, name: &Path, accesses: &[PlannedAccess]) -> Result<()> {
        let allowance = |others| self.options.users.allowance(MOST_PLANNED_BLOCKS, others);
        let is_loaded = self.prefetcher.state.lock().predictor.load_plan(owner, name, accesses, allowance);
        let refusal = || Error::invalid(format!("plans may cover at most {MOST_PLANNED_BLOCKS} blocks in all"));
        if is_loaded { Ok(()) } else { Err(refusal()) }
    }

    /// Without an owner, everyone's.
    pub fn clear_plans(&self, owner: Option<u32>) {
        self.prefetcher.state.lock().predictor.clear_plans(owner);
    }
}
