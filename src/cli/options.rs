//! Options that several subcommands share.

use std::time::Duration;

use clap::builder::RangedU64ValueParser;

use crate::base::size::{KIB, MIB, parse_size};
use crate::engine::{EngineOptions, PAGE};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Engine")]
pub struct EngineArguments {
    /// Size of a cache block and of one transfer: a power of two from 4K to 64M
    #[arg(long, value_name = "SIZE", default_value = "1M", value_parser = parse_block_size)]
    pub block_size: u64,

    /// Blocks in flight on each thread's ring
    #[arg(long, value_name = "N", default_value_t = EngineOptions::default().queue_depth, value_parser = up_to(4096))]
    pub queue_depth: usize,

    /// Number of rings, each with its own thread [default: a quarter of the cores, from 2 to 32]
    #[arg(long, value_name = "N", value_parser = up_to(64))]
    pub io_threads: Option<usize>,

    /// Submit each block with its own system call, instead of in batches
    #[arg(long)]
    pub single_submit: bool,

    /// Wait for a whole batch before submitting more, instead of refilling as blocks complete
    #[arg(long)]
    pub sequential: bool,

    /// Compare each transfer with an ordinary read of the same range (slow)
    #[arg(long)]
    pub validate: bool,
}

pub fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

fn parse_block_size(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    let fits = size.is_power_of_two() && (4 * KIB..=64 * MIB).contains(&size);
    fits.then_some(size).ok_or_else(|| "a block size is a power of two from 4K to 64M".into())
}

impl From<&EngineArguments> for EngineOptions {
    fn from(given: &EngineArguments) -> Self {
        Self {
            block_size: given.block_size,
            queue_depth: given.queue_depth,
            io_threads: given.io_threads.unwrap_or(Self::default().io_threads),
            single_submit: given.single_submit,
            sequential: given.sequential,
            validate: given.validate,
        }
    }
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let lower = text.trim().to_ascii_lowercase();
    let units = [("ms", 1e-3), ("s", 1.0), ("min", 60.0), ("m", 60.0), ("h", 3600.0), ("", 1.0)];
    let seconds =
        units.iter().find_map(|(unit, scale)| Some(lower.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale));
    let seconds = seconds.filter(|seconds| (0.01..=86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| format!("{text:?} is not a time from 10ms to 24h; try 2 or 0.5s"))
}

pub fn parse_file_size(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        0 => Err("there must be something to write".into()),
        size => Ok(size.next_multiple_of(PAGE)),
    }
}
