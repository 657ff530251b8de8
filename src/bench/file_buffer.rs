//! Pool buffers that move through an engine, to plain files or to a file on a mount.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::io_buffer::IoBuffer;
use crate::base::error::{Errno, Error, Result};
use crate::engine::{Buffer, Engine, Pool, Requester, Segment};

pub struct FileBuffer<'a> {
    engine: &'a Engine,
    /// Blocks go to each in turn.
    files: &'a [Arc<OwnedFd>],
    /// Absent while the engine has it.
    buffer: Option<Buffer>,
}

fn no_buffer() -> Error {
    Error::new(Errno::NOBUFS, "the pool has no buffer left")
}

impl<'a> FileBuffer<'a> {
    pub fn new(engine: &'a Engine, pool: &Arc<Pool>, files: &'a [Arc<OwnedFd>]) -> Result<Self> {
        Ok(Self { engine, files, buffer: Some(pool.allocate(pool.shape.block_size as usize).ok_or_else(no_buffer)?) })
    }
}

impl IoBuffer for FileBuffer<'_> {
    fn copy_in(&mut self, from: &[u8]) -> Result<()> {
        self.buffer.as_mut().ok_or_else(no_buffer).map(|buffer| buffer[..from.len()].copy_from_slice(from))
    }

    fn copy_out(&mut self, to: &mut [u8]) -> Result<()> {
        self.buffer.as_ref().ok_or_else(no_buffer).map(|buffer| to.copy_from_slice(&buffer[..to.len()]))
    }

    async fn transfer(&mut self, is_write: bool, offset: u64, len: usize) -> Result<()> {
        let (block_size, drives) = (self.engine.options.block_size, self.files.len() as u64);
        let block = offset / block_size;
        let (drive, offset) = ((block % drives) as usize, block / drives * block_size);
        let segments = vec![Segment { file: self.files[drive].clone(), drive, offset, at: 0, len, required: len }];
        let buffer = self.buffer.take().ok_or_else(no_buffer)?;
        let outcome;
        (self.buffer, outcome) = if is_write {
            let buffer = Arc::new(buffer);
            let outcome = self.engine.write(buffer.clone(), segments, Requester::Client(0)).await;
            (Arc::into_inner(buffer), outcome)
        } else {
            let (buffer, outcome) = self.engine.read(buffer, segments, Requester::Client(0)).await;
            (Some(buffer), outcome)
        };
        outcome.map_err(|failure| failure.error)
    }
}
