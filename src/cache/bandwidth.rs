//! How fast the drives deliver while they have reads to do.

use std::time::Instant;

#[derive(Default)]
pub struct Bandwidth {
    in_flight: u32,
    since: Option<Instant>,
    bytes: f64,
    seconds: f64,
}

impl Bandwidth {
    pub fn begin(&mut self) {
        self.in_flight += 1;
        self.since.get_or_insert_with(Instant::now);
    }

    pub fn end(&mut self, bytes: u64) {
        const FADE: f64 = 0.995;
        self.in_flight -= 1;
        let now = Instant::now();
        let since = std::mem::replace(&mut self.since, (self.in_flight > 0).then_some(now));
        self.seconds = self.seconds * FADE + since.map_or(0.0, |since| (now - since).as_secs_f64());
        self.bytes = self.bytes * FADE + bytes as f64;
    }

    /// Starts from a guess of 2 GB/s, worth a millisecond of evidence.
    pub fn bytes_per_second(&self) -> f64 {
        (self.bytes + 2e6) / (self.seconds + 1e-3)
    }
}
