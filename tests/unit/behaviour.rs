//! Single promises of the volume, each under a drive that misbehaves on cue.

use super::drive::Behaviour;
use super::rig::{Rig, Shape, within};
use crate::base::error::Errno;
use crate::base::task::block_on;
use crate::engine::Operation;
use crate::volume::{Changes, Destination, FlushMode, OpenMode, Source};

const BLOCK: usize = 16 << 10;

fn on(shape: Shape, test: fn(&Rig)) {
    within(60, "the test".into(), move || test(&Rig::new(shape)));
}

fn lazy() -> Shape {
    Shape { flush: FlushMode::Lazy, ..Shape::default() }
}

fn failing<T>(rig: &Rig, drive: usize, operation: Operation, action: impl FnOnce() -> T) -> T {
    rig.drive.freeze().behaviour =
        Behaviour { errors: 1000, fails_only: Some((drive, operation)), ..Behaviour::default() };
    let result = action();
    rig.drive.freeze().behaviour = Behaviour::default();
    result
}

fn written(rig: &Rig) -> u64 {
    rig.drive_bytes(|drive| drive.written_bytes.get())
}

#[test]
fn a_lost_write_fails_everything_until_it_is_rewritten() {
    on(Shape::default(), |rig| {
        rig.put("other", b"fine");
        rig.put("file", &[1; 3 * BLOCK]);
        let file = rig.writer("file");
        failing(rig, 0, Operation::Write, || file.write(BLOCK as u64, &[2; BLOCK])).unwrap();
        for result in [file.close(), file.sync(), file.read(BLOCK as u64, 1).map(drop), rig.contents("file").map(drop)]
        {
            assert_eq!(result.unwrap_err().errno, Errno::IO);
        }
        assert_eq!(file.read(0, 2).unwrap(), [1, 1]);
        assert_eq!(rig.contents("other").unwrap(), b"fine");
        assert_eq!(rig.crashed().contents("file").unwrap_err().errno, Errno::IO);

        file.write(BLOCK as u64, &[3; BLOCK - 1]).unwrap();
        assert!(file.close().is_err(), "one byte is still lost");
        file.write(2 * BLOCK as u64 - 1, &[3]).and_then(|()| file.close()).unwrap();
        assert_eq!(rig.contents("file").unwrap(), [[1; BLOCK], [3; BLOCK], [1; BLOCK]].concat());
    });
}

#[test]
fn truncating_a_loss_away_heals_the_file() {
    on(Shape::default(), |rig| {
        rig.put("file", &[1; BLOCK]);
        let file = rig.writer("file");
        failing(rig, 0, Operation::Write, || file.write(BLOCK as u64, &[2; BLOCK])).unwrap();
        block_on(rig.volume.change(file.handle().entry(), Changes { size: Some(100), ..Changes::default() })).unwrap();
        assert_eq!(rig.contents("file").unwrap(), [1; 100]);
    });
}

#[test]
fn a_failed_sync_is_not_forgotten_by_the_next() {
    on(Shape { stores: 3, ..Shape::default() }, |rig| {
        let file = rig.writer("file");
        file.write(0, &[1; 3 * BLOCK]).unwrap();
        assert!(failing(rig, 2, Operation::Sync, || file.sync()).is_err());
        assert!(file.sync().is_err());
    });
}

#[test]
fn a_failed_read_is_not_a_loss() {
    on(Shape::default(), |rig| {
        rig.put("file", &[1; BLOCK]);
        let cold = rig.crashed();
        assert!(failing(&cold, 0, Operation::Read, || cold.contents("file")).is_err());
        assert_eq!(cold.contents("file").unwrap(), [1; BLOCK]);
    });
}

