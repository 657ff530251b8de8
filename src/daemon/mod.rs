//! The daemon's life: serving, stopping with everything written, and the job that it may serve.

mod background;
mod job_command;
mod job_mount;
pub mod log;
mod metrics_server;
mod options;
mod scratch;
mod serve;

pub use background::{detach, is_detached};
pub use job_command::{Supervisor, become_command};
pub use job_mount::{Departure, JobMount, JobMountRequest};
pub use options::{DaemonOptions, JobOptions};
pub use serve::{outlive_job_signals, serve};
