//! Watches each client's accesses, and predicts each block's next use and what to fetch next.
//!
//! Each client has a lock of its own. The locks that all share are held only to find a client or the plans.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use serde::Serialize;

use super::client::{ClientModel, SharedPlan};
use super::learned::Unlearned;
use super::lookahead::Fetch;
use super::period::MOST_DISORDER;
use super::plan::PlanDraft;
use super::working_set::WorkingSet;
use super::{Access, NextUse, Prediction, PredictorLimits};
use crate::base::error::Errno;
use crate::base::global_lock::{GlobalLock, Subject};
use crate::base::measure::Counter;
use crate::base::quota::{Quota, Users};
use crate::base::ranges::length;
use crate::base::size::MIB;

const MOST_CLIENTS: NonZeroUsize = NonZeroUsize::new(128).unwrap();
/// For histories and plans together, except that plans always leave some for histories.
const MEMORY: u64 = 72 * MIB;
const LEAST_HISTORY_MEMORY: u64 = 8 * MIB;
const EXTENTS_FORGOTTEN_AT_ONCE: u64 = 256;

#[derive(Default, Serialize)]
pub struct PredictorStats {
    pub enabled: bool,
    /// The size of cache that it plans for.
    pub cache_bytes: u64,
    pub clients: usize,
    pub predictable_clients: usize,
    pub unlearned: Unlearned,
    pub plans: usize,
    pub remembered_accesses: u64,
    pub memory_bytes: u64,
    pub accesses: u64,
    pub foreseen_accesses: u64,
}

type SharedClient = Arc<Mutex<CountedClient>>;

/// A client's model, whose memory counts towards `MEMORY` until it is dropped.
struct CountedClient {
    model: ClientModel,
    counted_bytes: usize,
    total_bytes: Arc<AtomicUsize>,
}

impl CountedClient {
    fn recount(&mut self, bytes: usize) {
        if bytes != self.counted_bytes {
            self.total_bytes.fetch_add(bytes.wrapping_sub(std::mem::replace(&mut self.counted_bytes, bytes)), Relaxed);
        }
    }
}

impl Drop for CountedClient {
    fn drop(&mut self) {
        self.recount(0);
    }
}

struct Registry {
    limits: PredictorLimits,
    clients: LruCache<u32, SharedClient>,
    plans: Arc<[SharedPlan]>,
    /// The owner and name of each plan in `plans`.
    plan_names: Vec<(u32, PathBuf)>,
}

pub struct Predictor {
    registry: GlobalLock<Registry>,
    history_bytes: Arc<AtomicUsize>,
    plan_bytes: Arc<Quota>,
    tick: AtomicU64,
    accesses: Counter,
    foreseen: Counter,
}

/// A client, for as long as an access or a series of fetches lasts.
#[derive(Clone)]
pub struct Client(SharedClient);

impl Client {
    /// Call this when an access that was given to `observe` ends.
    pub fn finish(&self, time: Duration) {
        self.0.lock().model.idle_timer.end(time);
    }

    /// True if there is something to fetch and no task is fetching for this client. The caller must then call
    /// `next_fetch` until it gives `None`.
    pub fn start_fetching(&self) -> bool {
        let model = &mut self.0.lock().model;
        !model.is_fetching && model.next_fetch().inspect(|_| model.is_fetching = true).is_some()
    }

    /// The next blocks to fetch. The answer stays the same until `fetched` is called.
    pub fn next_fetch(&self) -> Option<Fetch> {
        let model = &mut self.0.lock().model;
        let fetch = model.next_fetch();
        model.is_fetching = fetch.is_some();
        fetch
    }

    /// Marks the first `blocks` of `fetch` as started or skipped.
    pub fn fetched(&self, fetch: &Fetch, blocks: u64) {
        self.0.lock().model.fetched(fetch, blocks);
    }
}

impl Predictor {
    pub fn new(limits: PredictorLimits, users: Users) -> Self {
        let registry =
            Registry { limits, clients: LruCache::new(MOST_CLIENTS), plans: Arc::default(), plan_names: Vec::new() };
        let what = "bytes of memory may hold plans, which is about half a million accesses; `unplan` frees yours";
        Self {
            registry: GlobalLock::new(Subject::Learner, registry),
            history_bytes: Arc::default(),
            plan_bytes: Quota::new(MEMORY - LEAST_HISTORY_MEMORY, users, what, Errno::INVAL),
            tick: AtomicU64::new(0),
            accesses: Counter::default(),
            foreseen: Counter::default(),
        }
    }

    pub fn limits(&self) -> PredictorLimits {
        self.registry.lock().limits
    }

    /// Each client follows them from its next access on.
    pub fn set_limits(&self, limits: PredictorLimits) {
        self.registry.lock().limits = limits;
    }

    fn client(&self, id: u32) -> (SharedClient, Arc<[SharedPlan]>, PredictorLimits) {
        let mut registry = self.registry.lock();
        let (plans, limits) = (registry.plans.clone(), registry.limits);
        if let Some(client) = registry.clients.get(&id) {
            return (client.clone(), plans, limits);
        }
        let (model, total_bytes) = (ClientModel::new(limits), self.history_bytes.clone());
        let client = Arc::new(Mutex::new(CountedClient { model, counted_bytes: 0, total_bytes }));
        let _freed_outside_the_lock = registry.clients.push(id, client.clone());
        drop(registry);
        (client, plans, limits)
    }

