//! Keeps a worker process, and passes it several requests at a time without blocking a task.

use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::channel::oneshot;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::process::{Process, socket_pair};
use super::protocol::{self, Request, SOCKETS, decode_outcome};
use super::resource_pool::ResourcePool;
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::measure::Counter;
use crate::base::notices::Notices;
use crate::base::task;

/// How soon the death of an idle worker is noticed.
const IDLE_CHECK: Duration = Duration::from_millis(200);

/// What all of a mount's workers share.
pub struct WorkerEnvironment {
    pub timeout: Duration,
    pub notices: Arc<Notices>,
    /// The mount's FUSE connection, which each worker holds so that no client hears of the daemon's death before the
    /// worker's.
    pub connection: Arc<OnceLock<Arc<OwnedFd>>>,
    pub counters: WorkerCounters,
}

#[derive(Default)]
pub struct WorkerCounters {
    pub starts: Counter,
    pub timeouts: Counter,
    pub crashes: Counter,
    pub cufile_failures: Counter,
}

/// The worker is killed as soon as this is dropped.
pub struct Supervisor {
    worker: Arc<Worker>,
    sockets: ResourcePool<UnixStream>,
    keep_alive: mpsc::Sender<()>,
    ended: oneshot::Receiver<()>,
}

impl Supervisor {
    pub async fn start(environment: Arc<WorkerEnvironment>) -> Result<Self> {
        let ((keep_alive, dropped), (start, started), (end, ended)) =
            (mpsc::channel(), oneshot::channel(), oneshot::channel());
        let supervise = move || match Worker::start(environment) {
            Ok((worker, sockets)) => {
                _ = start.send(Ok((worker.clone(), sockets)));
                worker.watch_until(&dropped);
                _ = end.send(());
            }
            Err(error) => _ = start.send(Err(error)),
        };
        let thread = std::thread::Builder::new().name("spillfs-gpu".into());
        thread.spawn(supervise).context(|| "cannot start a thread for the GPU worker")?;
        let (worker, sockets) = started.await.map_err(|_| Error::io("the GPU worker is gone"))??;
        Ok(Self { worker, sockets: ResourcePool::new(sockets), keep_alive, ended })
    }

    /// Fails with [`Self::death`] if the worker dies before it has answered.
    pub async fn call<T: DeserializeOwned>(&self, request: Request, files: Vec<Arc<OwnedFd>>) -> Result<T> {
        let (socket, worker) = (self.sockets.take().await, self.worker.clone());
        decode_outcome(task::unblock(move || worker.exchange(&socket, &request, &files)).await)
    }

    /// Returns once the process is gone.
    pub async fn stop(self) {
        drop(self.keep_alive);
        _ = self.ended.await;
    }

    pub fn death(&self) -> Option<Error> {
        self.worker.death.get().cloned()
    }

    pub fn pid(&self) -> u32 {
        self.worker.pid
    }

    pub fn environment(&self) -> &WorkerEnvironment {
        &self.worker.environment
    }
}

struct Worker {
    process: Mutex<Process>,
    pid: u32,
    /// Set once the process has been reaped.
    death: OnceLock<Error>,
    environment: Arc<WorkerEnvironment>,
}

impl Worker {
    fn start(environment: Arc<WorkerEnvironment>) -> Result<(Arc<Self>, Vec<UnixStream>)> {
        let pairs: Result<Vec<_>> = (1..SOCKETS).map(|_| socket_pair(environment.timeout)).collect();
        let (mut sockets, theirs): (Vec<_>, Vec<_>) = pairs?.into_iter().unzip();
        let files: Vec<_> = theirs.into_iter().map(Arc::new).chain(environment.connection.get().cloned()).collect();
        let (process, first) = Process::spawn(environment.timeout)?;
        environment.counters.starts.add(1);
        let worker = Self { pid: process.pid(), process: Mutex::new(process), death: OnceLock::new(), environment };
        worker.exchange(&first, &Request::Listen, &files)?;
        sockets.push(first);
        Ok((Arc::new(worker), sockets))
    }

    fn watch_until(&self, dropped: &mpsc::Receiver<()>) {
        while self.death.get().is_none() && dropped.recv_timeout(IDLE_CHECK) == Err(RecvTimeoutError::Timeout) {
            if self.process.lock().has_exited() {
                self.end(|process| process.give_up(&ErrorKind::UnexpectedEof.into()));
            }
        }
        self.process.lock().kill();
    }

    fn exchange(&self, socket: &UnixStream, request: &Request, files: &[Arc<OwnedFd>]) -> Result<Value> {
        // The socket of a worker that was killed may still hold a late reply.
        self.death.get().cloned().map_or(Ok(()), Err)?;
        let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
        let reply = protocol::exchange(socket, request, &files);
        let reply = reply.map_err(|error| self.end(|process| process.give_up(&error)))?;
        match reply.outcome {
            Err(cause) if reply.broken => Err(self.end(|process| {
                process.kill();
                Error::io(format!("the GPU worker was killed after a device fault ({cause})"))
            })),
            outcome => {
                reply.notices.into_iter().for_each(|notice| self.environment.notices.add(notice));
                outcome
            }
        }
    }

    /// The first to call this ends the process and names the cause, and the others wait for that.
    fn end(&self, kill: impl FnOnce(&mut Process) -> Error) -> Error {
        let record = || {
            let (death, counters) = (kill(&mut self.process.lock()), &self.environment.counters);
            tracing::warn!("{death}");
            if death.errno == Errno::TIMEDOUT { &counters.timeouts } else { &counters.crashes }.add(1);
            death
        };
        self.death.get_or_init(record).clone()
    }
}
