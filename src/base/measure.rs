//! Lock-free counters and latency histograms.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::{Serialize, Serializer};

#[derive(Default, Serialize)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Eight buckets to each power of two, so a percentile is at most 12.5% too high.
const STEP_BITS: u32 = 3;
const BUCKETS: usize = 64 << STEP_BITS;

pub struct Latency {
    buckets: Box<[Counter]>,
    total_ns: Counter,
    min_ns: AtomicU64,
    max_ns: AtomicU64,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct LatencySummary {
    pub count: u64,
    pub total_seconds: f64,
    pub min_us: f64,
    pub mean_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
}

impl Default for Latency {
    fn default() -> Self {
        let buckets = (0..BUCKETS).map(|_| Counter::default()).collect();
        Self { buckets, total_ns: Counter::default(), min_ns: u64::MAX.into(), max_ns: 0.into() }
    }
}

impl Latency {
    pub fn record(&self, elapsed: Duration) {
        let ns = elapsed.as_nanos() as u64;
        let shift = ns.max(1).ilog2().saturating_sub(STEP_BITS);
        self.buckets[((u64::from(shift) << STEP_BITS) + (ns >> shift)) as usize].add(1);
        self.total_ns.add(ns);
        self.min_ns.fetch_min(ns, Relaxed);
        self.max_ns.fetch_max(ns, Relaxed);
    }

    pub fn summary(&self) -> LatencySummary {
        let counts: Vec<u64> = self.buckets.iter().map(Counter::get).collect();
        let count: u64 = counts.iter().sum();
        if count == 0 {
            return LatencySummary::default();
        }
        let mut seen = 0;
        let reaches_p99 = |in_bucket: &u64| {
            seen += in_bucket;
            seen * 100 >= count * 99
        };
        let bucket = counts.iter().position(reaches_p99).unwrap_or(0) as u64;
        let shift = (bucket >> STEP_BITS).saturating_sub(1);
        let bucket_top = ((bucket - (shift << STEP_BITS) + 1) << shift) - 1;
        let (total, max) = (self.total_ns.get(), self.max_ns.load(Relaxed));
        let micros = |ns: u64| ns as f64 / 1e3;
        LatencySummary {
            count,
            total_seconds: total as f64 / 1e9,
            min_us: micros(self.min_ns.load(Relaxed)),
            mean_us: micros(total / count),
            p99_us: micros(bucket_top.min(max)),
            max_us: micros(max),
        }
    }
}

impl Serialize for Latency {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.summary().serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn summarises_a_known_distribution() {
        let latency = Latency::default();
        (1..=1000).chain([100_000]).for_each(|us| latency.record(Duration::from_micros(us)));
        let summary = latency.summary();
        assert_eq!((summary.count, summary.min_us, summary.max_us), (1001, 1.0, 100_000.0));
        assert!((991.0..991.0 * 1.125).contains(&summary.p99_us), "{}", summary.p99_us);
    }
}
