//! What a client did to a file, as the stats and the trace see it.

use std::path::Path;
use std::sync::Arc;

use crate::base::range_lock::LockMode;
use crate::base::ranges::Span;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Read,
    Write,
}

impl Direction {
    pub fn is_write(self) -> bool {
        self == Self::Write
    }

    pub fn name(self) -> &'static str {
        if self.is_write() { "write" } else { "read" }
    }

    pub fn lock_mode(self) -> LockMode {
        if self.is_write() { LockMode::Exclusive } else { LockMode::Shared }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Mount,
    Transfer,
}

pub(super) struct FileAccess {
    pub client: u32,
    pub path: Arc<Path>,
    pub span: Span,
    pub direction: Direction,
    pub origin: Origin,
    /// It did not wait for the drive.
    pub hit: bool,
}
