//! The filesystem, usable without a mount. Every route to a file's bytes passes here.

mod access;
mod allocate;
mod attributes;
mod closing;
mod coherence;
mod commits;
mod counters;
mod durability;
mod expendable;
mod handle;
mod hints;
mod kernel;
mod labels;
mod lease;
mod lifecycle;
mod listing;
mod mapped_files;
mod names;
mod nodes;
mod observation;
mod observer;
mod open_mode;
mod page_cache;
mod paths;
mod prefetcher;
mod publish;
mod read;
mod read_out;
mod recent;
mod sizer;
mod space;
mod stats;
mod trace;
mod transfer;
mod transfer_limits;
mod truncation;
mod write;

use std::sync::Arc;

pub use access::Direction;
pub use attributes::Changes;
pub use commits::FlushMode;
pub use expendable::{DirectoryStats, Limit};
pub use handle::Handle;
pub use hints::{Hint, hint_tree, permit_hint};
pub use kernel::{KernelCache, Retention};
pub use labels::Label;
pub use listing::Listing;
pub use open_mode::{AccessMode, OpenMode, Opener};
pub use page_cache::Caching;
pub use paths::{READ, Resolved, RootedPath, WRITE, permit};
pub use publish::Draft;
pub use read::Destination;
pub use read_out::{LostRanges, read_out};
pub use stats::stats_of;
pub use transfer::Chunking;
pub use transfer_limits::AssuredTurns;
pub use write::{QueuedWrite, Source, WriteRequest};

use crate::base::error::{Context, Result};
use crate::base::measure::Counter;
use crate::base::notices::Notices;
use crate::base::quota::Users;
use crate::base::ranges::EVERYTHING;
use crate::base::{spare_threads, task};
use crate::cache::{Cache, CacheSize};
use crate::engine::{Clock, Engine, EngineOptions, Pool};
use crate::store::{Entry, SetOptions, Store, StoreSet};

/// The name, in every directory, that the mount keeps for its control files.
pub const SPECIAL_DIRECTORY: &str = ".spillfs";

/// Whether the kernel may still send requests when the volume shuts down.
#[derive(Clone, Copy, PartialEq)]
pub enum Clients {
    Gone,
    Connected,
}

#[derive(Clone, Copy, Debug)]
pub struct VolumeOptions {
    pub cache_size: CacheSize,
    pub flush: FlushMode,
    pub learns: bool,
    pub read_only: bool,
    pub users: Users,
    /// How the learner times clients' pauses: `Instant::elapsed`, unless a test simulates time.
    pub clock: Clock,
}

/// Puts the components together. No component refers to the volume, and each refers only to those that are made before
/// it.
pub struct Volume {
    pub options: VolumeOptions,
    pub store: Arc<Store>,
    pub root: Arc<Entry>,
    pub notices: Arc<Notices>,
    cache: Arc<Cache>,
    lifecycle: Arc<lifecycle::Lifecycle>,
    pub kernel: Arc<kernel::Kernel>,
    commits: Arc<commits::Commits>,
    pub nodes: Arc<nodes::Nodes>,
    pub expendables: Arc<expendable::Expendables>,
    pub space: Arc<space::Space>,
    pub names: names::Names,
    pub listings: listing::Listings,
    pub prefetcher: Arc<prefetcher::Prefetcher>,
    pub sizer: Arc<sizer::Sizer>,
    transfers: transfer_limits::TransferLimits,
    truncation: Arc<truncation::Truncation>,
    pub attributes: attributes::Attributes,
    pub durability: Arc<durability::Durability>,
    pub observer: observer::Observer,
    /// Bytes of writes that were copied aside to wait for their range.
    parked_bytes: Counter,
}

