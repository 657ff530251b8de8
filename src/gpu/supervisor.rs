//! The thread that owns a worker process and feeds it one request at a time, so that tasks never block.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::channel::oneshot;
use serde::de::DeserializeOwned;

use super::process::Process;
use super::protocol::{Reply, Request, decode_outcome};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::measure::Counter;
use crate::base::notices::Notices;

/// How soon the death of an idle worker is noticed.
const IDLE_CHECK: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct WorkerCounters {
    pub starts: Counter,
    pub timeouts: Counter,
    pub crashes: Counter,
}

struct QueuedRequest {
    request: Request,
    files: Vec<Arc<OwnedFd>>,
    reply: oneshot::Sender<Reply>,
}

#[derive(Default)]
struct WorkerStatus {
    pid: OnceLock<u32>,
    imports: AtomicU64,
    /// Set once the process has been reaped.
    death: OnceLock<Error>,
}

/// The worker is killed soon after this is dropped.
pub struct Supervisor {
    requests: mpsc::Sender<QueuedRequest>,
    status: Arc<WorkerStatus>,
    ended: oneshot::Receiver<()>,
}

impl Supervisor {
    pub fn start(timeout: Duration, notices: Arc<Notices>, counters: Arc<WorkerCounters>) -> Result<Self> {
        let (requests, queue) = mpsc::channel();
        let (end, ended) = oneshot::channel();
        let status = Arc::<WorkerStatus>::default();
        let supervisor = SupervisorThread { queue, status: status.clone(), notices, counters };
        let supervise = move || {
            supervisor.run(timeout);
            _ = end.send(());
        };
        let thread = std::thread::Builder::new().name("spillfs-gpu".into());
        thread.spawn(supervise).context(|| "cannot start a thread for the GPU worker")?;
        Ok(Self { requests, status, ended })
    }

    /// Fails with [`Self::death`] if the worker dies before it has answered.
    pub async fn call<T: DeserializeOwned>(&self, request: Request, files: Vec<Arc<OwnedFd>>) -> Result<T> {
        match self.queue(request, files).await {
            Ok(reply) => decode_outcome(reply.outcome),
            Err(oneshot::Canceled) => Err(self.death().unwrap_or_else(|| Error::io("the GPU worker is gone"))),
        }
    }

    pub fn queue(&self, request: Request, files: Vec<Arc<OwnedFd>>) -> oneshot::Receiver<Reply> {
        let (reply, answer) = oneshot::channel();
        _ = self.requests.send(QueuedRequest { request, files, reply });
        answer
    }

    /// Returns once the process is gone.
    pub async fn stop(self) {
        drop(self.requests);
        _ = self.ended.await;
    }

    pub fn death(&self) -> Option<Error> {
        self.status.death.get().cloned()
    }

    pub fn pid(&self) -> Option<u32> {
        self.status.pid.get().copied()
    }

    pub fn imports(&self) -> u64 {
        self.status.imports.load(Relaxed)
    }
}

struct SupervisorThread {
    queue: mpsc::Receiver<QueuedRequest>,
    status: Arc<WorkerStatus>,
    notices: Arc<Notices>,
    counters: Arc<WorkerCounters>,
}

impl SupervisorThread {
    /// Requests left unanswered are dropped, which their callers notice, only after the death is recorded.
    fn run(self, timeout: Duration) {
        let mut process = match Process::spawn(timeout) {
            Ok(process) => process,
            Err(error) => return self.record(error),
        };
        self.counters.starts.add(1);
        _ = self.status.pid.set(process.pid());
        while self.status.death.get().is_none() {
            match self.queue.recv_timeout(IDLE_CHECK) {
                Ok(queued) => self.serve(&mut process, queued),
                Err(RecvTimeoutError::Timeout) => process.check_running().unwrap_or_else(|death| self.record(death)),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn serve(&self, process: &mut Process, queued: QueuedRequest) {
        let files: Vec<_> = queued.files.iter().map(AsFd::as_fd).collect();
        match process.exchange(&queued.request, &files) {
            Ok(reply) if reply.broken => {
                process.kill();
                let cause = reply.outcome.err().map(|error| error.to_string()).unwrap_or_default();
                self.record(Error::io(format!("the GPU worker was killed after a device fault ({cause})")));
            }
            Ok(mut reply) => {
                reply.notices.drain(..).for_each(|notice| self.notices.add(notice));
                self.status.imports.store(reply.imports, Relaxed);
                drop(queued.files);
                _ = queued.reply.send(reply);
            }
            Err(death) => self.record(death),
        }
    }

    fn record(&self, death: Error) {
        tracing::warn!("{death}");
        let counter = if death.errno == Errno::TIMEDOUT { &self.counters.timeouts } else { &self.counters.crashes };
        counter.add(1);
        _ = self.status.death.set(death);
    }
}
