//! The aligned, pinned pool. A buddy allocator lets small files take small buffers.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::MEMLOCK_FIX;
use super::mapping::Mapping;
use crate::base::error::{Context, Result};
use crate::base::global_lock::{GlobalLock, Subject};
use crate::base::notices::Notices;
use crate::base::size::format_size;

/// The smallest buffer, and the unit of caching and checksums.
pub const PAGE: u64 = 4096;

pub struct Pool {
    pub(super) mapping: Mapping,
    pub block_size: u64,
    pub locked: bool,
    /// Offsets of the free buffers of `PAGE << index` bytes.
    free: GlobalLock<Vec<BTreeSet<usize>>>,
}

impl Pool {
    /// `block_size` is a power of two, and at least a page.
    pub fn new(size: u64, block_size: u64, notices: &Notices) -> Result<Arc<Self>> {
        let len = (size - size % block_size) as usize;
        let mut mapping =
            Mapping::private(len).context(|| format!("cannot allocate a cache of {}", format_size(size)))?;
        mapping.interleave();
        let locked = mapping.lock().inspect_err(|error| {
            notices
                .add(format!("the cache cannot be locked in memory ({error}) and may be swapped out; {MEMLOCK_FIX}"));
        });
        let mut free = vec![BTreeSet::new(); class_of(block_size as usize)];
        free.push((0..len).step_by(block_size as usize).collect());
        Ok(Arc::new(Self { mapping, block_size, locked: locked.is_ok(), free: GlobalLock::new(Subject::Pool, free) }))
    }

    pub fn size(&self) -> u64 {
        self.mapping.len() as u64
    }

    pub fn blocks(&self) -> u64 {
        self.size() / self.block_size
    }

    /// A buffer of at least `len` bytes, holding whatever its last user left.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Option<Buffer> {
        let wanted = class_of(len);
        let mut free = self.free.lock();
        let (found, offset) = (wanted..free.len()).find_map(|class| Some((class, free[class].pop_first()?)))?;
        for class in wanted..found {
            free[class].insert(offset + size_of_class(class));
        }
        Some(Buffer { pool: self.clone(), offset, len: size_of_class(wanted) })
    }

    fn release(&self, mut offset: usize, len: usize) {
        let mut free = self.free.lock();
        let mut class = class_of(len);
        while class + 1 < free.len() && free[class].remove(&(offset ^ size_of_class(class))) {
            offset &= !size_of_class(class);
            class += 1;
        }
        free[class].insert(offset);
    }
}

fn class_of(len: usize) -> usize {
    len.div_ceil(PAGE as usize).next_power_of_two().ilog2() as usize
}

fn size_of_class(class: usize) -> usize {
    (PAGE as usize) << class
}

/// Part of the pool, returned on drop.
pub struct Buffer {
    pool: Arc<Pool>,
    offset: usize,
    len: usize,
}

impl Buffer {
    /// Which of the pool's block-sized slots the buffer lies in.
    pub fn slot(&self) -> usize {
        self.offset / self.pool.block_size as usize
    }

    pub(super) fn pool_offset(&self) -> usize {
        self.offset
    }

    pub(super) fn pointer(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at + len <= self.len, "access outside a buffer");
        self.pool.mapping.pointer(self.offset + at, len)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the allocator gives this range to one buffer at a time, and mapped bytes are initialised.
        unsafe { std::slice::from_raw_parts(self.pointer(0, self.len), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes every other borrow.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(0, self.len), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.release(self.offset, self.len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_buffers_share_a_block_and_merge_back() {
        let pool = Pool::new(128 << 10, 64 << 10, &Notices::default()).unwrap();
        let mut small: Vec<Buffer> = std::iter::from_fn(|| pool.allocate(100)).collect();
        assert_eq!(small.len(), 32);
        small.iter_mut().enumerate().for_each(|(index, buffer)| buffer.fill(index as u8));
        assert!(small.iter().enumerate().all(|(index, buffer)| buffer.iter().all(|&byte| byte == index as u8)));
        fastrand::Rng::with_seed(1).shuffle(&mut small);
        drop(small);
        let whole: Vec<Buffer> = std::iter::from_fn(|| pool.allocate(64 << 10)).collect();
        assert_eq!(whole.len(), 2);
    }
}
