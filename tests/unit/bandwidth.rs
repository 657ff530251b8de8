//! A benchmark, not a test: how striping scales on simulated drives of fixed bandwidth.

use std::time::Instant;

use super::drive::Behaviour;
use super::test_volume::{Setup, TestVolume};
use crate::base::size::MIB;

const SIZE: u64 = 256 * MIB;

/// Seconds to write, and to read cold.
fn timed(stores: usize) -> [f64; 2] {
    let drive = Behaviour { bytes_per_second: Some(100e6), reorders: true, ..Behaviour::default() };
    let setup = Setup {
        stores,
        stripe_size: MIB,
        block_size: MIB,
        cache_size: SIZE / 8,
        drive: Some(drive),
        ..Setup::default()
    };
    let (fixture, block) = (TestVolume::new(setup), vec![7; MIB as usize]);
    let (file, offsets) = (fixture.writer("file"), (0..SIZE).step_by(MIB as usize));
    let started = Instant::now();
    offsets.clone().for_each(|offset| file.write(offset, &block).unwrap());
    file.sync().unwrap();
    let writing = started.elapsed().as_secs_f64();
    crate::base::task::block_on(file.handle().hint(crate::volume::Hint::Evict, &(0..SIZE))).unwrap();
    let started = Instant::now();
    offsets.for_each(|offset| assert!(file.read(offset, MIB).unwrap() == block));
    [writing, started.elapsed().as_secs_f64()]
}

#[test]
#[ignore = "a benchmark, which tests/benchmarks/run runs"]
fn simulated_striping() {
    let [one, four, four_again, one_again] = [1, 4, 4, 1].map(timed);
    let ratio = |phase: usize| (one[phase] + one_again[phase]) / (four[phase] + four_again[phase]);
    println!("\n{}", serde_json::json!({"write": ratio(0), "read": ratio(1)}));
}
