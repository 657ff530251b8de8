//! Keeps clients from hearing of the daemon's death while their memory may still change.
//!
//! The drives finish a killed daemon's transfers. The kernel fails clients' calls only when the last descriptor
//! of the FUSE connection is closed, so whatever does the I/O holds one for as long as memory is registered.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::base::error::{Context, Result};
use crate::store::Store;

pub struct Connection {
    /// Known once the volume is mounted.
    pub descriptor: Arc<OnceLock<Arc<OwnedFd>>>,
    store: Arc<Store>,
    holds: Mutex<u64>,
}

pub struct ConnectionGuard(Arc<Connection>);

impl Connection {
    pub fn new(store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self { descriptor: Arc::default(), store, holds: Mutex::new(0) })
    }

    pub(super) fn hold(self: &Arc<Self>) -> Result<ConnectionGuard> {
        let mut holds = self.holds.lock();
        if *holds == 0 {
            let descriptor = self.descriptor.get().map(AsFd::as_fd);
            self.store.engine.backend().keep_open(descriptor).context(|| "the rings cannot hold the connection")?;
        }
        *holds += 1;
        Ok(ConnectionGuard(self.clone()))
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        let mut holds = self.0.holds.lock();
        *holds -= 1;
        if *holds == 0 {
            _ = self.0.store.engine.backend().keep_open(None);
        }
    }
}
