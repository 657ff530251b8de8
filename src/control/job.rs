//! The tasks that share the mount of a `spillfs run`, which ends when the last of them leaves.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::error::{Errno, Error, Result};

/// What a task compares with its own before it takes the mount for its job's.
#[derive(Clone, Debug, PartialEq)]
pub struct JobIdentity {
    /// The scheduler's job id, or "none".
    pub id: String,
    /// A digest of the mount flags.
    pub flags: String,
}

pub struct Job {
    pub identity: JobIdentity,
    tasks: Mutex<u64>,
    on_end: Box<dyn Fn() + Send + Sync>,
}

/// Leaves on drop.
pub struct Membership(Option<Arc<Job>>);

impl Job {
    /// Also gives a first membership, which keeps the job alive until the task that started the daemon has joined.
    pub fn start(identity: JobIdentity, on_end: impl Fn() + Send + Sync + 'static) -> (Arc<Self>, Membership) {
        let job = Arc::new(Self { identity, tasks: Mutex::new(1), on_end: Box::new(on_end) });
        (job.clone(), Membership(Some(job)))
    }

    pub(super) fn join(self: &Arc<Self>) -> Result<Membership> {
        let mut tasks = self.tasks.lock();
        if *tasks == 0 {
            return Err(Error::new(Errno::SHUTDOWN, "its job has ended"));
        }
        *tasks += 1;
        Ok(Membership(Some(self.clone())))
    }

    pub(super) fn tasks(&self) -> u64 {
        *self.tasks.lock()
    }
}

impl Membership {
    /// Gives how many tasks remain.
    pub(super) fn leave(&mut self) -> Option<u64> {
        let job = self.0.take()?;
        let mut tasks = job.tasks.lock();
        *tasks -= 1;
        if *tasks == 0 {
            (job.on_end)();
        }
        Some(*tasks)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave();
    }
}