#[test]
fn a_crash_undoes_an_append_and_condemns_an_overwrite_or_a_new_file() {
    on(Shape { stores: 3, checksum: true, ..Shape::default() }, |rig| {
        rig.put("appended", &[1; 5000]);
        rig.put("overwritten", &[1; 4 * BLOCK]);
        let files =
            [("appended", 5000), ("overwritten", 0), ("new", 0)].map(|(name, offset)| (rig.writer(name), offset));
        files.iter().for_each(|(file, offset)| file.write(*offset, &[2; 2 * BLOCK]).unwrap());
        let after = rig.crashed();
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
    on(Shape { stores: 3, ..Shape::default() }, |rig| {
        rig.put("file", &[1; 6 * BLOCK]);
        let stripe = std::fs::read_dir(rig.store(1).join("data/stripes")).unwrap().next().unwrap().unwrap();
        std::fs::remove_file(stripe.path()).unwrap();
        let after = rig.crashed();
        assert_eq!(after.contents("file").unwrap_err().errno, Errno::IO);
        after.put("file", &[2; 6 * BLOCK]);
        assert_eq!(after.crashed().contents("file").unwrap(), [2; 6 * BLOCK]);
    });
}

#[test]
fn small_writes_reach_the_drive_as_whole_blocks() {
    on(Shape::default(), |rig| {
        let file = rig.writer("file");
        (0..4 * BLOCK as u64).step_by(128).for_each(|offset| file.write(offset, &[1; 128]).unwrap());
        file.close().unwrap();
        assert_eq!((rig.drive_bytes(|drive| drive.writes.get()), rig.drive_bytes(|drive| drive.reads.get())), (4, 0));
    });
}

#[test]
fn lazy_data_that_dies_young_is_never_written() {
    on(lazy(), |rig| {
        for _ in 0..20 {
            let names = ["a", "b", "c", "d"];
            names.iter().for_each(|name| rig.put(name, &[1; 10 * BLOCK]));
            rig.put("a", &[2; 10 * BLOCK]);
            names.iter().rev().for_each(|name| assert_eq!(rig.contents(name).unwrap().len(), 10 * BLOCK));
            names.iter().for_each(|name| rig.remove(name));
        }
        assert_eq!(written(rig), 0);
    });
}

#[test]
fn a_lazy_close_that_a_crash_betrays_is_an_error() {
    on(lazy(), |rig| {
        for name in ["synced", "appended", "overwritten"] {
            let file = rig.writer(name);
            file.write(0, b"old").and_then(|()| file.sync()).unwrap();
        }
        rig.put("overwritten", b"new");
        let file = rig.writer("appended");
        file.write(3, b"more").and_then(|()| file.close()).unwrap();
        let after = rig.crashed();
        assert_eq!(after.contents("synced").unwrap(), b"old");
        assert!(after.contents("appended").is_err() && after.contents("overwritten").is_err());
    });
}

#[test]
fn a_lazy_file_that_pressure_wrote_out_survives_a_crash() {
    on(lazy(), |rig| {
        rig.put("first", &[1; 4 * BLOCK]);
        rig.put("flood", &vec![2; 200 * BLOCK]);
        assert_eq!(rig.crashed().contents("first").unwrap(), [1; 4 * BLOCK]);
    });
}

#[test]
fn a_read_that_was_garbled_on_its_way_is_repeated() {
    on(Shape { checksum: true, ..Shape::default() }, |rig| {
        rig.put("file", &[1; BLOCK]);
        let cold = rig.crashed();
        cold.drive.freeze().behaviour.garbled_reads = 1;
        assert_eq!(cold.contents("file").unwrap(), [1; BLOCK]);
        assert_eq!((cold.volume.store.lost_bytes.get(), cold.drive.freeze().behaviour.garbled_reads), (0, 0));
    });
}

#[test]
fn a_write_back_undoes_nothing_that_changed_since_its_page_was_read() {
    on(Shape::default(), |rig| {
        rig.put("file", &[1; 4096]);
        let file = rig.writer("file");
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
    on(Shape { stores: 3, checksum: true, ..Shape::default() }, |rig| {
        let syncs_to_overwrite = || {
            let before = rig.drive.freeze().syncs;
            rig.put("file", &[1; 3 * BLOCK + 5]);
            rig.drive.freeze().syncs - before
        };
        assert_eq!([(); 3].map(|()| syncs_to_overwrite()), [0, 0, 0]);
        rig.writer("file").sync().unwrap();
        assert_eq!([(); 3].map(|()| syncs_to_overwrite()), [1, 0, 0]);
    });
}

#[test]
fn appenders_that_stay_open_do_not_hold_up_each_others_commits() {
    on(Shape::default(), |rig| {
        let mode = OpenMode { writes: true, appends: true, ..OpenMode::default() };
        let [first, second] = [(); 2].map(|()| rig.open_as("log", mode).unwrap());
        first.write(0, b"one").unwrap();
        second.write(3, b"two").and_then(|()| second.sync()).unwrap();
        first.write(6, b"three").unwrap();
        assert_eq!(rig.crashed().contents("log").unwrap(), b"onetwo");
    });
}
