//! What the predictor is told of an access, and what it answers.

use std::path::Path;
use std::time::Duration;

use super::Forecast;
use crate::base::ranges::Span;

#[derive(Clone, Copy)]
pub struct PredictorLimits {
    pub block_size: u64,
    pub cache_size: u64,
    /// What is fetched ahead of a client of the mount, whether or not it pauses.
    pub least_window: u64,
    pub learns: bool,
}

pub struct Access<'a> {
    pub client: u32,
    pub path: &'a Path,
    pub path_hash: u64,
    pub file_size: u64,
    pub span: Span,
    pub is_write: bool,
    /// The client can bypass the cache, so a prefetch costs it a copy, and pays only if it is done while the client
    /// pauses.
    pub is_transfer: bool,
    /// The access is a write that goes straight to the drive.
    pub bypasses_cache: bool,
    pub time: Duration,
    pub drive_bytes_per_second: u64,
}

#[derive(Default)]
pub struct Prediction {
    /// When the access began.
    pub tick: u64,
    /// Runs of the file's blocks, each with the forecast for its first block. Each further block is used one block's
    /// worth of ticks later.
    pub runs: Vec<(Span, Forecast)>,
    /// If the access was foreseen: the offset at which the run that it belongs to will end.
    pub expected_end: Option<u64>,
}
