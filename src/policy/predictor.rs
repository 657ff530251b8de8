//! Watches each client's accesses, and says what will become of each block and what to fetch next.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use serde::Serialize;

use super::NextUse;
use super::history::{BlockId, History, Lookahead};
use super::idle_timer::IdleTimer;
use super::pause::Pause;
use super::period::{MOST_DISORDER, PeriodDetector};
use super::plan::{Plan, PlannedAccess};
use crate::base::ranges::{Span, cut, length, round_down};
use crate::base::text::stable_hash;

const MOST_CLIENTS: NonZeroUsize = NonZeroUsize::new(128).unwrap();
const MOST_EVENTS: usize = 260_000;
const MOST_PATH_BYTES: usize = 12 << 20;
const PATH_OVERHEAD: usize = 100;
/// A block that a client is part way through is done with after this many other blocks.
const MOST_PARTIAL_BLOCKS: usize = 8;

#[derive(Clone, Copy)]
pub struct PredictorLimits {
    pub block_size: u64,
    /// Bounds on the bytes fetched ahead of one client.
    pub least_window: u64,
    pub most_window: u64,
    pub learns: bool,
}

pub struct Access<'a> {
    pub client: u32,
    pub path: &'a Arc<Path>,
    pub path_hash: u64,
    /// Handed back in the prediction.
    pub file: u64,
    pub file_size: u64,
    pub span: Span,
    pub is_write: bool,
    /// The client can bypass the cache, so a fetch costs it a copy and must hide behind a pause.
    pub is_transfer: bool,
    pub time: Duration,
    pub drive_bytes_per_second: f64,
}

#[derive(Default)]
pub struct Prediction {
    pub now: u64,
    /// Counts up with each access, so that a later prediction on a block stands even if it is applied first.
    pub serial: u64,
    /// File, block, and what will become of it.
    pub next_uses: Vec<(u64, u64, NextUse)>,
    /// The order is known, so `next_fetch` has something to say and read-ahead is not needed.
    pub is_predicted: bool,
}

pub struct Fetch {
    pub path: Arc<Path>,
    pub block: u64,
    pub distance: u64,
}

#[derive(Default, Serialize)]
pub struct PredictorStats {
    pub enabled: bool,
    pub clients: usize,
    pub predictable_clients: usize,
    pub plans: usize,
    pub remembered_accesses: usize,
    pub accesses: u64,
    pub foreseen_accesses: u64,
}

/// Successive small accesses to one block, which count as one event.
struct PartialBlock {
    block_id: BlockId,
    is_write: bool,
    file: u64,
    bytes: u64,
    next_use: NextUse,
}

#[derive(Default)]
struct ClientModel {
    history: History,
    periods: PeriodDetector,
    idle_timer: IdleTimer,
    partial_blocks: VecDeque<PartialBlock>,
    source: OrderSource,
    ahead: Lookahead,
    window: u64,
    /// Its transfers keep the drives and cores busy, so fetching waits for its pauses.
    is_transfer: bool,
    events_this_step: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum OrderSource {
    #[default]
    None,
    Period(u64),
    Plan(usize),
}

pub struct Predictor {
    limits: PredictorLimits,
    clients: LruCache<u32, ClientModel>,
    /// With their owner and name.
    plans: Vec<((u32, PathBuf), Plan)>,
    paths: LruCache<u64, Arc<Path>>,
    path_bytes: usize,
    events: usize,
    tick: u64,
    serial: u64,
    predicted: u64,
}

impl Predictor {
    pub fn new(limits: PredictorLimits) -> Self {
        let (clients, paths) = (LruCache::new(MOST_CLIENTS), LruCache::unbounded());
        Self { limits, clients, plans: Vec::new(), paths, path_bytes: 0, events: 0, tick: 0, serial: 0, predicted: 0 }
    }

