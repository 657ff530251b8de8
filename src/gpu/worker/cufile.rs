//! cuFile behind safe types.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::{io, mem, ptr};

use cudarc::cufile::sys::{CUfileDescr_t, CUfileDrvProps, CUfileFileHandleType, CUfileHandle_t};
use libc::off_t;
use rustix::fs::{self, Mode, OFlags};

use super::cuda::Addressable;
use super::cufile_error::{byte_count, from_code};
use super::cufile_properties::Properties;
use super::library::{Library, functions};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::size::KIB;
use crate::gpu::options::GpuOptions;
use crate::gpu::protocol::CompatMode;
use crate::gpu::route::CopyDirection;

const LIBRARY: &str = "libcufile.so.0";

/// The most that one call is asked to move.
pub const REQUEST_SIZE: u64 = 4 << 20;

/// `CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE` and `CUFILE_PARAM_GDS_FALLBACK_IO`.
const HOST_FALLBACKS: [c_int; 2] = [1, 13];

/// `CUfileError_t`, with plain integers for its enums.
#[repr(C)]
pub struct Status {
    code: c_int,
    cuda_code: c_int,
}

impl Status {
    pub fn check(self, what: &str) -> Result<()> {
        match (self.code, self.cuda_code) {
            (0, _) => Ok(()),
            (5011, cuda) => Err(from_code(5011).while_doing(format_args!("{what} (CUDA error {cuda})"))),
            (code, _) => Err(from_code(i64::from(code).abs()).while_doing(what)),
        }
    }
}

functions!(Calls {
    fn cuFileDriverOpen() -> Status;
    fn cuFileDriverGetProperties(*mut CUfileDrvProps) -> Status;
    fn cuFileDriverSetPollMode(bool, usize) -> Status;
    fn cuFileDriverSetMaxDirectIOSize(usize) -> Status;
    fn cuFileDriverSetMaxCacheSize(usize) -> Status;
    fn cuFileDriverSetMaxPinnedMemSize(usize) -> Status;
    fn cuFileHandleRegister(*mut CUfileHandle_t, *mut CUfileDescr_t) -> Status;
    fn cuFileHandleDeregister(CUfileHandle_t);
    fn cuFileBufRegister(*const c_void, usize, c_int) -> Status;
    fn cuFileBufDeregister(*const c_void) -> Status;
    fn cuFileRead(CUfileHandle_t, *mut c_void, usize, off_t, off_t) -> isize;
    fn cuFileWrite(CUfileHandle_t, *mut c_void, usize, off_t, off_t) -> isize;
});

// Libraries before 1.14 lack this.
functions!(ParameterCalls {
    fn cuFileSetParameterBool(c_int, bool) -> Status;
});

pub fn probe() -> Result<()> {
    Calls::find(Library::load(LIBRARY)?).and_then(|_| check_proc_modules())
}

pub fn check_gpudirect() -> Result<()> {
    let properties = Cufile::open(&GpuOptions::default(), CompatMode::Forbidden, &mut Vec::new())?.properties()?;
    match (properties.supports_gpudirect(), properties.guarantees_gpudirect()) {
        (false, _) => Err(Error::io("cuFile finds neither nvidia-fs nor P2PDMA for NVMe")),
        (_, false) => Err(Error::io("cuFile may copy through the host; set allow_compat_mode to false in cufile.json")),
        _ => Ok(()),
    }
}

/// Opens the file as cuFile does, so that a preloaded stand-in satisfies both.
fn check_proc_modules() -> Result<()> {
    // SAFETY: both strings are terminated, and the stream is closed only if it was opened.
    unsafe {
        let file = libc::fopen(c"/proc/modules".as_ptr(), c"r".as_ptr());
        if file.is_null() {
            return Err(Error::new(Errno::NODEV, "/proc/modules cannot be read, and cuFile hangs without it"));
        }
        libc::fclose(file);
    }
    Ok(())
}

/// The open driver, which lasts as long as the process.
pub struct Cufile {
    pub library: Library,
    calls: Calls,
}

