//! Registered memory that the daemon is asked to move, on the host or on a GPU.

use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::io_buffer::IoBuffer;
use crate::base::error::{Context, Error, Result};
use crate::base::task::unblock;
use crate::client::{ControlClient, field};
use crate::engine::SharedMemory;
use crate::gpu::ExportedAllocation;

enum BenchMemory {
    Host(SharedMemory),
    Gpu(ExportedAllocation),
}

pub struct TransferBuffer {
    session: Arc<Mutex<ControlClient>>,
    file: RawFd,
    buffer: String,
    memory: BenchMemory,
}

impl TransferBuffer {
    pub fn new(mountpoint: &Path, file: RawFd, gpu: Option<usize>, len: usize) -> Result<Self> {
        let mut session = ControlClient::open(mountpoint)?;
        let (memory, reply) = match gpu {
            None => {
                let (memory, memfd) = SharedMemory::create(len)?;
                (BenchMemory::Host(memory), session.call(format!("register fd={}", memfd.as_raw_fd()).as_bytes())?)
            }
            Some(ordinal) => {
                let memory =
                    ExportedAllocation::allocate(ordinal, len).context(|| format!("cannot use GPU {ordinal}"))?;
                let handle = hex::encode(memory.handle);
                let reply =
                    session.call(format!("register-gpu device={} handle={handle}", memory.device).as_bytes())?;
                (BenchMemory::Gpu(memory), reply)
            }
        };
        let buffer = field(&reply, "buffer").ok_or_else(|| Error::io("the daemon named no buffer"))?.into();
        Ok(Self { session: Arc::new(Mutex::new(session)), file, buffer, memory })
    }
}

impl IoBuffer for TransferBuffer {
    fn copy_in(&mut self, from: &[u8]) -> Result<()> {
        match &self.memory {
            BenchMemory::Host(memory) => memory.copy_in(0, from),
            BenchMemory::Gpu(memory) => memory.copy_in(from)?,
        }
        Ok(())
    }

    fn copy_out(&mut self, to: &mut [u8]) -> Result<()> {
        match &self.memory {
            BenchMemory::Host(memory) => memory.copy_out(0, to),
            BenchMemory::Gpu(memory) => memory.copy_out(to)?,
        }
        Ok(())
    }

    async fn transfer(&mut self, is_write: bool, offset: u64, len: usize) -> Result<()> {
        let verb = if is_write { "write" } else { "read" };
        let line = format!("{verb} fd={} buffer={} offset={offset} length={len}", self.file, self.buffer);
        let session = self.session.clone();
        let reply = unblock(move || session.lock().call(line.as_bytes())).await?;
        match field(&reply, "bytes").and_then(|bytes| bytes.parse().ok()) == Some(len) {
            true => Ok(()),
            false => Err(Error::io(format!("a {verb} of {len} bytes at {offset} came up short: {reply}"))),
        }
    }
}

impl Drop for TransferBuffer {
    /// GPU memory may be freed only once the daemon has closed its import.
    fn drop(&mut self) {
        _ = self.session.lock().call(format!("unregister buffer={}", self.buffer).as_bytes());
    }
}
