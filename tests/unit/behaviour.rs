//! Single promises of the volume, each under a drive that misbehaves on cue.

use super::drive::Behaviour;
use super::test_volume::{Setup, TestVolume, within};
use crate::base::blocking_limit::BlockingLimit;
use crate::base::error::Errno;
use crate::base::ranges::EVERYTHING;
use crate::base::task::block_on;
use crate::engine::Operation;
use crate::volume::{AccessMode, Changes, Destination, FlushMode, Hint, OpenMode, Source};

const BLOCK: usize = 16 << 10;

fn on(setup: Setup, test: fn(&TestVolume)) {
    within(60, "the test".into(), move || test(&TestVolume::new(setup)));
}

fn lazy() -> Setup {
    Setup { flush: FlushMode::Lazy, ..Setup::default() }
}

fn failing<T>(fixture: &TestVolume, drive: usize, operation: Operation, action: impl FnOnce() -> T) -> T {
    fixture.drive.freeze().behaviour =
        Behaviour { errors: 1000, fails_only: Some((drive, operation)), ..Behaviour::default() };
    let result = action();
    fixture.drive.freeze().behaviour = Behaviour::default();
    result
}

fn written(fixture: &TestVolume) -> u64 {
    fixture.drive_bytes(|drive| drive.written_bytes.get())
}

#[test]
fn a_lost_write_fails_everything_until_it_is_rewritten() {
    on(Setup::default(), |fixture| {
        fixture.put("other", b"fine");
        fixture.put("file", &[1; 3 * BLOCK]);
        let file = fixture.writer("file");
        failing(fixture, 0, Operation::Write, || file.write(BLOCK as u64, &[2; BLOCK])).unwrap();
        for result in
            [file.close(), file.sync(), file.read(BLOCK as u64, 1).map(drop), fixture.contents("file").map(drop)]
        {
            assert_eq!(result.unwrap_err().errno, Errno::IO);
        }
        assert_eq!(file.read(0, 2).unwrap(), [1, 1]);
        assert_eq!(fixture.contents("other").unwrap(), b"fine");
        assert_eq!(fixture.crashed().contents("file").unwrap_err().errno, Errno::IO);

        file.write(BLOCK as u64, &[3; BLOCK - 1]).unwrap();
        assert!(file.close().is_err(), "one byte is still lost");
        file.write(2 * BLOCK as u64 - 1, &[3]).and_then(|()| file.close()).unwrap();
        assert_eq!(fixture.contents("file").unwrap(), [[1; BLOCK], [3; BLOCK], [1; BLOCK]].concat());
    });
}

/// A parked write hears of the failure on an I/O thread, which must not save the record.
#[test]
fn a_mapped_write_is_lost_if_the_rest_of_its_page_cannot_be_read() {
    on(Setup::default(), |fixture| {
        fixture.put("file", &[1; 20 * BLOCK]);
        let file = fixture.writer("file");
        block_on(file.handle().hint(Hint::Evict, &EVERYTHING)).unwrap();
        let fails_only = Some((0, Operation::Read));
        fixture.drive.freeze().behaviour =
            Behaviour { errors: 1000, fails_only, delays: 1000, reorders: true, ..Behaviour::default() };
        for offset in (0..20 * BLOCK as u64).step_by(BLOCK) {
            let parked = file.write_on(&BlockingLimit::new(0), Source::Mapping, offset, &[2; 10]);
            assert_eq!(parked.unwrap_err().errno, Errno::IO);
            assert!(file.read(offset, 1).unwrap_err().to_string().contains("were lost"));
        }
    });
}

#[test]
fn truncating_a_loss_away_heals_the_file() {
    on(Setup::default(), |fixture| {
        fixture.put("file", &[1; BLOCK]);
        let file = fixture.writer("file");
        failing(fixture, 0, Operation::Write, || file.write(BLOCK as u64, &[2; BLOCK])).unwrap();
        block_on(
            fixture.volume.attributes.change(file.handle().entry(), Changes { size: Some(100), ..Changes::default() }),
        )
        .unwrap();
        assert_eq!(fixture.contents("file").unwrap(), [1; 100]);
    });
}

