//! What is known of one process: the order that it follows, and when it pauses.

use std::sync::Arc;

use parking_lot::Mutex;

use super::history::{History, LONGEST_EXTENT, addresses_of, first_address};
use super::idle_timer::IdleTimer;
use super::learned::{Learned, Match};
use super::lookahead::{Conditions, Fetch};
use super::pause::PauseShare;
use super::period::{single_step, tolerance, whole_step};
use super::plan::Plan;
use super::working_set::WorkingSet;
use super::{Access, Forecast, Prediction, PredictorLimits};
use crate::base::ranges::{Ranges, Span, cut, length, narrow, widen};

/// Requests are joined into extents of up to the cache's size divided by this.
const STRETCHES_A_CACHE: u64 = 64;

pub type SharedPlan = Arc<Mutex<Plan>>;

pub struct ClientModel {
    pub learned: Learned,
    /// The plan that matched the client's latest access.
    pub plan: Option<SharedPlan>,
    pub idle_timer: IdleTimer,
    pub last_tick: u64,
    /// A task is prefetching for this client.
    pub is_fetching: bool,
    pauses: PauseShare,
    pub limits: PredictorLimits,
}

impl ClientModel {
    pub fn new(limits: PredictorLimits) -> Self {
        let stretch = (limits.cache_size / STRETCHES_A_CACHE).clamp(limits.block_size, LONGEST_EXTENT);
        let (learned, (idle_timer, pauses)) = (Learned::new(1 << stretch.ilog2()), Default::default());
        Self { learned, plan: None, idle_timer, last_tick: 0, is_fetching: false, pauses, limits }
    }

    pub fn is_predictable(&self) -> bool {
        self.plan.is_some() || self.learned.period.is_some()
    }

    pub fn observe(&mut self, access: &Access, tick: u64, plans: &[SharedPlan]) -> Prediction {
        let block_size = self.limits.block_size;
        let mut pause = self.idle_timer.begin(access.time).as_secs_f32();
        let mut prediction = Prediction { tick, ..Prediction::default() };
        self.last_tick = tick;
        let unit = if length(&access.span) < self.learned.stretch { self.learned.stretch } else { LONGEST_EXTENT };
        for piece in cut(&access.span, unit) {
            let addresses = addresses_of(access.path_hash, &piece, block_size);
            let (tick, pause) = (tick + (piece.start - access.span.start), std::mem::take(&mut pause));
            let follow = |plan: &SharedPlan| {
                Some((plan.clone(), plan.lock().follow(access, &piece, &addresses, pause, block_size)?))
            };
            let (plan, planned) = self.plan.iter().chain(plans.iter().rev()).find_map(follow).unzip();
            self.plan = plan;
            let learn = || self.limits.learns.then(|| self.learned.observe(access, &piece, &addresses, tick, pause))?;
            let found = planned.or_else(learn);
            self.pauses.add(found.as_ref().map(|found| found.recurring_seconds), access.time);
            let (found, ticks) = (found.as_ref(), std::convert::identity);
            match self.plan.as_ref().map(|plan| plan.lock()).as_deref_mut() {
                Some(Plan { history, traffic, .. }) => {
                    traffic.add(tick, length(&piece));
                    prediction.add(access, &piece, found, history, block_size, |own| traffic.scale(own));
                }
                None => prediction.add(access, &piece, found, &self.learned.history, block_size, ticks),
            }
        }
        let conditions = Conditions { access, limits: self.limits, trust: self.pauses.trust() };
        if let Some(plan) = &self.plan {
            let Plan { history, lookahead, cursor, .. } = &mut *plan.lock();
            lookahead.follow(history, *cursor, &conditions);
        } else if self.learned.period.is_some() {
            self.learned.lookahead.follow(&self.learned.history, self.learned.cursor, &conditions);
        }
        prediction
    }

