//! A worker's state, which its threads share: its context, its imports, and the choice of route.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::cuda::{Addressable, CudaContext, DeviceMemory, Stream};
use super::cufile::{Cufile, CufileBuffer};
use super::handles::Handles;
use super::pipeline::{ClientMemory, CufileTransfer, Pipeline};
use crate::base::error::{Error, Result};
use crate::engine::SharedMemory;
use crate::gpu::options::{GpuOptions, RouteChoice};
use crate::gpu::protocol::{Capabilities, CompatMode, FileExtent, MemorySource, SOCKETS};
use crate::gpu::resource_pool::ResourcePool;
use crate::gpu::route::{CopyDirection, DeviceId, GpuRoute};

const DMA_ALIGNMENT: u64 = 4096;

struct Allocation {
    /// `None` for the worker's own memory.
    handle: Option<[u8; 64]>,
    /// Present when cuFile moves bytes straight in and out.
    registered: Option<CufileBuffer<DeviceMemory>>,
    memory: Arc<DeviceMemory>,
}

struct CufileSetup {
    cufile: &'static Cufile,
    handles: &'static Handles,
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
    imports: Mutex<HashMap<u64, Arc<Allocation>>>,
    /// Held to open or close an allocation, so that one IPC handle is never opened and closed at the same time.
    importing: Mutex<()>,
    cufile_setup: OnceLock<CufileSetup>,
    /// One for each thread.
    bounce_streams: ResourcePool<Stream>,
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
        let bounce_streams = ResourcePool::new((0..SOCKETS).map(|_| context.stream()).collect::<Result<_>>()?);
        let (imports, importing, cufile_setup) = Default::default();
        Ok(Self { imports, importing, cufile_setup, bounce_streams, staging, context })
    }

    pub fn on_this_thread(&self) -> Result<&Self> {
        self.context.make_current().map(|()| self)
    }

    pub fn open_cufile(
        &self,
        options: &GpuOptions,
        compat_mode: CompatMode,
        notices: &mut Vec<String>,
    ) -> Result<Capabilities> {
        let cufile = Cufile::open(options, compat_mode, notices)?;
        let driver = cufile.properties()?;
        let pipeline = Pipeline::new(self.context, cufile, options.stream_flags(), notices)?;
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
        let (handles, wants_direct) =
            (Handles::start(cufile, self.context)?, options.gpu_route == RouteChoice::CufileDirect);
        let setup =
            self.cufile_setup.get_or_init(|| CufileSetup { cufile, handles, pipeline, wants_direct, gpudirect });
        let mut properties = driver.describe();
        properties.insert("stream".into(), setup.pipeline.is_stream_ordered.into());
        properties.insert("stream_flags".into(), options.stream_flags().unwrap_or(0).into());
        Ok(Capabilities { route: setup.route(wants_direct), properties })
    }

    /// Returns the allocation's size.
    pub fn import(&self, import: u64, source: MemorySource, notices: &mut Vec<String>) -> Result<u64> {
        let _importing = self.importing.lock();
        let allocation = match source {
            MemorySource::New { len } => self.admit(None, self.context.allocate(len)?, notices),
            MemorySource::IpcHandle(handle) => {
                let handle = handle.try_into().map_err(|_| Error::invalid("a CUDA IPC handle is 64 bytes long"))?;
                let open = self.imports.lock().values().find(|open| open.handle == Some(handle)).cloned();
                match open {
                    Some(open) => open,
                    None => self.admit(Some(handle), self.context.import(handle)?, notices),
                }
            }
        };
        let (_, size) = allocation.memory.extent();
        self.imports.lock().insert(import, allocation);
        Ok(size)
    }

    fn admit(&self, handle: Option<[u8; 64]>, memory: DeviceMemory, notices: &mut Vec<String>) -> Arc<Allocation> {
        let memory = Arc::new(memory);
        let complain = |error: &Error| {
            notices.push(format!("cuFile refused a client's GPU memory ({error}), so it is reached through staging"));
        };
        let direct = self.cufile_setup.get().filter(|setup| setup.wants_direct);
        let registered =
            direct.and_then(|setup| setup.cufile.register_buffer(memory.clone()).inspect_err(complain).ok());
        Arc::new(Allocation { handle, registered, memory })
    }

    pub fn close(&self, import: u64) {
        let _importing = self.importing.lock();
        let _closed_outside_the_lock = self.imports.lock().remove(&import);
    }

    /// After a device fault every call fails, on any stream.
    pub fn is_broken(&self) -> bool {
        self.bounce_streams.take_blocking().synchronize().is_err()
    }

    pub fn copy(&self, import: u64, direction: CopyDirection, staging_at: u64, gpu_at: u64, len: u64) -> Result<()> {
        let (client, stream) = (self.allocation(import)?, self.bounce_streams.take_blocking());
        stream.copy_with_host(direction, (self.staging, staging_at), (&client.memory, gpu_at), len)?;
        stream.synchronize()
    }

    pub fn transfer(
        &self,
        import: u64,
        direction: CopyDirection,
        files: &[OwnedFd],
        extents: &[FileExtent],
    ) -> Result<GpuRoute> {
        let allocation = self.allocation(import)?;
        let setup = self.cufile_setup.get().ok_or_else(|| Error::io("cuFile is not open"))?;
        let files: Vec<_> = files.iter().map(|file| setup.handles.get(file, direction)).collect::<Result<_>>()?;
        // cuFile cannot go straight to an unaligned address: it stages the bytes itself, or fails.
        let (base, _) = allocation.memory.extent();
        let aligned = extents.iter().all(|extent| (base | extent.gpu_offset).is_multiple_of(DMA_ALIGNMENT));
        let direct = allocation.registered.as_ref().filter(|_| aligned);
        let target = direct.map_or(ClientMemory::Staged(&allocation.memory), ClientMemory::Direct);
        setup.pipeline.run(&CufileTransfer { direction, files: &files, target }, extents)?;
        Ok(setup.route(direct.is_some()))
    }

    fn allocation(&self, import: u64) -> Result<Arc<Allocation>> {
        self.imports.lock().get(&import).cloned().ok_or_else(|| Error::invalid("the GPU memory is not registered"))
    }
}
