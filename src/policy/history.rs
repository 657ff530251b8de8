//! A sequence of extents, each linked to the accesses of its blocks that came before and after.
//!
//! A block's *address* is its index plus a hash of its file's path, so a file that is made anew each step keeps its
//! addresses.

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;
use std::sync::Arc;

use rangemap::RangeMap;

use super::pause::Pause;
use super::{Forecast, NextUse};
use crate::base::ranges::{Ranges, Span, length, overlap};
use crate::base::size::GIB;

pub const LONGEST_EXTENT: u64 = GIB;
/// With parallel requests, a pause may come this many extents from where it came before.
pub const PAUSE_DISORDER: u64 = 3;
/// Beyond one for each block, this many later extents are searched for a block's next use.
const MOST_SUCCESSORS: u64 = 64;
/// This many other accesses of a block are searched for a repetition of an extent.
const MOST_LINKS_FOLLOWED: usize = 16;
/// Each micro-batch reads a weight twice between two of its writes.
const MOST_LINKS_TO_A_REUSE: usize = 1024;
/// The forecast tick of a block whose overwrite will not pass through the cache.
pub const NEVER: u64 = u64::MAX / 4;
/// Estimates of the memory that an entry takes, with the overhead of its tree and the allocator.
const RUN_BYTES: usize = 48;
const LINK_BYTES: usize = 32;
const PATH_OVERHEAD: usize = 32;

/// Spreads files over one space of block addresses.
pub fn first_address(file: u64) -> u64 {
    file.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 1
}

/// The addresses of the blocks that `bytes` of a file touch.
pub fn addresses_of(path_hash: u64, bytes: &Span, block_size: u64) -> Span {
    let first = first_address(path_hash);
    first + bytes.start / block_size..first + bytes.end.div_ceil(block_size)
}

/// Neighbouring blocks that were read or written in one go.
pub struct Extent {
    pub path: Arc<Path>,
    address: u64,
    blocks: u32,
    pub bytes: u32,
    tick: u64,
    /// Distances to the latest earlier extent that shares a block, and to the first later one; zero for none.
    previous: u32,
    next: u32,
    /// The client's idle time before the extent, and between its requests.
    pub pause: Pause,
    pub is_write: bool,
    pub bypasses_cache: bool,
}

impl Extent {
    pub fn addresses(&self) -> Span {
        self.address..self.address + u64::from(self.blocks)
    }
}

/// Extents keep their index when older ones are dropped.
#[derive(Default)]
pub struct History {
    extents: VecDeque<Extent>,
    first: u64,
    /// Which extent touched each address last.
    latest: RangeMap<u64, u64>,
    /// (extent, successor) pairs, for the successors beyond the one in `Extent::next`.
    more_links: BTreeSet<(u64, u64)>,
    path_bytes: usize,
    /// For a plan's history, which is cyclic: the ticks of one round.
    round: Option<u64>,
}

fn cost_of(path: &Path) -> usize {
    path.as_os_str().len() + PATH_OVERHEAD
}

impl History {
    pub fn len(&self) -> u64 {
        self.extents.len() as u64
    }

    pub fn end(&self) -> u64 {
        self.first + self.len()
    }

    pub fn has_forgotten(&self) -> bool {
        self.first > 0
    }

    pub fn memory_bytes(&self) -> usize {
        let trees = self.latest.len() * RUN_BYTES + self.more_links.len() * LINK_BYTES;
        self.extents.capacity() * size_of::<Extent>() + trees + self.path_bytes
    }

    fn slot(&self, index: u64) -> Option<usize> {
        let slot = if self.round.is_some() { index.checked_rem(self.len()) } else { index.checked_sub(self.first) };
        slot.map(|slot| slot as usize)
    }

    pub fn get(&self, index: u64) -> Option<&Extent> {
        self.extents.get(self.slot(index)?)
    }

    pub fn get_mut(&mut self, index: u64) -> Option<&mut Extent> {
        let slot = self.slot(index)?;
        self.extents.get_mut(slot)
    }