impl Volume {
    /// Opens the stores and starts the engine. Call `durability.recover` next.
    pub fn open(set: &SetOptions, engine: EngineOptions, options: VolumeOptions) -> Result<Arc<Self>> {
        spare_threads::reserve().context(|| "cannot start threads; raise `ulimit -u`")?;
        let notices = Arc::new(Notices::default());
        let set = StoreSet::open(set, &notices)?;
        let pool = Pool::new(options.cache_size.shape(engine.block_size, &notices)?, &notices)?;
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
        let (lifecycle, kernel) =
            (Arc::new(lifecycle::Lifecycle::new(options.read_only)), Arc::new(kernel::Kernel::new()));
        let commits = Arc::new(commits::Commits::new(options.flush, store.clone(), cache.clone(), lifecycle.clone()));
        let nodes = Arc::new(nodes::Nodes::new(&root, cache.clone(), kernel.clone(), commits.clone()));
        let expendables =
            expendable::Expendables::new(options.users, store.clone(), cache.clone(), nodes.clone(), lifecycle.clone());
        let expendables = Arc::new(expendables);
        let space = space::Space::new(store.clone(), cache.clone(), nodes.clone(), expendables.clone());
        let prefetcher =
            prefetcher::Prefetcher::new(&options, root.clone(), cache.clone(), nodes.clone(), lifecycle.clone());
        let prefetcher = Arc::new(prefetcher);
        let truncation = Arc::new(truncation::Truncation {
            lifecycle: lifecycle.clone(),
            cache: cache.clone(),
            commits: commits.clone(),
            expendables: expendables.clone(),
            space: space.clone(),
        });
        Ok(Arc::new(Self {
            attributes: attributes::Attributes {
                cache: cache.clone(),
                kernel: kernel.clone(),
                space: space.clone(),
                truncation: truncation.clone(),
            },
            durability: Arc::new(durability::Durability {
                store: store.clone(),
                root: root.clone(),
                cache: cache.clone(),
                lifecycle: lifecycle.clone(),
                commits: commits.clone(),
                expendables: expendables.clone(),
            }),
            observer: observer::Observer::new(options.users, lifecycle.clone(), prefetcher.clone()),
            names: names::Names {
                lifecycle: lifecycle.clone(),
                cache: cache.clone(),
                commits: commits.clone(),
                nodes: nodes.clone(),
                expendables: expendables.clone(),
                space: space.clone(),
            },
            sizer: Arc::new(sizer::Sizer::new(cache.clone(), nodes.clone(), prefetcher.clone())),
            listings: listing::Listings::new(options.users),
            transfers: transfer_limits::TransferLimits::new(store.set.members.len()),
            parked_bytes: Counter::default(),
            options,
            store,
            root,
            notices,
            cache,
            lifecycle,
            kernel,
            commits,
            nodes,
            expendables,
            space,
            prefetcher,
            truncation,
        }))
    }

    #[cfg(test)]
    pub fn cache(&self) -> &Arc<Cache> {
        &self.cache
    }

    /// Writes everything out, unless the volume is scratch, and refuses changes from then on.
    pub fn shut_down(&self, clients: Clients) -> Result<()> {
        if self.store.set.is_scratch() {
            self.lifecycle.begin_closing();
            self.expendables.close();
            for file in self.cache.all_files() {
                let _no_access = task::block_on(file.ranges.exclusive(EVERYTHING));
                task::block_on(self.commits.abandon(&file));
            }
            return Ok(());
        }
        _ = self.store.set.announce_closing();
        if clients == Clients::Connected {
            self.kernel.tell(|kernel| {
                self.nodes.all_open_in_kernel().into_iter().for_each(|id| kernel.drop_pages(id, &EVERYTHING));
                kernel.await_write_backs().unwrap_or_else(|error| tracing::error!("{error}"));
                // Clients that are still connected may yet unlink a file, which the next mount must then sweep up.
                self.store.scan_at_next_mount();
            });
        }
        self.lifecycle.begin_closing();
        let flushed = task::block_on(self.commits.flush_all());
        self.cache.wake_prefetchers();
        self.expendables.close();
        self.store.close(&|| self.durability.lose_unsynced()).and(flushed)
    }
}
