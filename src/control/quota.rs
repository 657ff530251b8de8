//! A limit on something that clients can use up.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::error::{Errno, Error, Result};

pub struct Quota {
    pub limit: u64,
    used: AtomicU64,
    /// Completes "at most N ...".
    what: &'static str,
    errno: Errno,
}

/// Given back on drop.
pub struct Share(Arc<Quota>, u64);

impl Quota {
    pub fn new(limit: u64, what: &'static str, errno: Errno) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicU64::new(0), what, errno })
    }

    pub fn take(self: &Arc<Self>, amount: u64) -> Result<Share> {
        match self.used.fetch_update(Relaxed, Relaxed, |used| used.checked_add(amount).filter(|&sum| sum <= self.limit))
        {
            Ok(_) => Ok(Share(self.clone(), amount)),
            Err(_) => Err(Error::new(self.errno, format!("at most {} {}", self.limit, self.what))),
        }
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Relaxed);
    }
}
