//! What the learner saves, as counts of bytes read from the drive.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::recording::{Access, Step, recorded};
use super::test_volume::{Setup, TestVolume, within};
use crate::base::ranges::{cut, widen};
use crate::base::task::{block_on, scope};
use crate::engine::SharedMemory;
use crate::policy::PlannedAccess;
use crate::volume::{AccessMode, Chunking, Direction, OpenMode, stats_of};

const BLOCK: u64 = 64 << 10;
const PAGE: u64 = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Learning {
    On,
    Off,
}

fn read(name: impl ToString, block: u64) -> Access {
    Access { client: 1, name: name.to_string(), span: block * BLOCK..(block + 1) * BLOCK, is_write: false }
}

fn pages(access: &Access) -> impl Iterator<Item = (&str, u64)> {
    cut(&widen(&access.span, PAGE), PAGE).map(|page| (access.name.as_str(), page.start))
}

/// A cold volume that holds the trace's files, with a cache of half their size.
fn prepared(trace: &[Access], learning: Learning) -> TestVolume {
    let learns = learning == Learning::On;
    let mut sizes = HashMap::new();
    trace.iter().for_each(|access| {
        _ = sizes.entry(&access.name).and_modify(|size| *size = access.span.end.max(*size)).or_insert(access.span.end)
    });
    let working_set: u64 = sizes.values().map(|size| size.next_multiple_of(PAGE)).sum();
    let fixture = TestVolume::new(Setup {
        block_size: BLOCK,
        cache_size: working_set / 2 / BLOCK * BLOCK,
        is_elastic: true,
        learns,
        ..Setup::default()
    });
    sizes.iter().for_each(|(name, size)| fixture.put(name, &vec![1; *size as usize]));
    fixture.crashed()
}

/// Gives the bytes read from the drive.
fn replay(fixture: &TestVolume, trace: &[Access]) -> u64 {
    let (before, block) = (fixture.drive_bytes(|drive| drive.read_bytes.get()), vec![1; BLOCK as usize]);
    for Access { client, name, span, is_write } in trace {
        let file = fixture
            .open_as(
                name,
                OpenMode {
                    access: if *is_write { AccessMode::Write } else { AccessMode::None },
                    client: *client,
                    ..OpenMode::default()
                },
            )
            .unwrap();
        let len = span.end - span.start;
        if *is_write { file.write(span.start, &block[..len as usize]) } else { file.read(span.start, len).map(drop) }
            .unwrap();
    }
    fixture.drive_bytes(|drive| drive.read_bytes.get()) - before
}

/// Belady's rule on single pages, free to bypass the cache: no cache of that size reads less.
fn optimum(trace: &[Access], cache_size: u64, measured: std::ops::Range<usize>) -> u64 {
    let events: Vec<_> = trace
        .iter()
        .enumerate()
        .flat_map(|(index, access)| pages(access).map(move |page| (index, page, access.is_write)))
        .collect();
    let (mut next_read, mut upcoming) = (vec![None; events.len()], HashMap::new());
    for (time, (_, page, is_write)) in events.iter().enumerate().rev() {
        next_read[time] = upcoming.insert(page, (!is_write).then_some(time)).flatten();
    }
    let (mut held, mut misses) = (BTreeSet::new(), 0);
    for (time, (index, _, is_write)) in events.iter().enumerate() {
        misses += u64::from(!held.remove(&time) && !is_write && measured.contains(index));
        held.extend(next_read[time]);
        if held.len() as u64 > cache_size / PAGE {
            held.pop_last();
        }
    }
    misses * PAGE
}

fn check(test: fn()) {
    within(120, "the test".into(), test);
}

fn share_from_drive(fixture: &TestVolume, pass: &[Access]) -> f64 {
    replay(fixture, pass) as f64
        / pass.iter().filter(|access| !access.is_write).map(|access| access.span.end - access.span.start).sum::<u64>()
            as f64
}

fn after_three_passes(fixture: &TestVolume, pass: &[Access]) -> f64 {
    (0..3).for_each(|_| _ = replay(fixture, pass));
    share_from_drive(fixture, pass)
}

