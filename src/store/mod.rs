//! The on-disk layout, as docs/format.md states it.

mod allocation;
mod attributes;
mod boot;
mod census;
mod commit;
mod default_path;
mod deletion;
mod descriptors;
mod drive_notes;
mod entry;
mod epochs;
mod expendable;
mod extents;
mod file;
mod io;
mod layout;
mod lock;
mod manifest;
mod member;
mod migration;
mod namespace;
mod path;
mod record;
mod record_v1;
mod records;
mod scan;
mod scratch;
mod set;
mod space;
mod state;
mod sums;
mod sync;
mod write_state;
mod xattr;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

pub use allocation::Growth;
pub use attributes::Attributes;
pub use default_path::default_store;
pub use entry::{Entry, FIRST_RESERVED_ID, ROOT_ID};
#[cfg(test)]
pub use epochs::YOUNG_EPOCHS;
pub use epochs::{EPOCH_LENGTH, LoseUnsynced};
pub use file::StoredFile;
pub use manifest::{FORMAT_VERSION, MANIFEST};
pub use member::probe_direct_io;
pub use namespace::{Eviction, NewEntry};
pub use path::{nearest_existing, read_manifest, refuse_if_mistyped, refuse_if_unexpanded};
pub use record::{Expendable, Owner};
pub use scan::{Recovery, Scan};
pub use scratch::{SCRATCH_MARKER, ScratchDirectory, ScratchMountpoint};
pub use set::{SetAccess, SetOptions, StoreSet};
pub use space::Usage;
pub use sums::KnownSums;
pub use write_state::Writer;

use crate::base::error::{Error, Result};
use crate::base::measure::Counter;
use crate::engine::Engine;

/// Bytes that moved between the drives and a client with no checksum, on a volume that has checksums.
#[derive(Default, Serialize)]
pub struct Unchecked {
    pub read_bytes: Counter,
    pub written_bytes: Counter,
}

pub struct Store {
    pub engine: Engine,
    pub set: StoreSet,
    /// How many files' descriptors stay open.
    pub most_open_files: usize,
    pub lost_bytes: Counter,
    pub checksum_failures: Counter,
    pub unchecked: Unchecked,
    /// Frees at least so many bytes for a write that a drive has refused in spite of its reservation. False if it cannot.
    pub free_space: OnceLock<Box<dyn Fn(u64) -> bool + Send + Sync>>,
    entries: Mutex<entry::EntryTable>,
    /// Files with no name left, which hold space until their last user lets go.
    unlinked: Mutex<HashMap<u64, std::sync::Weak<Entry>>>,
    descriptors: descriptors::Descriptors,
    /// Bounds the files with I/O in flight, since each keeps descriptors open outside the descriptor cache.
    io_permits: Arc<async_lock::Semaphore>,
    space: space::Space,
    epochs: epochs::Epochs,
    deletions: deletion::Deletions,
    next_identity: AtomicU64,
    next_serial: AtomicU64,
    census: census::Census,
    /// Some directory has been expendable during this mount.
    has_expendable: AtomicBool,
    /// Some file kept its intent, or some data was not removed, so the next mount must scan.
    needs_scan: AtomicBool,
}

impl Store {
    /// Gives the store and its root directory. Call [`Entry::recover`] on the root before any change.
    pub fn open(set: StoreSet, engine: Engine) -> Result<(Arc<Self>, Arc<Entry>)> {
        let budget = descriptors::budget(set.members.len());
        let most_open_files = (budget / (set.members.len() + 2)).max(4);
        let store = Arc::new(Self {
            engine,
            lost_bytes: Counter::default(),
            checksum_failures: Counter::default(),
            unchecked: Unchecked::default(),
            free_space: OnceLock::new(),
            entries: Mutex::default(),
            unlinked: Mutex::default(),
            descriptors: descriptors::Descriptors::new(budget),
            io_permits: async_lock::Semaphore::new(most_open_files).into(),
            most_open_files,
            space: space::Space::new(set.capacity),
            epochs: epochs::Epochs::load(&set)?,
            deletions: Default::default(),
            next_identity: AtomicU64::new(fastrand::u64(..)),
            next_serial: AtomicU64::new(0),
            census: Default::default(),
            has_expendable: AtomicBool::new(false),
            needs_scan: AtomicBool::new(false),
            set,
        });
        let root = Entry::root(&store)?;
        Ok((store, root))
    }

    pub fn scan_at_next_mount(&self) {
        self.needs_scan.store(true, Relaxed);
    }

    pub fn is_being_scanned(&self) -> bool {
        self.census.is_running()
    }

    /// Some file could not be looked at, so no stripe can be called an orphan.
    pub fn note_scan_failure(&self, failure: &Error) {
        tracing::error!("{failure}");
        self.scan_at_next_mount();
        self.census.update(|tally| tally.has_unknown_owners = true);
    }

    /// Syncs the stores, and records a clean stop unless the next mount must scan. Every file must have been committed.
    pub fn close(&self, lose_unsynced: LoseUnsynced) -> Result<()> {
        self.await_deletions(Duration::MAX);
        self.sync(lose_unsynced)?;
        let needs_scan = self.needs_scan.load(Relaxed) || (self.set.was_unclean && self.is_being_scanned());
        let is_tidy = !needs_scan && namespace::names_in(&self.set.unlinked, |_| true)?.is_empty();
        if self.set.is_durable {
            self.save_stored_bytes();
        }
        self.set.close(is_tidy)
    }
}
