//! Tells a client's own pauses, which recur, from the stalls of a busy machine.

use std::time::Duration;

/// In seconds. Anything shorter is the client's own overhead between calls.
const SHORTEST: f32 = 0.001;
/// A process that waits for a core stalls up to this long, and often enough that it may stall at the same place in two
/// steps running.
const LONGEST_STALL: f32 = 0.025;
const STEPS_TO_TRUST_A_SHORT_PAUSE: u8 = 4;
/// If recurring pauses take more than this share of a client's time, they cannot be stalls.
const CONVINCING_SHARE: f32 = 1.0 / 3.0;

/// Whether a client's short pauses are trusted as soon as they recur once, as long pauses are.
#[derive(Clone, Copy, PartialEq)]
pub enum Trust {
    Doubtful,
    Convinced,
}

/// How long the client was idle before an extent, and inside it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pause {
    pub seconds: f32,
    /// The shorter of this pause and the pause at the same place a step earlier.
    pub recurring: f32,
    /// In how many steps in a row it was seen.
    steps: u8,
}

impl Pause {
    /// `earlier` is the pause at the same place, a step ago.
    pub fn lengthened(self, seconds: f32, earlier: Self) -> Self {
        if seconds < SHORTEST {
            return self;
        }
        let seconds = self.seconds + seconds;
        Self { seconds, recurring: seconds.min(earlier.seconds), steps: earlier.steps.saturating_add(1) }
    }

    /// How long the pause is likely to be in the next step.
    pub fn expected(self, trust: Trust) -> f32 {
        let is_proven = self.recurring > LONGEST_STALL || self.steps >= STEPS_TO_TRUST_A_SHORT_PAUSE;
        if is_proven || trust == Trust::Convinced { self.recurring } else { 0.0 }
    }
}

/// How much of a client's recent time went into pauses that recur.
#[derive(Default)]
pub struct PauseShare {
    paused: f32,
    elapsed: f32,
    last_access: Duration,
}

impl PauseShare {
    /// Without `recurring_seconds`, the access was not foreseen.
    pub fn add(&mut self, recurring_seconds: Option<f32>, now: Duration) {
        const FADE: f32 = 0.9995;
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_access, now)).as_secs_f32();
        if let Some(seconds) = recurring_seconds {
            // Cap the elapsed time, so that one long break, as for a checkpoint, does not dilute the share of short
            // pauses.
            (self.paused, self.elapsed) =
                (self.paused * FADE + seconds, self.elapsed * FADE + elapsed.min(seconds + 0.1));
        }
    }

    pub fn trust(&self) -> Trust {
        if self.paused > CONVINCING_SHARE * self.elapsed { Trust::Convinced } else { Trust::Doubtful }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expected_after(steps: &[f32]) -> f32 {
        let next = |earlier, &seconds| Pause::default().lengthened(seconds, earlier);
        steps.iter().fold(Pause::default(), next).expected(Trust::Doubtful)
    }

    #[test]
    fn a_short_pause_must_recur_more_often_than_a_long_one() {
        assert_eq!([expected_after(&[0.5]), expected_after(&[0.5, 0.4])], [0.0, 0.4]);
        assert_eq!([expected_after(&[0.004; 3]), expected_after(&[0.004; 4])], [0.0, 0.004]);
        assert_eq!(expected_after(&[0.004, 0.004, 0.0, 0.004, 0.004]), 0.0);
    }
}
