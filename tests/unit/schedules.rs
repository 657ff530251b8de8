//! Seeded schedules of concurrent callers on a tiny cache, ended by a crash.
//!
//! `SPILLFS_SCHEDULES` sets how many run, and `SPILLFS_SEED` the first seed.

use fastrand::Rng;

use super::drive::Behaviour;
use super::model::{Caller, Contents, pattern, some_span};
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
            schedule(Shape {
                stores: [1, 3][rng.usize(..2)],
                stripe_size: 4096 << rng.u8(..4),
                block_size,
                cache_size: block_size * rng.u64(4..12),
                flush: [FlushMode::Close, FlushMode::Lazy][rng.usize(..2)],
                checksum: rng.bool(),
                learns: rng.bool(),
                drive: drive(&mut rng),
                seed,
            });
        });
    }
}

fn schedule(shape: Shape) {
    let rig = Rig::new(shape);
    let mut callers: Vec<Caller> = std::thread::scope(|scope| {
        let rig = &rig;
        let threads: Vec<_> =
            (0..CALLERS).map(|index| (Caller::new(rig, "shared".into(), shape.seed * 99 + index), index)).collect();
        let threads: Vec<_> =
            threads.into_iter().map(|(sharer, index)| scope.spawn(move || call(rig, sharer, index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    rig.drive.freeze().behaviour.errors = 0;
    if shape.drive.is_some() {
        let loses_power = shape.seed.is_multiple_of(3);
        let after = rig.crashed(loses_power);
        callers.iter().for_each(|caller| check_after_crash(&after, caller, loses_power));
    }
    callers.iter_mut().for_each(|caller| check_at_rest(&rig, caller));
}

/// Works on a file of its own, and on its share of one that all use.
fn call(rig: &Rig, mut sharer: Caller, index: u64) -> Caller {
    let mut caller = Caller::new(rig, format!("file{index}"), rig.shape.seed * 7 + index);
    let (share, mut shared) = (index * SHARE..(index + 1) * SHARE, Contents(vec![1; (CALLERS * SHARE) as usize]));
    for _ in 0..caller.rng.usize(1..40) {
        caller.step(rig);
        let span = some_span(&mut sharer.rng, &share);
        if sharer.rng.bool() {
            let bytes = pattern(&mut sharer.rng, span.end - span.start);
            let result = sharer.write(span.start, &bytes);
            shared.write(span.start, &bytes, sharer.went_well(&result));
        } else {
            let result = sharer.read(&span);
            assert!(
                !sharer.went_well(&result) || shared.allows(span.start, &result.unwrap()),
                "shared: wrong bytes in {span:?}"
            );
        }
    }
    caller
}

fn check_after_crash(after: &Rig, caller: &Caller, lost_power: bool) {
    let is_settled = caller.since_settled.len() == 1 && (caller.is_synced || !lost_power);
    let has_lost_data = caller.file.handle().entry().store.lost_bytes.get() > 0;
    match after.contents(&caller.name) {
        Err(error) => assert!(error.errno == Errno::IO && (!is_settled || has_lost_data), "{}: {error}", caller.name),
        // Across power loss, only a sync promises anything.
        Ok(_) if lost_power && !is_settled => {}
        Ok(bytes) => {
            assert!(caller.since_settled.iter().any(|state| state.is(&bytes)), "{}: a state it never had", caller.name)
        }
    }
    assert!(lost_power || after.volume.store.checksum_failures.get() == 0, "a false alarm");
}

/// With the drive healthy again, a file is whole or says that it is not, and rewriting it heals it.
fn check_at_rest(rig: &Rig, caller: &mut Caller) {
    let closed = caller.file.sync();
    match rig.contents(&caller.name) {
        Ok(bytes) => assert!(closed.is_ok() && caller.contents.is(&bytes), "{}: wrong at rest", caller.name),
        Err(_) => assert!(!caller.went_well(&closed), "{}: fsync hid a loss", caller.name),
    }
    let fresh = pattern(&mut caller.rng, caller.contents.0.len() as u64);
    rig.put(&caller.name, &fresh);
    assert!(rig.contents(&caller.name).unwrap() == fresh);
}

#[test]
fn a_faulty_drive_never_yields_a_wrong_byte() {
    run_seeds(setting("SPILLFS_SCHEDULES", 400), |rng| {
        let errors = [0, 0, 10, 100][rng.usize(..4)];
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
