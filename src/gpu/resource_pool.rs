//! A fixed set of things, each of which has one user at a time.

use std::ops::Deref;
use std::sync::Arc;

use async_lock::{Semaphore, SemaphoreGuardArc};
use parking_lot::Mutex;

pub struct ResourcePool<T> {
    /// Holding a permit guarantees that an item is free.
    free: Arc<Mutex<Vec<T>>>,
    permits: Arc<Semaphore>,
}

/// Goes back on drop.
pub struct Borrowed<T> {
    item: Option<T>,
    free: Arc<Mutex<Vec<T>>>,
    _permit: SemaphoreGuardArc,
}

impl<T> ResourcePool<T> {
    pub fn new(items: Vec<T>) -> Self {
        Self { permits: Arc::new(Semaphore::new(items.len())), free: Arc::new(Mutex::new(items)) }
    }

    pub async fn take(&self) -> Borrowed<T> {
        self.lend(self.permits.acquire_arc().await)
    }

    pub fn take_blocking(&self) -> Borrowed<T> {
        self.lend(self.permits.acquire_arc_blocking())
    }

    pub fn try_take(&self) -> Option<Borrowed<T>> {
        self.permits.try_acquire_arc().map(|permit| self.lend(permit))
    }

    fn lend(&self, _permit: SemaphoreGuardArc) -> Borrowed<T> {
        Borrowed { item: self.free.lock().pop(), free: self.free.clone(), _permit }
    }
}

impl<T> Deref for Borrowed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.item.as_ref().expect("there is an item for each permit")
    }
}

impl<T> Drop for Borrowed<T> {
    fn drop(&mut self) {
        self.free.lock().extend(self.item.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lends_each_item_to_one_holder_at_a_time() {
        let pool = ResourcePool::new(vec![3, 2, 1, 0]);
        let mut held: Vec<_> = std::iter::from_fn(|| pool.try_take()).take(5).collect();
        assert_eq!(held.iter().map(|item| **item).collect::<Vec<_>>(), [0, 1, 2, 3]);
        held.remove(2);
        assert_eq!(*pool.take_blocking(), 2);
    }
}
