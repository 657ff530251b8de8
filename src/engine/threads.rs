//! The fallback where io_uring is blocked: one blocking call a thread.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use parking_lot::Mutex;

use super::{Backend, EngineOptions, EngineStats, Piece};
use crate::base::error::{Context, Result};
use crate::base::task;

const MOST_THREADS: usize = 64;

pub struct Threads {
    queue: Sender<Piece>,
    stats: Arc<EngineStats>,
}

impl Threads {
    pub fn start(options: EngineOptions, stats: &Arc<EngineStats>) -> Result<Self> {
        let (queue, pieces) = mpsc::channel();
        let pieces = Arc::new(Mutex::new(pieces));
        for index in 0..(options.io_threads * options.queue_depth).min(MOST_THREADS) {
            let pieces = pieces.clone();
            let thread = std::thread::Builder::new().name(format!("io-{index}"));
            thread.spawn(move || serve(&pieces)).context(|| "cannot start an I/O thread")?;
        }
        Ok(Self { queue, stats: stats.clone() })
    }
}

fn serve(pieces: &Mutex<Receiver<Piece>>) {
    task::this_thread_drives_io();
    let next = || pieces.lock().recv().ok();
    while let Some(piece) = next() {
        task::scope(|| {
            let mut unfinished = Some(piece);
            while let Some(mut piece) = unfinished {
                let result = piece.attempt_blocking(usize::MAX);
                unfinished = piece.attempted(result);
            }
        });
    }
}

impl Backend for Threads {
    fn submit(&self, pieces: Vec<Piece>) {
        let started = Instant::now();
        for piece in pieces {
            _ = self.queue.send(piece);
        }
        self.stats.submit_latency.record(started.elapsed());
    }

    fn name(&self) -> &'static str {
        "threads"
    }
}
