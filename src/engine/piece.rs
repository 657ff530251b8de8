//! A job is cut into pieces of one block. Only this module handles short transfers and transient errors.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Instant;

use futures::channel::oneshot;
use parking_lot::Mutex;

use super::queue::{DriveQueues, Request};
use super::shared_memory::missing_page;
use super::{Buffer, DriveError, Engine, EngineStats, Segment, SharedMemory, validate};
use crate::base::error::{Errno, Error, Result};

/// How many attempts in a row may move nothing before a piece fails.
const MOST_EMPTY_ATTEMPTS: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    Sync,
}

/// A job owns its memory, which therefore outlives every piece.
pub(super) enum JobMemory {
    None,
    Exclusive(Buffer),
    /// Only ever written to the drive.
    ReadOnly(Arc<Buffer>),
    Shared(Arc<SharedMemory>),
}

pub(super) type Outcome = (JobMemory, Result<(), DriveError>);

/// Reports its outcome when its last piece is dropped.
pub(super) struct Job {
    operation: Operation,
    memory: JobMemory,
    sector: usize,
    validate: bool,
    stats: Arc<EngineStats>,
    queues: Arc<Queues>,
    failure: Mutex<Option<DriveError>>,
    report: Option<oneshot::Sender<Outcome>>,
}

impl Job {
    pub fn new(engine: &Engine, operation: Operation, memory: JobMemory) -> (Arc<Self>, oneshot::Receiver<Outcome>) {
        let (report, outcome) = oneshot::channel();
        let job = Self {
            operation,
            memory,
            sector: engine.sector,
            validate: engine.options.validate,
            stats: engine.stats.clone(),
            queues: engine.queues.clone(),
            failure: Mutex::new(None),
            report: Some(report),
        };
        (Arc::new(job), outcome)
    }

    pub fn cut(self: &Arc<Self>, whole: &Segment, block_size: u64) -> impl Iterator<Item = Piece> {
        let block = block_size as usize;
        (0..whole.len.max(1)).step_by(block).map(move |skip| {
            let len = block.min(whole.len - skip);
            let required = whole.required.saturating_sub(skip).min(len);
            let segment =
                Segment { offset: whole.offset + skip as u64, at: whole.at + skip, len, required, ..whole.clone() };
            Piece { job: self.clone(), segment, moved: 0, empty_attempts: 0, started: None, settled: false }
        })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let result = self.failure.get_mut().take().map_or(Ok(()), Err);
        if let Some(report) = self.report.take() {
            _ = report.send((std::mem::replace(&mut self.memory, JobMemory::None), result));
        }
    }
}

pub struct Piece {
    job: Arc<Job>,
    segment: Segment,
    moved: usize,
    empty_attempts: u32,
    started: Option<Instant>,
    settled: bool,
}

pub type Queues = DriveQueues<Piece>;

impl Request for Piece {
    fn bytes(&self) -> u64 {
        self.segment.len as u64
    }

    fn is_read(&self) -> bool {
        self.operation() == Operation::Read
    }
}

impl Piece {
    pub fn operation(&self) -> Operation {
        self.job.operation
    }

    pub fn segment(&self) -> &Segment {
        &self.segment
    }

    /// The file offset and length that are still to move.
    pub fn remaining(&self) -> (u64, usize) {
        (self.segment.offset + self.moved as u64, self.segment.len - self.moved)
    }

    /// The address of the piece's bytes from `skip` on; valid while the piece lives.
    fn pointer(&self, skip: usize) -> *mut u8 {
        let (at, len) = (self.segment.at + skip, self.segment.len - skip);
        match &self.job.memory {
            JobMemory::None => std::ptr::dangling_mut(),
            JobMemory::Exclusive(buffer) => buffer.pointer(at, len),
            JobMemory::ReadOnly(buffer) => buffer.pointer(at, len),
            JobMemory::Shared(memory) => memory.pointer(at, len),
        }
    }

    /// Starts the clock, and gives the address of what is still to move.
    pub(super) fn begin_attempt(&mut self) -> *mut u8 {
        self.started.get_or_insert_with(Instant::now);
        self.pointer(self.moved)
    }

    pub(super) fn pool_offset(&self) -> Option<usize> {
        match &self.job.memory {
            JobMemory::Exclusive(buffer) => Some(buffer.pool_offset()),
            JobMemory::ReadOnly(buffer) => Some(buffer.pool_offset()),
            JobMemory::None | JobMemory::Shared(_) => None,
        }
    }