impl Cufile {
    pub fn open(options: &GpuOptions, compat_mode: CompatMode, notices: &mut Vec<String>) -> Result<&'static Self> {
        let library = Library::load(LIBRARY)?;
        let cufile = Box::leak(Box::new(Self { library, calls: Calls::find(library)? }));
        check_proc_modules()?;
        // cuFile silently ignores a setting made once its driver is open.
        let refusals = cufile.configure(options);
        if let (CompatMode::Forbidden, Ok(calls)) = (compat_mode, ParameterCalls::find(library)) {
            for parameter in HOST_FALLBACKS {
                // SAFETY: the arguments are plain values. The driver's properties show what came of it.
                unsafe { (calls.cuFileSetParameterBool)(parameter, false) };
            }
        }
        // SAFETY: it takes no arguments.
        unsafe { (cufile.calls.cuFileDriverOpen)() }.check("cuFileDriverOpen")?;
        notices.extend(refusals.iter().map(|refusal| format!("cuFile refused {refusal}; it keeps its own setting")));
        Ok(cufile)
    }

    /// Returns the refusals.
    fn configure(&self, options: &GpuOptions) -> Vec<Error> {
        let calls = &self.calls;
        let kib = |bytes: u64| bytes.div_ceil(KIB) as usize;
        let sizes = [
            ("--cufile-direct-io-size", options.cufile_direct_io_size, calls.cuFileDriverSetMaxDirectIOSize),
            ("--cufile-cache-size", options.cufile_cache_size, calls.cuFileDriverSetMaxCacheSize),
            ("--cufile-pinned-size", options.cufile_pinned_size, calls.cuFileDriverSetMaxPinnedMemSize),
        ];
        let mut refusals = Vec::new();
        if let Some(threshold) = options.cufile_poll_threshold.or(options.cufile_poll.then_some(REQUEST_SIZE)) {
            // SAFETY: the arguments are plain numbers.
            let status = unsafe { (calls.cuFileDriverSetPollMode)(true, kib(threshold)) };
            refusals.extend(status.check("--cufile-poll or --cufile-poll-threshold").err());
        }
        for (flag, size, set) in sizes {
            // SAFETY: the argument is a plain number.
            refusals.extend(size.and_then(|size| unsafe { set(kib(size)) }.check(flag).err()));
        }
        refusals
    }

    pub fn properties(&self) -> Result<Properties> {
        // SAFETY: the struct holds only integers. It has grown before, so a newer library gets room to spare.
        unsafe {
            let mut room: [CUfileDrvProps; 4] = mem::zeroed();
            (self.calls.cuFileDriverGetProperties)(room.as_mut_ptr()).check("cuFileDriverGetProperties")?;
            Ok(Properties(room[0]))
        }
    }

    pub fn register_buffer<M: Addressable>(&'static self, memory: Arc<M>) -> Result<CufileBuffer<M>> {
        let (base, len) = memory.extent();
        // SAFETY: the buffer keeps the memory alive until it is deregistered.
        unsafe { (self.calls.cuFileBufRegister)(base as *const c_void, len as usize, 0) }.check("cuFileBufRegister")?;
        Ok(CufileBuffer { cufile: self, memory })
    }

    /// Opens the file anew, because cuFile refuses `O_NOFOLLOW`, which `fcntl` cannot clear.
    pub fn register_file(&'static self, file: impl AsFd, direction: CopyDirection) -> Result<File> {
        let access = if direction == CopyDirection::ToGpu { OFlags::RDONLY } else { OFlags::RDWR };
        let flags = access | OFlags::CLOEXEC | (fs::fcntl_getfl(&file)? & OFlags::DIRECT);
        let path = format!("/proc/self/fd/{}", file.as_fd().as_raw_fd());
        let descriptor = fs::open(path, flags, Mode::empty()).context(|| "cannot reopen it")?;
        let mut handle = ptr::null_mut();
        let mut description = CUfileDescr_t {
            type_: CUfileFileHandleType::CU_FILE_HANDLE_TYPE_OPAQUE_FD,
            handle: cudarc::cufile::sys::CUfileDescr_t__bindgen_ty_1 { handle: ptr::null_mut() },
            fs_ops: ptr::null(),
        };
        description.handle.fd = descriptor.as_raw_fd();
        // SAFETY: the pointers are to locals, and the descriptor stays open until it is deregistered.
        unsafe { (self.calls.cuFileHandleRegister)(&mut handle, &mut description) }.check("cuFileHandleRegister")?;
        Ok(File { cufile: self, handle, direction, descriptor })
    }
}

pub struct CufileBuffer<M: Addressable> {
    cufile: &'static Cufile,
    memory: Arc<M>,
}

impl<M: Addressable> CufileBuffer<M> {
    pub fn memory(&self) -> &M {
        &self.memory
    }
}

impl<M: Addressable> Drop for CufileBuffer<M> {
    fn drop(&mut self) {
        // SAFETY: this base was registered, and every call on it has finished.
        unsafe { (self.cufile.calls.cuFileBufDeregister)(self.memory.extent().0 as *const c_void) };
    }
}

/// A file registered for transfers in one direction.
pub struct File {
    cufile: &'static Cufile,
    handle: CUfileHandle_t,
    pub direction: CopyDirection,
    descriptor: OwnedFd,
}

// SAFETY: cuFile's calls are thread-safe.
unsafe impl Send for File {}
// SAFETY: as above.
unsafe impl Sync for File {}

impl File {
    pub fn raw(&self) -> CUfileHandle_t {
        self.handle
    }

    pub fn is_deleted(&self) -> bool {
        fs::fstat(&self.descriptor).is_ok_and(|status| status.st_nlink == 0)
    }

    /// Moves all `len` bytes, however many calls that takes.
    pub fn transfer<M: Addressable>(
        &self,
        file_offset: u64,
        (buffer, at): (&CufileBuffer<M>, u64),
        len: u64,
    ) -> Result<()> {
        buffer.memory.address(at, len)?;
        // cuFile recognises a registered buffer only by its base.
        let base = buffer.memory.extent().0 as *mut c_void;
        let (verb, function) = match self.direction {
            CopyDirection::ToGpu => ("read", self.cufile.calls.cuFileRead),
            CopyDirection::FromGpu => ("write", self.cufile.calls.cuFileWrite),
        };
        let mut done = 0;
        while done < len {
            let position = file_offset.saturating_add(done);
            // SAFETY: the range was checked above, the buffer is borrowed throughout, and errno is this thread's own.
            let returned = unsafe {
                *libc::__errno_location() = 0;
                function(self.handle, base, (len - done) as usize, position as off_t, (at + done) as off_t)
            };
            match byte_count(returned, io::Error::last_os_error().raw_os_error().unwrap_or(0)) {
                Ok(0) => return Err(Error::io(format!("cuFile cannot {verb} past byte {position} of a backing file"))),
                Ok(moved) if moved > len - done => {
                    return Err(Error::io("cuFile moved more bytes than it was asked to"));
                }
                Ok(moved) => done += moved,
                Err(error) if error.errno == Errno::INTR => {}
                Err(error) => return Err(error.while_doing(format_args!("cuFile cannot {verb} a backing file"))),
            }
        }
        Ok(())
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the handle was registered, and every call on it has finished.
        unsafe { (self.cufile.calls.cuFileHandleDeregister)(self.handle) }
    }
}