fn loop_over(files: u64, blocks: u64) -> Vec<Access> {
    (0..files).flat_map(|file| (0..blocks).map(move |block| read(file, block))).collect()
}

#[test]
fn a_read_loop_takes_about_half_from_the_drive() {
    check(|| {
        for pass in [loop_over(1, 256), loop_over(32, 4), loop_over(64, 1)] {
            let (learned, lru) = (
                after_three_passes(&prepared(&pass, Learning::On), &pass),
                after_three_passes(&prepared(&pass, Learning::Off), &pass),
            );
            println!(
                "read loop over {} files: {learned:.3} of all, {lru:.3} without learning",
                pass.iter().filter(|access| access.span.start == 0).count()
            );
            assert!(learned <= 0.6 && lru > 0.95);
        }
    });
}

#[test]
fn clients_that_interleave_freely_are_learned_apart() {
    check(|| {
        let mut rng = fastrand::Rng::with_seed(5);
        let mut pass = || {
            let mut ranks = [1, 2].map(|client| (0..128).map(move |block| Access { client, ..read(client, block) }));
            let either = || [rng.usize(..2), 0, 1].into_iter().find_map(|rank| ranks[rank].next());
            std::iter::from_fn(either).collect::<Vec<_>>()
        };
        let fixture = prepared(&pass(), Learning::On);
        (0..3).for_each(|_| _ = replay(&fixture, &pass()));
        assert!(share_from_drive(&fixture, &pass()) <= 0.62);
    });
}

#[test]
fn requests_that_arrive_slightly_out_of_order_are_learned() {
    check(|| {
        let mut rng = fastrand::Rng::with_seed(6);
        let mut pass = || {
            let mut pass = loop_over(1, 256);
            pass.chunks_mut(4).for_each(|parallel| rng.shuffle(parallel));
            pass
        };
        let fixture = prepared(&pass(), Learning::On);
        (0..3).for_each(|_| _ = replay(&fixture, &pass()));
        assert!(share_from_drive(&fixture, &pass()) <= 0.6);
    });
}

#[test]
fn a_read_that_ends_after_the_next_one_does_not_undo_its_ranking() {
    check(|| {
        let fixture = prepared(&loop_over(1, 256), Learning::On);
        let file = fixture.open_as("0", OpenMode::default()).unwrap();
        let memory = Arc::new(SharedMemory::create(BLOCK as usize).unwrap().0);
        let begin_read = async |offset| {
            let lease = file.handle().lease(offset, BLOCK / 2, Direction::Read, Arc::default()).await.unwrap();
            // Unaligned, so that it goes through the cache.
            (lease.move_host(&memory, 7, &lease.span, Chunking::default()).await, lease)
        };
        let pass = || {
            let before = fixture.drive_bytes(|drive| drive.read_bytes.get());
            for start in (0..256).map(|block| block * BLOCK) {
                let halves = [start, start + BLOCK / 2].map(|offset| block_on(begin_read(offset)));
                for (moved, lease) in halves.into_iter().rev() {
                    block_on(lease.finish(moved)).unwrap();
                }
            }
            (fixture.drive_bytes(|drive| drive.read_bytes.get()) - before) as f64 / (256 * BLOCK) as f64
        };
        let shares = [(); 5].map(|()| pass());
        assert!(shares[3..].iter().all(|&share| share <= 0.6), "{shares:?}");
    });
}

#[test]
fn a_new_order_is_learned_and_no_order_stops_the_prefetching() {
    check(|| {
        let (mut pass, mut rng) = (loop_over(128, 1), fastrand::Rng::with_seed(7));
        let fixture = prepared(&pass, Learning::On);
        after_three_passes(&fixture, &pass);
        rng.shuffle(&mut pass);
        assert!(after_three_passes(&fixture, &pass) <= 0.6);
        let mut random = |count| replay(&fixture, &(0..count).map(|_| read(rng.u8(..128), 0)).collect::<Vec<_>>());
        random(50);
        let prefetched = || stats_of(&fixture.volume)["cache"]["prefetched_bytes"].clone();
        let before = prefetched();
        random(2000);
        assert_eq!(prefetched(), before);
    });
}