    /// Makes one attempt with a blocking call that moves at most `most` bytes.
    pub fn attempt_blocking(&mut self, most: usize) -> Result<usize, Errno> {
        let pointer = self.begin_attempt().cast();
        let (offset, len) = self.remaining();
        let file = self.segment.file.as_raw_fd();
        // SAFETY: the job keeps the memory alive, and only reads into memory that nobody borrows.
        let moved = unsafe {
            match self.operation() {
                Operation::Read => libc::pread(file, pointer, len.min(most), offset as i64),
                Operation::Write => libc::pwrite(file, pointer, len.min(most), offset as i64),
                Operation::Sync => libc::fsync(file) as isize,
            }
        };
        usize::try_from(moved).map_err(|_| Error::from(std::io::Error::last_os_error()).errno)
    }

    /// Takes the result of an attempt. Gives the piece back if it needs another.
    pub fn attempted(mut self, result: Result<usize, Errno>) -> Option<Self> {
        let Some(outcome) = self.advance(result) else {
            self.job.stats.retries.add(1);
            return Some(self);
        };
        if let Some(started) = self.started {
            self.job.stats.completion_latency.record(started.elapsed());
        }
        let outcome = outcome.and_then(|()| self.check());
        self.settle(outcome);
        None
    }

    fn advance(&mut self, result: Result<usize, Errno>) -> Option<Result<()>> {
        let reached = match result {
            Ok(count) => self.moved + count,
            Err(Errno::INTR | Errno::AGAIN | Errno::CANCELED | Errno::NOMEM) => self.moved,
            Err(Errno::FAULT) => return Some(Err(missing_page())),
            Err(errno) => return Some(Err(errno.into())),
        };
        if result.is_ok() && reached >= self.segment.required {
            let past_the_end = self.segment.len.saturating_sub(reached);
            if past_the_end > 0 && self.operation() == Operation::Read {
                // SAFETY: the rest of this piece, which a read is entitled to overwrite. Shared memory, which may
                // lack a page, is only given ranges that the file holds whole.
                unsafe { self.pointer(reached).write_bytes(0, past_the_end) };
            }
            return Some(Ok(()));
        }
        // Direct I/O can only resume on a sector boundary.
        let resume_at = reached - reached % self.job.sector;
        self.empty_attempts = if resume_at > self.moved { 0 } else { self.empty_attempts + 1 };
        self.moved = resume_at;
        let end = self.segment.offset + reached as u64;
        match result {
            Ok(count)
                if self.operation() == Operation::Read && (count == 0 || self.empty_attempts > MOST_EMPTY_ATTEMPTS) =>
            {
                Some(Err(Error::io(format!("the backing file ends early, at byte {end}"))))
            }
            _ if self.empty_attempts > MOST_EMPTY_ATTEMPTS => {
                Some(Err(Error::io(format!("the drive makes no progress at byte {end}"))))
            }
            _ => None,
        }
    }

    fn check(&self) -> Result<()> {
        if !self.job.validate || self.operation() == Operation::Sync {
            return Ok(());
        }
        let mut moved = vec![0; self.segment.required];
        match &self.job.memory {
            JobMemory::Shared(memory) => memory.copy_out(self.segment.at, &mut moved),
            // SAFETY: the transfer is over, and `required` is within the piece.
            _ => unsafe { self.pointer(0).copy_to_nonoverlapping(moved.as_mut_ptr(), moved.len()) },
        }
        self.job.stats.validated_bytes.add(moved.len() as u64);
        validate::compare(&self.segment.file, self.segment.offset, &moved)
    }

    fn settle(&mut self, outcome: Result<()>) {
        self.settled = true;
        self.job.queues.finish(self.segment.drive, self.bytes());
        let drive = &self.job.stats.drives[self.segment.drive];
        let (calls, bytes) = match (outcome, self.operation()) {
            (Err(error), _) => {
                drive.errors.add(u64::from(error.errno != Errno::FAULT));
                self.job.failure.lock().get_or_insert(DriveError { drive: self.segment.drive, error });
                return;
            }
            (Ok(()), Operation::Sync) => return,
            (Ok(()), Operation::Read) => (&drive.reads, &drive.read_bytes),
            (Ok(()), Operation::Write) => (&drive.writes, &drive.written_bytes),
        };
        calls.add(1);
        bytes.add(self.segment.len as u64);
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        if !self.settled {
            self.settle(Err(Error::io("the engine stopped before the transfer was done")));
        }
    }
}

/// Writes a file's dirty pages and waits, without the journal commit and drive flush of `fsync`.
pub fn write_out_cached_pages(file: &impl AsRawFd) {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: the call takes no pointers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) };
}
