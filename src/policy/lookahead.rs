//! How far to fetch ahead of a client whose next accesses are known.
//!
//! A block that is fetched early displaces one that might have been a hit. So the window is the smaller of two amounts:
//! what the drives could not fetch in the client's later pauses, and what they could have fetched in its pauses so far.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::history::{Extent, History, PAUSE_DISORDER, first_address};
use super::pause::Trust;
use super::{Access, PredictorLimits};
use crate::base::ranges::{Span, length};
use crate::base::text::stable_hash;

/// A safety factor on what fits into a pause. The drives' speed is a rough estimate, and a fetch that is early costs
/// less than one that is late.
const MARGIN: f64 = 2.0;
/// Accesses that lie more than this many times the cache's size ahead have no bearing on what to fetch.
const CACHES_FORECAST: u64 = 4;
const LONGEST_FORECAST: u64 = 16_384;
/// A forecast that examined more extents than this is reused for several accesses, which bounds the mean cost of one.
const EXTENTS_AN_ACCESS: u64 = 128;
const FEWEST_BLOCKS_WORTH_A_COPY: u64 = 4;
const LONGEST_FETCH: u64 = 32;

/// An extent, and how many of its blocks lie behind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub index: u64,
    pub block: u64,
}

pub struct Fetch {
    pub path: PathBuf,
    pub blocks: Span,
    /// The ticks until the first block is read.
    pub distance: u64,
    /// How much of each block the client reads.
    pub bytes_a_block: u64,
    /// The client is about to wait for it.
    pub is_urgent: bool,
    pub(super) from: Position,
    pub(super) address: u64,
}

#[derive(Default)]
pub struct Lookahead {
    /// Where the client is.
    pub cursor: Position,
    /// What lies before this has been fetched.
    frontier: Position,
    urgent_end: Position,
    end: Position,
    /// How many bytes ahead of the client the drives could have got during its pauses so far.
    lead: u64,
    accesses_until_forecast: u64,
    /// Reads behind the frontier that cannot be fetched until an earlier access of their blocks is over, as (index of
    /// that access, index of the read).
    deferred: BTreeSet<(u64, u64)>,
    /// The deferred read that is being fetched.
    resumed: Option<Position>,
}

/// What the window is worked out from.
pub struct Conditions<'a> {
    pub access: &'a Access<'a>,
    pub limits: PredictorLimits,
    pub trust: Trust,
}

impl Conditions<'_> {
    /// The bytes that the drives move in an extent's pause.
    fn worth(&self, extent: &Extent) -> f64 {
        f64::from(extent.pause.expected(self.trust)) * self.access.drive_bytes_per_second as f64
    }
}

impl Lookahead {
    pub fn follow(&mut self, history: &History, cursor: Position, conditions: &Conditions) {
        let Conditions { access, limits, .. } = conditions;
        let worth = |indices: Span| {
            let extents = indices.filter_map(|index| history.get(index));
            (MARGIN * extents.map(|extent| conditions.worth(extent)).sum::<f64>()) as u64
        };
        let passed = (self.cursor.index + 1).max(cursor.index.saturating_sub(PAUSE_DISORDER))..cursor.index + 1;
        let read = if access.is_write { 0 } else { length(&access.span) };
        self.lead = self.lead.saturating_add(worth(passed)).min(limits.cache_size).saturating_sub(read);
        self.cursor = cursor;
        if let Some(fewer) = self.accesses_until_forecast.checked_sub(1) {
            self.accesses_until_forecast = fewer;
            return;
        }
        let imminent = worth(cursor.index..cursor.index + 1 + PAUSE_DISORDER);
        let (window, looked_at) = self.shortfall(history, self.lead.max(imminent).min(limits.cache_size), conditions);
        let least = if access.is_transfer { 0 } else { limits.least_window };
        let is_worth_it = window >= FEWEST_BLOCKS_WORTH_A_COPY * limits.block_size;
        self.urgent_end = self.after_reading(history, least, limits);
        self.end =
            if is_worth_it && window > least { self.after_reading(history, window, limits) } else { self.urgent_end };
        self.accesses_until_forecast = looked_at.max(self.end.index - cursor.index) / EXTENTS_AN_ACCESS;
    }