    /// When the block at `address` of the extent at `index` was reached.
    pub fn tick_at(&self, index: u64, address: u64, block_size: u64) -> u64 {
        let rounds = self.round.map_or(0, |ticks| index / self.len() * ticks);
        self.get(index).map_or(0, |extent| rounds + extent.tick + address.saturating_sub(extent.address) * block_size)
    }

    /// Begins an extent, to which `extend` must add the block at `address`.
    pub fn push(&mut self, path: &Path, address: u64, is_write: bool, tick: u64) -> u64 {
        let neighbours = self.latest.overlapping(address.saturating_sub(1 << 32)..address + (1 << 32));
        let known = neighbours.filter_map(|(_, &index)| self.get(index)).next().map(|extent| &extent.path);
        let path = known.filter(|known| known.as_os_str() == path.as_os_str()).cloned().unwrap_or_else(|| {
            self.path_bytes += cost_of(path);
            path.into()
        });
        if self.extents.len() == self.extents.capacity() {
            // Doubling would waste a third of the memory that histories may have.
            self.extents.reserve_exact(self.extents.len() / 16 + 16);
        }
        self.extents.push_back(Extent {
            path,
            address,
            blocks: 0,
            bytes: 0,
            tick,
            previous: 0,
            next: 0,
            pause: Pause::default(),
            is_write,
            bypasses_cache: false,
        });
        self.end() - 1
    }

    pub fn extend(&mut self, index: u64, addresses: Span, bytes: u64) {
        let Some(extent) = self.get_mut(index) else { return };
        let end = extent.addresses().end.max(addresses.end);
        extent.address = extent.address.min(addresses.start);
        (extent.blocks, extent.bytes) = ((end - extent.address) as u32, extent.bytes.saturating_add(bytes as u32));
        self.link_to(index, addresses, index);
    }

    /// Makes `index` the latest extent at `addresses`, and links it as a successor of the extents that were the latest
    /// there, if their index is less than `below`.
    fn link_to(&mut self, index: u64, addresses: Span, below: u64) {
        let earlier: Vec<u64> = self.latest.overlapping(&addresses).map(|(_, &earlier)| earlier).collect();
        for earlier in earlier.into_iter().filter(|&earlier| earlier < below) {
            let distance = (index - earlier) as u32;
            if let Some(later) = self.get_mut(index).filter(|later| later.previous == 0 || later.previous > distance) {
                later.previous = distance;
            }
            match self.get_mut(earlier) {
                Some(extent) if extent.next == 0 || extent.next == distance => extent.next = distance,
                _ => _ = self.more_links.insert((earlier, index)),
            }
        }
        self.latest.insert(addresses, index);
    }

    /// Makes the history cyclic: the first extent follows the last, and one round takes `ticks`.
    pub fn repeat_for_ever(&mut self, ticks: u64) {
        self.round = Some(ticks);
        for index in 0..self.len() {
            self.link_to(index + self.len(), self.extents[index as usize].addresses(), self.len());
        }
    }

    pub fn forget_oldest(&mut self, count: u64) {
        for extent in self.extents.drain(..count as usize) {
            let own = self.latest.overlapping(extent.addresses()).filter(|(_, index)| **index == self.first);
            for addresses in own.map(|(addresses, _)| addresses.clone()).collect::<Vec<_>>() {
                self.latest.remove(addresses);
            }
            if Arc::strong_count(&extent.path) == 1 {
                self.path_bytes -= cost_of(&extent.path);
            }
            self.first += 1;
        }
        self.more_links = self.more_links.split_off(&(self.first, 0));
        if self.extents.capacity() > self.extents.len() + self.extents.len() / 8 {
            self.extents.shrink_to(self.extents.len() + self.extents.len() / 16);
        }
    }

    pub fn latest_at(&self, address: u64) -> Option<u64> {
        self.latest.get(&address).copied()
    }

