//! What the daemon and a worker say to each other: JSON behind a length, with descriptors attached.
//!
//! Each of a worker's sockets carries one request at a time, and has a thread of the worker to itself.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::options::GpuOptions;
use super::route::{CopyDirection, DeviceId, GpuRoute};
use crate::base::error::{Errno, Error, Result};

pub const MAX_FILES: usize = 64;
pub const SOCKETS: usize = 8;
const MAX_MESSAGE: usize = 64 << 20;

/// Tells the worker which process it must not outlive.
pub const DAEMON_PID_VARIABLE: &str = "SPILLFS_DAEMON_PID";

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered by a `GpuSupport`.
    Probe,
    /// Comes with the other sockets, and then with any descriptors that the worker is to hold until it ends.
    Listen,
    /// Answered by the `DeviceId`s. It makes no context.
    ListDevices,
    /// Fails unless cuFile offers GPUDirect. It makes no context, and leaves cuFile of no further use.
    CheckGpudirect,
    /// Comes with the staging memfd.
    Start {
        device: DeviceId,
    },
    /// Answered by `Capabilities`. Separate from `Start`, so that a hang can be blamed on cuFile.
    OpenCufile {
        options: GpuOptions,
        compat_mode: CompatMode,
    },
    /// Answered by the allocation's size.
    Import {
        import: u64,
        source: MemorySource,
    },
    Close {
        import: u64,
    },
    Copy {
        import: u64,
        direction: CopyDirection,
        staging_offset: usize,
        gpu_offset: u64,
        len: usize,
    },
    /// Comes with the files. Answered by a route.
    Transfer {
        import: u64,
        direction: CopyDirection,
        extents: Vec<FileExtent>,
    },
}

#[derive(Serialize, Deserialize)]
pub enum MemorySource {
    IpcHandle(Vec<u8>),
    /// The worker allocates the memory itself.
    New {
        len: u64,
    },
}

/// Whether cuFile may copy through host memory, which it does without saying so.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum CompatMode {
    AsConfigured,
    Forbidden,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FileExtent {
    /// An index into the attached descriptors.
    pub file: usize,
    pub file_offset: u64,
    pub gpu_offset: u64,
    pub len: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Capabilities {
    pub route: GpuRoute,
    pub properties: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub outcome: Result<Value>,
    pub notices: Vec<String>,
    /// The CUDA context has faulted, and only a new process can have another.
    pub broken: bool,
}

pub fn decode_outcome<T: DeserializeOwned>(outcome: Result<Value>) -> Result<T> {
    serde_json::from_value(outcome?).map_err(|error| Error::io(format!("the GPU worker's reply is malformed: {error}")))
}

pub fn exchange(socket: &UnixStream, request: &Request, files: &[BorrowedFd]) -> io::Result<Reply> {
    send(socket, request, files)?;
    Ok(receive(socket)?.0)
}

pub fn send(socket: &UnixStream, message: &impl Serialize, files: &[BorrowedFd]) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if body.len() > MAX_MESSAGE || !(files.is_empty() || attached.push(SendAncillaryMessage::ScmRights(files))) {
        return Err(Errno::MSGSIZE.into());
    }
    let frame = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
    let mut rest = &frame[..];
    while !rest.is_empty() {
        let sent = retry_on_intr(|| net::sendmsg(socket, &[IoSlice::new(rest)], &mut attached, SendFlags::NOSIGNAL))?;
        attached.clear();
        rest = &rest[sent..];
    }
    Ok(())
}

pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let mut header = [0; 4];
    let first = retry_on_intr(|| {
        net::recvmsg(socket, &mut [IoSliceMut::new(&mut header)], &mut attached, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut files = Vec::new();
    for message in attached.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            files.extend(received);
        }
    }
    if first.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE.into());
    }
    socket.read_exact(&mut header[first.bytes..])?;
    let len = u32::from_le_bytes(header) as usize;
    if len > MAX_MESSAGE {
        return Err(Errno::MSGSIZE.into());
    }
    let mut body = vec![0; len];
    socket.read_exact(&mut body)?;
    Ok((serde_json::from_slice(&body)?, files))
}
