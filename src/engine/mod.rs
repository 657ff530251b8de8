//! Aligned, parallel transfers between memory and backing files.

mod buddy;
mod copy;
mod frames;
mod mapping;
mod numa;
mod offer;
mod piece;
mod pool;
mod queue;
mod shared_memory;
mod threads;
mod uring;
mod validate;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

pub use buddy::PAGE;
pub use copy::{copy_bulk, copy_bulk_inspecting};
pub use mapping::HUGE_PAGE;
pub use numa::node_of_device;
pub use piece::{Operation, Piece, Queues, write_out_cached_pages};
pub use pool::{Buffer, ParkedBuffer, Pool, PoolShape};
pub use queue::{BACKGROUND_BYTES_IN_FLIGHT, Clock, Requester};
pub use shared_memory::{SharedMemory, seals_of};
pub use uring::probe as probe_io_uring;

use crate::base::error::{Error, Result};
use crate::base::measure::{Counter, Latency};
use crate::base::notices::Notices;
use crate::base::size::{KIB, MIB};
use crate::base::task;
use piece::{Job, JobMemory};

const LONGEST_BLOCKING_CALL: u64 = 256 * KIB;
pub const IO_URING_FIX: &str = "allow io_uring_setup, io_uring_enter and io_uring_register in the container's \
                                seccomp profile, and check the sysctl kernel.io_uring_disabled";
pub const MEMLOCK_FIX: &str =
    "raise `ulimit -l` (LimitMEMLOCK=infinity under systemd, --ulimit memlock=-1 under Docker)";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EngineOptions {
    pub block_size: u64,
    /// Blocks in flight on each thread's ring.
    pub queue_depth: usize,
    /// Rings, of which each drive gets at least one.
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
            io_threads: (task::cores() / 4).clamp(2, 32),
            single_submit: false,
            sequential: false,
            validate: false,
        }
    }
}

impl EngineOptions {
    /// How many rings serve each of so many drives.
    fn rings_by_drive(self, drives: usize) -> impl Iterator<Item = usize> {
        (0..drives).map(move |drive| (self.io_threads.saturating_sub(drive).div_ceil(drives)).max(1))
    }

    pub fn queues(self, drives: usize, clock: Clock) -> Arc<Queues> {
        let depths = self.rings_by_drive(drives).map(|rings| rings * self.queue_depth);
        Arc::new(Queues::new(depths, self.queue_depth as u64 * self.block_size, clock))
    }
}

/// A contiguous stretch of one backing file, and its place in memory.
#[derive(Clone)]
pub struct Segment {
    pub file: Arc<OwnedFd>,
    pub drive: usize,
    pub offset: u64,
    /// The segment's offset in the memory that it moves to or from.
    pub at: usize,
    pub len: usize,
    /// How many of the segment's bytes the file must hold. A read may meet the end of the file after that.
    pub required: usize,
}

#[derive(Debug)]
pub struct DriveError {
    pub drive: usize,
    pub error: Error,
}

/// Takes pieces from the drives' queues, carries them out, and reports each attempt to [`Piece::attempted`].
pub trait Backend: Send + Sync {
    /// Up to `pieces` more are ready in a drive's queue. When a piece ends, the backend must check the queue without
    /// waiting for this call.
    fn wake(&self, drive: usize, pieces: usize);
    fn name(&self) -> &'static str;
    fn has_registered_buffers(&self) -> bool {
        false
    }

    /// Whether a blocking call on a backing file does what the backend would.
    fn allows_blocking_calls(&self) -> bool {
        false
    }

    /// A blocking `fsync`, for callers that hold a lock and so cannot await.
    fn sync_now(&self, file: &OwnedFd) -> Result<()> {
        Ok(rustix::fs::fsync(file)?)
    }

    /// A blocking `syncfs`.
    fn sync_filesystem(&self, directory: &OwnedFd) -> Result<()> {
        Ok(rustix::fs::syncfs(directory)?)
    }

    /// Keeps `file` open until the daemon's last I/O has ended, even after SIGKILL. `None` releases the file.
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
    pub queues: Arc<Queues>,
    /// What file offsets and lengths must be multiples of.
    sector: usize,
    backend: Box<dyn Backend>,
}

/// What the engine must know of the drives under it.
pub struct Drives<'a> {
    /// One locked descriptor for each drive. The rings keep it open until their last write has ended, even after
    /// SIGKILL, so the next daemon cannot take the lock before then.
    pub locks: Vec<BorrowedFd<'a>>,
    pub numa_nodes: Vec<Option<usize>>,
    pub sector: usize,
}

