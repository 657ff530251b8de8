//! The benchmark and the tuner.

mod client;
mod crew;
mod file_lane;
mod job;
mod lane;
mod measurement;
mod pattern;
mod report;
mod rig;
mod scratch;
mod search;
mod server;
mod transfer_lane;
mod tune;

pub use client::run as run_client;
pub use job::Route;
pub use measurement::Spread;
pub use report::{Report, Row, bench};
pub use rig::Workload;
pub use search::{Findings, Verdict};
pub use tune::{describe, tune};