    /// The latest earlier extent that shares a block with the one at `index`.
    pub fn before(&self, index: u64) -> Option<u64> {
        let distance = u64::from(self.get(index)?.previous);
        index.checked_sub(distance).filter(|&earlier| distance > 0 && earlier >= self.first)
    }

    /// The recent extents that touched a block of the one at `index` in the same direction, the latest first.
    pub fn occurrences_before(&self, index: u64) -> impl Iterator<Item = u64> {
        let earlier = std::iter::successors(self.before(index), |&earlier| self.before(earlier));
        let is_alike = move |earlier: &u64| {
            self.get(index).is_some_and(|extent| self.overlaps(*earlier, &extent.addresses(), extent.is_write))
        };
        earlier.take(MOST_LINKS_FOLLOWED).filter(is_alike)
    }

    /// How far it is from the extent at `index` to the last one of the same data and direction, or failing that to the
    /// next. Where reads and writes cut a file differently, the links may lead to a neighbouring part of it.
    pub fn reuse_distance(&self, index: u64) -> Option<u64> {
        let is_write = self.get(index)?.is_write;
        let after = |earlier: u64| self.get(earlier).filter(|it| it.next > 0).map(|it| earlier + u64::from(it.next));
        let earlier = std::iter::successors(self.before(index), |&other| self.before(other));
        let later = std::iter::successors(after(index), |&other| after(other));
        let mut linked = earlier.take(MOST_LINKS_TO_A_REUSE).chain(later.take(MOST_LINKS_TO_A_REUSE));
        linked.find(|&other| self.get(other).is_some_and(|it| it.is_write == is_write)).map(|it| it.abs_diff(index))
    }

    pub fn overlaps(&self, index: u64, addresses: &Span, is_write: bool) -> bool {
        let extent = self.get(index).filter(|extent| extent.is_write == is_write);
        extent.is_some_and(|extent| !overlap(&extent.addresses(), addresses).is_empty())
    }

    /// The extent that next touches each part of `addresses` after the one at `index`, and the ticks in between.
    pub fn successors(&self, index: u64, addresses: &Span, block_size: u64) -> Vec<(Span, &Extent, u64)> {
        let Some(extent) = self.get(index).filter(|extent| extent.next > 0) else { return Vec::new() };
        // The links of a history that repeats are those of its first round.
        let index = if self.round.is_some() { index % self.len() } else { index };
        let more = self.more_links.range((index, 0)..(index + 1, 0)).map(|&(_, later)| later);
        let successors = std::iter::once(index + u64::from(extent.next)).chain(more);
        let (mut rest, mut runs) = (Ranges::from(overlap(addresses, &extent.addresses())), Vec::new());
        for later in successors.take((MOST_SUCCESSORS + length(addresses)) as usize) {
            let Some(next) = self.get(later).filter(|_| !rest.is_empty()) else { break };
            for run in rest.within(&next.addresses()) {
                let [then, now] = [later, index].map(|index| self.tick_at(index, run.start, block_size));
                runs.push((run, next, then.saturating_sub(now)));
            }
            rest.remove(&next.addresses());
        }
        runs
    }

    /// The next use of each part of `addresses` after the extent at `index`, with ticks counted from their access in
    /// it.
    pub fn next_uses(&self, index: u64, addresses: &Span, block_size: u64) -> impl Iterator<Item = (Span, Forecast)> {
        self.successors(index, addresses, block_size).into_iter().map(|(run, next, ticks)| {
            let next_use = if next.is_write { NextUse::Overwrite } else { NextUse::Read };
            (run, Forecast { next_use, tick: if next.bypasses_cache { NEVER } else { ticks } })
        })
    }

    /// The longest pause of the extent at `index` or one near it.
    pub fn pause_near(&self, index: u64) -> Pause {
        let near = (index.saturating_sub(PAUSE_DISORDER)..=index + PAUSE_DISORDER).filter_map(|near| self.get(near));
        near.map(|extent| extent.pause).max_by(|a, b| a.seconds.total_cmp(&b.seconds)).unwrap_or_default()
    }
}
