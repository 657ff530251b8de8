//! How much memory a cache that sizes itself may take, and how much of that it may keep from the kernel.

use std::time::Duration;

use crate::base::memory::Headroom;
use crate::base::size::{GIB, MIB};

/// A cache takes at most this many times what it leaves unused. So several caches, with no word between them, end up
/// with equal shares if all want more, and each with what it wants if they do not.
const TAKEN_TO_UNUSED: u64 = 9;
/// Each decision gives back only this part of an excess, since the other caches are giving back too.
const DAMPING: u64 = 4;
/// Headroom that the cache never counts on.
const RESERVE: u64 = 64 * MIB;
/// The most that a job is assumed to take in a second, for each core and for a whole machine. It is above the rate at
/// which a processor clears huge pages, to allow for the time until a shortage is noticed.
const FASTEST_CORE: u64 = 16 * GIB;
const FASTEST_MACHINE: u64 = 384 * GIB;
/// Enough to keep a drive busy, whose speed is underestimated while it serves only small requests.
const KEPT_FOR_ANY_DRIVE: u64 = 16 * MIB;
const LOOKS_WHILE_MEMORY_RUNS_OUT: f64 = 8.0;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);

/// The sizes leave out the pool's core.
pub struct Situation {
    pub headroom: Headroom,
    pub taken: u64,
    /// The part of `taken` that the kernel cannot take.
    pub kept: u64,
    pub drive_bytes_per_second: u64,
    pub cores: u64,
}

#[derive(Debug)]
pub struct Allowance {
    pub size: u64,
    /// No more than the drives can write before the fastest job has taken all the memory that it can get at once.
    pub most_kept: u64,
    /// When to decide again.
    pub interval: Duration,
}

impl Situation {
    pub fn allowance(&self) -> Allowance {
        let Self { headroom, taken, kept, drive_bytes_per_second, cores } = *self;
        let share = (taken + headroom.unused) / (TAKEN_TO_UNUSED + 1) * TAKEN_TO_UNUSED;
        let approach = if share < taken { taken - (taken - share) / DAMPING } else { share };
        // `taken` still counts the pages that the kernel has reclaimed, and this bound does not.
        let size = approach.min((headroom.reclaimable + kept).saturating_sub(RESERVE));
        // The kernel goes on listing a page as reclaimable when its offer has been withdrawn.
        let at_hand = headroom.reclaimable.saturating_sub(kept + RESERVE);
        let seconds = at_hand as f64 / (cores * FASTEST_CORE).min(FASTEST_MACHINE) as f64;
        let seconds_to_write = (seconds - 2.0 * SHORTEST_INTERVAL.as_secs_f64()).max(0.0);
        let writable = ((seconds_to_write * drive_bytes_per_second as f64) as u64).min(at_hand / 4);
        Allowance {
            size,
            most_kept: writable.max(KEPT_FOR_ANY_DRIVE.min(at_hand / 16)).min(size),
            interval: Duration::from_secs_f64(seconds / LOOKS_WHILE_MEMORY_RUNS_OUT)
                .clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowance(spare: u64, all_taken: u64, taken: u64, kept: u64) -> Allowance {
        let headroom = Headroom { unused: spare.saturating_sub(all_taken), reclaimable: spare.saturating_sub(kept) };
        Situation { headroom, taken, kept, drive_bytes_per_second: 2 * GIB, cores: 2 }.allowance()
    }

    /// The first cache has filled the memory when the others start.
    fn shares_of_100_gib(wanted: &[u64]) -> Vec<u64> {
        let mut taken = vec![0; wanted.len()];
        taken[0] = 90 * GIB;
        for _ in 0..1000 {
            let all = taken.iter().sum();
            for (taken, wanted) in taken.iter_mut().zip(wanted) {
                *taken = allowance(100 * GIB, all, *taken, 0).size.min(*taken + GIB / 2).min(wanted * GIB);
            }
        }
        taken.iter().map(|taken| (taken + GIB / 2) / GIB).collect()
    }

    #[test]
    fn caches_that_want_more_end_up_equal_and_a_small_one_gets_what_it_wants() {
        assert_eq!(shares_of_100_gib(&[500]), [90]);
        assert_eq!(shares_of_100_gib(&[500, 500]), [47, 47]);
        assert_eq!(shares_of_100_gib(&[500, 10]), [81, 10]);
        assert_eq!(shares_of_100_gib(&[500; 8]), [12; 8]);
    }

    #[test]
    fn dirty_data_is_written_before_a_job_that_takes_20_gib_a_second_needs_its_memory() {
        for memory in [GIB, 20 * GIB, 2000 * GIB] {
            let (mut left, mut dirty) = (memory, allowance(memory, 0, 0, 0).most_kept);
            assert!(dirty > memory / 32);
            while left > 0 {
                let Allowance { most_kept, interval, .. } = allowance(left, left, left, dirty);
                let [taken, written] = [20, 2].map(|rate| (interval.as_secs_f64() * (rate * GIB) as f64) as u64);
                (left, dirty) = (left.saturating_sub(taken), dirty.saturating_sub(written).max(most_kept.min(dirty)));
            }
            assert!(dirty <= KEPT_FOR_ANY_DRIVE / 4, "{dirty} of {memory}");
        }
    }
}
