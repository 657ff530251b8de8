//! The policy alone, on steps of terabytes. The cache here holds whole tensors and no bytes.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::base::quota::Users;
use crate::base::size::{GIB, MIB};
use crate::base::text::stable_hash;
use crate::policy::{
    Access, Class, EvictionOrder, Forecast, NextUse, PlannedAccess, Predictor, PredictorLimits, PredictorStats,
    Priority,
};

const RANKS: usize = 8;
/// What docs/mounting.md leaves to the learner.
const MEMORY_BOUND: u64 = 72 * MIB;

struct Tensor {
    rank: u32,
    path: PathBuf,
    size: u64,
}

/// A tensor's number, and whether it is written.
type Use = (usize, bool);

struct Job {
    tensors: Vec<Tensor>,
    rng: fastrand::Rng,
}

impl Job {
    /// Each tensor is used twice a step, so 200,000 make 10 TB.
    fn new(tensors: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let tensor = |number: usize| Tensor {
            rank: (number % RANKS) as u32,
            path: format!("zero_stage_3/optimizer/rank{}/{number}.tensor.swp", number % RANKS).into(),
            size: rng.u64(8..=40) * MIB,
        };
        Self { tensors: (0..tensors).map(tensor).collect(), rng }
    }

    /// Parameters are read forwards and backwards, and then each state is read and rewritten.
    fn step_of(&self, rank: usize) -> Vec<Use> {
        let own: Vec<usize> = (rank..self.tensors.len()).step_by(RANKS).collect();
        let (parameters, states) = own.split_at(own.len() / 2);
        let passes = parameters.iter().chain(parameters.iter().rev()).map(|&tensor| (tensor, false));
        passes.chain(states.iter().flat_map(|&tensor| [(tensor, false), (tensor, true)])).collect()
    }

    /// The ranks interleave differently each time.
    fn step(&mut self) -> Vec<Use> {
        let mut ranks: Vec<_> = (0..RANKS).map(|rank| self.step_of(rank).into_iter()).collect();
        let any_rank = || std::iter::once(self.rng.usize(..RANKS)).chain(0..RANKS).find_map(|rank| ranks[rank].next());
        std::iter::from_fn(any_rank).collect()
    }

    fn bytes(&self, uses: &[Use]) -> u64 {
        uses.iter().map(|&(tensor, _)| self.tensors[tensor].size).sum()
    }

    fn cache_size(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.size).sum::<u64>() / 4
    }

    fn predictor(&self, learns: bool) -> Predictor {
        let limits = PredictorLimits { block_size: MIB, cache_size: self.cache_size(), least_window: MIB, learns };
        Predictor::new(limits, Users::One)
    }

    fn forecasts(&self, predictor: &Predictor, uses: &[Use]) -> Vec<Forecast> {
        let observe = |&(tensor, is_write): &Use| {
            let Tensor { rank, path, size } = &self.tensors[tensor];
            let (client, prediction) = predictor.observe(&Access {
                client: *rank,
                path,
                path_hash: stable_hash(path),
                file_size: *size,
                span: 0..*size,
                is_write,
                is_transfer: true,
                bypasses_cache: false,
                time: Duration::ZERO,
                drive_bytes_per_second: 48 * GIB,
            });
            client.finish(Duration::ZERO);
            prediction.runs[0].1
        };
        uses.iter().map(observe).collect()
    }

    /// With these, the cache follows Belady's rule.
    fn true_forecasts(&self, uses: &[Use]) -> Vec<Forecast> {
        let (mut tick, mut upcoming) = (self.bytes(uses), HashMap::new());
        let look_back = |&(tensor, is_write): &Use| {
            tick -= self.tensors[tensor].size;
            let next_use = if is_write { NextUse::Overwrite } else { NextUse::Read };
            upcoming.insert(tensor, Forecast { next_use, tick }).unwrap_or(Forecast { next_use, tick: u64::MAX / 2 })
        };
        let mut forecasts: Vec<_> = uses.iter().rev().map(look_back).collect();
        forecasts.reverse();
        forecasts
    }

    /// For each use, the bytes that it reads from the drive.
    fn misses(&self, uses: &[Use], forecasts: &[Forecast]) -> Vec<u64> {
        let (mut order, mut held) = (EvictionOrder::default(), HashMap::new());
        let (mut now, mut used, room) = (0, 0, self.cache_size());
        let serve = |(&(tensor, is_write), forecast): (&Use, &Forecast)| {
            let (size, class) = (self.tensors[tensor].size, Class::of(forecast.next_use, Priority::Normal, false));
            let before = held.insert(tensor, (class, forecast.tick));
            match before {
                Some((class, tick)) => order.remove(class, tick, tensor),
                None => used += size,
            }
            order.insert(class, forecast.tick, tensor);
            now += size;
            while used > room {
                let victim = Class::ALL.into_iter().find_map(|class| order.idlest(class, now)).unwrap();
                let (class, tick) = held.remove(&victim).unwrap();
                order.remove(class, tick, victim);
                used -= self.tensors[victim].size;
            }
            if before.is_some() || is_write { 0 } else { size }
        };
        uses.iter().zip(forecasts).map(serve).collect()
    }

    /// What one of `steps` reads from the drive, as a ratio to the optimum. Another step must follow it.
    fn ratio_in(&self, step: usize, steps: &[Vec<Use>], predictor: &Predictor) -> f64 {
        let (uses, len) = (steps.concat(), steps[0].len());
        let observed = self.forecasts(predictor, &uses[..(step + 1) * len]);
        let [ours, best] = [observed, self.true_forecasts(&uses)]
            .map(|forecasts| self.misses(&uses, &forecasts)[step * len..][..len].iter().sum::<u64>());
        ours as f64 / best as f64
    }
}

