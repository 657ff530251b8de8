//! How long a recorded training run waits for the drive, in virtual time, beside the least that any cache could.
//!
//! The volume is the real one, at a sixty-fourth of the size. The drive moves one piece at a time at a fixed speed.
//! Copies take no time, and the client waits for every transfer that it has begun before it pauses.

use std::cell::Cell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::recording::{Access, Batch, Step, recorded};
use super::test_volume::{Setup, TestVolume, within};
use crate::base::ranges::{cut, length, widen};
use crate::base::size::MIB;
use crate::base::task;
use crate::engine::{PAGE, Piece, SharedMemory};
use crate::volume::{AccessMode, Chunking, Direction, FlushMode, OpenMode};

const SCALE: u64 = 64;
const BLOCK: u64 = MIB / SCALE;
const BYTES_PER_SECOND: f64 = 2.5e9 / SCALE as f64;
const WARM_UP_STEPS: usize = 4;

thread_local! {
    static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

struct Simulation {
    fixture: TestVolume,
    memory: Arc<SharedMemory>,
    /// Each with the time at which it will be done.
    in_flight: VecDeque<(Duration, Piece)>,
}

impl Simulation {
    fn new(sizes: &HashMap<&str, u64>, setup: Setup) -> Self {
        let fixture = TestVolume::new(Setup { block_size: BLOCK, clock: Some(|_| NOW.get()), ..setup });
        sizes.iter().for_each(|(name, size)| fixture.put(name, &vec![1; *size as usize]));
        fixture.drive.freeze().behaviour.is_driven_by_test = true;
        let memory = Arc::new(SharedMemory::create(16 * MIB as usize).unwrap().0);
        Self { fixture, memory, in_flight: VecDeque::new() }
    }

    /// Ends the next piece, if that is done by `deadline`.
    fn end_a_piece(&mut self, deadline: Duration) -> bool {
        while let Some(piece) = self.fixture.volume.store.engine.queues.pop(0) {
            let start = self.in_flight.back().map_or(NOW.get(), |(end, _)| *end);
            let moving = Duration::from_secs_f64(piece.remaining().1 as f64 / BYTES_PER_SECOND);
            self.in_flight.push_back((start + moving, piece));
        }
        if self.in_flight.front().is_none_or(|(end, _)| *end > deadline) {
            return false;
        }
        let (end, piece) = self.in_flight.pop_front().unwrap();
        NOW.set(end);
        let len = piece.remaining().1;
        assert!(task::scope(|| piece.attempted(Ok(len))).is_none());
        true
    }

    /// Gives the seconds that it waited.
    fn run(&mut self, batch: &Batch) -> f64 {
        let start = NOW.get() + batch.pause;
        while self.end_a_piece(start) {}
        NOW.set(start);
        let unfinished = Arc::new(());
        for Access { client, name, span, is_write } in batch.accesses.iter().cloned() {
            let mode = OpenMode {
                access: if is_write { AccessMode::Write } else { AccessMode::None },
                client,
                ..OpenMode::default()
            };
            let (file, memory) = (self.fixture.open_as(&name, mode).unwrap(), self.memory.clone());
            let (direction, unfinished) =
                (if is_write { Direction::Write } else { Direction::Read }, unfinished.clone());
            task::start(async move {
                let lease = file.handle().lease(span.start, length(&span), direction, Arc::default()).await.unwrap();
                let moved =
                    lease.move_host(&memory, (span.start % PAGE) as usize, &lease.span, Chunking::default()).await;
                lease.finish(moved).await.unwrap();
                drop((file, unfinished));
            });
        }
        while Arc::strong_count(&unfinished) > 1 {
            assert!(self.end_a_piece(Duration::MAX), "a transfer waits for something other than the drive");
        }
        (NOW.get() - start).as_secs_f64()
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        while !std::thread::panicking() && self.end_a_piece(Duration::MAX) {}
        self.fixture.drive.freeze().behaviour.is_driven_by_test = false;
    }
}

/// No cache waits less. In any stretch of time the drive must read all that is read before it is written, and write
/// all that is written, less a cacheful of each. What the pauses are too short for is waited for.
fn least_stall(batches: &[&Batch], cache_size: u64, flush: FlushMode) -> f64 {
    let may_stay_dirty = if flush == FlushMode::Lazy { cache_size } else { 0 };
    let mut least_before = vec![0.0_f64; batches.len() + 1];
    for first in 0..batches.len() {
        least_before[first + 1] = least_before[first + 1].max(least_before[first]);
        let (mut touched, mut written) = (HashSet::new(), HashSet::new());
        let (mut read_bytes, mut paused, mut written_through) = (0, 0.0, 0.0);
        for (last, batch) in batches.iter().enumerate().skip(first) {
            paused += if last == first { 0.0 } else { batch.pause.as_secs_f64() };
            for access in &batch.accesses {
                written_through +=
                    if access.is_write && may_stay_dirty == 0 { length(&access.span) as f64 } else { 0.0 };
                for page in cut(&widen(&access.span, PAGE), PAGE).map(|page| (&access.name, page.start)) {
                    read_bytes += if touched.insert(page) && !access.is_write { PAGE } else { 0 };
                    written.extend(access.is_write.then_some(page));
                }
            }
            let written_back =
                if may_stay_dirty == 0 { 0 } else { (written.len() as u64 * PAGE).saturating_sub(may_stay_dirty) };
            let may_overlap = (read_bytes.saturating_sub(cache_size) + written_back) as f64 / BYTES_PER_SECOND;
            let stall = (may_overlap - paused).max(0.0) + written_through / BYTES_PER_SECOND;
            least_before[last + 1] = least_before[last + 1].max(least_before[first] + stall);
        }
    }
    least_before[batches.len()]
}

struct Workload {
    steps: Vec<Step>,
}

impl Workload {
    fn new() -> Self {
        Self { steps: recorded(include_str!("../fixtures/zero3-timed.trace"), SCALE) }
    }

    fn sizes(&self) -> HashMap<&str, u64> {
        let mut sizes = HashMap::new();
        for access in self.steps.iter().flatten().flat_map(|batch| &batch.accesses) {
            let size = sizes.entry(access.name.as_str()).or_default();
            *size = access.span.end.max(*size);
        }
        sizes
    }

    fn cache_size(&self, parts: u64) -> u64 {
        self.sizes().values().sum::<u64>() / parts / BLOCK * BLOCK
    }

    fn measured(&self) -> Vec<&Batch> {
        self.steps[WARM_UP_STEPS..].iter().flatten().collect()
    }

    fn a_step(&self, seconds: f64) -> f64 {
        seconds / (self.steps.len() - WARM_UP_STEPS) as f64
    }

    fn stall(&self, setup: Setup) -> f64 {
        let mut simulation = Simulation::new(&self.sizes(), setup);
        self.steps[..WARM_UP_STEPS].iter().flatten().for_each(|batch| _ = simulation.run(batch));
        self.a_step(self.measured().into_iter().map(|batch| simulation.run(batch)).sum())
    }

    fn stall_without_a_cache(&self) -> f64 {
        let bytes: u64 =
            self.measured().iter().flat_map(|batch| &batch.accesses).map(|access| length(&access.span)).sum();
        self.a_step(bytes as f64 / BYTES_PER_SECOND)
    }
}

#[test]
fn training_waits_little_more_than_it_must() {
    within(300, "the simulation".into(), || {
        let workload = Workload::new();
        let uncached = workload.stall_without_a_cache();
        let mut shares_saved = Vec::new();
        for (flush, parts) in
            [FlushMode::Lazy, FlushMode::Close].into_iter().flat_map(|flush| [10, 4, 2].map(|parts| (flush, parts)))
        {
            let cache_size = workload.cache_size(parts);
            let [ours, unlearned] =
                [true, false].map(|learns| workload.stall(Setup { cache_size, flush, learns, ..Setup::default() }));
            let least = workload.a_step(least_stall(&workload.measured(), cache_size, flush));
            let mode = format!("{flush:?}").to_lowercase();
            println!("stall | `{mode}` | 1/{parts} | {ours:.2} s | {least:.2} s | {unlearned:.2} s | {uncached:.2} s");
            assert!(least <= ours);
            shares_saved.push((uncached - ours) / (uncached - least));
        }
        assert!(shares_saved.iter().all(|&share| share >= 0.8), "{shares_saved:.2?} of what can be saved");
    });
}
