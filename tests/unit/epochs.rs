//! Files that nobody syncs come to survive a power loss, and a sync that fails is not forgotten.

use super::drive::Behaviour;
use super::test_volume::{Setup, TestVolume, within};
use crate::base::error::Errno;
use crate::base::task::block_on;
use crate::engine::Operation;
use crate::store::{EPOCH_LENGTH, YOUNG_EPOCHS};

const LARGE: usize = 300_000;

fn on_each_layout(test: fn(&TestVolume)) {
    for (seed, stores) in (0..8).zip([1, 3].into_iter().cycle()) {
        let setup = Setup { stores, seed, checksum: true, ..Setup::default() };
        within(60, format!("seed {seed}"), move || test(&TestVolume::that_may_lose_power(setup)));
    }
}

fn end_epochs(fixture: &TestVolume, count: u32) {
    (0..count).for_each(|_| fixture.volume.durability.end_epoch().unwrap());
}

#[test]
fn a_file_that_is_left_alone_is_trusted_within_25_seconds() {
    assert_eq!((YOUNG_EPOCHS + 1) * EPOCH_LENGTH.as_secs() as u32, 25);
    on_each_layout(|fixture| {
        fixture.put("small", b"small");
        fixture.put("large", &[1; LARGE]);
        for round in 0..=YOUNG_EPOCHS {
            fixture.put("swap", &[round as u8; 5000]);
            end_epochs(fixture, 1);
        }
        let after = fixture.after_power_loss();
        assert_eq!(
            (after.contents("small").unwrap(), after.contents("large").unwrap()),
            (b"small".into(), vec![1; LARGE])
        );
        assert_eq!(after.contents("swap").unwrap_err().errno, Errno::IO);
    });
}

#[test]
fn files_that_are_rewritten_every_20_seconds_cost_no_sync() {
    on_each_layout(|fixture| {
        let before = fixture.drive.freeze().syncs;
        for round in 0..5 {
            fixture.put("swap", &[round; 5000]);
            end_epochs(fixture, YOUNG_EPOCHS);
        }
        assert_eq!(fixture.drive.freeze().syncs, before);
    });
}

#[test]
fn a_small_synced_file_that_outgrows_its_record_keeps_its_sums() {
    on_each_layout(|fixture| {
        let file = fixture.writer("file");
        file.write(0, &[1; 9000]).and_then(|()| file.sync()).unwrap();
        file.write(9000, &[2; LARGE]).and_then(|()| file.close()).unwrap();
        assert_eq!(fixture.after_power_loss().contents("file").unwrap(), [1; 9000]);
        assert_eq!(fixture.crashed().contents("file").unwrap(), [&[1; 9000][..], &[2; LARGE]].concat());
    });
}

#[test]
fn what_a_failed_sync_may_have_dropped_is_lost() {
    on_each_layout(|fixture| {
        for name in ["synced", "appended"] {
            fixture.put(name, b"old");
        }
        block_on(fixture.volume.durability.sync_all()).unwrap();
        fixture.put("new", b"new");
        let appended = fixture.writer("appended");
        appended.write(3, b"more").and_then(|()| appended.close()).unwrap();
        fixture.drive.freeze().behaviour.failed_filesystem_syncs = 1;
        assert!(block_on(fixture.volume.durability.sync_all()).is_err());
        fixture.put("later", b"later");
        block_on(fixture.volume.durability.sync_all()).unwrap();
        assert_eq!(appended.read(0, 3).unwrap(), b"old");
        for volume in [fixture, &fixture.crashed(), &fixture.after_power_loss()] {
            assert_eq!(["new", "appended"].map(|name| volume.contents(name).unwrap_err().errno), [Errno::IO; 2]);
            assert_eq!(["synced", "later"].map(|name| volume.contents(name).unwrap().len()), [3, 5]);
        }
    });
}

#[test]
fn an_append_after_a_failed_one_does_not_turn_synced_bytes_into_zeros() {
    on_each_layout(|fixture| {
        let file = fixture.writer("file");
        file.write(0, &[1; 3000]).and_then(|()| file.sync()).unwrap();
        let fails_only = Some((0, Operation::Write));
        fixture.drive.freeze().behaviour = Behaviour { errors: 1000, fails_only, ..Behaviour::default() };
        let failed = file.write(3000, &[2; 100]).and_then(|()| file.close());
        fixture.drive.freeze().behaviour = Behaviour::default();
        // The file's one stripe may be on another drive.
        assert!(failed.is_err() || fixture.setup.stores > 1);
        file.write(3100, &[3; 100]).unwrap();
        assert_eq!(file.close().is_err(), failed.is_err());
        for _ in 0..20 {
            match fixture.after_power_loss().contents("file") {
                Ok(bytes) => assert!(bytes == [1; 3000], "wrong bytes"),
                Err(error) => assert_eq!(error.errno, Errno::IO),
            }
        }
    });
}
