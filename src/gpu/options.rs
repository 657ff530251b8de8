//! The mount flags that concern GPUs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::size::parse_size;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RouteChoice {
    /// cuFile into staging buffers on the GPU if it is usable, otherwise bounce
    Auto,
    /// Through page-locked host memory, without cuFile
    Bounce,
    /// cuFile straight into the client's memory
    CufileDirect,
}

/// What cuFile may take for granted of a stream-ordered call. Each is true of every call. The values are cufile.h's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum StreamFlag {
    FixedBufferOffset = 1,
    FixedFileOffset = 2,
    FixedSize = 4,
    PageAligned = 8,
}

#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
pub struct GpuOptions {
    /// How the daemon moves data to and from a GPU
    #[arg(long, value_enum, value_name = "ROUTE", ignore_case = true, default_value_t = Self::default().gpu_route)]
    pub gpu_route: RouteChoice,

    /// Kill a GPU worker that takes longer than this over one request
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, default_value_t = Self::default().gpu_timeout)]
    pub gpu_timeout: f64,

    /// Use cuFile's stream-ordered calls instead of its synchronous ones
    #[arg(long)]
    pub cufile_stream: bool,

    /// What cuFile may assume of stream-ordered calls; implies --cufile-stream
    #[arg(long, value_enum, value_name = "FLAGS", value_delimiter = ',', ignore_case = true)]
    pub cufile_stream_flags: Vec<StreamFlag>,

    /// Make cuFile poll for completions
    #[arg(long)]
    pub cufile_poll: bool,

    /// The largest request that cuFile polls for; implies --cufile-poll [default: 4M, which is all]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub cufile_poll_threshold: Option<u64>,

    /// The largest request that cuFile sends to its kernel driver
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub cufile_direct_io_size: Option<u64>,

    /// The most GPU memory that cuFile keeps for its own buffers
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub cufile_cache_size: Option<u64>,

    /// The most GPU memory that cuFile pins
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub cufile_pinned_size: Option<u64>,
}

impl Default for GpuOptions {
    fn default() -> Self {
        Self {
            gpu_route: RouteChoice::Auto,
            gpu_timeout: 60.0,
            cufile_stream: false,
            cufile_stream_flags: Vec::new(),
            cufile_poll: false,
            cufile_poll_threshold: None,
            cufile_direct_io_size: None,
            cufile_cache_size: None,
            cufile_pinned_size: None,
        }
    }
}

impl GpuOptions {
    /// The flags to register streams with, if stream-ordered calls are wanted.
    pub(super) fn stream_flags(&self) -> Option<u32> {
        let flags = self.cufile_stream_flags.iter().fold(0, |all, flag| all | *flag as u32);
        (self.cufile_stream || flags != 0).then_some(flags)
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::try_from_secs_f64(self.gpu_timeout).unwrap_or(Duration::MAX)
    }
}

fn parse_seconds(text: &str) -> Result<f64, String> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.ok_or_else(|| format!("{text:?} is not a number of seconds from 0.001 to 86400"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_positive_and_finite() {
        assert_eq!(["60", "0.25"].map(parse_seconds), [Ok(60.0), Ok(0.25)]);
        for text in ["", "0", "-1", "nan", "inf", "1e30", "5s"] {
            assert!(parse_seconds(text).is_err(), "{text}");
        }
    }
}
