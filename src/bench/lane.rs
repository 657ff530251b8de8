//! A lane is one buffer with one transfer in flight. A client keeps several busy until its file is done.

use std::cell::{Cell, RefCell};

use super::job::Job;
use super::pattern;
use crate::base::error::Result;
use crate::base::task::block_on;

pub trait Lane {
    fn copy_in(&mut self, from: &[u8]) -> Result<()>;
    fn copy_out(&mut self, to: &mut [u8]) -> Result<()>;
    async fn transfer(&mut self, is_write: bool, offset: u64, len: usize) -> Result<()>;
}

pub struct Lanes<L> {
    lanes: Vec<L>,
    chunk: u64,
}

impl<L: Lane> Lanes<L> {
    /// Fills every buffer, so that page faults and making up data stay outside the timed part.
    pub fn prepare(job: &Job, chunk: u64, most: u64, mut make: impl FnMut() -> Result<L>) -> Result<Self> {
        let mut bytes = vec![0; chunk as usize];
        let filled = |index| {
            let mut lane = make()?;
            pattern::fill(&mut bytes, !job.seed, index * chunk);
            lane.copy_in(&bytes).map(|()| lane)
        };
        Ok(Self { lanes: (0..most.min(job.size.div_ceil(chunk))).map(filled).collect::<Result<_>>()?, chunk })
    }

    /// Moves the whole file, and gives the bytes that were checked.
    pub fn run(&mut self, job: &Job, on_moved: &dyn Fn(u64)) -> Result<u64> {
        let (chunk, next, checked) = (self.chunk, Cell::new(0), Cell::new(0));
        let spare = RefCell::new(vec![0; if job.engine.validate { chunk as usize } else { 0 }]);
        let keep_busy = async |lane: &mut L| -> Result<()> {
            while next.get() < job.size {
                let offset = next.replace(next.get() + chunk);
                let len = chunk.min(job.size - offset) as usize;
                if job.engine.validate && job.is_write {
                    let bytes = &mut spare.borrow_mut()[..len];
                    pattern::fill(bytes, job.seed, offset);
                    lane.copy_in(bytes)?;
                }
                lane.transfer(job.is_write, offset, len).await?;
                if job.engine.validate && !job.is_write {
                    let bytes = &mut spare.borrow_mut()[..len];
                    lane.copy_out(bytes)?;
                    pattern::check(bytes, job.seed, offset)?;
                    checked.set(checked.get() + len as u64);
                }
                on_moved(len as u64);
            }
            Ok(())
        };
        // After a failure the other lanes finish what is in flight, so that no memory is freed under a transfer.
        let stop_on_failure = async |lane: &mut L| keep_busy(lane).await.inspect_err(|_| next.set(job.size));
        let outcomes = block_on(futures::future::join_all(self.lanes.iter_mut().map(|lane| stop_on_failure(lane))));
        outcomes.into_iter().collect::<Result<()>>().map(|()| checked.get())
    }
}
