//! GPU memory as a client of the daemon holds it, for `spillfs bench`.

use super::cuda::{self, CudaContext, DeviceMemory, Stream};
use crate::base::error::Result;
use crate::engine::SharedMemory;
use crate::gpu::route::CopyDirection;

/// An allocation that a daemon can import. Use it on the thread that made it.
pub struct ExportedAllocation {
    /// The device's UUID, as `nvidia-smi -L` prints it.
    pub device: String,
    pub handle: [u8; 64],
    memory: DeviceMemory,
    stream: Stream,
    /// Never unmapped, since a copy that failed may still be queued.
    staging: &'static SharedMemory,
}

impl ExportedAllocation {
    pub fn allocate(ordinal: usize, len: usize) -> Result<Self> {
        let device = cuda::device_at(ordinal)?;
        let context = CudaContext::open(device)?;
        let memory = context.allocate(len as u64)?;
        Ok(Self {
            device: device.to_string(),
            handle: context.export(&memory)?,
            memory,
            stream: context.stream()?,
            staging: Box::leak(Box::new(SharedMemory::create(len)?.0)),
        })
    }

    pub fn copy_in(&self, from: &[u8]) -> Result<()> {
        self.staging.copy_in(0, from);
        self.copy(CopyDirection::ToGpu, from.len())
    }

    pub fn copy_out(&self, to: &mut [u8]) -> Result<()> {
        self.copy(CopyDirection::FromGpu, to.len()).map(|()| self.staging.copy_out(0, to))
    }

    fn copy(&self, direction: CopyDirection, len: usize) -> Result<()> {
        self.stream.copy_with_host(direction, (self.staging, 0), (&self.memory, 0), len as u64)?;
        self.stream.synchronize()
    }
}