#[test]
fn files_made_anew_each_step_are_recognised() {
    check(|| {
        let reads: Vec<_> = loop_over(64, 2);
        let writes: Vec<_> = reads.iter().map(|access| Access { is_write: true, ..access.clone() }).collect();
        let fixture = prepared(&reads, Learning::On);
        let step = |_| {
            (0..64).for_each(|file| fixture.remove(&file.to_string()));
            replay(&fixture, &writes);
            share_from_drive(&fixture, &reads)
        };
        let shares = [0; 4].map(step);
        assert!(shares[0] > 0.95 && shares[3] <= 0.6, "{shares:?}");
    });
}

#[test]
fn a_plan_needs_no_learning() {
    check(|| {
        let pass = loop_over(32, 4);
        let fixture = prepared(&pass, Learning::Off);
        let planned = |access: &Access| PlannedAccess {
            path: access.name.clone().into(),
            span: access.span.clone(),
            is_write: false,
        };
        fixture.volume.prefetcher.load_plan(0, "plan".as_ref(), pass.iter().map(planned).map(Ok)).unwrap();
        replay(&fixture, &pass);
        assert!(share_from_drive(&fixture, &pass) <= 0.6);
    });
}

#[test]
fn random_and_skewed_reads_do_no_worse_than_lru() {
    check(|| {
        for skew in [1, 2, 4, 8] {
            let mut rng = fastrand::Rng::with_seed(skew as u64);
            let mut trace = loop_over(128, 1);
            trace.extend((0..6000).map(|_| read((rng.f64().powi(skew) * 128.0) as u64, 0)));
            let ratio = replay(&prepared(&trace, Learning::On), &trace) as f64
                / replay(&prepared(&trace, Learning::Off), &trace) as f64;
            println!("random reads, skewed by power {skew}: {ratio:.3} of what LRU reads");
            assert!(ratio <= 1.05);
        }
    });
}

#[test]
fn zero3_traces_come_close_to_the_optimum() {
    check(|| {
        let traces = [
            ("plain", include_str!("../fixtures/zero3-plain.trace")),
            ("accumulation", include_str!("../fixtures/zero3-accumulation.trace")),
            ("two ranks", include_str!("../fixtures/zero3-two-ranks.trace")),
        ];
        let ratios = traces.map(|(name, text)| {
            // Three steps warm up. The last is left out, since the optimum knows that nothing follows it.
            let accesses = |step: Step| step.into_iter().flat_map(|batch| batch.accesses).collect::<Vec<_>>();
            let steps: Vec<_> = recorded(text, 16).into_iter().map(accesses).collect();
            let (trace, warm_up, measured) = (steps.concat(), steps[..3].concat(), steps[3..steps.len() - 1].concat());
            let [learned, lru] = [Learning::On, Learning::Off].map(|learning| {
                let fixture = prepared(&trace, learning);
                replay(&fixture, &warm_up);
                let best = optimum(&trace, fixture.setup.cache_size, warm_up.len()..warm_up.len() + measured.len());
                replay(&fixture, &measured) as f64 / best as f64
            });
            println!("ZeRO-3, {name}: {learned:.3} of the optimum, {lru:.3} without learning");
            learned
        });
        assert!(ratios.iter().all(|&ratio| ratio <= 1.1), "{ratios:?}");
    });
}

#[test]
fn the_stats_foretell_what_half_or_twice_the_cache_would_read() {
    check(|| {
        let steps: Vec<Vec<Access>> = recorded(include_str!("../fixtures/zero3-two-ranks.trace"), 16)
            .into_iter()
            .map(|step| step.into_iter().flat_map(|batch| batch.accesses).collect())
            .collect();
        let fixture = prepared(&steps.concat(), Learning::On);
        let (cache, half_the_files) = (fixture.volume.cache(), fixture.setup.cache_size);
        let at_size = |size: u64| {
            while scope(|| cache.resize(size, u64::MAX, u64::MAX)) {}
            [(); 4].map(|()| replay(&fixture, &steps[3]))[3] as f64
        };
        let [twice, half, now] = [1, 4, 2].map(|parts| at_size(half_the_files / parts));
        let stats = stats_of(&fixture.volume);
        let figure = |name: &str| stats["step"][name].as_f64().unwrap();
        let foretold = ["_at_half", "", "_at_twice"].map(|size| figure(&format!("drive_read_bytes{size}")));
        let errors =
            [half, now, twice].into_iter().zip(foretold).map(|(real, told)| (told - real) / figure("read_bytes"));
        let worst = errors.fold(0.0, |worst, error| error.abs().max(worst));
        println!("ZeRO-3, two ranks, error of the forecast in the stats: {worst:.3} of all, at the most");
        assert!(worst < 0.1, "{foretold:?} for {half}, {now}, {twice}");
        let share_of_the_files = figure("working_set_bytes") / (2 * half_the_files) as f64;
        assert!((0.85..1.1).contains(&share_of_the_files), "{share_of_the_files}");
    });
}

