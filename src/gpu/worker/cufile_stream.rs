//! cuFile's stream-ordered calls behind safe types.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use cudarc::cufile::sys::CUfileHandle_t;
use cudarc::driver::sys::CUstream;
use libc::off_t;

use super::cuda::{Addressable, Stream};
use super::cufile::{Cufile, CufileBuffer, File, Status};
use super::cufile_error::byte_count;
use super::library::{Library, functions};
use crate::base::error::Result;
use crate::gpu::route::CopyDirection;

// Libraries before CUDA 12.2 lack these.
functions!(StreamCalls {
    fn cuFileStreamRegister(CUstream, c_uint) -> Status;
    fn cuFileStreamDeregister(CUstream) -> Status;
    fn cuFileReadAsync(CUfileHandle_t, *mut c_void, *mut usize, *mut off_t, *mut off_t, *mut isize, CUstream)
        -> Status;
    fn cuFileWriteAsync(CUfileHandle_t, *mut c_void, *mut usize, *mut off_t, *mut off_t, *mut isize, CUstream)
        -> Status;
});

/// A stream on which cuFile calls and copies wait their turn behind each other.
pub struct OrderedStream {
    calls: StreamCalls,
    stream: Arc<Stream>,
}

impl OrderedStream {
    pub fn register(cufile: &Cufile, stream: Arc<Stream>, flags: u32) -> Result<Self> {
        let calls = StreamCalls::find(cufile.library)?;
        // SAFETY: the stream is kept alive until it is deregistered.
        unsafe { (calls.cuFileStreamRegister)(stream.raw(), flags) }.check("cuFileStreamRegister")?;
        Ok(Self { calls, stream })
    }

    pub fn queue(&self) -> CallQueue<'_> {
        CallQueue { ordered: self, calls: Vec::new() }
    }
}

impl Drop for OrderedStream {
    fn drop(&mut self) {
        // SAFETY: the stream was registered, and is still alive.
        unsafe { (self.calls.cuFileStreamDeregister)(self.stream.raw()) };
    }
}

/// One call's arguments and result. cuFile uses them in place, when the call's turn comes.
struct Call {
    len: usize,
    file_offset: off_t,
    buffer_offset: off_t,
    returned: isize,
}

/// Calls that may not have run yet. It must be ended with `finish`, or their arguments are leaked.
pub struct CallQueue<'a> {
    ordered: &'a OrderedStream,
    calls: Vec<*mut Call>,
}

impl<'a> CallQueue<'a> {
    pub fn push<M: Addressable>(
        &mut self,
        (file, file_offset): (&'a File, u64),
        (buffer, at): (&'a CufileBuffer<M>, u64),
        len: u64,
    ) -> Result<()> {
        buffer.memory().address(at, len)?;
        let (OrderedStream { calls, stream }, base) = (self.ordered, buffer.memory().extent().0 as *mut c_void);
        let function =
            if file.direction == CopyDirection::ToGpu { calls.cuFileReadAsync } else { calls.cuFileWriteAsync };
        let call =
            Call { len: len as usize, file_offset: file_offset as off_t, buffer_offset: at as off_t, returned: 0 };
        let call = Box::into_raw(Box::new(call));
        self.calls.push(call);
        // SAFETY: the range was checked, the file and the buffer outlive the queue, and the arguments are freed only
        // once the stream has passed them.
        let status = unsafe {
            let (len, returned) = (&raw mut (*call).len, &raw mut (*call).returned);
            let (file_offset, buffer_offset) = (&raw mut (*call).file_offset, &raw mut (*call).buffer_offset);
            function(file.raw(), base, len, file_offset, buffer_offset, returned, stream.raw())
        };
        status.check("queueing on a stream")
    }

    /// Waits for the stream, and gives the bytes that each call moved.
    pub fn finish(self) -> Result<Vec<u64>> {
        self.ordered.stream.synchronize()?;
        // SAFETY: each came from a box, and the stream has passed it.
        let calls: Vec<_> = self.calls.into_iter().map(|call| unsafe { Box::from_raw(call) }).collect();
        // The calls ran on another thread, so their errno is lost.
        calls.iter().map(|call| byte_count(call.returned, libc::EIO)).collect()
    }
}
