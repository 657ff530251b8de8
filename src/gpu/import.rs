//! A client's GPU allocation, open in a worker.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::de::DeserializeOwned;

use super::protocol::{Capabilities, FileExtent, MAX_FILES, Request};
use super::route::{CopyDirection, GpuRoute};
use super::staging::{Slots, Staging};
use super::supervisor::Supervisor;
use crate::base::error::{Error, Result};

/// A started worker and what goes with it.
pub(super) struct Device {
    pub worker: Supervisor,
    pub slots: Arc<Slots>,
    pub capabilities: Capabilities,
}

pub struct Extent {
    pub file: Arc<OwnedFd>,
    pub file_offset: u64,
    pub gpu_offset: u64,
    pub len: u64,
}

pub struct Import {
    device: Arc<Device>,
    id: u64,
    size: u64,
}

impl Import {
    pub(super) async fn open(device: Arc<Device>, handle: [u8; 64]) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let size = device.worker.call(Request::Import { import: id, handle: handle.into() }, Vec::new()).await?;
        Ok(Self { device, id, size })
    }

    /// The size of the whole allocation, which may hold many tensors.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn uses_cufile(&self) -> bool {
        self.device.capabilities.route != GpuRoute::Bounce
    }

    /// Moves every extent with cuFile. `None` means that it moved nothing and the bounce route should.
    pub async fn transfer_file(&self, direction: CopyDirection, extents: Vec<Extent>) -> Result<Option<GpuRoute>> {
        if !self.uses_cufile() {
            return Ok(None);
        }
        let mut files: Vec<Arc<OwnedFd>> = Vec::new();
        let mut spans = Vec::with_capacity(extents.len());
        for Extent { file, file_offset, gpu_offset, len } in extents {
            self.check_range(gpu_offset, len)?;
            if file_offset.saturating_add(len) > i64::MAX as u64 {
                return Err(Error::invalid("the file offset is too large"));
            }
            let file = files.iter().position(|known| known.as_raw_fd() == file.as_raw_fd()).unwrap_or_else(|| {
                files.push(file);
                files.len() - 1
            });
            spans.push(FileExtent { file, file_offset, gpu_offset, len });
        }
        if files.len() > MAX_FILES {
            return Err(Error::invalid(format!("a GPU transfer may span at most {MAX_FILES} backing files")));
        }
        self.call(Request::Transfer { import: self.id, direction, extents: spans }, files).await
    }

    /// Waits for a free slot. All the device's imports share them, so never wait for one while idly holding another.
    pub async fn staging(&self) -> Result<Staging> {
        let staging = self.device.slots.take().await;
        self.device.worker.death().map_or(Ok(staging), |death| Err(register_again(&death)))
    }

    /// Copies between bytes `skip..skip + len` of the slot and the GPU, and waits until they have landed.
    pub async fn copy(
        &self,
        direction: CopyDirection,
        staging: &Staging,
        skip: usize,
        gpu_offset: u64,
        len: usize,
    ) -> Result<()> {
        self.check_range(gpu_offset, len as u64)?;
        if !Arc::ptr_eq(&staging.memory, &self.device.slots.memory) || skip.saturating_add(len) > staging.len {
            return Err(Error::invalid("the copy lies outside this worker's staging slot"));
        }
        let staging_offset = staging.at + skip;
        self.call(Request::Copy { import: self.id, direction, staging_offset, gpu_offset, len }, Vec::new()).await
    }

    /// Closes it now, where dropping only queues that: its owner must not free it any sooner.
    pub async fn close(&self) {
        _ = self.call::<()>(Request::Close { import: self.id }, Vec::new()).await;
    }

    fn check_range(&self, offset: u64, len: u64) -> Result<()> {
        if offset.saturating_add(len) > self.size {
            let size = self.size;
            return Err(Error::invalid(format!("{len} bytes at {offset} lie outside a GPU allocation of {size}")));
        }
        Ok(())
    }

    async fn call<T: DeserializeOwned>(&self, request: Request, files: Vec<Arc<OwnedFd>>) -> Result<T> {
        let worker = &self.device.worker;
        let outcome = worker.call(request, files).await;
        outcome.map_err(|error| worker.death().map_or(error, |death| register_again(&death)))
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        drop(self.device.worker.queue(Request::Close { import: self.id }, Vec::new()));
    }
}

fn register_again(death: &Error) -> Error {
    Error::new(death.errno, format!("{death}; register the GPU memory again"))
}
