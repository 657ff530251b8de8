//! How long a client computes between accesses.

use std::time::Duration;

#[derive(Default)]
pub struct IdleTimer {
    in_flight: u32,
    idle_since: Option<Duration>,
}

impl IdleTimer {
    /// Gives how long the client had nothing in flight.
    pub fn begin(&mut self, now: Duration) -> Duration {
        self.in_flight += 1;
        self.idle_since.take().map_or(Duration::ZERO, |since| now.saturating_sub(since))
    }

    pub fn end(&mut self, now: Duration) {
        self.in_flight = self.in_flight.saturating_sub(1);
        if self.in_flight == 0 {
            self.idle_since = Some(now);
        }
    }
}
