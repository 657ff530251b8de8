//! The CUDA driver behind safe types.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdeviceptr, CUipcMemHandle, CUstream, CUuuid};
use cudarc::driver::sys::{CUipcMem_flags, CUstream_flags};

use super::library::{Library, functions};
use crate::base::error::{Errno, Error, Result};
use crate::engine::SharedMemory;
use crate::gpu::route::{CopyDirection, DeviceId};

const LIBRARY: &str = "libcuda.so.1";
const OUT_OF_MEMORY: c_int = 2;
/// In exclusive mode, another process has the device.
const DEVICE_UNAVAILABLE: c_int = 46;

functions!(Driver {
    fn cuInit(c_uint) -> c_int;
    fn cuGetErrorName(c_int, *mut *const c_char) -> c_int;
    fn cuDeviceGetCount(*mut c_int) -> c_int;
    fn cuDeviceGet(*mut CUdevice, c_int) -> c_int;
    fn cuDeviceGetUuid_v2(*mut CUuuid, CUdevice) -> c_int;
    fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> c_int;
    fn cuCtxSetCurrent(CUcontext) -> c_int;
    fn cuStreamCreate(*mut CUstream, c_uint) -> c_int;
    fn cuStreamSynchronize(CUstream) -> c_int;
    fn cuStreamDestroy_v2(CUstream) -> c_int;
    fn cuMemAlloc_v2(*mut CUdeviceptr, usize) -> c_int;
    fn cuMemFree_v2(CUdeviceptr) -> c_int;
    fn cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr) -> c_int;
    fn cuMemHostRegister_v2(*mut c_void, usize, c_uint) -> c_int;
    fn cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr) -> c_int;
    fn cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint) -> c_int;
    fn cuIpcCloseMemHandle(CUdeviceptr) -> c_int;
    fn cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream) -> c_int;
    fn cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream) -> c_int;
    fn cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream) -> c_int;
    fn cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream) -> c_int;
});

/// Calls a driver function and names it in the error.
macro_rules! call {
    ($driver:expr, $function:ident($($argument:expr),*)) => {
        $driver.check(stringify!($function), ($driver.$function)($($argument),*))
    };
}

pub fn probe() -> Result<()> {
    Driver::find(Library::load(LIBRARY)?).map(drop)
}

fn unavailable(error: Error) -> Error {
    Error::new(Errno::NODEV, format!("CUDA is not available: {error}"))
}

/// In the order of this process's ordinals.
pub fn device_ids() -> Result<Vec<DeviceId>> {
    let devices = Library::load(LIBRARY).and_then(Driver::find).and_then(|driver| driver.devices());
    Ok(devices.map_err(unavailable)?.into_iter().map(|(id, _)| id).collect())
}

pub fn device_at(ordinal: usize) -> Result<DeviceId> {
    let devices = device_ids()?;
    let missing = || Error::new(Errno::NODEV, format!("CUDA sees only {} GPUs, numbered from 0", devices.len()));
    devices.get(ordinal).copied().ok_or_else(missing)
}

impl Driver {
    fn check(&self, function: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: the driver stores a static string, or null for a code that it does not know.
        let name = unsafe {
            (self.cuGetErrorName)(code, &mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        let errno = match code {
            OUT_OF_MEMORY => Errno::NOMEM,
            DEVICE_UNAVAILABLE => Errno::BUSY,
            _ => Errno::IO,
        };
        Err(Error::new(errno, format!("{function} failed with {} ({code})", name.to_string_lossy())))
    }

    fn devices(&self) -> Result<Vec<(DeviceId, CUdevice)>> {
        let mut count = 0;
        // SAFETY: the only pointer is to a local.
        unsafe { call!(self, cuInit(0)).and_then(|()| call!(self, cuDeviceGetCount(&mut count))) }?;
        let identify = |ordinal| {
            let (mut device, mut uuid) = (0, CUuuid { bytes: [0; 16] });
            // SAFETY: the pointers are to locals.
            unsafe {
                call!(self, cuDeviceGet(&mut device, ordinal))?;
                call!(self, cuDeviceGetUuid_v2(&mut uuid, device))?;
            }
            Ok((DeviceId(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])), device))
        };
        (0..count).map(identify).collect()
    }
}

/// Memory that a driver may read and write.
///
/// # Safety
/// `extent` must give an address and a length that stay valid while the value lives, and that no slice points into.
pub unsafe trait Addressable {
    fn extent(&self) -> (u64, u64);

    /// The address of `len` bytes at `at`, if they lie inside.
    fn address(&self, at: u64, len: u64) -> Result<u64> {
        let (base, size) = self.extent();
        if at.saturating_add(len) > size {
            return Err(Error::invalid(format!("{len} bytes at {at} lie outside a buffer of {size}")));
        }
        Ok(base + at)
    }
}

// SAFETY: the mapping lasts as long as the value, and is never borrowed.
unsafe impl Addressable for SharedMemory {
    fn extent(&self) -> (u64, u64) {
        (self.pointer(0, self.len()) as u64, self.len() as u64)
    }
}

/// A device's primary context, which lasts as long as the process.
pub struct CudaContext {
    driver: Driver,
    raw: CUcontext,
}

// SAFETY: the driver's calls are thread-safe, and a context may be current on several threads.
unsafe impl Sync for CudaContext {}

