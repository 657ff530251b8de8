//! The bounce route's host memory: slots of a memfd that the worker has page-locked.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use async_lock::{Semaphore, SemaphoreGuardArc};

use crate::base::error::{Context, Result};
use crate::engine::SharedMemory;

pub const STAGING_SIZE: usize = 8 << 20;
const SLOTS: usize = 4;

pub(super) struct Slots {
    pub memory: Arc<SharedMemory>,
    /// One bit a slot. A permit guarantees that one is clear.
    taken: AtomicU32,
    permits: Arc<Semaphore>,
}

/// One slot, which is returned on drop. It holds whatever the last transfer left there.
pub struct Staging {
    pub memory: Arc<SharedMemory>,
    pub at: usize,
    pub len: usize,
    slots: Arc<Slots>,
    index: u32,
    _permit: SemaphoreGuardArc,
}

impl Slots {
    pub fn create() -> Result<(Arc<Self>, OwnedFd)> {
        let (memory, file) = SharedMemory::create(SLOTS * STAGING_SIZE).context(|| "cannot make GPU staging memory")?;
        let slots = Self { memory: Arc::new(memory), taken: 0.into(), permits: Arc::new(Semaphore::new(SLOTS)) };
        Ok((Arc::new(slots), file))
    }

    pub async fn take(self: &Arc<Self>) -> Staging {
        let _permit = self.permits.acquire_arc().await;
        let take_lowest = |taken: u32| Some(taken | 1 << taken.trailing_ones());
        let (Ok(before) | Err(before)) = self.taken.fetch_update(Ordering::SeqCst, Ordering::SeqCst, take_lowest);
        let index = before.trailing_ones();
        let at = index as usize * STAGING_SIZE;
        Staging { memory: self.memory.clone(), at, len: STAGING_SIZE, slots: self.clone(), index, _permit }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.slots.taken.fetch_and(!(1 << self.index), Ordering::SeqCst);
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
