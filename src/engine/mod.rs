//! Aligned, parallel transfers between memory and backing files.

mod copy;
mod mapping;
mod piece;
mod pool;
mod threads;
mod uring;
mod validate;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use copy::copy_bulk;
pub use mapping::SharedMemory;
pub use piece::{Operation, Piece, write_out_cached_pages};
pub use pool::{Buffer, PAGE, Pool};
pub use uring::probe as probe_io_uring;

use crate::base::error::{Error, Result};
use crate::base::measure::{Counter, Latency};
use crate::base::notices::Notices;
use crate::base::size::MIB;
use piece::{Job, JobMemory};

pub const IO_URING_FIX: &str = "allow io_uring_setup, io_uring_enter and io_uring_register in the container's \
                                seccomp profile, and check the sysctl kernel.io_uring_disabled";
pub const MEMLOCK_FIX: &str =
    "raise `ulimit -l` (LimitMEMLOCK=infinity under systemd, --ulimit memlock=-1 under Docker)";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EngineOptions {
    pub block_size: u64,
    /// Blocks in flight on each thread's ring.
    pub queue_depth: usize,
    pub io_threads: usize,
    pub single_submit: bool,
    pub sequential: bool,
    pub validate: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            block_size: MIB,
            queue_depth: 32,
            io_threads: (crate::base::task::cores() / 4).clamp(2, 8),
            single_submit: false,
            sequential: false,
            validate: false,
        }
    }
}

/// A contiguous stretch of one backing file, and its place in memory.
#[derive(Clone)]
pub struct Segment {
    pub file: Arc<OwnedFd>,
    pub drive: usize,
    pub offset: u64,
    /// Where it lies in the memory it moves to or from.
    pub at: usize,
    pub len: usize,
    /// How much of it the file must hold. A read may meet the end of the file after that.
    pub required: usize,
}

#[derive(Debug)]
pub struct DriveError {
    pub drive: usize,
    pub error: Error,
}

/// Carries pieces out and reports each attempt to [`Piece::attempted`].
pub trait Backend: Send + Sync {
    fn submit(&self, pieces: Vec<Piece>);
    fn name(&self) -> &'static str;
    fn has_registered_buffers(&self) -> bool {
        false
    }

    /// Blocks, for callers that hold a lock.
    fn sync_now(&self, file: &OwnedFd) -> Result<()> {
        Ok(rustix::fs::fsync(file)?)
    }

    /// Blocks.
    fn sync_filesystem(&self, directory: &OwnedFd) -> Result<()> {
        Ok(rustix::fs::syncfs(directory)?)
    }

    /// Has `file` outlive the daemon for as long as its I/O does, even after SIGKILL. `None` lets go of it.
    fn keep_open(&self, _file: Option<BorrowedFd>) -> Result<()> {
        Ok(())
    }
}

#[derive(Default, Serialize)]
pub struct DriveStats {
    pub read_bytes: Counter,
    pub written_bytes: Counter,
    pub reads: Counter,
    pub writes: Counter,
    pub errors: Counter,
}

#[derive(Default, Serialize)]
pub struct EngineStats {
    /// One entry for each system call that submitted work.
    pub submit_latency: Latency,
    /// One entry for each block, from submission to completion.
    pub completion_latency: Latency,
    pub peak_in_flight: std::sync::atomic::AtomicUsize,
    /// Submissions made while earlier ones on the same ring were still in flight.
    pub overlapped_submits: Counter,
    pub retries: Counter,
    pub validated_bytes: Counter,
    #[serde(skip)]
    pub drives: Vec<DriveStats>,
}

impl EngineStats {
    pub fn new(drives: usize) -> Arc<Self> {
        Arc::new(Self { drives: (0..drives).map(|_| DriveStats::default()).collect(), ..Self::default() })
    }
}

pub struct Engine {
    pub options: EngineOptions,
    pub stats: Arc<EngineStats>,
    /// What file offsets and lengths must be multiples of.
    sector: usize,
    backend: Box<dyn Backend>,
}

/// What the engine must know of the drives under it.
pub struct Drives<'a> {
    /// One descriptor a drive, which the rings keep open until their last write has landed, even
    /// after SIGKILL. A lock on it so keeps a successor waiting.
    pub locks: Vec<BorrowedFd<'a>>,
    pub sector: usize,
}

impl Engine {
    pub fn start(options: EngineOptions, pool: &Arc<Pool>, drives: &Drives, notices: &Arc<Notices>) -> Result<Self> {
        let stats = EngineStats::new(drives.locks.len());
        let backend: Box<dyn Backend> = match uring::Rings::start(options, pool, &drives.locks, &stats, notices) {
            Ok(rings) => Box::new(rings),
            Err(error) => {
                notices.add(format!("io_uring is unavailable ({error}), so threads do the I/O; {IO_URING_FIX}"));
                Box::new(threads::Threads::start(options, &stats)?)
            }
        };
        Ok(Self::with_backend(backend, options, drives.sector, stats))
    }

    pub fn with_backend(
        backend: Box<dyn Backend>,
        options: EngineOptions,
        sector: usize,
        stats: Arc<EngineStats>,
    ) -> Self {
        Self { options, stats, sector, backend }
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub async fn read(&self, buffer: Buffer, segments: Vec<Segment>) -> (Buffer, Result<(), DriveError>) {
        match self.run(Operation::Read, JobMemory::Exclusive(buffer), segments).await {
            (JobMemory::Exclusive(buffer), result) => (buffer, result),
            _ => unreachable!("a job returns the memory it was given"),
        }
    }

    pub async fn write(&self, buffer: Arc<Buffer>, segments: Vec<Segment>) -> Result<(), DriveError> {
        self.run(Operation::Write, JobMemory::ReadOnly(buffer), segments).await.1
    }

    pub async fn read_shared(&self, memory: Arc<SharedMemory>, segments: Vec<Segment>) -> Result<(), DriveError> {
        self.run(Operation::Read, JobMemory::Shared(memory), segments).await.1
    }

    pub async fn write_shared(&self, memory: Arc<SharedMemory>, segments: Vec<Segment>) -> Result<(), DriveError> {
        self.run(Operation::Write, JobMemory::Shared(memory), segments).await.1
    }

    /// Syncs files and directories, given with their drives, all at once.
    pub async fn sync(&self, files: Vec<(usize, Arc<OwnedFd>)>) -> Result<(), DriveError> {
        let whole = |(drive, file)| Segment { file, drive, offset: 0, at: 0, len: 0, required: 0 };
        self.run(Operation::Sync, JobMemory::None, files.into_iter().map(whole).collect()).await.1
    }

    async fn run(&self, operation: Operation, memory: JobMemory, segments: Vec<Segment>) -> piece::Outcome {
        let (pieces, outcome) = Job::cut(self, operation, memory, segments);
        self.backend.submit(pieces);
        outcome.await.expect("a job always reports its outcome")
    }
}

/// A path that reaches the very file behind a descriptor.
pub fn descriptor_path(file: impl std::os::fd::AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file.as_fd())).into()
}
