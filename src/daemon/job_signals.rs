//! Catching the signals that are meant for a job.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::base::error::Result;
use crate::base::process::{start_thread, status_of, unblock_signals};

/// The signals that users and schedulers send to a job, often to all its processes at once.
pub const JOB_SIGNALS: [i32; 6] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];
/// A shell reports death by a signal as this plus its number.
pub const SIGNALLED: i32 = 128;

pub struct JobSignals {
    signals: Signals,
    is_starting: Arc<AtomicBool>,
}

pub fn is_ignored_by(pid: impl std::fmt::Display, signal: i32) -> bool {
    status_of(pid).is_some_and(|status| status.sigign >> (signal - 1) & 1 == 1)
}

impl JobSignals {
    /// Until [`Self::outlive`], a signal ends this process, even if it is a container's pid 1.
    pub fn catch() -> Result<Self> {
        // What `nohup` ignores stays ignored, and the command inherits that.
        let caught: Vec<i32> = JOB_SIGNALS.into_iter().filter(|&signal| !is_ignored_by("self", signal)).collect();
        let is_starting = Arc::new(AtomicBool::new(true));
        for &signal in &caught {
            signal_hook::flag::register_conditional_shutdown(signal, SIGNALLED + signal, is_starting.clone())?;
        }
        // If SIGCHLD is ignored, the kernel discards the statuses of children.
        signal_hook::flag::register(SIGCHLD, Arc::default())?;
        Ok(Self { signals: Signals::new(caught)?, is_starting })
    }

    pub(super) fn outlive(&self) {
        self.is_starting.store(false, SeqCst);
    }

    pub(super) fn forget_caught(&mut self) {
        self.signals.pending().for_each(drop);
    }

    /// Hands each signal to `take`, on a thread of its own.
    pub(super) fn listen(mut self, take: impl FnMut(i32) + Send + 'static) -> Result<()> {
        start_thread(move || {
            unblock_signals();
            self.signals.forever().for_each(take);
        })
    }
}
