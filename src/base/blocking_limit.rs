//! Keeps some of a fixed set of threads free, however long the others are blocked.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// When no turn has begun or ended for this long, the threads that hold turns count as stuck.
const PATIENCE: Duration = Duration::from_millis(50);

pub struct BlockingLimit {
    /// The number of free turns, and when that number last changed.
    state: Mutex<(usize, Instant)>,
    freed: Condvar,
}

/// The right to block this thread.
pub struct Turn<'a>(&'a BlockingLimit);

impl BlockingLimit {
    pub fn new(turns: usize) -> Self {
        Self { state: Mutex::new((turns, Instant::now())), freed: Condvar::new() }
    }

    /// Waits for a turn. `None` if the threads that hold them are stuck; the work must then go to another thread.
    pub fn turn(&self) -> Option<Turn<'_>> {
        let mut state = self.state.lock();
        while state.0 == 0 {
            let deadline = Some(state.1 + PATIENCE).filter(|&deadline| deadline > Instant::now())?;
            self.freed.wait_until(&mut state, deadline);
        }
        *state = (state.0 - 1, Instant::now());
        Some(Turn(self))
    }

    /// Like `turn`, for work that can do without one. It leaves the last turn to work that cannot.
    pub fn spare_turn(&self) -> Option<Turn<'_>> {
        let mut state = self.state.lock();
        (state.0 > 1).then(|| {
            *state = (state.0 - 1, Instant::now());
            Turn(self)
        })
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        *state = (state.0 + 1, Instant::now());
        self.0.freed.notify_one();
    }
}
