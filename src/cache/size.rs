//! What `--cache` asks for, and the shape of the pool that serves it.

use std::str::FromStr;

use rustix::process::{Resource, getrlimit};

use crate::base::error::{Error, Result};
use crate::base::memory::{has_strict_overcommit, machine_memory, memory_limit, polled_limit};
use crate::base::notices::Notices;
use crate::base::ranges::round_down;
use crate::base::size::{GIB, MIB, format_size, parse_size};
use crate::base::task;
use crate::engine::{HUGE_PAGE, PoolShape};

pub const FEWEST_BLOCKS: u64 = 4;
/// Enough for a drive's whole queue of blocks.
pub const CORE: u64 = 32 * MIB;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheSize {
    /// Follows the memory that nobody else uses.
    Auto,
    Fixed(u64),
}

impl FromStr for CacheSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().eq_ignore_ascii_case("auto") {
            true => Ok(Self::Auto),
            false => parse_size(text).map(Self::Fixed).map_err(|why| format!("{why}; \"auto\" is also allowed")),
        }
    }
}

impl CacheSize {
    pub fn shape(self, block_size: u64, notices: &Notices) -> Result<PoolShape> {
        let frame_size = block_size.max(HUGE_PAGE as u64);
        let core = CORE.max(FEWEST_BLOCKS * block_size);
        let ceiling = match self {
            Self::Fixed(size) => size,
            Self::Auto => most_address_space(notices).max(core),
        };
        let ceiling = round_down(ceiling, block_size);
        // For the threads' stacks and request buffers, and the heap.
        let needed = ceiling + 384 * MIB + 20 * MIB * task::cores().min(32) as u64;
        if let Some(limit) = getrlimit(Resource::As).current.filter(|&limit| limit < needed) {
            let [limit, needed] = [limit, needed].map(format_size);
            return Err(Error::invalid(format!(
                "`ulimit -v` allows {limit}, and with its cache the daemon needs {needed}"
            )));
        }
        Ok(PoolShape { block_size, core: core.min(ceiling), frame_size, ceiling, offers_frames: self == Self::Auto })
    }
}

/// Address space usually costs nothing, and a control group's limit may yet be raised.
fn most_address_space(notices: &Notices) -> u64 {
    let share_of_the_limit = getrlimit(Resource::As).current.map_or(u64::MAX, |limit| limit / 4);
    let (limit, reason) = match polled_limit() {
        Some(limit) => (limit, "a scheduler that sets `ulimit -m` counts the cache as the job's own memory"),
        None if has_strict_overcommit() => {
            (memory_limit(), "with vm.overcommit_memory=2 no job can have what the cache has reserved")
        }
        None => return share_of_the_limit.min(machine_memory()),
    };
    let size = GIB.min(limit / 8).min(share_of_the_limit).max(CORE);
    notices.add(format!("{reason}, so it stays within {}; give --cache a size", format_size(size)));
    size
}
