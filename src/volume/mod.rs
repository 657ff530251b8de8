//! The filesystem, usable without a mount. Every route to a file's bytes passes here.

mod access;
mod durability;
mod expendable;
mod handle;
mod hints;
mod kernel;
mod labels;
mod lease;
mod listing;
mod names;
mod nodes;
mod page_cache;
mod paths;
mod prefetcher;
mod publish;
mod read;
mod read_out;
mod recent;
mod recovery;
mod resize;
mod room;
mod stats;
mod trace;
mod transfer;
mod turns;
mod write;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use serde::Serialize;

pub use access::Direction;
pub use durability::Clients;
pub use expendable::{DirectoryStats, Limit};
pub use handle::{Handle, OpenMode};
pub use hints::Hint;
pub use kernel::KernelCache;
pub use labels::Label;
pub use listing::Listing;
pub use names::Changes;
pub use paths::{READ, Resolved, RootedPath, WRITE};
pub use publish::Draft;
pub use read::Destination;
pub use read_out::LostRanges;
pub use transfer::Chunking;
pub use turns::AssuredTurns;
pub use write::{QueuedWrite, Source, WriteRequest};

use crate::base::error::{Context, Errno, Error, Result};
use crate::base::measure::Counter;
use crate::base::notices::Notices;
use crate::base::quota::{Quota, Users};
use crate::base::{spare_threads, task};
use crate::cache::{Cache, CachedFile};
use crate::engine::{Clock, Engine, EngineOptions, Pool};
use crate::store::{Entry, SetOptions, Store, StoreSet};

/// The name, in every directory, that the mount keeps for its control files.
pub const SPECIAL_DIRECTORY: &str = ".spillfs";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum FlushMode {
    /// `close` returns once the data is with the drive
    Close,
    /// `close` leaves the data in the cache; `fsync`, a lack of room and unmounting write it
    Lazy,
}

#[derive(Clone, Copy, Debug)]
pub struct VolumeOptions {
    pub cache_size: u64,
    pub flush: FlushMode,
    pub learns: bool,
    pub read_only: bool,
    pub users: Users,
    /// How the learner times clients' pauses: [`Instant::elapsed`], unless a replay has none.
    pub clock: Clock,
}

pub struct Volume {
    pub options: VolumeOptions,
    pub store: Arc<Store>,
    pub root: Arc<Entry>,
    pub notices: Arc<Notices>,
    pub kernel: OnceLock<Box<dyn KernelCache>>,
    /// Whether the kernel may keep a file's pages after its last close.
    pub keeps_kernel_pages: AtomicBool,
    pub trace: trace::Trace,
    pub labels: labels::Labels,
    pub expendables: expendable::Expendables,
    cache: Arc<Cache>,
    nodes: nodes::Nodes,
    prefetcher: prefetcher::Prefetcher,
    recent_files: recent::RecentFiles,
    counters: stats::VolumeCounters,
    /// Bounds the threads that copy for transfers, and those that wait on the kernel's page locks.
    copiers: task::Workers,
    invalidators: async_lock::Semaphore,
    transfer_turns: turns::SharedTurns,
    /// Bytes of writes that were copied aside to wait for their range.
    parked_bytes: Counter,
    /// Blocks that chunked transfers may have in flight, beyond the few that each is sure of.
    extra_depth: Arc<Quota>,
    snapshots: Arc<Quota>,
    /// Files whose intent is on record, and that perhaps no handle or block refers to.
    uncommitted: Mutex<HashMap<u64, Arc<CachedFile>>>,
    next_handle: AtomicU64,
    closing: AtomicBool,
    /// A GPU worker has had backing files, and so may hold the space of deleted ones for a moment.
    has_lent_files: AtomicBool,
    started: Instant,
}

impl Volume {
    /// Opens the stores and starts the engine. Call [`Self::recover`] next.
    pub fn open(set: &SetOptions, engine: EngineOptions, options: VolumeOptions) -> Result<Arc<Self>> {
        spare_threads::reserve().context(|| "cannot start threads; raise `ulimit -u`")?;
        let notices = Arc::new(Notices::default());
        let set = StoreSet::open(set, &notices)?;
        let pool = Pool::new(options.cache_size, engine.block_size, &notices)?;
        let engine = Engine::start(engine, &pool, &set.drives(), &notices)?;
        Self::from_parts(set, engine, pool, options, notices)
    }

    pub fn from_parts(
        set: StoreSet,
        engine: Engine,
        pool: Arc<Pool>,
        options: VolumeOptions,
        notices: Arc<Notices>,
    ) -> Result<Arc<Self>> {
        let (store, root) = Store::open(set, engine)?;
        let cache = Cache::new(pool, store.clone(), options.flush == FlushMode::Close);
        let volume = Arc::new(Self {
            prefetcher: prefetcher::Prefetcher::new(&cache, store.set.members.len(), &options),
            nodes: nodes::Nodes::new(&root),
            recent_files: recent::RecentFiles::new(store.most_open_files),
            kernel: OnceLock::new(),
            keeps_kernel_pages: AtomicBool::new(false),
            trace: Default::default(),
            labels: labels::Labels::new(options.users),
            expendables: expendable::Expendables::new(options.users),
            counters: Default::default(),
            copiers: task::Workers::new(task::cores()),
            invalidators: async_lock::Semaphore::new(kernel::most_invalidators()),
            transfer_turns: turns::SharedTurns::new(store.set.members.len()),
            parked_bytes: Counter::default(),
            extra_depth: Quota::new(transfer::MOST_EXTRA_DEPTH, Users::One, "blocks may be in flight", Errno::AGAIN),
            snapshots: Quota::new(listing::MOST_SNAPSHOT_BYTES, options.users, "bytes of names", Errno::NOMEM),
            uncommitted: Mutex::default(),
            next_handle: AtomicU64::new(0),
            closing: AtomicBool::new(false),
            has_lent_files: AtomicBool::new(false),
            started: Instant::now(),
            options,
            store,
            root,
            notices,
            cache,
        });
        let weak = Arc::downgrade(&volume);
        _ = volume.store.free_space.set(Box::new(move |bytes| weak.upgrade().is_some_and(|it| it.free_space(bytes))));
        Ok(volume)
    }

    fn check_writable(&self) -> Result<()> {
        match (self.options.read_only, self.closing.load(SeqCst)) {
            (true, _) => Err(Error::new(Errno::ROFS, "the volume is mounted read-only")),
            (_, true) => Err(Error::new(Errno::NOTCONN, "the volume is being unmounted")),
            _ => Ok(()),
        }
    }
}