#[test]
fn ten_terabytes_from_eight_ranks_are_learned_by_the_third_step() {
    let mut job = Job::new(200_000);
    let (steps, predictor) = ([(); 4].map(|()| job.step()), job.predictor(true));
    let (ratio, stats) = (job.ratio_in(2, &steps, &predictor), predictor.stats());
    println!(
        "10 TB in 200,000 tensors, eight ranks, third step: {ratio:.3} of the optimum, with {} MiB",
        stats.memory_bytes / MIB
    );
    assert!(job.bytes(&steps[0]) >= 10_000_000_000_000);
    assert!(ratio <= 1.05 && stats.predictable_clients == RANKS && stats.memory_bytes <= MEMORY_BOUND);
}

#[test]
fn ten_terabytes_can_be_planned() {
    let mut job = Job::new(200_000);
    let (steps, predictor) = ([(); 3].map(|()| job.step()), job.predictor(false));
    for rank in 0..RANKS {
        let mut draft = predictor.draft_plan(0);
        for (tensor, is_write) in job.step_of(rank) {
            let Tensor { path, size, .. } = &job.tensors[tensor];
            draft.add(&PlannedAccess { path: path.clone(), span: 0..*size, is_write }).unwrap();
        }
        predictor.load_plan(rank.to_string().as_ref(), draft);
    }
    let ratio = job.ratio_in(1, &steps, &predictor);
    println!(
        "10 TB by plans, second step: {ratio:.3} of the optimum, with {} MiB",
        predictor.stats().memory_bytes / MIB
    );
    assert!(ratio <= 1.05 && predictor.stats().memory_bytes <= MEMORY_BOUND);
}

fn stats_after(job: &Job, uses: &[Use]) -> PredictorStats {
    let predictor = job.predictor(true);
    job.forecasts(&predictor, uses);
    predictor.stats()
}

#[test]
fn the_stats_say_why_a_step_is_not_learned() {
    let mut job = Job::new(4000);
    let mut once: Vec<Use> = (0..4000).map(|tensor| (tensor, false)).collect();
    assert_eq!(stats_after(&job, &once).unlearned.nothing_repeated, RANKS);
    let shuffled = [(); 3].map(|()| (job.rng.shuffle(&mut once), once.clone()).1).concat();
    assert_eq!(stats_after(&job, &shuffled).unlearned.order_varies, RANKS);
    let too_long: Vec<Use> = (0..2).flat_map(|_| 0..600_000).map(|tensor| (tensor, false)).collect();
    let stats = stats_after(&Job::new(600_000), &too_long);
    assert!(stats.unlearned.step_too_long == RANKS && stats.memory_bytes <= MEMORY_BOUND);
}

#[test]
fn many_clients_stay_within_the_memory_bound() {
    let mut job = Job::new(600_000);
    job.tensors.iter_mut().enumerate().for_each(|(number, tensor)| tensor.rank = (number % 2 * number / 1000) as u32);
    let stats = stats_after(&job, &(0..600_000).map(|tensor| (tensor, false)).collect::<Vec<_>>());
    assert!(stats.memory_bytes <= MEMORY_BOUND && stats.clients <= 128);
}

#[test]
#[ignore = "a benchmark, which tests/benchmarks/run runs"]
fn cost_of_an_access() {
    let seconds_an_access = |tensors| {
        let mut job = Job::new(tensors);
        let (predictor, uses) = (job.predictor(true), [(); 3].map(|()| job.step()).concat());
        let (warm_up, measured) = uses.split_at(uses.len() / 3 * 2);
        job.forecasts(&predictor, warm_up);
        let started = Instant::now();
        job.forecasts(&predictor, measured);
        started.elapsed().as_secs_f64() / measured.len() as f64
    };
    let [small, large, large_again, small_again] = [20_000, 200_000, 200_000, 20_000].map(seconds_an_access);
    let ratio = (large + large_again) / (small + small_again);
    println!("\n{}", serde_json::json!({"time of an access, 200,000 tensors to 20,000": ratio}));
}
