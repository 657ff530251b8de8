//! The order in which blocks are given up: whatever is expected to lie idle longest goes first.
//!
//! Time is counted in block accesses. A block with no prediction is expected to stay idle as long
//! as it has been, which is LRU; so is one whose predicted time has passed.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use lru::LruCache;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NextUse {
    Unknown,
    /// It will be read after this many accesses.
    ReadIn(u64),
    /// It will be overwritten before it is read.
    Overwritten,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Priority {
    Low,
    #[default]
    Normal,
    High,
}

struct Tier<K: Hash + Eq> {
    overwritten: LruCache<K, ()>,
    last_used: LruCache<K, u64>,
    due: BTreeSet<(u64, K)>,
}

pub struct EvictionOrder<K: Hash + Eq> {
    now: u64,
    tiers: [Tier<K>; 3],
    /// Each key's tier, and when it is due if that is known.
    places: HashMap<K, (Priority, Option<u64>)>,
}

impl<K: Copy + Hash + Ord> Default for EvictionOrder<K> {
    fn default() -> Self {
        let tier =
            |_| Tier { overwritten: LruCache::unbounded(), last_used: LruCache::unbounded(), due: BTreeSet::new() };
        Self { now: 0, tiers: std::array::from_fn(tier), places: HashMap::new() }
    }
}

impl<K: Copy + Hash + Ord> EvictionOrder<K> {
    pub fn now(&self) -> u64 {
        self.now
    }

    pub fn len(&self) -> u64 {
        self.places.len() as u64
    }

    pub fn advance_to(&mut self, now: u64) {
        self.now = self.now.max(now);
    }

    /// Without a priority, the key keeps the one it has.
    pub fn place(&mut self, key: K, next_use: NextUse, priority: Option<Priority>) {
        let priority = priority.or(self.places.get(&key).map(|place| place.0)).unwrap_or_default();
        self.remove(&key);
        let tier = &mut self.tiers[priority as usize];
        match next_use {
            NextUse::Overwritten => _ = tier.overwritten.put(key, ()),
            NextUse::Unknown => _ = tier.last_used.put(key, self.now),
            NextUse::ReadIn(distance) => _ = tier.due.insert((self.now + distance, key)),
        }
        let due = if let NextUse::ReadIn(distance) = next_use { Some(self.now + distance) } else { None };
        self.places.insert(key, (priority, due));
    }

    pub fn remove(&mut self, key: &K) {
        let Some((priority, due)) = self.places.remove(key) else { return };
        let tier = &mut self.tiers[priority as usize];
        if let Some(due) = due {
            tier.due.remove(&(due, *key));
        } else if tier.last_used.pop(key).is_none() {
            tier.overwritten.pop(key);
        }
    }

    /// Every key, the first to give up first, with how long it is expected to lie idle.
    pub fn victims(&self) -> impl Iterator<Item = (K, u64)> + '_ {
        let overwritten =
            self.tiers.iter().flat_map(|tier| tier.overwritten.iter().rev()).map(|(key, ())| (*key, u64::MAX));
        let expendable = self.tiers[0].victims(self.now).map(|(key, _)| (key, u64::MAX));
        overwritten.chain(expendable).chain(self.tiers[1..].iter().flat_map(|tier| tier.victims(self.now)))
    }
}

impl<K: Copy + Hash + Ord> Tier<K> {
    fn victims(&self, now: u64) -> impl Iterator<Item = (K, u64)> + '_ {
        let mut oldest = self.last_used.iter().rev().map(move |(key, used)| (*key, now - used)).peekable();
        let mut due = self.due.iter().map(move |(due, key)| (*key, now.abs_diff(*due)));
        std::iter::from_fn(move || {
            let idle = |victim: Option<(K, u64)>| victim.map(|(_, idle)| idle);
            let (overdue, farthest) = (idle(due.clone().next()), idle(due.clone().next_back()));
            if idle(oldest.peek().copied()) >= overdue.max(farthest) {
                oldest.next()
            } else if overdue > farthest {
                due.next()
            } else {
                due.next_back()
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_up_the_overwritten_then_the_low_then_the_idlest() {
        let mut eviction_order = EvictionOrder::default();
        eviction_order.place("precious", NextUse::Unknown, Some(Priority::High));
        eviction_order.place("old", NextUse::Unknown, None);
        eviction_order.place("overdue", NextUse::ReadIn(30), None);
        eviction_order.advance_to(100);
        eviction_order.place("soon", NextUse::ReadIn(5), None);
        eviction_order.place("late", NextUse::ReadIn(500), None);
        eviction_order.place("low", NextUse::ReadIn(1), Some(Priority::Low));
        eviction_order.place("overwritten", NextUse::Overwritten, None);
        let order: Vec<_> = eviction_order.victims().map(|(key, _)| key).collect();
        assert_eq!(order, ["overwritten", "low", "late", "old", "overdue", "soon", "precious"]);
    }
}
