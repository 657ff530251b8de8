//! How long a client computes between accesses, and so how much can be fetched behind its back.

use std::time::Duration;

#[derive(Default)]
pub struct Pace {
    in_flight: u32,
    idle_since: Option<Duration>,
    /// What the drive could read in the client's longest recent pause.
    longest_pause_bytes: f64,
    /// The same for all recent pauses, and the bytes the client moved meanwhile.
    pause_bytes: f64,
    moved_bytes: f64,
}

impl Pace {
    /// `most` caps what one pause is worth, since no more than that can be fetched ahead.
    pub fn begin(&mut self, now: Duration, bytes: u64, bytes_per_second: f64, most: u64) {
        let pause = self.idle_since.take().map_or(0.0, |since| now.saturating_sub(since).as_secs_f64());
        let worth = (pause * bytes_per_second).min(most as f64);
        // The past fades as the client moves a few caches' worth of data.
        let fade = (-(bytes as f64) / (16.0 * most as f64)).exp();
        self.longest_pause_bytes = worth.max(self.longest_pause_bytes * fade);
        self.pause_bytes = self.pause_bytes * fade + worth;
        self.moved_bytes = self.moved_bytes * fade + bytes as f64;
        self.in_flight += 1;
    }

    pub fn end(&mut self, now: Duration) {
        self.in_flight = self.in_flight.saturating_sub(1);
        if self.in_flight == 0 {
            self.idle_since = Some(now);
        }
    }

    /// Zero for a client that hardly pauses.
    pub fn hidden_bytes(&self) -> u64 {
        if self.pause_bytes * 3.0 >= self.moved_bytes { self.longest_pause_bytes as u64 } else { 0 }
    }
}
