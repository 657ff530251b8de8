//! A buffer has one transfer in flight. A client keeps several busy until its file is done.

use std::cell::{Cell, RefCell};

use super::job::ClientJob;
use super::pattern;
use crate::base::error::Result;
use crate::base::task::block_on;

pub trait IoBuffer {
    fn copy_in(&mut self, from: &[u8]) -> Result<()>;
    fn copy_out(&mut self, to: &mut [u8]) -> Result<()>;
    async fn transfer(&mut self, is_write: bool, offset: u64, len: usize) -> Result<()>;
}

pub struct IoBuffers<B> {
    buffers: Vec<B>,
    chunk: u64,
}

impl<B: IoBuffer> IoBuffers<B> {
    /// Fills every buffer, so that page faults and making up data stay outside the timed part.
    pub fn prepare(job: &ClientJob, chunk: u64, most: u64, mut make: impl FnMut() -> Result<B>) -> Result<Self> {
        let mut bytes = vec![0; chunk as usize];
        let filled = |index| {
            let mut buffer = make()?;
            pattern::fill(&mut bytes, !job.seed, index * chunk);
            buffer.copy_in(&bytes).map(|()| buffer)
        };
        Ok(Self { buffers: (0..most.min(job.size.div_ceil(chunk))).map(filled).collect::<Result<_>>()?, chunk })
    }

    /// Moves the whole file, and gives the bytes that were checked.
    pub fn run(&mut self, job: &ClientJob, on_moved: &dyn Fn(u64)) -> Result<u64> {
        let (chunk, next, checked) = (self.chunk, Cell::new(0), Cell::new(0));
        let spare = RefCell::new(vec![0; if job.engine.validate { chunk as usize } else { 0 }]);
        let keep_busy = async |buffer: &mut B| -> Result<()> {
            while next.get() < job.size {
                let offset = next.replace(next.get() + chunk);
                let len = chunk.min(job.size - offset) as usize;
                if job.engine.validate && job.is_write {
                    let bytes = &mut spare.borrow_mut()[..len];
                    pattern::fill(bytes, job.seed, offset);
                    buffer.copy_in(bytes)?;
                }
                buffer.transfer(job.is_write, offset, len).await?;
                if job.engine.validate && !job.is_write {
                    let bytes = &mut spare.borrow_mut()[..len];
                    buffer.copy_out(bytes)?;
                    pattern::check(bytes, job.seed, offset)?;
                    checked.set(checked.get() + len as u64);
                }
                on_moved(len as u64);
            }
            Ok(())
        };
        // After a failure the other buffers finish what is in flight, so that no memory is freed under a transfer.
        let stop_on_failure = async |buffer: &mut B| keep_busy(buffer).await.inspect_err(|_| next.set(job.size));
        let outcomes =
            block_on(futures::future::join_all(self.buffers.iter_mut().map(|buffer| stop_on_failure(buffer))));
        outcomes.into_iter().collect::<Result<()>>().map(|()| checked.get())
    }
}
