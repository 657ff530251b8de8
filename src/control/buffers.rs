//! The memory that a session has registered.

use std::collections::HashMap;
use std::sync::Arc;

use async_lock::{RwLock, RwLockReadGuardArc};

use super::connection::ConnectionGuard;
use crate::base::error::{Errno, Error, Result};
use crate::base::quota::Share;
use crate::engine::SharedMemory;
use crate::gpu::Import;

pub const MOST_BUFFERS: usize = 1024;

pub enum RegisteredMemory {
    Host(Arc<SharedMemory>),
    Gpu(Import),
}

/// Released when the session and every transfer have let go of it.
pub struct Registered {
    pub memory: RegisteredMemory,
    /// Each transfer holds it for reading.
    in_use: Arc<RwLock<()>>,
    _shares: Vec<Share>,
    _connection: ConnectionGuard,
}

impl Registered {
    pub fn new(memory: RegisteredMemory, shares: Vec<Share>, connection: ConnectionGuard) -> Self {
        Self { memory, in_use: Arc::default(), _shares: shares, _connection: connection }
    }

    /// Returns once the transfers are over and the client may free the memory.
    pub async fn release(self: Arc<Self>) {
        drop(self.in_use.write().await);
        if let RegisteredMemory::Gpu(import) = &self.memory {
            import.close().await;
        }
    }

    pub fn check_reaches(&self, end: u64) -> Result<()> {
        match &self.memory {
            RegisteredMemory::Host(memory) => memory.check(end as usize),
            RegisteredMemory::Gpu(import) => import.check_worker(),
        }
    }

    pub fn size(&self) -> u64 {
        match &self.memory {
            RegisteredMemory::Host(memory) => memory.len() as u64,
            RegisteredMemory::Gpu(import) => import.size(),
        }
    }
}

#[derive(Default)]
pub struct Buffers {
    registered: HashMap<u64, Arc<Registered>>,
    last_number: u64,
}

fn unknown(number: u64) -> Error {
    Error::new(Errno::BADF, format!("buffer {number} is not registered in this session"))
}

impl Buffers {
    pub fn add(&mut self, buffer: Registered) -> Result<u64> {
        if self.registered.len() >= MOST_BUFFERS {
            return Err(Error::new(Errno::NOBUFS, format!("a session may register at most {MOST_BUFFERS} buffers")));
        }
        self.last_number += 1;
        self.registered.insert(self.last_number, Arc::new(buffer));
        Ok(self.last_number)
    }

    /// The buffer is not released while the guard lasts.
    pub fn get(&self, number: u64) -> Result<(Arc<Registered>, RwLockReadGuardArc<()>)> {
        let buffer = self.registered.get(&number);
        buffer.and_then(|buffer| Some((buffer.clone(), buffer.in_use.try_read_arc()?))).ok_or_else(|| unknown(number))
    }

    pub fn remove(&mut self, number: u64) -> Result<Arc<Registered>> {
        self.registered.remove(&number).ok_or_else(|| unknown(number))
    }
}
