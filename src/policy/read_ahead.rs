//! Detects sequential reads. One descriptor may have several interleaved sequential runs.

use crate::base::ranges::{Span, length};
use crate::base::size::KIB;

const MOST_RUNS: usize = 32;
/// Parallel requests of one reader arrive up to this many out of order.
const DISORDER: u64 = 4;
/// A lone read this large at the start of a file is taken for the first of many.
const LARGE_READ: u64 = 128 * KIB;

struct SequentialRun {
    next: u64,
    bytes: u64,
    reads: u64,
    /// Read-ahead has been started up to here.
    fetched: u64,
}

/// Most recently read last.
#[derive(Default)]
pub struct ReadAhead(Vec<SequentialRun>);

impl ReadAhead {
    /// Notes a read, and gives what to read ahead, at most `window` bytes past it.
    pub fn observe(&mut self, read: &Span, window: u64) -> Span {
        let len = length(read);
        let continues = |run: &SequentialRun| {
            // Until a run is established, a small read must follow it exactly to count as part of it.
            let slack = if run.reads > 2 || len >= LARGE_READ { DISORDER * len } else { 0 };
            run.next.abs_diff(read.start) <= slack && (read.start > 0 || run.reads < DISORDER)
        };
        let mut run = match self.0.iter().rposition(continues) {
            Some(index) => self.0.remove(index),
            None => SequentialRun { next: 0, bytes: 0, reads: 0, fetched: 0 },
        };
        run.next = run.next.max(read.end);
        run.bytes += len;
        run.reads += 1;
        let is_sequential = run.reads > 2 || (run.bytes >= run.next && len >= LARGE_READ);
        let sharers = 1 + self.0.iter().rev().take(7).filter(|other| other.reads > 2).count() as u64;
        let reach = if is_sequential { (4 * run.bytes).min(window / sharers.div_ceil(2)) } else { 0 };
        let ahead = run.fetched.max(run.next)..run.next.saturating_add(reach);
        if self.0.len() == MOST_RUNS {
            self.0.remove(0);
        }
        self.0.push(run);
        ahead
    }

    /// Says how far the read-ahead just asked for was started.
    pub fn fetched_to(&mut self, end: u64) {
        if let Some(run) = self.0.last_mut() {
            run.fetched = run.fetched.max(end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::size::{GIB, MIB};

    #[test]
    fn follows_interleaved_readers() {
        let mut runs = ReadAhead::default();
        for step in 0..10 {
            for base in [GIB, 2 * GIB, 3 * GIB] {
                let read = base + step * MIB..base + (step + 1) * MIB;
                let ahead = runs.observe(&read, 16 * MIB);
                assert_eq!((ahead.start, ahead.is_empty()), (read.end, step < 2));
            }
        }
    }

    #[test]
    fn leaves_random_reads_alone() {
        let (mut runs, mut rng) = (ReadAhead::default(), fastrand::Rng::with_seed(3));
        let reads = (0..5000).map(|_| rng.u64(..100_000) * 4096);
        assert_eq!(reads.filter(|&at| !runs.observe(&(at..at + 4096), 16 * MIB).is_empty()).count(), 0);
    }
}
