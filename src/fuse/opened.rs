//! What the kernel's file handles stand for.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fuser::FileHandle;
use lru::LruCache;
use parking_lot::{Mutex, RwLock};

use super::stream::LineStream;
use crate::base::error::{Errno, Result};
use crate::base::process::Caller;
use crate::base::quota::Share;
use crate::control::Session;
use crate::volume::{Handle, Listing};

const KNOWN_THREADS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

#[derive(Clone)]
pub enum Opened {
    File(Arc<Handle>),
    Directory(Arc<Mutex<Listing>>),
    /// Stats or metrics, as they were at the last read from the start.
    Report(Arc<(Mutex<Vec<u8>>, Share)>),
    Control(Arc<Session>, Option<Arc<LineStream>>),
    Trace(Arc<LineStream>),
}

pub struct HandleTable {
    handles: RwLock<HashMap<u64, Opened>>,
    next: AtomicU64,
    processes: Mutex<LruCache<u32, u32>>,
}

impl Default for HandleTable {
    fn default() -> Self {
        Self {
            handles: RwLock::default(),
            next: AtomicU64::new(1),
            processes: Mutex::new(LruCache::new(KNOWN_THREADS)),
        }
    }
}

impl HandleTable {
    pub fn add(&self, opened: Opened) -> FileHandle {
        let number = self.next.fetch_add(1, Relaxed);
        self.handles.write().insert(number, opened);
        FileHandle(number)
    }

    pub fn get(&self, handle: FileHandle) -> Result<Opened> {
        Ok(self.handles.read().get(&handle.0).ok_or(Errno::BADF)?.clone())
    }

    pub fn file(&self, handle: FileHandle) -> Result<Arc<Handle>> {
        match self.get(handle)? {
            Opened::File(file) => Ok(file),
            _ => Err(Errno::INVAL.into()),
        }
    }

    pub fn remove(&self, handle: FileHandle) -> Option<Opened> {
        self.handles.write().remove(&handle.0)
    }

    /// A stale answer, after a thread id is reused, only blurs what the learner sees.
    pub fn process_of(&self, caller: &Caller) -> u32 {
        if let Some(&process) = self.processes.lock().get(&caller.thread) {
            return process;
        }
        let process = caller.process();
        self.processes.lock().put(caller.thread, process);
        process
    }
}
