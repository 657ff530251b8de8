//! A sequence of block accesses, each linked to the previous and next access of its block.

use std::collections::{HashMap, VecDeque};

use super::NextUse;
use super::pause::Pause;

/// Files are known by a hash of their path, so one that is made anew each step stays the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockId {
    pub path: u64,
    pub block: u64,
}

pub struct BlockAccess {
    pub block_id: BlockId,
    pub is_write: bool,
    /// The volume-wide count of accesses.
    pub tick: u64,
    /// Bytes read up to and including this event.
    pub bytes_read: u64,
    pub pause: Pause,
    /// Distances to the block's neighbouring events; zero for none.
    back: u32,
    forward: u32,
}

/// With parallel requests, a pause may come this many events from where it came before.
const PAUSE_DISORDER: u64 = 3;

const LONGEST_FORECAST: usize = 16_384;

/// Events keep their index when older ones are dropped.
#[derive(Default)]
pub struct History {
    events: VecDeque<BlockAccess>,
    first: u64,
    latest: HashMap<BlockId, u64>,
}

/// How far prefetching has run ahead of the event that the client is repeating.
#[derive(Default)]
pub struct Lookahead {
    pub cursor: u64,
    pub frontier: u64,
}

impl History {
    pub fn len(&self) -> usize {
        self.events.len()
    }

    pub fn ends_before(&self, tick: u64) -> bool {
        self.events.back().is_some_and(|last| last.tick < tick)
    }

    pub fn get(&self, index: u64) -> Option<&BlockAccess> {
        self.events.get(index.checked_sub(self.first)? as usize)
    }

    pub fn push(&mut self, block_id: BlockId, is_write: bool, bytes: u64, tick: u64) -> u64 {
        let index = self.first + self.events.len() as u64;
        let back = self.latest.insert(block_id, index).map_or(0, |previous| {
            let distance = (index - previous) as u32;
            self.events[(previous - self.first) as usize].forward = distance;
            distance
        });
        let bytes_read = self.events.back().map_or(0, |last| last.bytes_read) + if is_write { 0 } else { bytes };
        self.events.push_back(BlockAccess {
            block_id,
            is_write,
            tick,
            bytes_read,
            pause: Pause::default(),
            back,
            forward: 0,
        });
        index
    }

    pub fn forget_oldest(&mut self, count: usize) {
        for event in self.events.drain(..count) {
            if event.forward == 0 {
                self.latest.remove(&event.block_id);
            }
        }
        self.first += count as u64;
        if self.events.len() < self.events.capacity() / 2 {
            self.events.shrink_to_fit();
            self.latest.shrink_to_fit();
        }
    }

    /// The indices of the events at `block_id`, latest first.
    pub fn occurrences(&self, block_id: BlockId) -> impl Iterator<Item = u64> + '_ {
        let earlier = |&index: &u64| {
            let back = u64::from(self.get(index)?.back);
            (back > 0 && index - back >= self.first).then(|| index - back)
        };
        std::iter::successors(self.latest.get(&block_id).copied(), earlier)
    }

    /// Whether one of the last `count` events was at `block_id`.
    pub fn has_just_seen(&self, block_id: BlockId, count: u64) -> bool {
        self.latest.get(&block_id).is_some_and(|index| index + count >= self.first + self.events.len() as u64)
    }

    pub fn is(&self, index: u64, block_id: BlockId, is_write: bool) -> bool {
        self.get(index).is_some_and(|event| event.block_id == block_id && event.is_write == is_write)
    }

    /// What became of a block after the event at `index`.
    pub fn next_use_after(&self, index: u64) -> NextUse {
        let pair = self.get(index).filter(|event| event.forward > 0);
        match pair.and_then(|event| Some((event, self.get(index + u64::from(event.forward))?))) {
            None => NextUse::Unknown,
            Some((_, next)) if next.is_write => NextUse::Overwritten,
            Some((event, next)) => NextUse::ReadIn(next.tick - event.tick),
        }
    }

    /// The longest pause before the event at `index` or one near it.
    pub fn pause_near(&self, index: u64) -> Pause {
        let near = (index.saturating_sub(PAUSE_DISORDER)..=index + PAUSE_DISORDER).filter_map(|near| self.get(near));
        near.map(|event| event.pause).max_by(|a, b| a.seconds.total_cmp(&b.seconds)).unwrap_or_default()
    }

    pub fn set_pause(&mut self, index: u64, pause: Pause) {
        if let Some(event) = index.checked_sub(self.first).and_then(|at| self.events.get_mut(at as usize)) {
            event.pause = pause;
        }
    }

    /// How many bytes to fetch during the pause that is expected after `cursor`: those that later
    /// pauses are too short for, as far as this one is long enough.
    pub fn worth_fetching(&self, cursor: u64, bytes_per_second: f64, most: u64) -> u64 {
        let Some(now) = self.get(cursor) else { return 0 };
        let worth = |event: &BlockAccess| (f64::from(event.pause.expected()) * bytes_per_second) as u64;
        let mut following = (cursor + 1..).map_while(|index| self.get(index));
        let pause = following.by_ref().take(PAUSE_DISORDER as usize).map(worth).max().unwrap_or(0);
        // Twice over, since the estimate is rough and a fetch that is late costs less than none.
        let possible = pause.saturating_mul(2).min(most);
        let (mut needed, mut covered_later) = (0, 0u64);
        for event in following.take(LONGEST_FORECAST) {
            covered_later = covered_later.saturating_add(worth(event));
            if needed >= possible || covered_later > needed {
                break;
            }
            needed = event.bytes_read - now.bytes_read;
        }
        needed.min(possible)
    }

    /// Moves the frontier to the next block worth fetching within `window` bytes, and gives it with its distance.
    pub fn next_fetch(&self, ahead: &mut Lookahead, window: u64) -> Option<(BlockId, u64)> {
        let now = self.get(ahead.cursor)?;
        ahead.frontier = ahead.frontier.max(ahead.cursor + 1);
        loop {
            let event = self.get(ahead.frontier).filter(|event| event.bytes_read - now.bytes_read <= window)?;
            // A block that is touched again before this read is fetched, or overwritten, by that access.
            let is_next_use = event.back == 0 || ahead.frontier - u64::from(event.back) <= ahead.cursor;
            if !event.is_write && is_next_use {
                return Some((event.block_id, event.tick - now.tick));
            }
            ahead.frontier += 1;
        }
    }
}