    pub fn observe(&self, access: &Access) -> (Client, Prediction) {
        let (shared, plans, limits) = self.client(access.client);
        let mut client = shared.lock();
        client.model.limits = limits;
        let prediction = client.model.observe(access, self.tick.fetch_add(length(&access.span), Relaxed), &plans);
        let bytes = client.model.learned.history.memory_bytes();
        let has_grown = bytes > client.counted_bytes;
        client.recount(bytes);
        drop(client);
        for (blocks, forecast) in &prediction.runs {
            self.accesses.add(length(blocks));
            self.foreseen.add(if forecast.next_use == NextUse::Unknown { 0 } else { length(blocks) });
        }
        if has_grown {
            self.bound_memory();
        }
        (Client(shared), prediction)
    }

    /// A client says that a step begins.
    pub fn mark_step(&self, client: u32) {
        self.client(client).0.lock().model.learned.mark_step();
    }

    fn all_clients(&self) -> Vec<SharedClient> {
        self.registry.lock().clients.iter().map(|(_, client)| client.clone()).collect()
    }

    fn is_over_memory(&self) -> bool {
        let used = self.history_bytes.load(Relaxed) as u64;
        used > LEAST_HISTORY_MEMORY && used + self.plan_bytes.used() > MEMORY
    }

    /// Drops the oldest extents until the memory fits: first of a client that has gone quiet, then of one that
    /// remembers more than one step, and then of the longest history.
    pub fn bound_memory(&self) {
        while self.is_over_memory() {
            let (clients, now) = (self.all_clients(), self.tick.load(Relaxed));
            let claim = |client: &&SharedClient| {
                let model = &client.lock().model;
                let (history, needed) =
                    (&model.learned.history, model.learned.period.map(|period| period + 2 * MOST_DISORDER));
                let first_tick = history.tick_at(history.end() - history.len(), 0, 0);
                let is_quiet =
                    history.len() > 0 && now.saturating_sub(model.last_tick) > now.saturating_sub(first_tick) / 2;
                let spare = needed.map_or(0, |needed| history.len().saturating_sub(needed)) / EXTENTS_FORGOTTEN_AT_ONCE;
                (is_quiet, spare, history.len())
            };
            let Some(mut client) = clients.iter().max_by_key(claim).map(|client| client.lock()) else { return };
            let history = &mut client.model.learned.history;
            if history.len() == 0 {
                return;
            }
            history.forget_oldest(history.len().min(EXTENTS_FORGOTTEN_AT_ONCE));
            let bytes = history.memory_bytes();
            client.recount(bytes);
        }
    }

    /// Call `bound_memory` as the draft grows.
    pub fn draft_plan(&self, owner: u32) -> PlanDraft {
        PlanDraft::new(owner, self.limits().block_size, self.plan_bytes.clone())
    }

    /// Adds a plan, or replaces the owner's plan of that name.
    pub fn load_plan(&self, name: &Path, draft: PlanDraft) {
        let key = (draft.owner, name.to_owned());
        self.replace_plans(|known| *known == key, Some((key.clone(), Arc::new(Mutex::new(draft.finish())))));
    }

    /// Drops the plans of `owner`, or every user's if that is `None`.
    pub fn clear_plans(&self, owner: Option<u32>) {
        self.replace_plans(|(known, _)| owner.is_none_or(|owner| *known == owner), None);
    }

    fn replace_plans(&self, is_unwanted: impl Fn(&(u32, PathBuf)) -> bool, new: Option<((u32, PathBuf), SharedPlan)>) {
        let mut registry = self.registry.lock();
        let old = std::mem::take(&mut registry.plans);
        let kept = std::mem::take(&mut registry.plan_names).into_iter().zip(old.iter().cloned());
        let (names, plans): (Vec<_>, Vec<_>) = kept.filter(|(name, _)| !is_unwanted(name)).chain(new).unzip();
        (registry.plan_names, registry.plans) = (names, plans.into());
        drop(registry);
        self.all_clients().iter().for_each(|client| client.lock().model.plan = None);
    }

    /// Of the steps that clients are taking now, learned or planned.
    pub fn working_set(&self) -> WorkingSet {
        let (mut working_set, mut plans) = (WorkingSet::default(), Vec::<SharedPlan>::new());
        for client in self.all_clients() {
            let model = &client.lock().model;
            model.add_step_to(&mut working_set, self.tick.load(Relaxed));
            plans.extend(model.plan.clone().filter(|plan| !plans.iter().any(|known| Arc::ptr_eq(known, plan))));
        }
        let block_size = self.limits().block_size;
        plans.iter().for_each(|plan| plan.lock().add_step_to(&mut working_set, block_size));
        working_set
    }

    pub fn stats(&self) -> PredictorStats {
        let plans = self.registry.lock().plans.len();
        let mut stats = PredictorStats {
            enabled: self.limits().learns,
            cache_bytes: self.limits().cache_size,
            plans,
            memory_bytes: self.history_bytes.load(Relaxed) as u64 + self.plan_bytes.used(),
            accesses: self.accesses.get(),
            foreseen_accesses: self.foreseen.get(),
            ..PredictorStats::default()
        };
        for client in self.all_clients() {
            let model = &client.lock().model;
            stats.clients += 1;
            stats.remembered_accesses += model.learned.history.len();
            if model.is_predictable() {
                stats.predictable_clients += 1;
            } else if stats.enabled {
                model.learned.explain(&mut stats.unlearned);
            }
        }
        stats
    }
}
