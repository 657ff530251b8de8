//! An order of accesses given in advance, followed in place of a learned one.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;

use super::Access;
use super::history::{History, LONGEST_EXTENT, NEVER, addresses_of};
use super::learned::Match;
use super::lookahead::{Lookahead, Position};
use super::pause::Pause;
use super::working_set::WorkingSet;
use crate::base::error::Result;
use crate::base::quota::{Quota, Share};
use crate::base::ranges::{Span, cut, length, round_down};
use crate::base::size::KIB;
use crate::base::text::stable_hash;

/// An access this many extents behind the cursor is late, not a whole step early.
const DISORDER: u64 = 8;
const MOST_OCCURRENCES: usize = 1024;
/// Memory is taken from the quota in these units, so the quota bounds the number of plans too.
const MEMORY_UNIT: u64 = 256 * KIB;

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedAccess {
    pub path: PathBuf,
    pub span: Span,
    pub is_write: bool,
}

/// A plan that is being read in.
pub struct PlanDraft {
    pub(super) owner: u32,
    history: History,
    ticks: u64,
    block_size: u64,
    quota: Arc<Quota>,
    shares: Vec<Share>,
}

impl PlanDraft {
    pub(super) fn new(owner: u32, block_size: u64, quota: Arc<Quota>) -> Self {
        Self { owner, history: History::default(), ticks: 0, block_size, quota, shares: Vec::new() }
    }

    pub fn add(&mut self, access: &PlannedAccess) -> Result<()> {
        let path_hash = stable_hash(&access.path);
        for piece in cut(&access.span, LONGEST_EXTENT) {
            let addresses = addresses_of(path_hash, &piece, self.block_size);
            let index = self.history.push(&access.path, addresses.start, access.is_write, self.ticks);
            self.history.extend(index, addresses, length(&piece));
            self.ticks += length(&piece);
            while self.shares.len() as u64 * MEMORY_UNIT < self.history.memory_bytes() as u64 {
                self.shares.push(self.quota.take(self.owner, MEMORY_UNIT)?);
            }
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Plan {
        self.history.repeat_for_ever(self.ticks);
        // Just before the third round, so that every extent has earlier ones.
        let cursor = Position { index: (2 * self.history.len()).saturating_sub(1), block: 0 };
        let (history, (lookahead, fresh_pauses)) = (self.history, Default::default());
        let traffic = TrafficRatio { round: self.ticks, ..TrafficRatio::default() };
        Plan { history, lookahead, cursor, bytes_done: u64::MAX, fresh_pauses, traffic, _shares: self.shares }
    }
}

pub struct Plan {
    pub history: History,
    pub lookahead: Lookahead,
    pub cursor: Position,
    /// How much of the extent at the cursor the client has accessed.
    bytes_done: u64,
    /// The pauses of the last few extents, held back from the history so that `pause_near` does not take them for the
    /// previous step's.
    fresh_pauses: VecDeque<(u64, Pause)>,
    pub traffic: TrafficRatio,
    _shares: Vec<Share>,
}

/// The ratio of all clients' ticks to a plan's own, which converts distances in the plan into the cache's ticks.
#[derive(Default)]
pub struct TrafficRatio {
    /// Sums that decay over a round of the plan.
    own: f64,
    all: f64,
    round: u64,
    last_end: Option<u64>,
}

impl TrafficRatio {
    /// A gap between a plan's accesses counts as at most this many rounds. A longer gap means that its client had
    /// stopped, and says nothing of the ratio.
    const LONGEST_REST: u64 = 4;

    pub fn add(&mut self, tick: u64, bytes: u64) {
        let rest = self.last_end.replace(tick + bytes).map_or(0, |last| tick.saturating_sub(last));
        let fade = 1.0 - (bytes as f64 / self.round as f64).min(1.0);
        self.own = self.own * fade + bytes as f64;
        self.all = self.all * fade + (bytes + rest.min(Self::LONGEST_REST * self.round)) as f64;
    }

    pub fn scale(&self, own_ticks: u64) -> u64 {
        ((own_ticks as f64 * (self.all / self.own).max(1.0)) as u64).min(NEVER)
    }
}

impl Plan {
    pub fn add_step_to(&self, working_set: &mut WorkingSet, block_size: u64) {
        working_set.add(&self.history, 0..self.history.len(), self.history.len(), self.traffic.round, block_size);
    }

    /// The extent that holds `addresses`, as near to the cursor as can be.
    fn find(&self, addresses: &Span, is_write: bool) -> Option<u64> {
        let (history, cursor, period) = (&self.history, self.cursor.index, self.history.len());
        let latest = history.latest_at(addresses.start)?;
        let fits = |index: &u64| history.overlaps(*index, addresses, is_write);
        let is_over = self.bytes_done >= history.get(cursor)?.bytes.into();
        let late = (cursor + 1 - DISORDER.min(period / 4)..=cursor).rev();
        (cursor + u64::from(is_over)..=cursor + DISORDER).chain(late).find(fits).or_else(|| {
            let occurrences = std::iter::successors(Some(latest), |&index| history.before(index));
            let steps_to = |index: u64| (index + period - 1 - cursor % period) % period + 1;
            Some(cursor + occurrences.take(MOST_OCCURRENCES).filter(fits).map(steps_to).min()?)
        })
    }

    /// Finds `piece` of an access in the plan and moves there. `None` if the plan does not have it.
    pub fn follow(
        &mut self,
        access: &Access,
        piece: &Span,
        addresses: &Span,
        pause: f32,
        block_size: u64,
    ) -> Option<Match> {
        let index = self.find(addresses, access.is_write)?;
        if index > self.cursor.index {
            (self.cursor.index, self.bytes_done) = (index, 0);
            self.begin_pause(index);
        }
        let earlier = self.history.pause_near(self.cursor.index);
        let recurring_seconds = self.fresh_pauses.back_mut().map_or(0.0, |(_, fresh)| {
            let before = std::mem::replace(fresh, fresh.lengthened(pause, earlier));
            fresh.recurring - before.recurring
        });
        let extent = self.history.get_mut(index)?;
        extent.bypasses_cache = access.bypasses_cache;
        if index == self.cursor.index {
            self.cursor.block = addresses.end.min(extent.addresses().end) - extent.addresses().start;
            self.bytes_done = self.bytes_done.saturating_add(length(piece));
        }
        let is_complete = index < self.cursor.index || self.bytes_done >= extent.bytes.into();
        Some(Match { index, touched: round_down(piece.start, block_size)..piece.end, is_complete, recurring_seconds })
    }

    fn begin_pause(&mut self, index: u64) {
        if self.fresh_pauses.len() as u64 >= DISORDER.min(self.history.len() / 2)
            && let Some((index, pause)) = self.fresh_pauses.pop_front()
            && let Some(extent) = self.history.get_mut(index)
        {
            extent.pause = pause;
        }
        self.fresh_pauses.push_back((index, Pause::default()));
    }
}
