//! cuFile behind safe types.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::{io, mem, ptr};

use cudarc::cufile::sys::{CUfileDescr_t, CUfileDrvProps, CUfileFileHandleType, CUfileHandle_t};
use cudarc::driver::sys::CUstream;
use libc::off_t;
use rustix::fs::{self, Mode, OFlags};

use super::cuda::{Addressable, Stream};
use super::cufile_error::{byte_count, from_code};
use super::cufile_properties::Properties;
use super::library::{Library, functions};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::size::KIB;
use crate::gpu::options::GpuOptions;
use crate::gpu::route::CopyDirection;

const LIBRARY: &str = "libcufile.so.0";

/// The most that one call is asked to move.
pub const REQUEST_SIZE: u64 = 4 << 20;

/// `CUfileError_t`, with plain integers for its enums.
#[repr(C)]
struct Status {
    code: c_int,
    cuda_code: c_int,
}

impl Status {
    fn check(self, what: &str) -> Result<()> {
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

// Libraries before CUDA 12.2 lack these.
functions!(StreamCalls {
    fn cuFileStreamRegister(CUstream, c_uint) -> Status;
    fn cuFileStreamDeregister(CUstream) -> Status;
    fn cuFileReadAsync(CUfileHandle_t, *mut c_void, *mut usize, *mut off_t, *mut off_t, *mut isize, CUstream)
        -> Status;
    fn cuFileWriteAsync(CUfileHandle_t, *mut c_void, *mut usize, *mut off_t, *mut off_t, *mut isize, CUstream)
        -> Status;
});

pub fn probe() -> Result<()> {
    Calls::find(Library::load(LIBRARY)?).and_then(|_| check_proc_modules())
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
    library: Library,
    calls: Calls,
}

impl Cufile {
    pub fn open(options: &GpuOptions, notices: &mut Vec<String>) -> Result<&'static Self> {
        let library = Library::load(LIBRARY)?;
        let cufile = Box::leak(Box::new(Self { library, calls: Calls::find(library)? }));
        check_proc_modules()?;
        // cuFile silently ignores a setting made once its driver is open.
        let refusals = cufile.configure(options);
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
        if options.cufile_poll {
            // SAFETY: the arguments are plain numbers. Only requests up to the threshold are polled.
            let status = unsafe { (calls.cuFileDriverSetPollMode)(true, kib(REQUEST_SIZE)) };
            refusals.extend(status.check("--cufile-poll").err());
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
        Ok(File { cufile: self, handle, direction, _descriptor: descriptor })
    }

    pub fn register_stream(&self, stream: Arc<Stream>) -> Result<OrderedStream> {
        let calls = StreamCalls::find(self.library)?;
        // SAFETY: the stream is kept alive until it is deregistered. No flags promises nothing about the arguments.
        unsafe { (calls.cuFileStreamRegister)(stream.raw(), 0) }.check("cuFileStreamRegister")?;
        Ok(OrderedStream { calls, stream })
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

/// A stream on which cuFile calls wait their turn behind copies.
pub struct OrderedStream {
    calls: StreamCalls,
    stream: Arc<Stream>,
}

impl Drop for OrderedStream {
    fn drop(&mut self) {
        // SAFETY: the stream was registered, and is still alive.
        unsafe { (self.calls.cuFileStreamDeregister)(self.stream.raw()) };
    }
}

/// One call's arguments and result. A stream-ordered call uses them in place, when its turn comes.
struct Call {
    len: usize,
    file_offset: off_t,
    buffer_offset: off_t,
    returned: isize,
}

/// A file registered for transfers in one direction.
pub struct File {
    cufile: &'static Cufile,
    handle: CUfileHandle_t,
    direction: CopyDirection,
    _descriptor: OwnedFd,
}

// SAFETY: cuFile's calls are thread-safe.
unsafe impl Sync for File {}

impl File {
    /// Moves all `len` bytes, however many calls that takes, and tells `progress` of each that moved some.
    pub fn transfer<M: Addressable>(
        &self,
        file_offset: u64,
        (buffer, at): (&CufileBuffer<M>, u64),
        len: u64,
        stream: Option<&OrderedStream>,
        progress: impl Fn(),
    ) -> Result<()> {
        buffer.memory.address(at, len)?;
        // cuFile recognises a registered buffer only by its base.
        let base = buffer.memory.extent().0 as *mut c_void;
        let verb = if self.direction == CopyDirection::ToGpu { "read" } else { "write" };
        let mut done = 0;
        while done < len {
            let position = file_offset.saturating_add(done);
            let call = Call {
                len: (len - done) as usize,
                file_offset: position as off_t,
                buffer_offset: (at + done) as off_t,
                returned: -1,
            };
            // SAFETY: the range was checked above, and the buffer is borrowed throughout.
            let moved = unsafe {
                match stream {
                    Some(stream) => self.call_in_order(base, call, stream),
                    None => self.call_now(base, &call),
                }
            };
            match moved {
                Ok(0) => return Err(Error::io(format!("cuFile cannot {verb} past byte {position} of a backing file"))),
                Ok(moved) if moved > len - done => {
                    return Err(Error::io("cuFile moved more bytes than it was asked to"));
                }
                Ok(moved) => {
                    done += moved;
                    progress();
                }
                Err(error) if error.errno == Errno::INTR => {}
                Err(error) => return Err(error.while_doing(format_args!("cuFile cannot {verb} a backing file"))),
            }
        }
        Ok(())
    }

    /// # Safety
    /// The call's range must lie inside the registered buffer at `base`.
    unsafe fn call_now(&self, base: *mut c_void, call: &Call) -> Result<u64> {
        let calls = &self.cufile.calls;
        let function = if self.direction == CopyDirection::ToGpu { calls.cuFileRead } else { calls.cuFileWrite };
        // SAFETY: the caller vouches for the range, and errno is this thread's own.
        let returned = unsafe {
            *libc::__errno_location() = 0;
            function(self.handle, base, call.len, call.file_offset, call.buffer_offset)
        };
        byte_count(returned, io::Error::last_os_error().raw_os_error().unwrap_or(0))
    }

    /// # Safety
    /// As for `call_now`.
    unsafe fn call_in_order(&self, base: *mut c_void, call: Call, ordered: &OrderedStream) -> Result<u64> {
        let OrderedStream { calls, stream } = ordered;
        let function =
            if self.direction == CopyDirection::ToGpu { calls.cuFileReadAsync } else { calls.cuFileWriteAsync };
        let call = Box::into_raw(Box::new(call));
        // SAFETY: the caller vouches for the range. The arguments are freed only once the stream has passed them,
        // and are leaked if that cannot be shown.
        let (queued, call) = unsafe {
            let (len, returned) = (&raw mut (*call).len, &raw mut (*call).returned);
            let (file_offset, buffer_offset) = (&raw mut (*call).file_offset, &raw mut (*call).buffer_offset);
            let queued = function(self.handle, base, len, file_offset, buffer_offset, returned, stream.raw());
            stream.synchronize()?;
            (queued, Box::from_raw(call))
        };
        queued.check("queueing on a stream")?;
        // The call ran on another thread, so its errno is lost.
        byte_count(call.returned, libc::EIO)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the handle was registered, and every call on it has finished.
        unsafe { (self.cufile.calls.cuFileHandleDeregister)(self.handle) }
    }
}
