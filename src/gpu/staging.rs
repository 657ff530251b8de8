//! The bounce route's host memory: slots of a memfd that the worker has page-locked.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use async_lock::{Semaphore, SemaphoreGuardArc};
use parking_lot::Mutex;

use crate::base::error::{Context, Result};
use crate::engine::SharedMemory;

pub const STAGING_SIZE: usize = 8 << 20;
const SLOTS: usize = 4;

pub(super) struct Slots {
    pub memory: Arc<SharedMemory>,
    /// Offsets. A permit guarantees that there is one.
    free: Mutex<Vec<usize>>,
    permits: Arc<Semaphore>,
}

/// One slot, which is returned on drop. It holds whatever the last transfer left there.
pub struct Staging {
    pub memory: Arc<SharedMemory>,
    pub at: usize,
    pub len: usize,
    slots: Arc<Slots>,
    _permit: SemaphoreGuardArc,
}

impl Slots {
    pub fn create() -> Result<(Arc<Self>, OwnedFd)> {
        let (memory, file) = SharedMemory::create(SLOTS * STAGING_SIZE).context(|| "cannot make GPU staging memory")?;
        let free = Mutex::new((0..SLOTS).rev().map(|index| index * STAGING_SIZE).collect());
        let slots = Self { memory: Arc::new(memory), free, permits: Arc::new(Semaphore::new(SLOTS)) };
        Ok((Arc::new(slots), file))
    }

    pub async fn take(self: &Arc<Self>) -> Staging {
        let _permit = self.permits.acquire_arc().await;
        let at = self.free.lock().pop().expect("there is a slot for each permit");
        Staging { memory: self.memory.clone(), at, len: STAGING_SIZE, slots: self.clone(), _permit }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.slots.free.lock().push(self.at);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn lends_each_slot_to_one_holder_at_a_time() {
        let (slots, _) = Slots::create().unwrap();
        let mut held: Vec<_> = std::iter::from_fn(|| slots.take().now_or_never()).take(SLOTS + 1).collect();
        assert_eq!(held.iter().map(|slot| slot.at / STAGING_SIZE).collect::<Vec<_>>(), [0, 1, 2, 3]);
        held.remove(2);
        assert_eq!(slots.take().now_or_never().unwrap().at, 2 * STAGING_SIZE);
    }
}
