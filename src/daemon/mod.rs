//! The daemon's life: serving, stopping with everything written, and the job that it may serve.

mod background;
mod job_command;
mod job_mount;
mod job_signals;
pub mod log;
mod metrics_server;
mod options;
mod scratch;
mod serve;
mod supervisor;

pub use background::{detach, is_detached};
pub use job_command::{become_command, run_command};
pub use job_mount::{Departure, JobMount, JobMountRequest, lock_parent};
pub use job_signals::JobSignals;
pub use options::{DaemonOptions, JobOptions};
pub use serve::{outlive_job_signals, serve};
pub use supervisor::supervise;