#[test]
fn a_failed_sync_is_not_forgotten_by_the_next() {
    on(Setup { stores: 3, ..Setup::default() }, |fixture| {
        let file = fixture.writer("file");
        file.write(0, &[1; 3 * BLOCK]).unwrap();
        assert!(failing(fixture, 2, Operation::Sync, || file.sync()).is_err());
        assert!(file.sync().is_err());
    });
}

#[test]
fn a_failed_read_is_not_a_loss() {
    on(Setup::default(), |fixture| {
        fixture.put("file", &[1; BLOCK]);
        let cold = fixture.crashed();
        assert!(failing(&cold, 0, Operation::Read, || cold.contents("file")).is_err());
        assert_eq!(cold.contents("file").unwrap(), [1; BLOCK]);
    });
}

#[test]
fn a_crash_undoes_an_append_and_condemns_an_overwrite_or_a_new_file() {
    on(Setup { stores: 3, checksum: true, ..Setup::default() }, |fixture| {
        fixture.put("appended", &[1; 5000]);
        fixture.put("overwritten", &[1; 4 * BLOCK]);
        let files =
            [("appended", 5000), ("overwritten", 0), ("new", 0)].map(|(name, offset)| (fixture.writer(name), offset));
        files.iter().for_each(|(file, offset)| file.write(*offset, &[2; 2 * BLOCK]).unwrap());
        let after = fixture.crashed();
        assert_eq!(after.contents("appended").unwrap(), [1; 5000]);
        for name in ["overwritten", "new"] {
            assert_eq!(after.contents(name).unwrap_err().errno, Errno::IO);
            after.put(name, &[3; 4 * BLOCK]);
            assert_eq!(after.contents(name).unwrap(), [3; 4 * BLOCK]);
        }
    });
}

#[test]
fn a_missing_stripe_is_a_loss_and_not_a_hole() {
    on(Setup { stores: 3, ..Setup::default() }, |fixture| {
        fixture.put("file", &[1; 6 * BLOCK]);
        let stripe = std::fs::read_dir(fixture.store(1).join("data/stripes")).unwrap().next().unwrap().unwrap();
        std::fs::remove_file(stripe.path()).unwrap();
        let after = fixture.crashed();
        assert_eq!(after.contents("file").unwrap_err().errno, Errno::IO);
        after.put("file", &[2; 6 * BLOCK]);
        assert_eq!(after.crashed().contents("file").unwrap(), [2; 6 * BLOCK]);
    });
}

#[test]
fn small_writes_reach_the_drive_as_whole_blocks() {
    on(Setup::default(), |fixture| {
        let file = fixture.writer("file");
        (0..4 * BLOCK as u64).step_by(128).for_each(|offset| file.write(offset, &[1; 128]).unwrap());
        file.close().unwrap();
        assert_eq!(
            (fixture.drive_bytes(|drive| drive.writes.get()), fixture.drive_bytes(|drive| drive.reads.get())),
            (4, 0)
        );
    });
}

#[test]
fn lazy_data_that_dies_young_is_never_written() {
    on(lazy(), |fixture| {
        for _ in 0..20 {
            let names = ["a", "b", "c", "d"];
            names.iter().for_each(|name| fixture.put(name, &[1; 10 * BLOCK]));
            fixture.put("a", &[2; 10 * BLOCK]);
            names.iter().rev().for_each(|name| assert_eq!(fixture.contents(name).unwrap().len(), 10 * BLOCK));
            names.iter().for_each(|name| fixture.remove(name));
        }
        assert_eq!(written(fixture), 0);
    });
}

#[test]
fn a_lazy_close_that_a_crash_betrays_is_an_error() {
    on(lazy(), |fixture| {
        for name in ["synced", "appended", "overwritten"] {
            let file = fixture.writer(name);
            file.write(0, b"old").and_then(|()| file.sync()).unwrap();
        }
        fixture.put("overwritten", b"new");
        let file = fixture.writer("appended");
        file.write(3, b"more").and_then(|()| file.close()).unwrap();
        let after = fixture.crashed();
        assert_eq!(after.contents("synced").unwrap(), b"old");
        assert!(after.contents("appended").is_err() && after.contents("overwritten").is_err());
    });
}

