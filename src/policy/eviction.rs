//! The order in which blocks are given up: whatever is expected to lie idle longest goes first.
//!
//! A block with no prediction is expected to stay idle as long as it has been, which is LRU; so is one whose
//! predicted time has passed.

use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum NextUse {
    #[default]
    Unknown,
    Read,
    Overwrite,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Forecast {
    pub next_use: NextUse,
    /// The tick of the next use. If that use is unknown, when the block was last used.
    pub tick: u64,
}

impl Forecast {
    pub fn unknown(now: u64) -> Self {
        Self { next_use: NextUse::Unknown, tick: now }
    }

    pub fn later_by(self, ticks: u64) -> Self {
        Self { tick: self.tick + ticks, ..self }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Priority {
    Low,
    #[default]
    Normal,
    High,
}

/// Every block of one class goes before any of the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// Clean, and overwritten before it is read again.
    Dead,
    Low,
    Normal,
    High,
}

impl Class {
    pub const ALL: [Self; 4] = [Self::Dead, Self::Low, Self::Normal, Self::High];

    /// A dirty block is never `Dead`: evicting it costs a write, which waiting for its overwrite would save.
    pub fn of(next_use: NextUse, priority: Priority, is_dirty: bool) -> Self {
        match priority {
            Priority::Low => Self::Low,
            _ if next_use == NextUse::Overwrite && !is_dirty => Self::Dead,
            Priority::Normal => Self::Normal,
            Priority::High => Self::High,
        }
    }
}

/// How long the idlest of the blocks from the `earliest` tick to the `latest` is expected to lie idle.
pub fn idle_between(earliest: u64, latest: u64, now: u64) -> u64 {
    now.saturating_sub(earliest).max(latest.saturating_sub(now))
}

pub struct EvictionOrder<K>([BTreeSet<(u64, K)>; Class::ALL.len()]);

impl<K> Default for EvictionOrder<K> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<K: Copy + Ord> EvictionOrder<K> {
    pub fn insert(&mut self, class: Class, tick: u64, key: K) {
        self.0[class as usize].insert((tick, key));
    }

    pub fn remove(&mut self, class: Class, tick: u64, key: K) {
        self.0[class as usize].remove(&(tick, key));
    }

    /// The earliest and the latest tick in a class.
    pub fn ends(&self, class: Class) -> Option<(u64, u64)> {
        let ticks = &self.0[class as usize];
        Some((ticks.first()?.0, ticks.last()?.0))
    }

    pub fn idlest(&self, class: Class, now: u64) -> Option<K> {
        let ticks = &self.0[class as usize];
        let (earliest, latest) = (ticks.first()?, ticks.last()?);
        Some(if now.saturating_sub(earliest.0) >= latest.0.saturating_sub(now) { earliest.1 } else { latest.1 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_up_the_overwritten_then_the_low_then_the_idlest() {
        let blocks = [
            ("precious", NextUse::Unknown, Priority::High, 0),
            ("old", NextUse::Unknown, Priority::Normal, 0),
            ("overdue", NextUse::Read, Priority::Normal, 30),
            ("soon", NextUse::Read, Priority::Normal, 105),
            ("late", NextUse::Read, Priority::Normal, 600),
            ("low", NextUse::Read, Priority::Low, 101),
            ("overwritten", NextUse::Overwrite, Priority::Normal, 100),
        ];
        let mut order = EvictionOrder::default();
        for (name, next_use, priority, tick) in blocks {
            order.insert(Class::of(next_use, priority, false), tick, (name, tick));
        }
        let evict = || {
            let (class, key) = Class::ALL.into_iter().find_map(|class| Some((class, order.idlest(class, 100)?)))?;
            order.remove(class, key.1, key);
            Some(key.0)
        };
        let evicted: Vec<_> = std::iter::from_fn(evict).collect();
        assert_eq!(evicted, ["overwritten", "low", "late", "old", "overdue", "soon", "precious"]);
    }
}
