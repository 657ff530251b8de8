//! Tells a client's own pauses, which recur, from the stalls of a busy machine.

/// In seconds. Anything shorter is the client's own overhead between calls.
const SHORTEST: f32 = 0.001;
/// A process that waits for a core stalls up to this long, and often enough to do so twice in one place.
const LONGEST_STALL: f32 = 0.025;
const STEPS_TO_TRUST_A_SHORT_PAUSE: u8 = 4;

/// How long the client was idle before an access.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pause {
    pub seconds: f32,
    /// The shorter of this one and the one a step earlier.
    usual: f32,
    /// In how many steps in a row it was seen.
    steps: u8,
}

impl Pause {
    /// `earlier` is the pause at the same place, a step ago.
    pub fn new(seconds: f32, earlier: Self) -> Self {
        let steps = if seconds < SHORTEST { 0 } else { earlier.steps.saturating_add(1) };
        Self { seconds, usual: seconds.min(earlier.seconds), steps }
    }

    /// How long it is likely to be in the next step.
    pub fn expected(self) -> f32 {
        if self.usual > LONGEST_STALL || self.steps >= STEPS_TO_TRUST_A_SHORT_PAUSE { self.usual } else { 0.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expected_after(steps: &[f32]) -> f32 {
        steps.iter().fold(Pause::default(), |earlier, &seconds| Pause::new(seconds, earlier)).expected()
    }

    #[test]
    fn a_short_pause_must_recur_more_often_than_a_long_one() {
        assert_eq!([expected_after(&[0.5]), expected_after(&[0.5, 0.4])], [0.0, 0.4]);
        assert_eq!([expected_after(&[0.004; 3]), expected_after(&[0.004; 4])], [0.0, 0.004]);
        assert_eq!(expected_after(&[0.004, 0.004, 0.0, 0.004, 0.004]), 0.0);
    }
}
