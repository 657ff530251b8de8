//! The bounce route's host memory: slots of a memfd that the worker has page-locked.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::resource_pool::ResourcePool;
use crate::base::error::{Context, Result};
use crate::engine::SharedMemory;

pub const STAGING_SIZE: usize = 8 << 20;
pub const SLOTS: usize = 4;

pub struct Staging {
    pub memory: Arc<SharedMemory>,
    /// The slots' offsets. A slot holds whatever the last transfer left there.
    pub slots: ResourcePool<usize>,
}

impl Staging {
    pub fn create() -> Result<(Self, OwnedFd)> {
        let (memory, file) = SharedMemory::create(SLOTS * STAGING_SIZE).context(|| "cannot make GPU staging memory")?;
        let slots = ResourcePool::new((0..SLOTS).map(|index| index * STAGING_SIZE).collect());
        Ok((Self { memory: Arc::new(memory), slots }, file))
    }
}
