//! What a phase cost.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A latency summary, as the stats give it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LatencySpread {
    pub count: u64,
    pub min_us: f64,
    pub mean_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
}

impl LatencySpread {
    /// Percentiles do not add up, so the result has the higher p99, which bounds the true one.
    fn merged(self, other: Self) -> Self {
        if self.count == 0 || other.count == 0 {
            return if self.count == 0 { other } else { self };
        }
        let count = self.count + other.count;
        Self {
            count,
            min_us: self.min_us.min(other.min_us),
            mean_us: (self.mean_us * self.count as f64 + other.mean_us * other.count as f64) / count as f64,
            p99_us: self.p99_us.max(other.p99_us),
            max_us: self.max_us.max(other.max_us),
        }
    }
}

/// Reads from the `engine` section of the stats.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Latencies {
    pub submit_latency: LatencySpread,
    pub completion_latency: LatencySpread,
}

impl Latencies {
    pub fn merged(self, other: Self) -> Self {
        Self {
            submit_latency: self.submit_latency.merged(other.submit_latency),
            completion_latency: self.completion_latency.merged(other.completion_latency),
        }
    }
}

#[derive(Default, Serialize)]
pub struct Measurement {
    pub bytes: u64,
    pub seconds: f64,
    pub client_cpu_seconds: f64,
    pub daemon_cpu_seconds: f64,
    /// Compared with what was written.
    pub checked_bytes: u64,
    /// Moved to or from the drives.
    pub drive_bytes: u64,
    /// How the daemon carried out the transfers.
    pub route_bytes: BTreeMap<String, u64>,
    #[serde(flatten)]
    pub latencies: Latencies,
    #[serde(skip)]
    pub latencies_are_cumulative: bool,
}

impl Measurement {
    pub fn gb_per_second(&self) -> f64 {
        self.bytes as f64 / 1e9 / self.seconds
    }

    /// Adds a phase that came after this one.
    pub fn add(&mut self, later: &Self) {
        self.bytes += later.bytes;
        self.seconds += later.seconds;
        self.client_cpu_seconds += later.client_cpu_seconds;
        self.daemon_cpu_seconds += later.daemon_cpu_seconds;
        self.checked_bytes += later.checked_bytes;
        self.drive_bytes += later.drive_bytes;
        for (route, bytes) in &later.route_bytes {
            *self.route_bytes.entry(route.clone()).or_default() += bytes;
        }
        self.latencies =
            if later.latencies_are_cumulative { later.latencies } else { self.latencies.merged(later.latencies) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_weighs_by_count_and_ignores_an_empty_side() {
        let few = LatencySpread { count: 1, min_us: 50.0, mean_us: 50.0, p99_us: 50.0, max_us: 50.0 };
        let many = LatencySpread { count: 3, min_us: 5.0, mean_us: 10.0, p99_us: 15.0, max_us: 15.0 };
        assert_eq!(
            few.merged(many),
            LatencySpread { count: 4, min_us: 5.0, mean_us: 20.0, p99_us: 50.0, max_us: 50.0 }
        );
        assert_eq!(LatencySpread::default().merged(few), few);
    }
}
