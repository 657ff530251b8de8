//! Registering a client's memory.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::buffers::{Registered, RegisteredMemory};
use super::reply::{Fields, Started, later};
use super::{Session, receiver};
use crate::base::error::Result;
use crate::base::quota::Share;
use crate::base::task;
use crate::engine::SharedMemory;

impl Session {
    pub(super) fn register_host(&self, file: OwnedFd) -> Result<Fields> {
        let (control, memory) = (&self.control, SharedMemory::map(file)?);
        let shares = vec![
            control.buffers.take(self.uid, 1)?,
            control.shrinkable_buffers.take(self.uid, memory.can_shrink().into())?,
            control.registered_bytes.take(self.uid, memory.len() as u64)?,
        ];
        self.register(RegisteredMemory::Host(Arc::new(memory)), shares)
    }

    pub(super) fn register_from_socket(self: &Arc<Self>, name: OsString, token: Vec<u8>) -> Result<Started> {
        self.control.sockets.claim(&name, self.uid)?;
        let session = self.clone();
        later(task::unblock(move || {
            let mountpoint = session.control.present_mountpoint().unwrap_or_else(|| session.control.mountpoint.clone());
            let file = receiver::fetch(&mountpoint, &name, &token);
            session.control.sockets.remove(&name);
            session.register_host(file?)
        }))
    }

    pub(super) fn register_gpu(self: &Arc<Self>, device: [u8; 16], handle: [u8; 64]) -> Result<Started> {
        let (session, shares) = (self.clone(), vec![self.control.buffers.take(self.uid, 1)?]);
        later(async move {
            let import = session.control.gpus.import(&session.gpu_workers, device, handle).await?;
            session.register(RegisteredMemory::Gpu(import), shares)
        })
    }

    fn register(&self, memory: RegisteredMemory, shares: Vec<Share>) -> Result<Fields> {
        let buffer = Registered::new(memory, shares, self.control.connection.hold()?);
        let size = buffer.size();
        Ok(Fields::default().with("buffer", self.buffers.lock().add(buffer)?).with("size", size))
    }
}
