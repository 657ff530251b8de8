//! A benchmark, not a test: how long each global lock is held for a gigabyte that moves.

use std::sync::Arc;

use super::test_volume::{Setup, TestVolume};
use crate::base::global_lock::meter;
use crate::base::size::MIB;
use crate::base::task::block_on;
use crate::engine::SharedMemory;
use crate::volume::{AccessMode, Chunking, Direction, OpenMode};

const FILE: u64 = 16 * MIB;
const CACHED_FILES: u64 = 16;
const PASSES: u64 = 4;

#[test]
#[ignore = "a benchmark, which tests/benchmarks/run runs"]
fn time_under_global_locks() {
    meter::switch_on();
    let setup = Setup {
        stores: 8,
        stripe_size: MIB,
        block_size: MIB,
        cache_size: CACHED_FILES * FILE,
        drive: None,
        ..Setup::default()
    };
    let (fixture, block) = (TestVolume::new(setup), vec![7; MIB as usize]);
    let memory = Arc::new(SharedMemory::create(FILE as usize).unwrap().0);
    let open = |name: &str, writes| {
        fixture
            .open_as(
                name,
                OpenMode { access: if writes { AccessMode::Write } else { AccessMode::None }, ..OpenMode::default() },
            )
            .unwrap()
    };
    let offsets = || (0..FILE).step_by(MIB as usize);
    let write = |name: &str| {
        let file = open(name, true);
        offsets().for_each(|offset| file.write(offset, &block).unwrap());
        file.close().unwrap();
    };
    let read = |name: &str| {
        let file = open(name, false);
        offsets().for_each(|offset| _ = file.read(offset, MIB).unwrap());
    };
    let transfer = |name: &str| {
        let file = open(name, false);
        let lease = block_on(file.handle().lease(0, FILE, Direction::Read, Arc::default())).unwrap();
        let moved = block_on(lease.move_host(&memory, 0, &lease.span, Chunking::default()));
        block_on(lease.finish(moved)).unwrap();
    };
    let works = [
        ("writes", 8 * CACHED_FILES, &write as &dyn Fn(&str)),
        ("reads that miss", 8 * CACHED_FILES, &read),
        ("transfers that miss", 8 * CACHED_FILES, &transfer),
        ("reads that hit", CACHED_FILES / 2, &read),
    ];
    let mut results = serde_json::Map::new();
    for (name, files, work) in works {
        let pass = || (0..files).for_each(|file| work(&file.to_string()));
        pass();
        meter::take_seconds();
        (0..PASSES).for_each(|_| pass());
        let gigabytes = (PASSES * files * FILE) as f64 / 1e9;
        let held = meter::take_seconds()
            .into_iter()
            .map(|(lock, seconds)| (format!("{lock:?}"), (seconds * 1e3 / gigabytes).into()));
        results.insert(name.into(), held.collect::<serde_json::Map<_, _>>().into());
    }
    println!("\n{}", serde_json::Value::from(results));
}
