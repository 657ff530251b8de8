//! The benchmark and the tuner.

mod client;
mod client_group;
mod file_buffer;
mod io_buffer;
mod job;
mod measurement;
mod pattern;
mod report;
mod runner;
mod scratch;
mod search;
mod server;
mod transfer_buffer;
mod tune;

pub use client::run as run_client;
pub use job::BenchRoute;
pub use measurement::LatencySpread;
pub use report::{Report, Row, bench};
pub use runner::Workload;
pub use search::{Findings, Verdict};
pub use tune::{describe, tune};
