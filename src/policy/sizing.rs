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
const HELD_FOR_ANY_DRIVE: u64 = 16 * MIB;
/// The longest that the daemon is assumed to be kept from acting, as by a control group's CPU quota.
const LONGEST_DELAY: Duration = Duration::from_millis(100);
/// The daemon may get only this part of a core while a job takes memory.
const SLOWDOWN: f64 = 2.0;
const LOOKS_WHILE_MEMORY_RUNS_OUT: f64 = 8.0;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);

/// The sizes leave out the pool's core.
pub struct Situation {
    pub headroom: Headroom,
    pub taken: u64,
    /// The part of `taken` that the kernel cannot take.
    pub kept: u64,
    /// The part of `kept` that is dirty or in use.
    pub held: u64,
    /// The part of `kept` that was on offer before. The kernel may still list it as reclaimable.
    pub withdrawn: u64,
    /// What the kernel has lately taken of blocks that were then needed.
    pub reclaimed: u64,
    pub offered_bytes_per_second: u64,
    pub drive_bytes_per_second: u64,
    pub cores: u64,
    /// Memory may then run out at any moment, whatever `headroom` says.
    pub may_have_hidden_limit: bool,
}

#[derive(Debug)]
pub struct Allowance {
    pub size: u64,
    /// No more than the drives can write before the fastest job has taken all the memory that it can get at once.
    pub most_held: u64,
    /// No more than can be offered in that time. Memory on offer is less use, since a stream of reads through the page
    /// cache, or a program that reclaims memory ahead of need, takes it although nobody is short.
    pub most_kept: u64,
    /// When to decide again.
    pub interval: Duration,
}

impl Situation {
    pub fn allowance(&self) -> Allowance {
        let Self { headroom, taken, kept, held, withdrawn, reclaimed, .. } = *self;
        let share = (taken + headroom.unused) / (TAKEN_TO_UNUSED + 1) * TAKEN_TO_UNUSED;
        let approach = if share < taken { taken - (taken - share) / DAMPING } else { share };
        let at_hand = headroom.reclaimable.saturating_sub(withdrawn);
        // `taken` still counts the pages that the kernel has reclaimed, and this does not.
        let all = (at_hand + kept).saturating_sub(RESERVE);
        let size = approach.min(all);
        let fastest_job = (self.cores * FASTEST_CORE).min(FASTEST_MACHINE) as f64;
        let clean = all.saturating_sub(held);
        let seconds_to_write = (clean as f64 / fastest_job - 2.0 * SHORTEST_INTERVAL.as_secs_f64()).max(0.0);
        let writable = ((seconds_to_write * self.drive_bytes_per_second as f64) as u64).min(clean / 4);
        let most_held = writable.max(HELD_FOR_ANY_DRIVE.min(clean / 16)).min(size);
        let offering = self.offered_bytes_per_second as f64 / SLOWDOWN;
        let offerable = (all as f64 - fastest_job * LONGEST_DELAY.as_secs_f64()) * offering / (offering + fastest_job);
        let seconds = at_hand as f64 / fastest_job;
        let most = if self.may_have_hidden_limit { HELD_FOR_ANY_DRIVE } else { u64::MAX };
        let [most_held, most_kept] = [most_held, most_held.max(offerable as u64)].map(|bytes| bytes.min(most));
        Allowance {
            // Where offered memory does not last, filling it again and again costs more than it saves.
            size: size.saturating_sub(reclaimed).max(most_kept.min(size)),
            most_held,
            most_kept,
            interval: Duration::from_secs_f64(seconds / LOOKS_WHILE_MEMORY_RUNS_OUT)
                .clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn situation(spare: u64, all_taken: u64, taken: u64, kept: u64) -> Situation {
        Situation {
            headroom: Headroom { unused: spare.saturating_sub(all_taken), reclaimable: spare.saturating_sub(kept) },
            taken,
            kept,
            held: kept,
            withdrawn: 0,
            reclaimed: 0,
            offered_bytes_per_second: 40 * GIB,
            drive_bytes_per_second: 2 * GIB,
            cores: 2,
            may_have_hidden_limit: false,
        }
    }

    fn allowance(spare: u64, all_taken: u64, taken: u64, kept: u64) -> Allowance {
        situation(spare, all_taken, taken, kept).allowance()
    }

    #[test]
    fn a_cache_whose_offered_memory_is_taken_keeps_to_the_rest() {
        let [whole, some, most] =
            [0, GIB, 50 * GIB].map(|reclaimed| Situation { reclaimed, ..situation(20 * GIB, 0, 0, 0) }.allowance());
        assert_eq!([some.size, most.size], [whole.size - GIB, whole.most_kept]);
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

    /// A job takes all the memory at 25 GiB a second, while the daemon gives `rate` back each second. Gives what the
    /// daemon kept at first, and what it still had when the job ran out.
    fn race(memory: u64, rate: u64, delay: Duration, limit: fn(&Allowance) -> u64) -> (u64, u64) {
        let first = limit(&allowance(memory, 0, 0, 0));
        let (mut left, mut kept) = (memory, first);
        let mut pause = allowance(left, left, left, kept).interval + delay;
        loop {
            left = left.saturating_sub((pause.as_secs_f64() * (25 * GIB) as f64) as u64);
            if left <= kept {
                return (first, kept);
            }
            let next = allowance(left, left, left, kept);
            pause = next.interval;
            kept = kept.saturating_sub((pause.as_secs_f64() * rate as f64) as u64).max(limit(&next).min(kept));
        }
    }

    #[test]
    fn dirty_data_is_written_and_clean_data_offered_before_a_fast_job_needs_its_memory() {
        for memory in [GIB, 20 * GIB, 2000 * GIB] {
            let (first, last) = race(memory, 2 * GIB, Duration::ZERO, |it| it.most_held);
            assert!(first > memory / 32 && last <= HELD_FOR_ANY_DRIVE, "{first} and {last} of {memory}");
        }
        for memory in [20 * GIB, 2000 * GIB] {
            let (first, last) = race(memory, 20 * GIB, LONGEST_DELAY, |it| it.most_kept);
            assert!(first > memory / 4 && last <= HELD_FOR_ANY_DRIVE, "{first} and {last} of {memory}");
        }
    }
}
