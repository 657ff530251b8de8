//! What a scan has learned of the files. Clients may be served during the scan, so a file is counted at its first
//! lookup, by the scan or by a client. No file can be changed, moved or removed before that lookup.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct Census {
    is_running: AtomicBool,
    tally: Mutex<Tally>,
}

#[derive(Default)]
pub(super) struct Tally {
    inodes: HashSet<u64>,
    pub identities: HashSet<u64>,
    /// Identities from this one on were given out after the scan began.
    pub first_new_identity: u64,
    pub has_unknown_owners: bool,
    pub files: u64,
    pub interrupted: u64,
    pub orphans: u64,
}

impl Census {
    pub fn begin(&self, first_new_identity: u64) {
        *self.tally.lock() = Tally { first_new_identity, ..Tally::default() };
        self.is_running.store(true, SeqCst);
    }

    pub fn is_running(&self) -> bool {
        self.is_running.load(SeqCst)
    }

    /// True if a scan is running and has not counted `inode` yet.
    pub fn claim(&self, inode: u64) -> bool {
        let tally = &mut *self.tally.lock();
        self.is_running() && tally.inodes.insert(inode)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Tally) -> T) -> T {
        change(&mut self.tally.lock())
    }

    pub fn end(&self) -> Tally {
        let tally = &mut *self.tally.lock();
        self.is_running.store(false, SeqCst);
        std::mem::take(tally)
    }
}