    fn upcoming<'a>(&self, history: &'a History) -> impl Iterator<Item = (u64, &'a Extent)> + use<'a> {
        let indices = self.cursor.index..self.cursor.index + LONGEST_FORECAST.min(history.len() + 1);
        indices.map_while(|index| Some((index, history.get(index)?)))
    }

    /// The most, up to `enough`, by which the drives will fall behind the client if they do nothing in the next pause;
    /// and how many extents were examined.
    fn shortfall(&self, history: &History, enough: u64, conditions: &Conditions) -> (u64, u64) {
        let (mut behind, mut most, mut bytes, mut looked_at) = (0.0, 0, 0, 0);
        for (index, extent) in self.upcoming(history) {
            if most >= enough || bytes > CACHES_FORECAST * conditions.limits.cache_size {
                break;
            }
            let done = if index == self.cursor.index { self.cursor.block * conditions.limits.block_size } else { 0 };
            let left = u64::from(extent.bytes).saturating_sub(done);
            if index > self.cursor.index + PAUSE_DISORDER {
                behind -= conditions.worth(extent) / MARGIN;
            }
            // The client waits for a write that bypasses the cache, so that takes none of the drives' idle time.
            behind += if extent.bypasses_cache { 0.0 } else { left as f64 };
            (most, bytes, looked_at) = (most.max(behind as u64), bytes + left, looked_at + 1);
        }
        (most.min(enough), looked_at)
    }

    /// Where the client will be once it has read `bytes` more.
    fn after_reading(&self, history: &History, mut bytes: u64, limits: &PredictorLimits) -> Position {
        let (mut reached, mut passed) = (self.cursor, 0);
        for (index, extent) in self.upcoming(history) {
            if bytes == 0 || passed > CACHES_FORECAST * limits.cache_size {
                break;
            }
            let done = if index == self.cursor.index { self.cursor.block } else { 0 };
            let left = u64::from(extent.bytes).saturating_sub(done * limits.block_size);
            if !extent.is_write && left > bytes {
                return Position { index, block: done + bytes / limits.block_size };
            }
            bytes -= if extent.is_write { 0 } else { left };
            (reached, passed) = (Position { index: index + 1, block: 0 }, passed + left);
        }
        reached
    }

    /// Whether the client is done with the extent at `index`.
    fn has_passed(&self, history: &History, index: u64) -> bool {
        self.cursor >= Position { index, block: history.get(index).map_or(0, |extent| length(&extent.addresses())) }
    }

    /// The next blocks to fetch. The answer stays the same until `fetched` is called.
    pub fn next_fetch(&mut self, history: &History, block_size: u64) -> Option<Fetch> {
        loop {
            if self.resumed.is_none() && self.deferred.first().is_some_and(|first| self.has_passed(history, first.0)) {
                self.resumed = self.deferred.pop_first().map(|(_, index)| Position { index, block: 0 });
            }
            if let Some(resumed) = self.resumed {
                // The deferred read may lie at the very end of the window, where the frontier has moved past all of it.
                let from = resumed.max(self.cursor);
                match self.fetch_from(history, from, u64::MAX, block_size).filter(|_| from.index == resumed.index) {
                    Some(fetch) => return Some(fetch),
                    None => self.resumed = None,
                }
                continue;
            }
            self.frontier = self.frontier.max(self.cursor);
            let Position { index, block } = Some(self.frontier).filter(|&frontier| frontier < self.end)?;
            let most_blocks = if index == self.end.index { self.end.block - block } else { u64::MAX };
            let is_read = !history.get(index)?.is_write;
            if let Some(earlier) = history.before(index).filter(|&earlier| !self.has_passed(history, earlier)) {
                // An earlier access of these blocks is still to come, and would overwrite them or fetch them anyway.
                if is_read && index > self.cursor.index {
                    self.deferred.insert((earlier, index));
                }
            } else if is_read && let Some(fetch) = self.fetch_from(history, self.frontier, most_blocks, block_size) {
                return Some(fetch);
            }
            self.frontier = Position { index: index + 1, block: 0 };
        }
    }

    fn fetch_from(&self, history: &History, from: Position, most_blocks: u64, block_size: u64) -> Option<Fetch> {
        let (extent, current) = (history.get(from.index)?, history.get(self.cursor.index)?);
        let address = extent.addresses().start + from.block;
        let count = length(&(address..extent.addresses().end)).min(most_blocks).min(LONGEST_FETCH);
        let now = history.tick_at(self.cursor.index, current.addresses().start + self.cursor.block, block_size);
        (count > 0).then(|| {
            let first = address.wrapping_sub(first_address(stable_hash(&*extent.path)));
            Fetch {
                path: extent.path.to_path_buf(),
                blocks: first..first.saturating_add(count),
                distance: history.tick_at(from.index, address, block_size).saturating_sub(now),
                bytes_a_block: u64::from(extent.bytes) / length(&extent.addresses()),
                is_urgent: from < self.urgent_end,
                from,
                address,
            }
        })
    }

    /// Marks the first `blocks` of `fetch` as started or skipped.
    pub fn fetched(&mut self, fetch: &Fetch, blocks: u64) {
        let positions = self.resumed.iter_mut().chain([&mut self.frontier]);
        for position in positions.filter(|position| position.index == fetch.from.index) {
            position.block = position.block.max(fetch.from.block + blocks);
        }
    }
}
