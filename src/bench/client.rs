//! A client process: it takes a job on standard input and reports on standard output.

use std::cell::Cell;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{self, FallocateFlags, Mode, OFlags};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::time::{ClockId, clock_gettime};
use serde_json::json;

use super::file_buffer::FileBuffer;
use super::io_buffer::{IoBuffer, IoBuffers};
use super::job::{BenchRoute, ClientJob, ClientOutcome, Message};
use super::transfer_buffer::TransferBuffer;
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::notices::Notices;
use crate::base::process::raise_limits;
use crate::base::size::MIB;
use crate::base::terminal::say;
use crate::base::text::{quoted, unescaped};
use crate::engine::{Drives, Engine, EngineOptions, PAGE, Pool, PoolShape, node_of_device};

const LARGEST_POOL: u64 = 256 * MIB;
/// Calls of 1 MiB, eight at a time, as DeepSpeed makes them.
const MOUNT_CALLER: EngineOptions = EngineOptions {
    block_size: MIB,
    queue_depth: 8,
    io_threads: 1,
    single_submit: false,
    sequential: false,
    validate: false,
};
const TRANSFER_SIZE: u64 = 16 * MIB;
const TRANSFERS_IN_FLIGHT: u64 = 4;
const REPORT_INTERVAL: Duration = Duration::from_millis(100);

pub fn run() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    raise_limits();
    let job = serde_json::from_str(&next_line()?).map_err(|_| Error::invalid("only `spillfs bench` runs this"))?;
    report(&run_job(&job).map_or_else(|error| Message::Failed(error.to_string()), Message::Done));
    Ok(())
}

fn next_line() -> Result<String> {
    Ok(std::io::stdin().lines().next().ok_or_else(|| Error::io("the bench is gone"))??)
}

fn report(message: &Message) {
    say(json!(message));
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn open(path: &str, is_write: bool, notices: &Notices) -> Result<Arc<OwnedFd>> {
    let path = PathBuf::from(unescaped(path)?);
    let access = if is_write { OFlags::RDWR | OFlags::CREATE } else { OFlags::RDONLY };
    let open = |flags| fs::open(&path, access | flags | OFlags::CLOEXEC, Mode::from(0o600));
    let opened = match open(OFlags::DIRECT) {
        Err(Errno::INVAL) => {
            notices.add("a directory refuses O_DIRECT, so the figures include the page cache".into());
            open(OFlags::empty())
        }
        other => other,
    };
    opened.map(Arc::new).context(|| format!("cannot open {}", quoted(&path)))
}

fn run_job(job: &ClientJob) -> Result<ClientOutcome> {
    let notices = Arc::new(Notices::default());
    let files = job.files.iter().map(|path| open(path, job.is_write, &notices)).collect::<Result<Vec<_>>>()?;
    let outcome = match (job.route, &job.mountpoint, files.as_slice()) {
        (BenchRoute::Engine, _, [_, ..]) => through_engine(job, job.engine, &files, &notices),
        (BenchRoute::Mount, _, [_]) => through_engine(job, MOUNT_CALLER, &files, &notices),
        (BenchRoute::ZeroCopy | BenchRoute::Gpu, Some(mountpoint), [file]) => {
            let (mountpoint, chunk) = (PathBuf::from(unescaped(mountpoint)?), TRANSFER_SIZE.min(job.size));
            let buffer = || TransferBuffer::new(&mountpoint, file.as_raw_fd(), job.gpu, chunk as usize);
            timed(job, IoBuffers::prepare(job, chunk, TRANSFERS_IN_FLIGHT, buffer)?, &files, None)
        }
        _ => Err(Error::invalid("the job does not suit its route")),
    }?;
    Ok(ClientOutcome { notices: notices.all(), ..outcome })
}

fn through_engine(
    job: &ClientJob,
    options: EngineOptions,
    files: &[Arc<OwnedFd>],
    notices: &Arc<Notices>,
) -> Result<ClientOutcome> {
    let block = options.block_size;
    let buffers = ((options.queue_depth * options.io_threads.max(files.len())) as u64)
        .min(LARGEST_POOL.min(job.size).div_ceil(block));
    let pool = Pool::new(PoolShape::only_core(buffers * block, block), notices)?;
    // The rings keep their `locks` open past this process's exit. The bench's own files would then keep a mount busy,
    // so a placeholder is given.
    let placeholder = File::open("/dev/null")?;
    let numa_nodes = files.iter().map(|file| node_of_device(rustix::fs::fstat(file).ok()?.st_dev)).collect();
    let drives = Drives { locks: vec![placeholder.as_fd(); files.len()], numa_nodes, sector: PAGE as usize };
    let engine = Engine::start(options, &pool, &drives, notices)?;
    // The daemon reserves space too, because ext4 serialises direct writes that extend a file.
    let reserved = (job.route == BenchRoute::Engine).then(|| job.size.div_ceil(block * files.len() as u64) * block);
    let buffers = IoBuffers::prepare(job, block, buffers, || FileBuffer::new(&engine, &pool, files))?;
    let outcome = timed(job, buffers, files, reserved)?;
    Ok(ClientOutcome {
        latencies: serde_json::from_value(json!(*engine.stats)).map_err(std::io::Error::from)?,
        ..outcome
    })
}

fn timed(
    job: &ClientJob,
    mut buffers: IoBuffers<impl IoBuffer>,
    files: &[Arc<OwnedFd>],
    reserved: Option<u64>,
) -> Result<ClientOutcome> {
    report(&Message::Ready);
    next_line()?;
    let cpu_before = cpu_seconds();
    if let Some(len) = reserved.filter(|_| job.is_write) {
        for file in files.iter() {
            _ = fs::fallocate(file, FallocateFlags::empty(), 0, len);
        }
    }
    let (unreported, reported_at) = (Cell::new(0), Cell::new(Instant::now()));
    let checked_bytes = buffers.run(job, &|bytes| {
        unreported.set(unreported.get() + bytes);
        if reported_at.get().elapsed() >= REPORT_INTERVAL {
            reported_at.set(Instant::now());
            report(&Message::Moved(unreported.take()));
        }
    })?;
    if job.is_write {
        files.iter().try_for_each(fs::fsync).context(|| "the final sync failed")?;
    }
    let cpu_seconds = cpu_seconds() - cpu_before;
    report(&Message::Finished);
    Ok(ClientOutcome { cpu_seconds, checked_bytes, ..ClientOutcome::default() })
}