impl CudaContext {
    /// Leaves the context current on this thread.
    pub fn open(wanted: DeviceId) -> Result<&'static Self> {
        let driver = Library::load(LIBRARY).and_then(Driver::find).map_err(unavailable)?;
        let devices = driver.devices().map_err(unavailable)?;
        let Some(&(_, device)) = devices.iter().find(|(id, _)| *id == wanted) else {
            let count = devices.len();
            return Err(Error::new(Errno::NODEV, format!("{wanted} is not among the {count} GPUs the daemon can see")));
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        let context = Box::leak(Box::new(Self { driver, raw }));
        context.make_current()?;
        Ok(context)
    }

    /// Every thread needs this before any other call, cuFile's included.
    pub fn make_current(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(self.driver, cuCtxSetCurrent(self.raw)) }
    }

    pub fn page_lock(&self, memory: &'static SharedMemory) -> Result<()> {
        // SAFETY: the memory stays mapped for good.
        unsafe { call!(self.driver, cuMemHostRegister_v2(memory.pointer(0, memory.len()).cast(), memory.len(), 0)) }
    }

    pub fn stream(&'static self) -> Result<Stream> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuStreamCreate(&mut raw, CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint)) }?;
        Ok(Stream { context: self, raw })
    }

    /// A plain allocation, because memory from a pool is not GPUDirect-capable.
    pub fn allocate(&'static self, len: u64) -> Result<DeviceMemory> {
        let mut base = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuMemAlloc_v2(&mut base, len as usize)) }?;
        Ok(DeviceMemory { base, len, release: self.driver.cuMemFree_v2 })
    }

    /// The handle by which another process can import `memory`.
    pub fn export(&self, memory: &DeviceMemory) -> Result<[u8; 64]> {
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the pointer is to a local, and the driver validates the address.
        unsafe { call!(self.driver, cuIpcGetMemHandle(&mut handle, memory.base)) }?;
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }

    pub fn import(&'static self, handle: [u8; 64]) -> Result<DeviceMemory> {
        let handle = CUipcMemHandle { reserved: handle.map(|byte| c_char::from_ne_bytes([byte])) };
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint;
        let (mut base, mut start, mut len) = (0, 0, 0);
        // SAFETY: the pointer is to a local, and the driver validates the handle.
        unsafe { call!(self.driver, cuIpcOpenMemHandle_v2(&mut base, handle, flags)) }.map_err(|error| {
            let errno = if error.errno == Errno::IO { Errno::INVAL } else { error.errno };
            Error::new(errno, format!("cannot open the CUDA IPC handle: {error}"))
        })?;
        let mut memory = DeviceMemory { base, len: 0, release: self.driver.cuIpcCloseMemHandle };
        // SAFETY: the pointers are to locals.
        unsafe { call!(self.driver, cuMemGetAddressRange_v2(&mut start, &mut len, base)) }?;
        memory.len = start.saturating_add(len as u64).saturating_sub(base);
        Ok(memory)
    }
}

/// An allocation of this process, or an import from another.
pub struct DeviceMemory {
    base: CUdeviceptr,
    len: u64,
    release: unsafe extern "C" fn(CUdeviceptr) -> c_int,
}

// SAFETY: the range is the driver's own account of the allocation, which the CPU cannot reach.
unsafe impl Addressable for DeviceMemory {
    fn extent(&self) -> (u64, u64) {
        (self.base, self.len)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: `release` is the counterpart of the call that gave `base`.
        unsafe { (self.release)(self.base) };
    }
}

/// Copies are only queued: they have landed once `synchronize` returns.
pub struct Stream {
    context: &'static CudaContext,
    raw: CUstream,
}

// SAFETY: any thread may use a stream of its current context.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn raw(&self) -> CUstream {
        self.raw
    }

    pub fn copy_with_host(
        &self,
        direction: CopyDirection,
        (host, host_at): (&'static SharedMemory, u64),
        (device, device_at): (&DeviceMemory, u64),
        len: u64,
    ) -> Result<()> {
        let (host, device) = (host.address(host_at, len)? as *mut c_void, device.address(device_at, len)?);
        let (driver, len) = (&self.context.driver, len as usize);
        // SAFETY: both ranges are checked, and the host's stays mapped however late the copy runs.
        unsafe {
            match direction {
                CopyDirection::ToGpu => call!(driver, cuMemcpyHtoDAsync_v2(device, host, len, self.raw)),
                CopyDirection::FromGpu => call!(driver, cuMemcpyDtoHAsync_v2(host, device, len, self.raw)),
            }
        }
    }

    pub fn copy_on_device(&self, from: (&DeviceMemory, u64), to: (&DeviceMemory, u64), len: u64) -> Result<()> {
        let (from, to) = (from.0.address(from.1, len)?, to.0.address(to.1, len)?);
        // SAFETY: both ranges are checked, and neither is host memory.
        unsafe { call!(self.context.driver, cuMemcpyDtoDAsync_v2(to, from, len as usize, self.raw)) }
    }

    pub fn fill_with_zeros(&self, memory: &DeviceMemory) -> Result<()> {
        // SAFETY: the range is the whole allocation.
        unsafe { call!(self.context.driver, cuMemsetD8Async(memory.base, 0, memory.len as usize, self.raw)) }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { call!(self.context.driver, cuStreamSynchronize(self.raw)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and is not used again.
        unsafe { (self.context.driver.cuStreamDestroy_v2)(self.raw) };
    }
}
