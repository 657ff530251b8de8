//! Seeded schedules of clients on a tiny cache, ended by a crash or a power loss.
//!
//! `SPILLFS_SCHEDULES` sets how many run, and `SPILLFS_SEED` the first seed.

use fastrand::Rng;

use super::drive::Behaviour;
use super::model::Contents;
use super::random_client::{Allowed, Ending, Mover, RandomClient, pattern, some_span};
use super::test_volume::{Setup, TestVolume, within};
use crate::base::error::Errno;
use crate::volume::FlushMode;

const CLIENTS: u64 = 3;
/// Each client's share of the shared file. Neighbours meet inside a page.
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
            let setup = Setup {
                stores: [1, 3][rng.usize(..2)],
                stripe_size: 4096 << rng.u8(..4),
                block_size,
                cache_size: block_size * rng.u64(4..12),
                is_elastic: seed % 2 == 1,
                flush: [FlushMode::Close, FlushMode::Lazy][rng.usize(..2)],
                checksum: rng.bool(),
                learns: rng.bool(),
                drive: drive(&mut rng),
                seed,
                ..Setup::default()
            };
            let loses_power = setup.drive.is_some() && rng.bool();
            let fixture = if loses_power { TestVolume::that_may_lose_power(setup) } else { TestVolume::new(setup) };
            let mut clients =
                if rng.bool() { vec![call_alone(&fixture, loses_power)] } else { call_together(&fixture) };
            fixture.drive.freeze().behaviour.errors = 0;
            if setup.drive.is_some() {
                let (after, ending) = if loses_power {
                    (fixture.after_power_loss(), Ending::PowerLoss)
                } else {
                    (fixture.crashed(), Ending::Crash)
                };
                clients.iter().for_each(|client| check_outcomes(&fixture, &after, client, &client.allowed(ending)));
            }
            clients.iter_mut().for_each(|client| check_at_rest(&fixture, client));
        });
    }
}

/// One client may sync the whole volume, and can have the power cut in the middle of any operation.
fn call_alone(fixture: &TestVolume, loses_power: bool) -> RandomClient {
    let mut client = RandomClient::new(fixture, 0, 1);
    for _ in 0..client.mover.rng.usize(1..60) {
        let is_cut = loses_power && client.mover.rng.u8(..6) == 0;
        let mut allowed = if is_cut { client.allowed(Ending::PowerLoss) } else { Allowed::new() };
        fixture.drive.freeze().cut_power_after(is_cut.then(|| client.mover.rng.u32(..8)));
        let names_before = client.names.clone();
        client.step(fixture);
        if let Some(after) = fixture.after_planned_power_cut() {
            // A file is synced before its directory.
            for names in [&names_before, &client.names] {
                let later = client.allowed_under(names, Ending::PowerLossInLastStep);
                allowed.iter_mut().zip(later).for_each(|((_, before), (_, later))| before.extend(later));
            }
            check_outcomes(fixture, &after, &client, &allowed);
        } else if is_cut || (loses_power && client.log.last().is_some_and(|last| last.starts_with("replace"))) {
            check_outcomes(fixture, &fixture.after_power_loss(), &client, &client.allowed(Ending::PowerLoss));
        }
    }
    client
}

/// Each works on files of its own, and on its share of one that all use.
fn call_together(fixture: &TestVolume) -> Vec<RandomClient> {
    let shared_files: Vec<_> = (0..CLIENTS).map(|index| (index, fixture.writer("shared"))).collect();
    let call = |(index, file)| {
        let (mut client, mut sharer) =
            (RandomClient::new(fixture, index, CLIENTS), Mover::new(fixture, fixture.setup.seed * 99 + index));
        let (share, mut shared) = (index * SHARE..(index + 1) * SHARE, Contents::zeros((CLIENTS * SHARE) as usize));
        for _ in 0..sharer.rng.usize(1..40) {
            client.step(fixture);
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
        client
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = shared_files.into_iter().map(|shared| scope.spawn(move || call(shared))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn check_outcomes(before: &TestVolume, after: &TestVolume, client: &RandomClient, allowed: &Allowed) {
    // A failed write-back is nobody's operation.
    let has_lost_data = before.volume.store.lost_bytes.get() > 0;
    for (name, outcomes) in allowed {
        let found = after.contents(name);
        let is_allowed = match &found {
            Ok(bytes) => outcomes.iter().flatten().flatten().any(|contents| contents.is(bytes)),
            Err(error) if error.errno == Errno::NOENT => outcomes.contains(&None),
            Err(error) => error.errno == Errno::IO && (has_lost_data || outcomes.contains(&Some(None))),
        };
        if !is_allowed {
            let bytes = found.as_deref().unwrap_or_default();
            let describe = |contents: &Contents| (contents.len(), contents.differences(bytes));
            let described: Vec<_> =
                outcomes.iter().map(|file| file.as_ref().map(|read| read.as_ref().map(describe))).collect();
            let (found, log) = (found.map(|bytes| bytes.len()), client.log.join("\n"));
            panic!("{name} gave {found:?}; the allowed sizes, with where it differs, are {described:?}, after:\n{log}");
        }
    }
    assert!(after.volume.store.checksum_failures.get() == 0, "a false alarm after:\n{}", client.log.join("\n"));
}

/// With the drive healthy again, a file is whole or says that it is not, and rewriting it heals it.
fn check_at_rest(fixture: &TestVolume, client: &mut RandomClient) {
    for name in client.names.keys() {
        let Some(file) = client.file_named(name) else { continue };
        let (contents, synced) = (&client.files[file].contents, fixture.writer(name).sync());
        match fixture.contents(name) {
            Ok(bytes) => assert!(synced.is_ok() && contents.is(&bytes), "{name}: wrong at rest"),
            Err(_) => assert!(!client.mover.went_well(&synced), "{name}: fsync hid a loss"),
        }
        let fresh = pattern(&mut client.mover.rng, contents.len() as u64);
        fixture.put(name, &fresh);
        assert!(fixture.contents(name).unwrap() == fresh);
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
