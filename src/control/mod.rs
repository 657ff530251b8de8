//! The control file: a line protocol of sessions, registered buffers and tickets.

mod batch;
mod buffers;
mod caller;
mod checked_transfer;
mod command;
mod connection;
mod execute;
mod expendable;
mod fallbacks;
mod file_handles;
mod input;
mod job;
mod lines;
mod metrics;
mod plan;
mod receiver;
mod register;
mod reply;
mod session;
mod sockets;
mod transfer;
mod typos;
mod view;
mod words;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

pub use job::{Job, JobIdentity};
pub use lines::LONGEST_LINE;
pub use receiver::run_receiver;
pub use session::Session;
pub use typos::has_swallowed_a_limit;
pub use words::significant;

use crate::base::error::Errno;
use crate::base::measure::Counter;
use crate::base::memory::memory_limit;
use crate::base::mounts::Mount;
use crate::base::quota::Quota;
use crate::base::text::escaped;
use crate::gpu::{GpuOptions, Gpus};
use crate::volume::{Volume, stats_of};
use connection::Connection;

/// What all sessions share.
pub struct Control {
    pub volume: Arc<Volume>,
    /// As it was given.
    pub mountpoint: PathBuf,
    pub mount: OnceLock<Mount>,
    /// Whether buffered reads pass through the kernel's page cache.
    pub page_cache: AtomicBool,
    pub connection: Arc<Connection>,
    /// For a mount that `spillfs run` made.
    pub job: OnceLock<Arc<Job>>,
    /// Where the metrics are served over HTTP.
    pub metrics_address: OnceLock<SocketAddr>,
    pub sockets: sockets::Sockets,
    pub file_handles: file_handles::FileHandles,
    gpus: Gpus,
    sessions: Arc<Quota>,
    tickets: Arc<Quota>,
    buffers: Arc<Quota>,
    /// Buffers that are not sealed have a limit of their own, since each keeps a descriptor open.
    shrinkable_buffers: Arc<Quota>,
    registered_bytes: Arc<Quota>,
    /// Limits the plans being loaded and the hints on whole directories, since each takes memory and a thread.
    bulk_permits: Arc<async_lock::Semaphore>,
    /// The unread bytes of all sessions' replies.
    unread_bytes: Arc<Counter>,
    commands: Counter,
    failures: Counter,
    fallbacks: fallbacks::Fallbacks,
    route_bytes: Mutex<BTreeMap<&'static str, u64>>,
}

impl Control {
    pub fn new(volume: Arc<Volume>, mountpoint: PathBuf, gpu: GpuOptions) -> Arc<Self> {
        let (users, connection) = (volume.options.users, Connection::new(volume.store.clone()));
        Arc::new(Self {
            gpus: Gpus::new(gpu, volume.store.clone(), volume.notices.clone(), connection.descriptor.clone()),
            connection,
            volume,
            mountpoint,
            mount: OnceLock::new(),
            job: OnceLock::new(),
            metrics_address: OnceLock::new(),
            page_cache: AtomicBool::new(false),
            sessions: Quota::new(1024, users, "sessions may be open", Errno::MFILE),
            tickets: Quota::new(32_768, users, "tickets may be pending on the mount; wait for some", Errno::AGAIN),
            buffers: Quota::new(16_384, users, "buffers may be registered on the mount", Errno::NOBUFS),
            shrinkable_buffers: Quota::new(
                getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 8,
                users,
                "buffers that are not sealed may be registered on the mount; raise the daemon's `ulimit -n`",
                Errno::NOBUFS,
            ),
            sockets: sockets::Sockets::new(users),
            file_handles: Default::default(),
            fallbacks: Default::default(),
            registered_bytes: Quota::new(
                2 * memory_limit(),
                users,
                "bytes of host memory may be registered on the mount",
                Errno::NOMEM,
            ),
            bulk_permits: Arc::new(async_lock::Semaphore::new(2)),
            unread_bytes: Arc::default(),
            commands: Counter::default(),
            failures: Counter::default(),
            route_bytes: Mutex::new(transfer::route_names().map(|name| (name, 0)).collect()),
        })
    }

    /// Known once it is mounted.
    pub fn device(&self) -> Option<(u32, u32)> {
        self.mount.get().map(|mount| mount.device)
    }

    /// The mountpoint's current path, which changes if a directory above it is renamed. `None` once it is detached.
    pub fn present_mountpoint(&self) -> Option<PathBuf> {
        self.mount.get()?.present_point()
    }

    pub fn stats(&self) -> Value {
        let mut stats = stats_of(&self.volume);
        stats["mountpoint"] = escaped(&self.mountpoint).into();
        stats["metrics_address"] = json!(self.metrics_address.get());
        stats["job_tasks"] = json!(self.job.get().map(|job| job.tasks()));
        stats["modes"]["page_cache"] = json!(self.page_cache);
        stats["route_bytes"] = json!(*self.route_bytes.lock());
        stats["fallbacks"] = json!(self.fallbacks.counts());
        stats["control"] = json!({
            "sessions": self.sessions.used(),
            "pending_tickets": self.tickets.used(),
            "registered_buffers": self.buffers.used(),
            "registered_bytes": self.registered_bytes.used(),
            "commands": self.commands,
            "failures": self.failures,
        });
        stats["gpu"] = self.gpus.stats();
        stats
    }

    pub fn metrics(&self) -> String {
        metrics::render(&self.stats())
    }
}
