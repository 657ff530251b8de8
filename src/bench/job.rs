//! What the bench and its client processes tell each other, as JSON lines.

use serde::{Deserialize, Serialize};

use super::measurement::Latencies;
use crate::engine::EngineOptions;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum BenchRoute {
    /// The I/O engine on plain files, with no daemon
    Engine,
    /// Asynchronous O_DIRECT calls on a mount
    Mount,
    /// Transfers to and from registered host memory
    ZeroCopy,
    /// Transfers to and from GPU memory
    Gpu,
}

impl BenchRoute {
    pub fn name(self) -> &'static str {
        match self {
            Self::Engine => "engine",
            Self::Mount => "mount",
            Self::ZeroCopy => "zero-copy",
            Self::Gpu => "gpu",
        }
    }
}

/// One process's part in a phase. Paths are escaped, since JSON cannot hold every name.
#[derive(Serialize, Deserialize)]
pub struct ClientJob {
    pub route: BenchRoute,
    pub is_write: bool,
    /// One file, or for the bare engine one on each drive.
    pub files: Vec<String>,
    pub mountpoint: Option<String>,
    pub gpu: Option<usize>,
    pub size: u64,
    pub seed: u64,
    pub engine: EngineOptions,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Set up, and waiting for the line that starts all clients at once.
    Ready,
    /// Bytes since the last such message.
    Moved(u64),
    /// The timed part is over; only tearing down is left.
    Finished,
    Done(ClientOutcome),
    Failed(String),
}

#[derive(Default, Serialize, Deserialize)]
pub struct ClientOutcome {
    pub cpu_seconds: f64,
    pub checked_bytes: u64,
    /// Of the client's own engine, if it has one.
    pub latencies: Latencies,
    pub notices: Vec<String>,
}
