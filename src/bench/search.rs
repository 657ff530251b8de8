//! Deciding on engine options. It knows no drive and no clock, only the speeds it is told.

use crate::base::error::Result;
use crate::base::size::{KIB, MIB};
use crate::cache::FEWEST_BLOCKS;
use crate::engine::EngineOptions;

const NOISE_PAIRS: usize = 4;
const CONFIRMING_PAIRS: usize = 4;
/// A few pairs can agree by luck, so the noise is never taken to be less than this.
const LEAST_NOISE: f64 = 1.03;

/// The likeliest to matter come first, since time may run out.
const CHANGES: [fn(&mut EngineOptions); 10] = [
    |options| options.queue_depth *= 4,
    |options| options.io_threads *= 2,
    |options| options.block_size = 4 * MIB,
    |options| options.block_size = 256 * KIB,
    |options| options.queue_depth = 8,
    |options| options.io_threads = 1,
    |options| options.block_size = 2 * MIB,
    |options| options.block_size = 512 * KIB,
    |options| options.single_submit = true,
    |options| options.sequential = true,
];

pub trait Trials {
    fn speed(&mut self, options: EngineOptions) -> Result<f64>;
    /// How many more runs there is time for.
    fn runs_left(&self) -> usize;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    OutOfTime,
    InsideNoise,
    Unconfirmed(EngineOptions),
    /// With the gain over the defaults.
    Confirmed(EngineOptions, f64),
}

/// Gains and the noise are ratios of speeds.
pub struct Findings {
    pub noise: Option<f64>,
    /// Each setting, with its gain over the defaults.
    pub tried: Vec<(EngineOptions, f64)>,
    pub untried: usize,
    pub verdict: Verdict,
}

/// The gains of `pairs` pairs of runs, sorted, unless time runs out. The order alternates, so that drift cancels.
fn gains(trials: &mut impl Trials, of: EngineOptions, over: EngineOptions, pairs: usize) -> Result<Option<Vec<f64>>> {
    let mut gains = Vec::new();
    for pair in 0..pairs {
        if trials.runs_left() < 2 {
            return Ok(None);
        }
        gains.push(match pair % 2 {
            0 => trials.speed(of)? / trials.speed(over)?,
            _ => (trials.speed(over)? / trials.speed(of)?).recip(),
        });
    }
    gains.sort_by(f64::total_cmp);
    Ok(Some(gains))
}

pub fn search(trials: &mut impl Trials, defaults: EngineOptions, cache: u64) -> Result<Findings> {
    let mut findings = Findings { noise: None, tried: Vec::new(), untried: CHANGES.len(), verdict: Verdict::OutOfTime };
    // The first run warms the drive up, and shows how long a run takes.
    trials.speed(defaults)?;
    let Some(control) = gains(trials, defaults, defaults, NOISE_PAIRS)? else { return Ok(findings) };
    let noise = control.iter().map(|ratio| ratio.max(ratio.recip())).fold(LEAST_NOISE, f64::max);
    findings.noise = Some(noise);

    let (mut best, mut best_gain) = (defaults, 1.0);
    for change in CHANGES {
        // One pair for this change, those that confirm a winner, and one to spare.
        if trials.runs_left() < 2 * (CONFIRMING_PAIRS + 2) {
            break;
        }
        findings.untried -= 1;
        let mut candidate = best;
        change(&mut candidate);
        if candidate.block_size * FEWEST_BLOCKS > cache {
            continue;
        }
        let gain = trials.speed(candidate)? / trials.speed(defaults)?;
        findings.tried.push((candidate, gain));
        if gain > best_gain * noise {
            (best, best_gain) = (candidate, gain);
        }
    }

    findings.verdict = match best == defaults {
        true if findings.tried.is_empty() => Verdict::OutOfTime,
        true => Verdict::InsideNoise,
        false => gains(trials, best, defaults, CONFIRMING_PAIRS)?.map_or(Verdict::OutOfTime, |gains| {
            let low_median = gains[(gains.len() - 1) / 2];
            if gains[0] > 1.0 && low_median > noise {
                Verdict::Confirmed(best, low_median)
            } else {
                Verdict::Unconfirmed(best)
            }
        }),
    };
    Ok(findings)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Model<F>(F, usize);

    impl<F: FnMut(EngineOptions) -> f64> Trials for Model<F> {
        fn speed(&mut self, options: EngineOptions) -> Result<f64> {
            self.1 = self.1.checked_sub(1).expect("a run past the time limit");
            Ok(self.0(options))
        }

        fn runs_left(&self) -> usize {
            self.1
        }
    }

    fn verdict(runs: usize, speed: impl FnMut(EngineOptions) -> f64) -> Verdict {
        search(&mut Model(speed, runs), EngineOptions::default(), 128 * MIB).unwrap().verdict
    }

    fn doubled_if(condition: bool) -> f64 {
        if condition { 2.0 } else { 1.0 }
    }

    #[test]
    fn real_gains_combine() {
        let found = verdict(100, |it| doubled_if(it.queue_depth > 32) * doubled_if(it.block_size == 4 * MIB));
        let expected = EngineOptions { queue_depth: 128, block_size: 4 * MIB, ..Default::default() };
        assert_eq!(found, Verdict::Confirmed(expected, 4.0));
    }

    #[test]
    fn a_gain_inside_the_noise_keeps_the_defaults() {
        let mut control = [1.0, 1.0, 1.3].into_iter();
        let speed = |it: EngineOptions| control.next().unwrap_or(if it.sequential { 1.2 } else { 1.0 });
        assert_eq!(verdict(100, speed), Verdict::InsideNoise);
    }

    #[test]
    fn one_lucky_run_is_not_believed() {
        let mut luck = Some(2.0);
        let found = verdict(100, |it| luck.take_if(|_| it.single_submit).unwrap_or(1.0));
        assert!(matches!(found, Verdict::Unconfirmed(options) if options.single_submit));
    }

    #[test]
    fn pure_noise_almost_never_wins() {
        let wins = (0..1000).map(fastrand::Rng::with_seed).map(|mut random| verdict(100, |_| 0.6 + random.f64()));
        assert!(wins.filter(|verdict| matches!(verdict, Verdict::Confirmed(..))).count() < 20);
    }

    #[test]
    fn no_limit_is_overrun_and_a_short_one_decides_nothing() {
        for runs in 1..50 {
            let found = verdict(runs, |it| doubled_if(it.queue_depth > 32));
            assert_eq!(found == Verdict::OutOfTime, runs < 21, "{runs} runs: {found:?}");
        }
    }
}
