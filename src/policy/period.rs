//! Finds the period with which a client repeats itself.
//!
//! Each candidate period is scored on whether the present extent also happened one period ago, give or take the
//! disorder of parallel requests. The candidate that has been right longest wins, so the period of a whole step beats
//! that of the micro-batches inside it.

use std::cmp::Reverse;

use super::history::History;
use crate::base::ranges::{Span, length};

const MOST_CANDIDATES: usize = 32;
pub const MOST_DISORDER: u64 = 12;
/// A longer period is sampled, so that reading the stats holds up no client.
pub const MOST_EXTENTS_EXAMINED: u64 = 4096;
const TRUSTED_SCORE: u64 = 20;
/// Up to this share of a client's data may be used less often than once a step.
const IRREGULAR_SHARE: f64 = 0.1;
const PERIODS_A_LEADER_IS_REMEMBERED: u64 = 2;

/// How far, in extents, an access may be from its place in the last step and still match.
pub fn tolerance(period: u64) -> u64 {
    (period / 16).min(MOST_DISORDER)
}

/// The length of one step, given the extents of one period. After disorder a multiple of the step may lead. That
/// predicts as well, but figures for a step would be too large.
///
/// A step is the distance within which nearly all data is used again. An extent counts by its bytes times its distance,
/// so data that each micro-batch reads counts no more than data that only the optimizer reads. For data that has been
/// used only once, the distance is the longest stretch without any such data.
pub fn single_step(history: &History, extents: Span) -> u64 {
    let period = length(&extents);
    let sample = extents.step_by((period / MOST_EXTENTS_EXAMINED + 1) as usize);
    let distances: Vec<_> = sample.map(|index| (index, history.reuse_distance(index))).collect();
    let used_once = || distances.iter().filter(|(_, distance)| distance.is_none()).map(|(index, _)| *index);
    let following = used_once().skip(1).chain(used_once().map(|index| index + period));
    let longest_stretch = used_once().zip(following).map(|(index, next)| next - index).max();
    let reuse = |&(index, distance): &(u64, Option<u64>)| {
        let distance = distance.or(longest_stretch)?.min(period);
        Some((distance, distance as f64 * f64::from(history.get(index)?.bytes)))
    };
    let mut reuses: Vec<_> = distances.iter().filter_map(reuse).collect();
    reuses.sort_unstable_by_key(|&(distance, _)| Reverse(distance));
    let mut irregular = IRREGULAR_SHARE * reuses.iter().map(|(_, weight)| weight).sum::<f64>();
    let regular = reuses.iter().find(|(_, weight)| {
        irregular -= weight;
        irregular < 0.0
    });
    let longest = regular.map_or(period, |&(distance, _)| distance).max(1);
    period / ((period + longest / 2) / longest).max(1)
}

/// The extents of one whole step that ends a little before `end`, from one extent up to its repetition. Requests that
/// overtake each other split extents, so `period` extents may be a little more or less than a step.
pub fn whole_step(history: &History, end: u64, period: u64) -> Option<Span> {
    let margin = 2 * tolerance(period);
    (margin..=2 * margin).filter_map(|back| end.checked_sub(back)).find_map(|last| {
        let addresses = history.get(last)?.addresses();
        let is_first = |first: &u64| {
            (last - first).abs_diff(period) <= margin
                && history.get(*first).is_some_and(|it| it.addresses() == addresses)
        };
        Some(history.occurrences_before(last).find(is_first)?..last)
    })
}

struct CandidatePeriod {
    period: u64,
    score: u64,
    /// One bit for each of the last accesses, set if it was predicted.
    recent: u16,
    /// The index that the latest access repeats.
    matched: Option<u64>,
    /// How far off the latest match was, and how many in a row were off by just that.
    drift: (i64, u32),
}

impl CandidatePeriod {
    fn new(period: u64, matched: Option<u64>) -> Self {
        Self { period, score: 1, recent: 1, matched, drift: (0, 0) }
    }

    fn is_trusted(&self) -> bool {
        self.score >= TRUSTED_SCORE && self.recent.count_ones() >= 10
    }

    /// Scores the candidate on the extent at `now`. False once it is not worth keeping.
    fn judge(&mut self, now: u64, weight: u64, repeats: impl Fn(u64) -> bool) -> bool {
        let expected = now.saturating_sub(self.period);
        let mut offsets = (0..=tolerance(self.period) as i64).flat_map(|offset| [offset, -offset]).skip(1);
        let offset = offsets.find(|&offset| expected.checked_add_signed(offset).is_some_and(&repeats));
        self.matched = offset.and_then(|offset| expected.checked_add_signed(offset));
        self.recent = self.recent << weight | if offset.is_some() { (1 << weight) - 1 } else { 0 };
        let Some(offset) = offset else {
            self.score = self.score.saturating_sub(4 + self.score / 4);
            return self.score > 0;
        };
        // Reordering and chance matches give a different offset each time, whereas an access that was added to the step
        // gives a constant one. So a repeated offset scores higher.
        self.score += weight * if offset == self.drift.0 { 2 } else { u64::from(offset.abs() <= 2) };
        self.drift = (offset, if offset == self.drift.0 { self.drift.1.saturating_add(1) } else { 1 });
        if offset != 0 && self.drift.1 >= 4 {
            self.period = self.period.saturating_add_signed(-offset);
            self.drift = (0, 0);
        }
        true
    }
}

#[derive(Default)]
pub struct PeriodDetector {
    candidates: Vec<CandidatePeriod>,
    /// The periods that have led lately, the longest first, each with the last extent that it predicted.
    leaders: Vec<(u64, u64)>,
}