impl Engine {
    pub fn start(options: EngineOptions, pool: &Arc<Pool>, drives: &Drives, notices: &Arc<Notices>) -> Result<Self> {
        let (stats, queues) =
            (EngineStats::new(drives.locks.len()), options.queues(drives.locks.len(), Instant::elapsed));
        let backend: Box<dyn Backend> = match uring::Rings::start(options, pool, drives, &queues, &stats, notices) {
            Ok(rings) => Box::new(rings),
            Err(error) => {
                notices.add(format!("io_uring is unavailable ({error}), so threads do the I/O; {IO_URING_FIX}"));
                Box::new(threads::Threads::start(options, drives, &queues, &stats)?)
            }
        };
        Ok(Self::with_backend(backend, queues, options, drives.sector, stats))
    }

    pub fn with_backend(
        backend: Box<dyn Backend>,
        queues: Arc<Queues>,
        options: EngineOptions,
        sector: usize,
        stats: Arc<EngineStats>,
    ) -> Self {
        Self { options, stats, queues, sector, backend }
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub async fn read(
        &self,
        buffer: Buffer,
        segments: Vec<Segment>,
        requester: Requester,
    ) -> (Buffer, Result<(), DriveError>) {
        match self.run(Operation::Read, JobMemory::Exclusive(buffer), segments, requester).await {
            (JobMemory::Exclusive(buffer), result) => (buffer, result),
            _ => unreachable!("a job returns the memory it was given"),
        }
    }

    pub async fn write(
        &self,
        buffer: Arc<Buffer>,
        segments: Vec<Segment>,
        requester: Requester,
    ) -> Result<(), DriveError> {
        self.run(Operation::Write, JobMemory::ReadOnly(buffer), segments, requester).await.1
    }

    pub async fn move_shared(
        &self,
        operation: Operation,
        memory: Arc<SharedMemory>,
        segments: Vec<Segment>,
        requester: Requester,
    ) -> Result<(), DriveError> {
        self.run(operation, JobMemory::Shared(memory), segments, requester).await.1
    }

    /// Syncs files and directories, given with their drives, all at once.
    pub async fn sync(&self, files: Vec<(usize, Arc<OwnedFd>)>) -> Result<(), DriveError> {
        let whole = |(drive, file)| Segment { file, drive, offset: 0, at: 0, len: 0, required: 0 };
        self.run(Operation::Sync, JobMemory::None, files.into_iter().map(whole).collect(), Requester::DAEMON).await.1
    }

    /// Raises queued background work to a client's priority. Call it when a client has to wait for that work.
    pub fn promote_background(&self) {
        if self.queues.promote_background() {
            (0..self.queues.drives()).for_each(|drive| self.backend.wake(drive, 1));
        }
    }

    /// Makes a lone small request with a blocking call, since handing it to a ring would take longer than the drive.
    fn ran_here(&self, job: &Arc<Job>, segments: &[Segment]) -> bool {
        let [segment] = segments else { return false };
        let (drive, len) = (segment.drive, segment.len as u64);
        let is_small = len > 0 && len <= LONGEST_BLOCKING_CALL.min(self.options.block_size);
        if !is_small || !self.backend.allows_blocking_calls() || !self.queues.start_at_once(drive, len) {
            return false;
        }
        let mut next = job.cut(segment, len).next();
        while let Some(mut piece) = next {
            let result = piece.attempt_blocking(usize::MAX);
            next = piece.attempted(result);
        }
        // Another piece may have been waiting for this one's place.
        if self.queues.is_ready(drive) {
            self.backend.wake(drive, 1);
        }
        true
    }

    async fn run(
        &self,
        operation: Operation,
        memory: JobMemory,
        mut segments: Vec<Segment>,
        requester: Requester,
    ) -> piece::Outcome {
        let (job, outcome) = Job::new(self, operation, memory);
        if task::may_do_this_io() && requester != Requester::Background && self.ran_here(&job, &segments) {
            segments.clear();
        }
        segments.sort_by_key(|segment| segment.drive);
        for on_drive in segments.chunk_by(|a, b| a.drive == b.drive) {
            let pieces: Vec<_> =
                on_drive.iter().flat_map(|segment| job.cut(segment, self.options.block_size)).collect();
            let (drive, count) = (on_drive[0].drive, pieces.len());
            self.queues.push(drive, requester, pieces.into_iter());
            self.backend.wake(drive, count);
        }
        drop(job);
        outcome.await.expect("a job always reports its outcome")
    }
}

/// A path that reaches the very file behind a descriptor.
pub fn descriptor_path(file: impl std::os::fd::AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file.as_fd())).into()
}
