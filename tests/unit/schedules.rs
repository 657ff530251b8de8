//! Seeded schedules of callers on a tiny cache, ended by a crash or a power loss.
//!
//! `SPILLFS_SCHEDULES` sets how many run, and `SPILLFS_SEED` the first seed.

use fastrand::Rng;

use super::caller::{Allowed, Caller, Mover, pattern, some_span};
use super::drive::Behaviour;
use super::model::Contents;
use super::rig::{Rig, Shape, within};
use crate::base::error::Errno;
use crate::volume::FlushMode;

const CALLERS: u64 = 3;
/// Each caller's share of the shared file. Neighbours meet inside a page.
const SHARE: u64 = 21_001;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn run_seeds(count: u64, drive: fn(&mut Rng) -> Option<Behaviour>) {
    let first = setting("SPILLFS_SEED", 0);
    for seed in first..first + count {
        within(60, format!("seed {seed}"), move || {
            let mut rng = Rng::with_seed(seed);
            let block_size = 4096 << rng.u8(..4);
            let shape = Shape {
                stores: [1, 3][rng.usize(..2)],
                stripe_size: 4096 << rng.u8(..4),
                block_size,
                cache_size: block_size * rng.u64(4..12),
                flush: [FlushMode::Close, FlushMode::Lazy][rng.usize(..2)],
                checksum: rng.bool(),
                learns: rng.bool(),
                drive: drive(&mut rng),
                seed,
                ..Shape::default()
            };
            let loses_power = shape.drive.is_some() && rng.bool();
            let rig = if loses_power { Rig::that_may_lose_power(shape) } else { Rig::new(shape) };
            let mut callers = if rng.bool() { vec![call_alone(&rig, loses_power)] } else { call_together(&rig) };
            rig.drive.freeze().behaviour.errors = 0;
            if shape.drive.is_some() {
                let after = if loses_power { rig.after_power_loss() } else { rig.crashed() };
                callers.iter().for_each(|caller| check_outcomes(&rig, &after, caller, &caller.allowed(loses_power)));
            }
            callers.iter_mut().for_each(|caller| check_at_rest(&rig, caller));
        });
    }
}

/// One caller may sync the whole volume, and can have the power cut in the middle of any operation.
fn call_alone(rig: &Rig, loses_power: bool) -> Caller {
    let mut caller = Caller::new(rig, 0, true);
    for _ in 0..caller.mover.rng.usize(1..60) {
        let is_cut = loses_power && caller.mover.rng.u8(..6) == 0;
        let mut allowed = if is_cut { caller.allowed(true) } else { Allowed::new() };
        rig.drive.freeze().cut_power_after(is_cut.then(|| caller.mover.rng.u32(..8)));
        let names_before = caller.names.clone();
        caller.step(rig);
        if let Some(after) = rig.after_planned_power_cut() {
            // A file is synced before its directory.
            for later in [caller.allowed_under(&names_before, true), caller.allowed(true)] {
                allowed.iter_mut().zip(later).for_each(|((_, before), (_, later))| before.extend(later));
            }
            check_outcomes(rig, &after, &caller, &allowed);
        } else if is_cut || (loses_power && caller.story.last().is_some_and(|last| last.starts_with("replace"))) {
            check_outcomes(rig, &rig.after_power_loss(), &caller, &caller.allowed(true));
        }
    }
    caller
}

/// Each works on files of its own, and on its share of one that all use.
fn call_together(rig: &Rig) -> Vec<Caller> {
    let shared_files: Vec<_> = (0..CALLERS).map(|index| (index, rig.writer("shared"))).collect();
    let call = |(index, file)| {
        let (mut caller, mut sharer) = (Caller::new(rig, index, false), Mover::new(rig, rig.shape.seed * 99 + index));
        let (share, mut shared) = (index * SHARE..(index + 1) * SHARE, Contents::zeros((CALLERS * SHARE) as usize));
        for _ in 0..sharer.rng.usize(1..40) {
            caller.step(rig);
            let span = some_span(&mut sharer.rng, &share);
            if sharer.rng.bool() {
                let bytes = pattern(&mut sharer.rng, span.end - span.start);
                let (result, _) = sharer.write(&file, span.start, &bytes);
                shared.write(span.start, &bytes, sharer.went_well(&result));
            } else {
                let result = sharer.read(&file, &span);
                assert!(
                    !sharer.went_well(&result) || shared.allows(span.start, &result.unwrap()),
                    "shared: wrong bytes in {span:?}"
                );
            }
        }
        caller
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = shared_files.into_iter().map(|shared| scope.spawn(move || call(shared))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn check_outcomes(before: &Rig, after: &Rig, caller: &Caller, allowed: &Allowed) {
    // A failed write-back is nobody's operation.
    let has_lost_data = before.volume.store.lost_bytes.get() > 0;
    for (name, outcomes) in allowed {
        let found = after.contents(name);
        let is_allowed = match &found {
            Ok(bytes) => outcomes.iter().flatten().flatten().any(|contents| contents.is(bytes)),
            Err(error) if error.errno == Errno::NOENT => outcomes.contains(&None),
            Err(error) => error.errno == Errno::IO && (has_lost_data || outcomes.contains(&Some(None))),
        };
        let sizes: Vec<_> =
            outcomes.iter().map(|file| file.as_ref().map(|read| read.as_ref().map(Contents::len))).collect();
        let found = found.map(|bytes| bytes.len());
        assert!(is_allowed, "{name} gave {found:?}, not one of {sizes:?}, after:\n{}", caller.story.join("\n"));
    }
    assert!(after.volume.store.checksum_failures.get() == 0, "a false alarm after:\n{}", caller.story.join("\n"));
}

/// With the drive healthy again, a file is whole or says that it is not, and rewriting it heals it.
fn check_at_rest(rig: &Rig, caller: &mut Caller) {
    for name in caller.names.keys() {
        let Some(file) = caller.file_named(name) else { continue };
        let (contents, synced) = (&caller.files[file].contents, rig.writer(name).sync());
        match rig.contents(name) {
            Ok(bytes) => assert!(synced.is_ok() && contents.is(&bytes), "{name}: wrong at rest"),
            Err(_) => assert!(!caller.mover.went_well(&synced), "{name}: fsync hid a loss"),
        }
        let fresh = pattern(&mut caller.mover.rng, contents.len() as u64);
        rig.put(name, &fresh);
        assert!(rig.contents(name).unwrap() == fresh);
    }
}

#[test]
fn a_faulty_drive_never_yields_a_wrong_byte() {
    run_seeds(setting("SPILLFS_SCHEDULES", 600), |rng| {
        let errors = [0, 0, 0, 10, 100][rng.usize(..5)];
        Some(Behaviour {
            errors,
            hiccups: rng.u32(..300),
            delays: rng.u32(..100),
            reorders: true,
            ..Behaviour::default()
        })
    });
}

#[test]
fn the_real_engine_matches_the_model() {
    run_seeds(20, |_| None);
}