    /// Every call is followed by one to `finish`.
    pub fn observe(&mut self, access: &Access) -> Prediction {
        let PredictorLimits { block_size, least_window, most_window, .. } = self.limits;
        self.remember_path(access.path_hash, access.path);
        self.admit(access.client);
        self.serial += 1;
        let mut prediction = Prediction { serial: self.serial, ..Prediction::default() };
        let Some(client) = self.clients.get_mut(&access.client) else { return prediction };
        let mut pause = client.idle_timer.begin(access.time).as_secs_f32();
        for piece in cut(&access.span, block_size) {
            let block_id = BlockId { path: access.path_hash, block: piece.start / block_size };
            let grows = access.is_write && piece.end > access.file_size && !access.is_transfer;
            let held = access.file_size.max(piece.end) - round_down(piece.start, block_size);
            let block_bytes = if grows { block_size } else { held.min(block_size) };
            let open = client
                .partial_blocks
                .iter()
                .position(|partial| (partial.block_id, partial.is_write) == (block_id, access.is_write));
            let mut partial = open.and_then(|index| client.partial_blocks.remove(index)).unwrap_or_else(|| {
                self.tick += 1;
                self.events += usize::from(self.limits.learns);
                let pause = std::mem::take(&mut pause);
                let learned =
                    self.limits.learns.then(|| client.learn(block_id, access.is_write, block_bytes, self.tick, pause));
                let next_use = client
                    .follow(&mut self.plans, block_id, access.is_write, pause)
                    .or(learned)
                    .unwrap_or(NextUse::Unknown);
                self.predicted += u64::from(next_use != NextUse::Unknown);
                PartialBlock { block_id, is_write: access.is_write, file: access.file, bytes: 0, next_use }
            });
            partial.bytes += length(&piece);
            if partial.bytes >= block_bytes {
                prediction.next_uses.push((access.file, block_id.block, partial.next_use));
                continue;
            }
            prediction.next_uses.push((access.file, block_id.block, NextUse::Unknown));
            client.partial_blocks.push_back(partial);
            if client.partial_blocks.len() > MOST_PARTIAL_BLOCKS {
                let left = client.partial_blocks.pop_front().filter(|partial| partial.next_use != NextUse::Unknown);
                prediction
                    .next_uses
                    .extend(left.map(|partial| (partial.file, partial.block_id.block, partial.next_use)));
            }
        }
        (prediction.now, prediction.is_predicted) = (self.tick, client.source != OrderSource::None);
        let fetchable_in_pause = self.order_of(access.client).map_or(0, |(history, ahead)| {
            history.worth_fetching(ahead.cursor, access.drive_bytes_per_second, most_window)
        });
        if let Some(client) = self.clients.peek_mut(&access.client) {
            client.is_transfer = access.is_transfer;
            let is_worth_a_copy = fetchable_in_pause >= 4 * block_size;
            client.window = if !access.is_transfer {
                fetchable_in_pause.max(least_window)
            } else if is_worth_a_copy {
                fetchable_in_pause
            } else {
                0
            };
        }
        self.bound_history();
        prediction
    }

    fn admit(&mut self, client: u32) {
        if !self.clients.contains(&client) {
            self.events -= self.clients.push(client, ClientModel::default()).map_or(0, |(_, old)| old.history.len());
        }
    }

    pub fn finish(&mut self, client: u32, time: Duration) {
        if let Some(client) = self.clients.peek_mut(&client) {
            client.idle_timer.end(time);
        }
    }

    /// The next block to fetch for a client, the same one until `fetch_done` is called.
    pub fn next_fetch(&mut self, client: u32) -> Option<Fetch> {
        let window =
            self.clients.peek(&client).filter(|client| !client.is_transfer || client.idle_timer.is_idle())?.window;
        loop {
            let (history, ahead) = self.order_of(client)?;
            let (block_id, distance) = history.next_fetch(ahead, window)?;
            // Parallel requests overtake each other, so the access that is predicted may be over already.
            let is_over = self.clients.peek(&client)?.history.has_just_seen(block_id, MOST_DISORDER);
            match self.paths.peek(&block_id.path).filter(|_| !is_over) {
                Some(path) => return Some(Fetch { path: path.clone(), block: block_id.block, distance }),
                None => self.fetch_done(client),
            }
        }
    }

    pub fn fetch_done(&mut self, client: u32) {
        if let Some((_, ahead)) = self.order_of(client) {
            ahead.frontier += 1;
        }
    }

    fn order_of(&mut self, client: u32) -> Option<(&History, &mut Lookahead)> {
        let client = self.clients.peek_mut(&client)?;
        match client.source {
            OrderSource::None => None,
            OrderSource::Period(_) => Some((&client.history, &mut client.ahead)),
            OrderSource::Plan(index) => self.plans.get_mut(index).map(|(_, plan)| (&plan.history, &mut plan.ahead)),
        }
    }

    /// A client says that a step begins.
    pub fn mark_step(&mut self, client: u32) {
        self.admit(client);
        if let Some(client) = self.clients.peek_mut(&client)
            && let Some(period) = client.events_this_step.replace(0)
        {
            client.periods.suggest(period);
        }
    }

