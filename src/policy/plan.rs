//! An order of accesses given in advance, followed in place of a learned one.

use std::collections::VecDeque;
use std::path::PathBuf;

use super::NextUse;
use super::history::{BlockId, History, Lookahead};
use super::pause::Pause;
use crate::base::ranges::{Span, cut, length};
use crate::base::text::stable_hash;

pub const MOST_PLANNED_BLOCKS: u64 = 100_000;
/// An access this far behind the cursor is late, not a whole step early.
const DISORDER: u64 = 8;
const MOST_OCCURRENCES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedAccess {
    pub path: PathBuf,
    pub span: Span,
    pub is_write: bool,
}

pub struct Plan {
    /// The step twice over, so that each event of the first copy knows what follows it.
    pub history: History,
    pub ahead: Lookahead,
    pub period: u64,
    /// The pauses of the last few events, which wait here so that they are not taken for the last step's.
    fresh_pauses: VecDeque<(u64, Pause)>,
}

impl Plan {
    pub fn new(accesses: &[PlannedAccess], block_size: u64) -> Self {
        let mut history = History::default();
        for access in accesses.iter().chain(accesses) {
            let path = stable_hash(&access.path);
            for piece in cut(&access.span, block_size) {
                let block_id = BlockId { path, block: piece.start / block_size };
                history.push(block_id, access.is_write, length(&piece), history.len() as u64);
            }
        }
        let period = history.len() as u64 / 2;
        let ahead = Lookahead { cursor: period.saturating_sub(1), frontier: 0 };
        Self { history, period, ahead, fresh_pauses: VecDeque::new() }
    }

    /// Finds an access in the plan and moves there. `None` if the plan does not have it.
    pub fn follow(&mut self, block_id: BlockId, is_write: bool, pause: f32) -> Option<NextUse> {
        let (period, cursor) = (self.period, self.ahead.cursor);
        let steps_to = |index: u64| (index + period - cursor - 1) % period;
        let lateness = |index: u64| Some(period - 1 - steps_to(index)).filter(|&late| late < DISORDER.min(period / 4));
        let occurrences = self.history.occurrences(block_id).take(MOST_OCCURRENCES);
        let fitting =
            occurrences.filter(|&index| self.history.is(index, block_id, is_write)).map(|index| index % period);
        let index = fitting.min_by_key(|&index| lateness(index).map_or(steps_to(index), |late| DISORDER + late))?;
        if lateness(index).is_none() {
            let wrapped = if index <= cursor { period } else { 0 };
            self.ahead = Lookahead { cursor: index, frontier: self.ahead.frontier.saturating_sub(wrapped) };
        }
        self.fresh_pauses.push_back((index, Pause::new(pause, self.history.pause_near(index))));
        if self.fresh_pauses.len() as u64 > DISORDER.min(period / 2)
            && let Some((index, pause)) = self.fresh_pauses.pop_front()
        {
            self.history.set_pause(index, pause);
            self.history.set_pause(index + period, pause);
        }
        Some(self.history.next_use_after(index))
    }
}
