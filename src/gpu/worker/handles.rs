//! The backing files that stay registered with cuFile between transfers.

use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;

use super::cuda::CudaContext;
use super::cufile::{Cufile, File};
use crate::base::error::Result;
use crate::gpu::route::CopyDirection;

const MOST_HANDLES: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// A handle holds the space of a deleted file for up to this long.
pub const DELETED_FILE_CHECK: Duration = Duration::from_millis(50);

/// Device, inode and direction. The inode's number cannot be reused while its handle is open.
type Key = (u64, u64, CopyDirection);

pub struct Handles {
    cufile: &'static Cufile,
    open: Mutex<LruCache<Key, Arc<File>>>,
}

impl Handles {
    pub fn start(cufile: &'static Cufile, context: &'static CudaContext) -> Result<&'static Self> {
        let handles: &Self = Box::leak(Box::new(Self { cufile, open: Mutex::new(LruCache::new(MOST_HANDLES)) }));
        std::thread::Builder::new().spawn(move || {
            while context.make_current().is_ok() {
                std::thread::sleep(DELETED_FILE_CHECK);
                handles.close_deleted();
            }
        })?;
        Ok(handles)
    }

    pub fn get(&self, file: &OwnedFd, direction: CopyDirection) -> Result<Arc<File>> {
        let status = rustix::fs::fstat(file)?;
        let register = || self.cufile.register_file(file, direction).map(Arc::new);
        self.open.lock().try_get_or_insert((status.st_dev, status.st_ino, direction), register).cloned()
    }

    fn close_deleted(&self) {
        let open: Vec<_> = self.open.lock().iter().map(|(key, file)| (*key, file.clone())).collect();
        for (key, _closed_outside_the_lock) in open.into_iter().filter(|(_, file)| file.is_deleted()) {
            self.open.lock().pop(&key);
        }
    }
}
