//! A token bucket for each log statement, so that one that floods neither fills the drive nor silences the others.

use std::collections::HashMap;
use std::time::Instant;

use tracing::{Level, Metadata};

/// A shorter line costs as much as this, so the limits bound both lines and bytes.
const LEAST_LINE_COST: f64 = 256.0;
const BURST_BYTES: f64 = 4096.0 * LEAST_LINE_COST;
const BYTES_PER_SECOND: f64 = LEAST_LINE_COST;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallSite {
    /// The file and line.
    pub place: String,
    pub level: Level,
}

impl CallSite {
    pub fn of(event: &Metadata<'_>) -> Self {
        // Lines that come through the `log` crate have no place of their own.
        let place = event.file().zip(event.line()).map(|(file, line)| format!("{file}:{line}"));
        Self { place: place.unwrap_or_else(|| "a library".into()), level: *event.level() }
    }
}

#[derive(Debug, PartialEq)]
pub enum Admission {
    Write,
    Omit,
    /// The first omission since the last report.
    OmitAndScheduleReport,
}

struct Bucket {
    /// Negative after a line that was longer than what was left.
    bytes: f64,
    refilled: Instant,
    omitted: u64,
}

#[derive(Default)]
pub struct RateLimit {
    buckets: HashMap<CallSite, Bucket>,
    is_report_scheduled: bool,
}

impl RateLimit {
    pub fn judge(&mut self, site: CallSite, length: usize, now: Instant) -> Admission {
        let bucket = self.buckets.entry(site).or_insert(Bucket { bytes: BURST_BYTES, refilled: now, omitted: 0 });
        let earned = now.saturating_duration_since(bucket.refilled).as_secs_f64() * BYTES_PER_SECOND;
        (bucket.bytes, bucket.refilled) = (BURST_BYTES.min(bucket.bytes + earned), now);
        if bucket.bytes >= LEAST_LINE_COST {
            bucket.bytes -= LEAST_LINE_COST.max(length as f64);
            return Admission::Write;
        }
        bucket.omitted += 1;
        if std::mem::replace(&mut self.is_report_scheduled, true) {
            Admission::Omit
        } else {
            Admission::OmitAndScheduleReport
        }
    }

    pub fn report_was_not_scheduled(&mut self) {
        self.is_report_scheduled = false;
    }

    pub fn take_omissions(&mut self) -> Vec<(CallSite, u64)> {
        self.is_report_scheduled = false;
        let counts = self.buckets.iter_mut().map(|(site, bucket)| (site.clone(), std::mem::take(&mut bucket.omitted)));
        counts.filter(|&(_, count)| count > 0).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn site(place: &str) -> CallSite {
        CallSite { place: place.into(), level: Level::WARN }
    }

    fn written(limit: &mut RateLimit, place: &str, length: usize, now: Instant) -> usize {
        (0..10_000).filter(|_| limit.judge(site(place), length, now) == Admission::Write).count()
    }

    #[test]
    fn a_burst_is_followed_by_a_line_a_second() {
        let (mut limit, start) = (RateLimit::default(), Instant::now());
        let after = |seconds| start + Duration::from_secs(seconds);
        assert_eq!([0, 5, 1_000_000].map(|seconds| written(&mut limit, "a", 80, after(seconds))), [4096, 5, 4096]);
        assert_eq!(limit.take_omissions(), [(site("a"), 30_000 - 4096 - 5 - 4096)]);
        assert_eq!(limit.take_omissions(), []);
    }

    #[test]
    fn long_lines_cost_their_length_and_only_their_own_statement() {
        let (mut limit, now) = (RateLimit::default(), Instant::now());
        assert_eq!(written(&mut limit, "a", 16 << 10, now), 64);
        assert_eq!(written(&mut limit, "b", 1 << 10, now), 1024);
    }
}