    /// Adds a plan, or replaces the owner's plan of that name. False if the owner's plans would cover more
    /// blocks than its `allowance`, given how many those of others cover.
    pub fn load_plan(
        &mut self,
        owner: u32,
        name: &Path,
        accesses: &[PlannedAccess],
        allowance: impl FnOnce(u64) -> u64,
    ) -> bool {
        let (key, block_size) = ((owner, name.to_owned()), self.limits.block_size);
        let blocks = |span: &Span| span.end.div_ceil(block_size) - span.start / block_size;
        let (mut own, mut others) =
            (accesses.iter().map(|access| blocks(&access.span)).fold(0, u64::saturating_add), 0);
        for (known, plan) in self.plans.iter().filter(|(known, _)| *known != key) {
            let total = if known.0 == owner { &mut own } else { &mut others };
            *total = total.saturating_add(plan.period.max(1000));
        }
        if own > allowance(others) {
            return false;
        }
        self.drop_plans(|known| *known == key);
        accesses.iter().for_each(|access| self.remember_path(stable_hash(&access.path), &access.path.as_path().into()));
        self.plans.push((key, Plan::new(accesses, block_size)));
        true
    }

    pub fn clear_plans(&mut self, owner: Option<u32>) {
        self.drop_plans(|(known, _)| owner.is_none_or(|owner| *known == owner));
    }

    fn drop_plans(&mut self, unwanted: impl Fn(&(u32, PathBuf)) -> bool) {
        self.plans.retain(|(key, _)| !unwanted(key));
        let followers = self.clients.iter_mut().filter(|(_, client)| matches!(client.source, OrderSource::Plan(_)));
        followers.for_each(|(_, client)| client.source = OrderSource::None);
    }

    fn remember_path(&mut self, hash: u64, path: &Arc<Path>) {
        let cost = |path: &Path| path.as_os_str().len() + PATH_OVERHEAD;
        if self.paths.get(&hash).is_none() {
            self.path_bytes += cost(path);
            self.paths.put(hash, path.clone());
        }
        while self.path_bytes > MOST_PATH_BYTES
            && let Some((_, oldest)) = self.paths.pop_lru()
        {
            self.path_bytes -= cost(&oldest);
        }
    }

    /// Takes the oldest events from a client that has gone quiet, or else from the longest history.
    fn bound_history(&mut self) {
        while self.events > MOST_EVENTS {
            let quiet_before = self.tick.saturating_sub(MOST_EVENTS as u64);
            let histories = self.clients.iter_mut().map(|(_, client)| &mut client.history);
            let claim = |history: &&mut History| (history.ends_before(quiet_before), history.len());
            let Some(history) = histories.max_by_key(claim) else { return };
            let count = history.len().min(1024);
            history.forget_oldest(count);
            self.events -= count;
        }
    }

    pub fn stats(&self) -> PredictorStats {
        PredictorStats {
            enabled: self.limits.learns,
            clients: self.clients.len(),
            predictable_clients: self.clients.iter().filter(|(_, client)| client.source != OrderSource::None).count(),
            plans: self.plans.len(),
            remembered_accesses: self.events,
            accesses: self.tick,
            foreseen_accesses: self.predicted,
        }
    }
}

impl ClientModel {
    fn learn(&mut self, block_id: BlockId, is_write: bool, bytes: u64, tick: u64, pause: f32) -> NextUse {
        let now = self.history.push(block_id, is_write, bytes, tick);
        self.events_this_step = self.events_this_step.map(|count| count + 1);
        let repetition = self.periods.observe(&self.history, now);
        let earlier =
            repetition.as_ref().and_then(|repetition| repetition.matched).map(|index| self.history.pause_near(index));
        self.history.set_pause(now, Pause::new(pause, earlier.unwrap_or_default()));
        let source = repetition.as_ref().map_or(OrderSource::None, |repetition| OrderSource::Period(repetition.period));
        if std::mem::replace(&mut self.source, source) != source {
            self.ahead.frontier = 0;
        }
        let Some(repetition) = repetition else { return NextUse::Unknown };
        self.ahead.cursor = now.saturating_sub(repetition.period);
        repetition.matched.map_or(NextUse::Unknown, |index| self.history.next_use_after(index))
    }

    fn follow(
        &mut self,
        plans: &mut [((u32, PathBuf), Plan)],
        block_id: BlockId,
        is_write: bool,
        pause: f32,
    ) -> Option<NextUse> {
        if matches!(self.source, OrderSource::Plan(_)) {
            self.source = OrderSource::None;
        }
        let mut plans = plans.iter_mut().enumerate().rev();
        let (index, next_use) =
            plans.find_map(|(index, (_, plan))| Some((index, plan.follow(block_id, is_write, pause)?)))?;
        self.source = OrderSource::Plan(index);
        Some(next_use)
    }
}
