//! The fallback where io_uring is blocked: each thread makes one blocking call at a time.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::{Backend, Drives, EngineOptions, EngineStats, Piece, Queues, numa};
use crate::base::error::{Context, Result};
use crate::base::task;

const FEWEST_THREADS_A_DRIVE: usize = 8;

/// Each drive has threads of its own, so that a stuck drive holds up no other.
pub struct Threads {
    drives: Vec<Arc<DriveThreads>>,
    stats: Arc<EngineStats>,
}

#[derive(Default)]
struct DriveThreads {
    is_closed: Mutex<bool>,
    work: Condvar,
}

impl Threads {
    pub fn start(
        options: EngineOptions,
        drives: &Drives,
        queues: &Arc<Queues>,
        stats: &Arc<EngineStats>,
    ) -> Result<Self> {
        let most = ((4 * task::cores()).max(64) / queues.drives()).max(FEWEST_THREADS_A_DRIVE);
        let mut all = Self { drives: Vec::new(), stats: stats.clone() };
        for (drive, rings) in options.rings_by_drive(queues.drives()).enumerate() {
            let threads = Arc::<DriveThreads>::default();
            all.drives.push(threads.clone());
            for index in 0..(rings * options.queue_depth).min(most) {
                let (threads, queues, node) = (threads.clone(), queues.clone(), drives.numa_nodes[drive]);
                let thread = std::thread::Builder::new().name(format!("io-{drive}-{index}"));
                thread.spawn(move || threads.serve(&queues, drive, node)).context(|| "cannot start an I/O thread")?;
            }
        }
        Ok(all)
    }
}

impl DriveThreads {
    fn serve(&self, queues: &Queues, drive: usize, node: Option<usize>) {
        task::this_thread_drives_io();
        if let Some(node) = node {
            numa::run_on(node);
        }
        while let Some(piece) = self.next(queues, drive) {
            task::scope(|| {
                let mut unfinished = Some(piece);
                while let Some(mut piece) = unfinished {
                    let result = piece.attempt_blocking(usize::MAX);
                    unfinished = piece.attempted(result);
                }
            });
        }
    }

    fn next(&self, queues: &Queues, drive: usize) -> Option<Piece> {
        let mut is_closed = self.is_closed.lock();
        while !*is_closed {
            if let Some(piece) = queues.pop(drive) {
                if queues.is_ready(drive) {
                    self.work.notify_one();
                }
                return Some(piece);
            }
            self.work.wait(&mut is_closed);
        }
        None
    }
}

impl Backend for Threads {
    fn wake(&self, drive: usize, _: usize) {
        let (started, threads) = (Instant::now(), &self.drives[drive]);
        // Taking the lock ensures that a thread which found the queue empty is already waiting, and gets the
        // notification.
        drop(threads.is_closed.lock());
        threads.work.notify_one();
        self.stats.submit_latency.record(started.elapsed());
    }

    fn name(&self) -> &'static str {
        "threads"
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        for threads in &self.drives {
            *threads.is_closed.lock() = true;
            threads.work.notify_all();
        }
    }
}
