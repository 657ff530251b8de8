//! How much data a learned step cycles through, and what a cache of any size would leave for the drives to read.
//!
//! Keeping a byte from one access to the next takes room for that part of the step. A cache that knows the step
//! spends its room on the shortest such gaps that end in a read.

use serde::Serialize;

use super::history::History;
use super::period::MOST_EXTENTS_EXAMINED;
use crate::base::ranges::{Span, length};

/// Room is counted for each of this many equal parts of a step.
const PHASES: usize = 32;

/// Bytes that are read again. Both times are in steps.
struct Reuse {
    start: f64,
    gap: f64,
    bytes: f64,
    /// What the later access reads of them.
    read_bytes: f64,
}

impl Reuse {
    /// How much of each phase the gap covers.
    fn coverage(&self) -> [f64; PHASES] {
        let (start, end) = (self.start * PHASES as f64, (self.start + self.gap) * PHASES as f64);
        let within = |phase: usize| (end.min(phase as f64 + 1.0) - start.max(phase as f64)).max(0.0);
        std::array::from_fn(|phase| within(phase) + within(phase + PHASES))
    }
}

#[derive(Default)]
pub struct WorkingSet {
    bytes: f64,
    read_bytes: f64,
    /// Read after a write that left nothing in the cache.
    uncached_bytes: f64,
    reuses: Vec<Reuse>,
}

/// All clients' steps together. docs/stats.md describes each field.
#[derive(Debug, Serialize)]
pub struct StepStats {
    pub working_set_bytes: u64,
    pub read_bytes: u64,
    pub drive_read_bytes: u64,
    pub drive_read_bytes_at_half: u64,
    pub drive_read_bytes_at_twice: u64,
}

impl WorkingSet {
    /// Adds a client's step, which has `period` extents and takes `ticks`. `indices` are all or part of one step, and
    /// their next uses are in the history.
    pub(super) fn add(&mut self, history: &History, indices: Span, period: u64, ticks: u64, block_size: u64) {
        let mut sample: Vec<u64> = Vec::new();
        match length(&indices) <= MOST_EXTENTS_EXAMINED {
            true => sample.extend(indices),
            // Equal strides could fall in step with the model's layers.
            false => {
                let mut rng = fastrand::Rng::with_seed(0);
                sample.extend((0..MOST_EXTENTS_EXAMINED).map(|_| rng.u64(indices.clone())));
            }
        }
        let (weight, ticks) = (period as f64 / sample.len() as f64, ticks.max(1));
        for (index, extent) in sample.into_iter().filter_map(|index| Some((index, history.get(index)?))) {
            self.read_bytes += if extent.is_write { 0.0 } else { weight * f64::from(extent.bytes) };
            for (run, next, gap) in history.successors(index, &extent.addresses(), block_size) {
                let [start, gap] = [history.tick_at(index, run.start, block_size) % ticks, gap.min(ticks)]
                    .map(|time| time as f64 / ticks as f64);
                let [earlier, later] = [extent, next].map(|it| {
                    weight * f64::from(it.bytes) * length(&run) as f64 / length(&it.addresses()).max(1) as f64
                });
                let bytes = earlier.max(later);
                self.bytes += gap * bytes;
                match (next.is_write, extent.bypasses_cache) {
                    (true, _) => {}
                    (false, true) => self.uncached_bytes += later,
                    (false, false) => self.reuses.push(Reuse { start, gap, bytes, read_bytes: later }),
                }
            }
        }
    }

    /// `None` if no step is known.
    pub fn stats(mut self, cache_size: u64) -> Option<StepStats> {
        self.reuses.sort_by(|a, b| a.gap.total_cmp(&b.gap));
        let from_drives = |size: u64| {
            let (mut room, mut rest) = ([size as f64; PHASES], self.uncached_bytes);
            for reuse in &self.reuses {
                let coverage = reuse.coverage();
                let covered = room.iter().zip(coverage).filter(|(_, share)| *share > 0.0);
                let kept = covered.fold(reuse.bytes, |kept, (room, share)| kept.min(room / share)).max(0.0);
                room.iter_mut().zip(coverage).for_each(|(room, share)| *room -= kept * share);
                rest += reuse.read_bytes * (1.0 - kept / reuse.bytes.max(f64::MIN_POSITIVE));
            }
            rest.min(self.read_bytes).round() as u64
        };
        (self.bytes > 0.0).then(|| StepStats {
            working_set_bytes: self.bytes.round() as u64,
            read_bytes: self.read_bytes.round() as u64,
            drive_read_bytes: from_drives(cache_size),
            drive_read_bytes_at_half: from_drives(cache_size / 2),
            drive_read_bytes_at_twice: from_drives(cache_size.saturating_mul(2)),
        })
    }
}
