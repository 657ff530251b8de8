//! A worker's state: its context, its imports, and the choice of route.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;

use super::cuda::{Addressable, CudaContext, DeviceMemory, Stream};
use super::cufile::{Cufile, CufileBuffer};
use super::cufile_error::REFUSED;
use super::pipeline::{ClientMemory, CufileTransfer, Pipeline};
use crate::base::error::{Error, Result};
use crate::engine::SharedMemory;
use crate::gpu::options::{GpuOptions, RouteChoice};
use crate::gpu::protocol::{Capabilities, FileExtent};
use crate::gpu::route::{CopyDirection, DeviceId, GpuRoute};

const DMA_ALIGNMENT: u64 = 4096;

struct Allocation {
    handle: [u8; 64],
    /// Present when cuFile moves bytes straight in and out.
    registered: Option<CufileBuffer<DeviceMemory>>,
    memory: Arc<DeviceMemory>,
}

struct CufileSetup {
    cufile: &'static Cufile,
    pipeline: Pipeline,
    wants_direct: bool,
    gpudirect: bool,
}

impl CufileSetup {
    fn route(&self, direct: bool) -> GpuRoute {
        match (direct, self.gpudirect) {
            (false, true) => GpuRoute::Cufile,
            (true, true) => GpuRoute::CufileDirect,
            (false, false) => GpuRoute::CufileCompat,
            (true, false) => GpuRoute::CufileDirectCompat,
        }
    }
}

pub struct WorkerState {
    /// Imports of one handle share an allocation, since cuFile registers an address only once.
    imports: HashMap<u64, Rc<Allocation>>,
    cufile_setup: Option<CufileSetup>,
    bounce_stream: Stream,
    staging: &'static SharedMemory,
    context: &'static CudaContext,
}

impl WorkerState {
    pub fn start(device: DeviceId, staging: &OwnedFd, notices: &mut Vec<String>) -> Result<Self> {
        let context = CudaContext::open(device)?;
        let staging = Box::leak(Box::new(SharedMemory::map(staging)?));
        if let Err(error) = context.page_lock(staging) {
            notices.push(format!("GPU staging memory is not page-locked ({error}), which slows the bounce route"));
        }
        Ok(Self { imports: HashMap::new(), cufile_setup: None, bounce_stream: context.stream()?, staging, context })
    }

    pub fn open_cufile(&mut self, options: &GpuOptions, notices: &mut Vec<String>) -> Result<Capabilities> {
        let cufile = Cufile::open(options, notices)?;
        let driver = cufile.properties()?;
        let mut pipeline = Pipeline::new(self.context, cufile)?;
        let complain = |error: &Error| notices.push(format!("--cufile-stream has no effect: {error}"));
        let stream_ordered = options.cufile_stream && pipeline.order_by_stream(cufile).inspect_err(complain).is_ok();
        let gpudirect = driver.guarantees_gpudirect();
        if !driver.supports_gpudirect() {
            notices.push("cuFile is in compatibility mode and copies through host memory; load nvidia-fs".into());
        } else if !gpudirect {
            notices.push(
                "cuFile may fall back to host memory unannounced, so its routes are reported as compat; \
                 set allow_compat_mode to false in cufile.json"
                    .into(),
            );
        }
        let wants_direct = options.gpu_route == RouteChoice::CufileDirect;
        let cufile_setup = self.cufile_setup.insert(CufileSetup { cufile, pipeline, wants_direct, gpudirect });
        let mut properties = driver.describe();
        properties.insert("stream".into(), stream_ordered.into());
        Ok(Capabilities { route: cufile_setup.route(wants_direct), properties })
    }

    /// Returns the allocation's size.
    pub fn import(&mut self, import: u64, handle: &[u8], notices: &mut Vec<String>) -> Result<u64> {
        let handle = handle.try_into().map_err(|_| Error::invalid("a CUDA IPC handle is 64 bytes long"))?;
        let allocation = match self.imports.values().find(|open| open.handle == handle) {
            Some(open) => open.clone(),
            None => Rc::new(self.open_allocation(handle, notices)?),
        };
        let (_, size) = allocation.memory.extent();
        self.imports.insert(import, allocation);
        Ok(size)
    }

    fn open_allocation(&self, handle: [u8; 64], notices: &mut Vec<String>) -> Result<Allocation> {
        let memory = Arc::new(self.context.import(handle)?);
        let complain = |error: &Error| {
            notices.push(format!("cuFile refused a client's GPU memory ({error}), so it is reached through staging"));
        };
        let direct = self.cufile_setup.as_ref().filter(|route| route.wants_direct);
        let registered =
            direct.and_then(|route| route.cufile.register_buffer(memory.clone()).inspect_err(complain).ok());
        Ok(Allocation { handle, registered, memory })
    }

    pub fn close(&mut self, import: u64) {
        self.imports.remove(&import);
    }

    pub fn imports(&self) -> u64 {
        self.imports.len() as u64
    }

    /// Waits for whatever a failed request left queued. An error means that the context is beyond use.
    pub fn drain(&self) -> Result<()> {
        self.context.synchronize()
    }

    pub fn copy(&self, import: u64, direction: CopyDirection, staging_at: u64, gpu_at: u64, len: u64) -> Result<()> {
        let client = &*self.allocation(import)?.memory;
        self.bounce_stream.copy_with_host(direction, (self.staging, staging_at), (client, gpu_at), len)?;
        self.bounce_stream.synchronize()
    }

    pub fn transfer(
        &self,
        import: u64,
        direction: CopyDirection,
        files: &[OwnedFd],
        extents: &[FileExtent],
        notices: &mut Vec<String>,
    ) -> Result<Option<GpuRoute>> {
        let allocation = self.allocation(import)?;
        let Some(route) = &self.cufile_setup else { return Ok(None) };
        let mut refuse = |error: Error| {
            notices.push(format!("cuFile refused a backing file ({error}), so such transfers take the bounce route"));
            Ok(None)
        };
        // Handles are not kept between transfers: each would hold a deleted file's space.
        let files: Vec<_> = match files.iter().map(|file| route.cufile.register_file(file, direction)).collect() {
            Ok(files) => files,
            Err(error) => return refuse(error),
        };
        // cuFile cannot go straight to an unaligned address: it stages the bytes itself, or fails.
        let (base, _) = allocation.memory.extent();
        let aligned = extents.iter().all(|extent| base.wrapping_add(extent.gpu_offset).is_multiple_of(DMA_ALIGNMENT));
        let direct = allocation.registered.as_ref().filter(|_| aligned);
        let target = direct.map_or(ClientMemory::Staged(&allocation.memory), ClientMemory::Direct);
        let transfer = CufileTransfer { direction, files: &files, target, begun: false.into() };
        match route.pipeline.run(&transfer, extents) {
            Ok(()) => Ok(Some(route.route(direct.is_some()))),
            Err(error) if error.errno != REFUSED => Err(error),
            Err(error) if transfer.begun.into_inner() => Err(Error::io(error.to_string())),
            Err(error) => self.drain().and_then(|()| refuse(error)),
        }
    }

    fn allocation(&self, import: u64) -> Result<&Allocation> {
        self.imports.get(&import).map(Rc::as_ref).ok_or_else(|| Error::invalid("the GPU memory is not registered"))
    }
}