#[test]
fn a_lazy_file_that_pressure_wrote_out_survives_a_crash() {
    on(lazy(), |fixture| {
        fixture.put("first", &[1; 4 * BLOCK]);
        fixture.put("flood", &vec![2; 200 * BLOCK]);
        assert_eq!(fixture.crashed().contents("first").unwrap(), [1; 4 * BLOCK]);
    });
}

#[test]
fn a_read_that_was_garbled_on_its_way_is_repeated() {
    on(Setup { checksum: true, ..Setup::default() }, |fixture| {
        fixture.put("file", &[1; BLOCK]);
        let cold = fixture.crashed();
        cold.drive.freeze().behaviour.garbled_reads = 1;
        assert_eq!(cold.contents("file").unwrap(), [1; BLOCK]);
        assert_eq!((cold.volume.store.lost_bytes.get(), cold.drive.freeze().behaviour.garbled_reads), (0, 0));
    });
}

#[test]
fn a_write_back_undoes_nothing_that_changed_since_its_page_was_read() {
    on(Setup::default(), |fixture| {
        fixture.put("file", &[1; 4096]);
        let file = fixture.writer("file");
        let mut page = file.read_for(Destination::PageCache, 0, 4096).unwrap();
        file.write(2048, &[2; 8]).unwrap();
        page[0] = 3;
        file.write_from(Source::Mapping, 0, &page).unwrap();
        assert_eq!([0, 1, 2048].map(|at| file.read(at, 1).unwrap()[0]), [3, 1, 2]);

        let mut page = file.read_for(Destination::PageCache, 0, 4096).unwrap();
        page[2048] = 4;
        file.write_from(Source::Mapping, 0, &page).unwrap();
        assert_eq!(file.read(2048, 2).unwrap(), [4, 2]);
    });
}

#[test]
fn only_the_first_overwrite_of_a_synced_file_costs_a_sync() {
    on(Setup { stores: 3, checksum: true, ..Setup::default() }, |fixture| {
        let syncs_to_overwrite = || {
            let before = fixture.drive.freeze().syncs;
            fixture.put("file", &[1; 3 * BLOCK + 5]);
            fixture.drive.freeze().syncs - before
        };
        assert_eq!([(); 3].map(|()| syncs_to_overwrite()), [0, 0, 0]);
        fixture.writer("file").sync().unwrap();
        assert_eq!([(); 3].map(|()| syncs_to_overwrite()), [1, 0, 0]);
    });
}

#[test]
fn appenders_that_stay_open_do_not_hold_up_each_others_commits() {
    on(Setup::default(), |fixture| {
        let mode = OpenMode::of(AccessMode::Append);
        let [first, second] = [(); 2].map(|()| fixture.open_as("log", mode).unwrap());
        first.write(0, b"one").unwrap();
        second.write(3, b"two").and_then(|()| second.sync()).unwrap();
        first.write(6, b"three").unwrap();
        assert_eq!(fixture.crashed().contents("log").unwrap(), b"onetwo");
    });
}

#[test]
fn a_file_that_grows_while_its_last_page_is_written_loses_nothing() {
    on(lazy(), |fixture| {
        let (file, queues) = (fixture.writer("file"), &fixture.volume.store.engine.queues);
        file.write(0, &[1; 100]).unwrap();
        fixture.drive.freeze().behaviour.is_driven_by_test = true;
        std::thread::scope(|threads| {
            // As a lack of room does, this writes the block without holding its range.
            threads.spawn(|| block_on(file.handle().hint(Hint::Flush, &(8000..8001))).unwrap());
            while !queues.is_ready(0) {}
            threads.spawn(|| file.write(100, &[2; 1000]).unwrap());
            while file.handle().size() < 1100 {}
            fixture.drive.freeze().behaviour.is_driven_by_test = false;
            fixture.volume.store.engine.backend().wake(0, 1);
        });
        assert_eq!(file.read(0, 2000).unwrap(), [&[1; 100][..], &[2; 1000]].concat());
    });
}