    pub fn next_fetch(&mut self) -> Option<Fetch> {
        if let Some(plan) = &self.plan {
            let Plan { history, lookahead, traffic, .. } = &mut *plan.lock();
            let mut fetch = lookahead.next_fetch(history, self.limits.block_size)?;
            fetch.distance = traffic.scale(fetch.distance);
            return Some(fetch);
        }
        let Learned { history, lookahead, period, .. } = &mut self.learned;
        let disorder = tolerance((*period)?);
        loop {
            let mut fetch = lookahead.next_fetch(history, self.limits.block_size)?;
            if fetch.from.index > lookahead.cursor.index + disorder {
                return Some(fetch);
            }
            // Parallel requests overtake each other, so an access that is expected next may be over already.
            let is_over = |block: &u64| {
                let latest =
                    history.latest_at(fetch.address + block).filter(|index| index + disorder + 1 >= history.end());
                latest.and_then(|index| history.get(index)).is_some_and(|extent| !extent.is_write)
            };
            match (0..length(&fetch.blocks)).find(is_over) {
                Some(0) => lookahead.fetched(&fetch, 1),
                count => {
                    fetch.blocks.end = count.map_or(fetch.blocks.end, |count| fetch.blocks.start + count);
                    return Some(fetch);
                }
            }
        }
    }

    /// Adds the learned step, unless the client has stopped taking it.
    pub fn add_step_to(&self, working_set: &mut WorkingSet, now: u64) {
        let history = &self.learned.history;
        let (None, Some(repeated)) = (&self.plan, self.learned.periods.longest_recent_period(history)) else {
            return;
        };
        let period = single_step(history, repeated.clone());
        // The extents of the latest step have no successors yet.
        let (first, end) = (history.end() - history.len(), repeated.end - period);
        let ticks = history.tick_at(repeated.end - 1, 0, 0).saturating_sub(history.tick_at(end - 1, 0, 0));
        if now.saturating_sub(self.last_tick) > 2 * ticks {
            return;
        }
        let (indices, period, ticks) = match whole_step(history, end, period) {
            Some(step) => {
                let [start, stop] = [step.start, step.end].map(|index| history.tick_at(index, 0, 0));
                (step.clone(), length(&step), stop.saturating_sub(start))
            }
            None => (end.saturating_sub(period).max(first)..end, period, ticks),
        };
        working_set.add(history, indices, period, ticks, self.limits.block_size);
    }

    pub fn fetched(&mut self, fetch: &Fetch, blocks: u64) {
        match &self.plan {
            Some(plan) => plan.lock().lookahead.fetched(fetch, blocks),
            None => self.learned.lookahead.fetched(fetch, blocks),
        }
    }
}

impl Prediction {
    /// `scale` turns the history's ticks into the cache's.
    fn add(
        &mut self,
        access: &Access,
        piece: &Span,
        found: Option<&Match>,
        history: &History,
        block_size: u64,
        scale: impl Fn(u64) -> u64,
    ) {
        let (first, blocks_of) =
            (first_address(access.path_hash), |span: Span| span.start / block_size..span.end / block_size);
        let (blocks, start) = (blocks_of(widen(piece, block_size)), access.span.start / block_size);
        let tick = self.tick;
        let now_at = |block: u64| tick + (block - start) * block_size;
        let mut foreseen = Ranges::default();
        if let Some(found) = found {
            // A block that the client is part way through must stay until it is done with it.
            let is_at_the_end = !access.is_write && found.touched.end >= access.file_size;
            let touched = found.touched.start..if is_at_the_end { blocks.end * block_size } else { found.touched.end };
            let whole = if found.is_complete { blocks.clone() } else { blocks_of(narrow(&touched, block_size)) };
            let addresses = first + whole.start.max(blocks.start)..first + whole.end.min(blocks.end);
            for (run, forecast) in history.next_uses(found.index, &addresses, block_size) {
                let run = run.start - first..run.end - first;
                foreseen.insert(run.clone());
                self.runs.push((run.clone(), Forecast { tick: scale(forecast.tick) + now_at(run.start), ..forecast }));
            }
            let end = history.get(found.index).map(|extent| extent.addresses().end.saturating_sub(first));
            self.expected_end = end.map(|end| end.saturating_mul(block_size));
        }
        self.runs
            .extend(foreseen.gaps(&blocks).into_iter().map(|run| (run.clone(), Forecast::unknown(now_at(run.start)))));
    }
}
