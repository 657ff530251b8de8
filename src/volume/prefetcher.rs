//! Fetches what the learner expects clients to read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::VolumeOptions;
use super::lifecycle::Lifecycle;
use super::nodes::Nodes;
use super::open_mode::OpenMode;
use crate::base::allocator::release_freed_memory;
use crate::base::error::{Error, Result};
use crate::base::ranges::length;
use crate::base::task;
use crate::cache::{Cache, CachedFile, Prefetch};
use crate::engine::{PAGE, Requester};
use crate::policy::{Client, Fetch, PlannedAccess, Predictor, PredictorLimits};
use crate::store::Entry;

/// Blocks are fetched whole, which is not worth it for a client that reads little of them.
const MOST_FETCHED_A_BYTE_READ: u64 = 8;

pub struct Prefetcher {
    pub(super) predictor: Predictor,
    root: Arc<Entry>,
    cache: Arc<Cache>,
    nodes: Arc<Nodes>,
    lifecycle: Arc<Lifecycle>,
}

fn limits_of(cache: &Cache, learns: bool) -> PredictorLimits {
    let (cache_size, block_size) = (cache.pool.size(), cache.block_size());
    // Whatever is fetched early displaces a block that could have been a hit.
    let least_window = cache.enough_for_the_drives().min(cache_size / 32).max(block_size);
    PredictorLimits { block_size, cache_size, least_window, learns }
}

impl Prefetcher {
    pub(super) fn new(
        options: &VolumeOptions,
        root: Arc<Entry>,
        cache: Arc<Cache>,
        nodes: Arc<Nodes>,
        lifecycle: Arc<Lifecycle>,
    ) -> Self {
        let predictor = Predictor::new(limits_of(&cache, options.learns), options.users);
        Self { predictor, root, cache, nodes, lifecycle }
    }

    /// The most that is read ahead of a sequential reader.
    pub(super) fn read_ahead(&self) -> u64 {
        self.cache.enough_for_the_drives().min(self.cache.pool.size() / 4)
    }

    /// Has the learner plan for the size that the cache has now.
    pub(super) fn follow_cache_size(&self) {
        self.predictor.set_limits(limits_of(&self.cache, self.predictor.limits().learns));
    }

    pub(super) fn start_fetching(self: &Arc<Self>, client: &Client, process: u32) {
        if client.start_fetching() {
            task::spawn(self.clone().fetch_for(client.clone(), process));
        }
    }

    /// Fetches what the client is expected to read, until it is far enough ahead.
    async fn fetch_for(self: Arc<Self>, client: Client, process: u32) {
        let mut open: Option<(PathBuf, Arc<CachedFile>)> = None;
        while let Some(fetch) = client.next_fetch() {
            open.take_if(|(path, file)| *path != fetch.path || file.stored.entry.is_deleted());
            if open.is_none() {
                task::leave_io_thread().await;
                open = self.file_at(&fetch.path).map(|file| (fetch.path.clone(), file));
            }
            let (change, wanted) = (self.cache.next_change(), length(&fetch.blocks));
            if self.lifecycle.is_closing() {
                return;
            }
            let started = open.as_ref().map_or(wanted, |(_, file)| self.start_fetch(file, &fetch, process));
            client.fetched(&fetch, started);
            if started < wanted {
                change.await;
            }
        }
    }

    /// Gives how many of the fetch's blocks were started or skipped before the cache declined one.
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

    fn file_at(&self, path: &Path) -> Option<Arc<CachedFile>> {
        let entry = self.root.at_path(path).ok().filter(|entry| entry.kind.is_file())?;
        let (file, _) = self.nodes.open(&entry, OpenMode::default()).ok()?;
        self.nodes.close(&entry, OpenMode::default());
        Some(file)
    }

    /// Adds a plan, or replaces the owner's plan of that name. Gives how many accesses it has.
    pub fn load_plan(
        &self,
        owner: u32,
        name: &Path,
        accesses: impl Iterator<Item = Result<PlannedAccess>>,
    ) -> Result<u64> {
        let predictor = &self.predictor;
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

    /// Drops the plans of `owner`, or every user's if that is `None`.
    pub fn clear_plans(&self, owner: Option<u32>) {
        self.predictor.clear_plans(owner);
        release_freed_memory();
    }
}
