//! A mutex that every client passes through. In tests it times how long it is held.

#[cfg(test)]
#[path = "../../tests/unit/lock_meter.rs"]
pub mod meter;

use std::ops::{Deref, DerefMut};

use parking_lot::{Mutex, MutexGuard};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// One shard of the cache.
    Cache,
    Pool,
    Learner,
    Nodes,
    Descriptors,
    /// One drive's queue.
    Queue,
}

pub struct GlobalLock<T> {
    mutex: Mutex<T>,
    #[cfg(test)]
    meter: std::sync::Arc<meter::Meter>,
}

pub struct Guard<'a, T> {
    /// Declared first, so that the timing ends before the lock is released.
    #[cfg(test)]
    _timing: meter::Timing<'a>,
    guard: MutexGuard<'a, T>,
}

impl<T> GlobalLock<T> {
    pub fn new(_subject: Subject, value: T) -> Self {
        Self {
            mutex: Mutex::new(value),
            #[cfg(test)]
            meter: meter::Meter::new(_subject),
        }
    }

    pub fn lock(&self) -> Guard<'_, T> {
        let guard = self.mutex.lock();
        Guard {
            #[cfg(test)]
            _timing: self.meter.start(),
            guard,
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
