//! A GPU allocation, open in a worker.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use async_lock::SemaphoreGuard;
use serde::de::DeserializeOwned;

use super::device::Device;
use super::protocol::{FileExtent, MAX_FILES, MemorySource, Request};
use super::resource_pool::Borrowed;
use super::route::{CopyDirection, GpuRoute};
use crate::base::error::{Error, Result};
use crate::base::task;
use crate::engine::SharedMemory;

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
    is_open: AtomicBool,
}

impl Import {
    pub(super) async fn open(device: Arc<Device>, source: MemorySource) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let size = device.worker.call(Request::Import { import: id, source }, Vec::new()).await?;
        device.imports.add(1);
        Ok(Self { device, id, size, is_open: true.into() })
    }

    /// The size of the whole allocation, which may hold many tensors.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn uses_cufile(&self) -> bool {
        self.device.capabilities.route != GpuRoute::Bounce
    }

    /// Transfers queue for their own device alone.
    pub(super) async fn turn(&self) -> Result<SemaphoreGuard<'_>> {
        let turn = self.device.turns.acquire().await;
        self.check_worker().map(|()| turn)
    }

    pub(super) async fn transfer_file(&self, direction: CopyDirection, extents: Vec<Extent>) -> Result<GpuRoute> {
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

    /// Fails if the worker has died. Otherwise the bounce route can still move the bytes.
    pub(super) fn note_cufile_failure(&self, error: Error) -> Result<()> {
        self.check_worker()?;
        let environment = self.device.worker.environment();
        if environment.counters.cufile_failures.get() == 0 {
            environment.notices.add(format!(
                "cuFile failed ({error}), and what it fails to move takes the bounce route; \
                 check the installation with gdscheck, or mount with --gpu-route bounce"
            ));
        }
        environment.counters.cufile_failures.add(1);
        Ok(())
    }

    pub(super) fn staging_memory(&self) -> &Arc<SharedMemory> {
        &self.device.staging.memory
    }

    /// The offset of a staging slot. All the device's imports share the slots, so waiting for one while holding another
    /// could deadlock.
    pub(super) async fn staging_slot(&self) -> Result<Borrowed<usize>> {
        let slot = self.device.staging.slots.take().await;
        self.check_worker().map(|()| slot)
    }

    /// Copies between the staging memory and the GPU, and waits until the bytes have landed.
    pub(super) async fn copy(
        &self,
        direction: CopyDirection,
        staging_offset: usize,
        gpu_offset: u64,
        len: usize,
    ) -> Result<()> {
        self.check_range(gpu_offset, len as u64)?;
        self.call(Request::Copy { import: self.id, direction, staging_offset, gpu_offset, len }, Vec::new()).await
    }

    /// Closes the import and waits, whereas a drop only starts to close it. The client must not free the memory before
    /// it is closed.
    pub async fn close(&self) {
        if self.is_open.swap(false, Relaxed) {
            close(self.device.clone(), self.id).await;
        }
    }

    fn check_range(&self, offset: u64, len: u64) -> Result<()> {
        if offset.saturating_add(len) > self.size {
            let size = self.size;
            return Err(Error::invalid(format!("{len} bytes at {offset} lie outside a GPU allocation of {size}")));
        }
        Ok(())
    }

    pub fn check_worker(&self) -> Result<()> {
        let explain = |death: Error| Error::new(death.errno, format!("{death}; register the GPU memory again"));
        self.device.worker.death().map(explain).map_or(Ok(()), Err)
    }

    async fn call<T: DeserializeOwned>(&self, request: Request, files: Vec<Arc<OwnedFd>>) -> Result<T> {
        self.device.worker.call(request, files).await.or_else(|error| self.check_worker().and(Err(error)))
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if *self.is_open.get_mut() {
            task::spawn(close(self.device.clone(), self.id));
        }
    }
}

async fn close(device: Arc<Device>, import: u64) {
    _ = device.worker.call::<()>(Request::Close { import }, Vec::new()).await;
    device.imports.subtract(1);
}