pub struct Repetition {
    pub period: u64,
    pub matched: Option<u64>,
}

impl PeriodDetector {
    /// Takes in the extent at `now`, the newest in `history`. A long extent counts as `weight` extents.
    pub fn observe(&mut self, history: &History, now: u64, weight: u64) -> Option<Repetition> {
        let (addresses, is_write) = history.get(now).map(|extent| (extent.addresses(), extent.is_write))?;
        let repeats = |index| index < now && history.overlaps(index, &addresses, is_write);
        self.candidates.retain_mut(|candidate| candidate.judge(now, weight, repeats));
        for earlier in history.occurrences_before(now) {
            let is_explained = self.candidates.iter().any(|candidate| candidate.matched == Some(earlier));
            if !is_explained && self.candidates.len() < MOST_CANDIDATES {
                self.candidates.push(CandidatePeriod::new(now - earlier, Some(earlier)));
            }
        }
        self.leaders.retain(|(period, last)| now - last <= PERIODS_A_LEADER_IS_REMEMBERED * period);
        let trusted = self.candidates.iter().filter(|candidate| candidate.is_trusted());
        let leader = trusted.max_by_key(|candidate| (candidate.score, Reverse(candidate.period)))?;
        if leader.matched.is_some() {
            self.leaders.retain(|&(period, _)| period > leader.period + leader.period / 16);
            self.leaders.push((leader.period, now));
        }
        Some(Repetition { period: leader.period, matched: leader.matched })
    }

    /// The extents of the longest period that has led lately. A micro-batch may lead for most of a step, and nothing
    /// leads while a checkpoint is saved.
    pub fn longest_recent_period(&self, history: &History) -> Option<Span> {
        let first = history.end() - history.len();
        let (period, last) = self.leaders.iter().find(|&&(period, last)| first + period <= last)?;
        Some(last + 1 - period..last + 1)
    }

    /// Trusts the length of step that the client marked, until accesses say otherwise.
    pub fn suggest(&mut self, period: u64) {
        if period > 0 && self.candidates.iter().all(|known| known.period != period) {
            self.candidates.truncate(MOST_CANDIDATES - 1);
            self.candidates.push(CandidatePeriod {
                score: TRUSTED_SCORE,
                recent: u16::MAX,
                ..CandidatePeriod::new(period, None)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The blocks of each access, and whether they are written.
    type Step = Vec<(Span, bool)>;

    fn reads(blocks: Span) -> Step {
        blocks.map(|block| (block..block + 1, false)).collect()
    }

    fn writes(blocks: Span) -> Step {
        blocks.map(|block| (block..block + 1, true)).collect()
    }

    /// What `single_step` makes of a period of the last `leading` steps, as a share of the very last.
    fn in_steps(steps: &[Step], leading: usize) -> f64 {
        let mut history = History::default();
        for (blocks, is_write) in steps.concat() {
            let index = history.push("file".as_ref(), blocks.start, is_write, 0);
            history.extend(index, blocks.clone(), 4096 * length(&blocks));
        }
        let period = steps[steps.len() - leading..].concat().len();
        single_step(&history, history.end() - period as u64..history.end()) as f64 / steps[steps.len() - 1].len() as f64
    }

    #[test]
    fn a_few_irregular_accesses_do_not_hide_that_a_period_is_several_steps() {
        let (stray, skipped) = (reads(0..201), reads(1..200));
        for (irregular, leading) in [stray, skipped].iter().flat_map(|step| (3..=7).map(move |count| (step, count))) {
            let mut steps = vec![reads(0..200); 10];
            steps[8].clone_from(irregular);
            let found = in_steps(&steps, leading);
            assert!((found - 1.0).abs() < 0.01, "{found} of {leading} steps");
        }
    }

    #[test]
    fn state_that_is_first_used_within_the_period_does_not_lengthen_the_step() {
        let (weights, state) = (reads(0..100), [reads(100..300), writes(100..300)].concat());
        let mut steps = vec![[weights.clone(), state].concat(); 5];
        steps[0] = weights;
        assert_eq!(in_steps(&steps, 4), 1.0);
    }

    #[test]
    fn data_that_is_written_whole_and_read_in_parts_does_not_lengthen_the_step() {
        let tensors = (0..20).map(|number| 5 * number..5 * (number + 1));
        let step: Step = tensors.map(|blocks| (blocks, true)).chain(reads(0..100)).collect();
        assert_eq!(in_steps(&vec![step; 6], 3), 1.0);
    }

    #[test]
    fn files_that_are_new_in_each_step_do_not_lengthen_it() {
        let new = |number: u64| 1000 * number..1000 * number + 50;
        let step = |number| [reads(0..100), writes(new(number)), reads(new(number))].concat();
        assert_eq!(in_steps(&(1..=8).map(step).collect::<Vec<_>>(), 5), 1.0);
    }

    #[test]
    fn weights_that_many_micro_batches_read_and_one_writes_give_one_step() {
        let step = [vec![reads(0..100); 64].concat(), writes(0..100)].concat();
        assert_eq!([1, 3].map(|leading| in_steps(&vec![step.clone(); 5], leading)), [1.0; 2]);
    }

    #[test]
    fn a_step_of_many_micro_batches_stays_whole() {
        let step = [vec![reads(0..100); 200].concat(), reads(100..200), writes(100..200)].concat();
        assert_eq!([in_steps(&vec![step.clone(); 3], 1), in_steps(&[step], 1)], [1.0; 2]);
    }
}
