//! Whether the volume takes changes.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use crate::base::error::{Errno, Error, Result};

pub(super) struct Lifecycle {
    pub started: Instant,
    pub is_read_only: bool,
    is_closing: AtomicBool,
}

impl Lifecycle {
    pub fn new(is_read_only: bool) -> Self {
        Self { started: Instant::now(), is_read_only, is_closing: AtomicBool::new(false) }
    }

    pub fn begin_closing(&self) {
        self.is_closing.store(true, SeqCst);
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing.load(SeqCst)
    }

    pub fn check_writable(&self) -> Result<()> {
        match (self.is_read_only, self.is_closing()) {
            (true, _) => Err(Error::new(Errno::ROFS, "the volume is mounted read-only")),
            (_, true) => Err(Error::new(Errno::NOTCONN, "the volume is being unmounted")),
            _ => Ok(()),
        }
    }
}