/// A period of two steps tolerates more disorder than one of a single step, and so can take the lead.
#[test]
fn the_stats_describe_one_step_after_a_read_was_overtaken() {
    check(|| {
        let pass = loop_over(1, 32);
        let (fixture, mut disordered) = (prepared(&pass, Learning::On), pass.clone());
        disordered[10..15].rotate_left(1);
        for pass in [&pass, &pass, &pass, &pass, &disordered, &pass, &pass, &pass, &pass] {
            replay(&fixture, pass);
        }
        let step = &stats_of(&fixture.volume)["step"];
        assert_eq!(["read_bytes", "working_set_bytes"].map(|name| step[name].as_u64().unwrap()), [32 * BLOCK; 2]);
    });
}

#[test]
fn the_stats_describe_a_whole_step_while_a_micro_batch_leads() {
    check(|| {
        let blocks_of = |name, blocks: std::ops::Range<u64>| blocks.map(|block| read(name, block)).collect::<Vec<_>>();
        // New data ends the lead of the whole step, and the weights are read too often for it to be found again.
        let step = |number: u64| {
            let samples = blocks_of("samples", 32 * number..32 * (number + 1));
            [blocks_of("state", 0..64), samples, vec![loop_over(1, 32); 20].concat()].concat()
        };
        let fixture = prepared(&(0..6).flat_map(step).collect::<Vec<_>>(), Learning::On);
        for number in 0..6 {
            replay(&fixture, &step(number));
            let read_bytes = stats_of(&fixture.volume)["step"]["read_bytes"].as_u64();
            assert!(number < 3 || read_bytes == Some(23 * 32 * BLOCK), "{read_bytes:?} after step {number}");
        }
    });
}

#[test]
fn the_stats_keep_the_step_through_a_checkpoint_but_not_for_ever() {
    check(|| {
        let (pass, other) = (loop_over(1, 64), (0..640).map(|block| read("other", block)).collect::<Vec<_>>());
        let fixture = prepared(&[pass.clone(), other.clone()].concat(), Learning::On);
        let read_bytes_after = |accesses: &[Access]| {
            replay(&fixture, accesses);
            stats_of(&fixture.volume)["step"]["read_bytes"].as_u64()
        };
        let seen = [&vec![pass; 4].concat(), &other[..64], &other[64..]].map(read_bytes_after);
        assert_eq!(seen, [Some(64 * BLOCK), Some(64 * BLOCK), None]);
    });
}

#[test]
fn the_stats_describe_a_whole_step_after_a_read_was_split() {
    check(|| {
        let pass = loop_over(1, 32);
        let (fixture, mut split) = (prepared(&pass, Learning::On), pass.clone());
        let part = |pages: std::ops::Range<u64>| Access {
            span: 10 * BLOCK + pages.start * PAGE..10 * BLOCK + pages.end * PAGE,
            ..read(0, 10)
        };
        split.splice(10..11, [part(15..16), part(0..1), part(1..15)]);
        for (number, pass) in [&pass, &pass, &pass, &pass, &split, &pass, &pass, &pass].into_iter().enumerate() {
            replay(&fixture, pass);
            let read_bytes = stats_of(&fixture.volume)["step"]["read_bytes"].as_u64();
            assert!(number < 3 || read_bytes == Some(32 * BLOCK), "{read_bytes:?} after pass {number}");
        }
    });
}
