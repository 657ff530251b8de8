//! A client's own history, and the step that repeats in it.

use std::collections::VecDeque;

use serde::Serialize;

use super::Access;
use super::history::{History, LONGEST_EXTENT, first_address};
use super::lookahead::{Lookahead, Position};
use super::pause::Pause;
use super::period::PeriodDetector;
use crate::base::ranges::{Ranges, Span, length};

/// How many sequential runs a client may be in the middle of.
const MOST_OPEN_EXTENTS: usize = 32;
/// Parallel requests leave holes of up to this many requests in a run, for a moment.
const MOST_MISSING_REQUESTS: u64 = 3;
/// After this many extents of data that it has never touched before, a client's extents get longer.
const EXTENTS_BEFORE_COARSENING: u32 = 4096;

#[derive(Default, Serialize)]
pub struct Unlearned {
    pub nothing_repeated: usize,
    pub order_varies: usize,
    pub step_too_long: usize,
}

/// An extent that more requests may join.
struct OpenExtent {
    index: u64,
    /// The file's first address, which stretch of it the extent lies in, and the direction.
    place: (u64, u64, bool),
    touched: Ranges,
    hull: Span,
    /// The extent that it repeats.
    matched: Option<u64>,
    earlier_pause: Pause,
}

/// Where an access falls in the order that its client follows.
pub struct Match {
    /// The extent that it repeats.
    pub index: u64,
    /// The contiguous bytes around the access that the client has touched so far.
    pub touched: Span,
    pub is_complete: bool,
    /// How much of the pause before the access also occurred a step ago.
    pub recurring_seconds: f32,
}

#[derive(Default)]
pub struct Learned {
    pub history: History,
    pub lookahead: Lookahead,
    pub period: Option<u64>,
    /// Where the latest extent falls in the last step.
    pub cursor: Position,
    /// Requests are joined only within aligned stretches of this size, so that every step is cut alike.
    pub stretch: u64,
    pub periods: PeriodDetector,
    open: VecDeque<OpenExtent>,
    /// The client's requests have been seen to overtake each other.
    is_disordered: bool,
    new_stretches: u32,
    /// One bit for each of the last extents, set if its blocks had been touched before.
    recent_repeats: u64,
    step_start: Option<u64>,
}

impl Learned {
    pub fn new(stretch: u64) -> Self {
        Self { stretch, ..Self::default() }
    }

    /// Takes in `piece` of an access, at `addresses`, which came after a pause of so many seconds.
    pub fn observe(&mut self, access: &Access, piece: &Span, addresses: &Span, tick: u64, pause: f32) -> Option<Match> {
        let place = (first_address(access.path_hash), piece.start / self.stretch, access.is_write);
        let joined = self.joinable(place, piece).and_then(|position| self.open.remove(position));
        let is_new = joined.is_none();
        let mut open = joined.unwrap_or_else(|| {
            let index = self.history.push(access.path, addresses.start, access.is_write, tick);
            let (touched, earlier_pause) = Default::default();
            OpenExtent { index, place, touched, hull: piece.clone(), matched: None, earlier_pause }
        });
        self.history.extend(open.index, addresses.clone(), length(piece));
        open.touched.insert(piece.clone());
        open.hull = open.hull.start.min(piece.start)..open.hull.end.max(piece.end);
        if is_new {
            open.matched = self.find_repetition(open.index, (length(piece) / self.stretch).clamp(1, 4));
            open.earlier_pause = open.matched.map(|index| self.history.pause_near(index)).unwrap_or_default();
        }
        let extent = self.history.get_mut(open.index)?;
        let (before, bytes, end) = (extent.pause, extent.bytes, extent.addresses().end);
        extent.pause = before.lengthened(pause, open.earlier_pause);
        extent.bypasses_cache = access.bypasses_cache;
        let recurring_seconds = extent.pause.recurring - before.recurring;
        let found = open.matched.and_then(|index| {
            let repeated = self.history.get(index)?;
            if index == self.cursor.index {
                self.cursor.block = end.saturating_sub(repeated.addresses().start).min(length(&repeated.addresses()));
            }
            let touched = open.touched.iter().find(|run| run.contains(&piece.start))?;
            Some(Match { index, touched, is_complete: bytes >= repeated.bytes, recurring_seconds })
        });
        if u64::from(bytes) < self.stretch {
            self.open.truncate(MOST_OPEN_EXTENTS - 1);
            self.open.push_front(open);
        } else if !is_new && self.history.before(open.index).is_none() {
            self.count_new_stretch();
        }
        found
    }

    fn joinable(&mut self, place: (u64, u64, bool), piece: &Span) -> Option<usize> {
        let mut neighbours = self.open.iter().enumerate().filter(|(_, open)| open.place == place);
        let found = neighbours.find(|(_, open)| {
            self.is_disordered |= piece.end == open.hull.start;
            let hull = open.hull.start.min(piece.start)..open.hull.end.max(piece.end);
            let missing = length(&hull).saturating_sub(open.touched.total() + length(piece));
            let may_miss = if self.is_disordered { MOST_MISSING_REQUESTS * length(piece) } else { 0 };
            !open.touched.touches(piece) && (missing <= may_miss || hull == open.hull)
        });
        found
            .filter(|(_, open)| length(piece) < self.stretch && self.history.get(open.index).is_some())
            .map(|found| found.0)
    }

    /// Lengthens the stretches as a client keeps touching new data. A step of terabytes in small requests would
    /// otherwise take too many extents.
    fn count_new_stretch(&mut self) {
        self.new_stretches += 1;
        if self.new_stretches == EXTENTS_BEFORE_COARSENING {
            (self.stretch, self.new_stretches) = ((4 * self.stretch).min(LONGEST_EXTENT), 0);
            self.open.clear();
        }
    }

    fn find_repetition(&mut self, index: u64, weight: u64) -> Option<u64> {
        // Unaligned requests share a block with their neighbours.
        let is_repeat = self.history.before(index).is_some_and(|earlier| index - earlier > MOST_MISSING_REQUESTS);
        self.recent_repeats = self.recent_repeats << 1 | u64::from(is_repeat);
        let repetition = self.periods.observe(&self.history, index, weight);
        let period = repetition.as_ref().map(|repetition| repetition.period);
        let is_same_step = period.zip(self.period).is_some_and(|(now, before)| now.abs_diff(before) <= before / 16);
        if !is_same_step {
            self.lookahead = Lookahead::default();
        }
        (self.period, self.cursor) = (period, Position { index: index.saturating_sub(period.unwrap_or(0)), block: 0 });
        repetition?.matched
    }

    pub fn mark_step(&mut self) {
        self.open.clear();
        if let Some(start) = self.step_start.replace(self.history.end()) {
            self.periods.suggest(self.history.end() - start);
        }
    }

    /// Counts the client under the reason why its step is not known.
    pub fn explain(&self, unlearned: &mut Unlearned) {
        let is_mostly_new = self.recent_repeats.count_ones() < u64::BITS * 3 / 4;
        *match self.history.has_forgotten() && is_mostly_new {
            true => &mut unlearned.step_too_long,
            false if self.recent_repeats == 0 => &mut unlearned.nothing_repeated,
            false => &mut unlearned.order_varies,
        } += 1;
    }
}
