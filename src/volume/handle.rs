//! An open file.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use rustix::fs::FileType;

use super::Volume;
use super::commits::Descriptors;
use super::expendable::Change;
use super::kernel::Retention;
use super::open_mode::{OpenMode, Opener};
use super::page_cache::{Caching, KernelPages};
use crate::base::error::{Errno, Error, Result};
use crate::base::range_lock::{Claim, LockMode};
use crate::base::ranges::{EVERYTHING, Span};
use crate::base::task;
use crate::base::text::stable_hash;
use crate::cache::CachedFile;
use crate::engine::Requester;
use crate::policy::ReadAhead;
use crate::store::{Entry, Writer};

pub struct Handle {
    pub(super) id: u64,
    pub(super) volume: Arc<Volume>,
    pub(super) file: Arc<CachedFile>,
    pub(super) mode: OpenMode,
    /// Where the file was when it was opened.
    pub(super) path: Arc<Path>,
    pub(super) path_hash: u64,
    pub(super) read_ahead: Mutex<ReadAhead>,
    pub(super) descriptors: Descriptors,
    /// The handle counts among its node's `authors`.
    is_author: AtomicBool,
    pub(super) kernel_pages: Arc<KernelPages>,
}

/// For a handle, or for a transfer that overwrites.
pub(super) fn new_writer_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, SeqCst)
}

impl Handle {
    pub fn open(volume: &Arc<Volume>, entry: &Arc<Entry>, mode: OpenMode) -> Result<Arc<Self>> {
        let handle = Self::open_as(volume, entry, mode, entry.path())?;
        if !mode.reads() {
            return Ok(handle);
        }
        // Some clients check nothing but `open`.
        if let Err(error) = handle.file.stored.check_intact(&EVERYTHING) {
            return Err(if volume.expendables.discard_damaged(entry) { Errno::STALE.into() } else { error });
        }
        if handle.size() > 0 {
            volume.expendables.note(Change::Read(entry));
        }
        Ok(handle)
    }

    /// `path` is for labels, the learner and the trace.
    pub(super) fn open_as(
        volume: &Arc<Volume>,
        entry: &Arc<Entry>,
        mode: OpenMode,
        path: Option<PathBuf>,
    ) -> Result<Arc<Self>> {
        match entry.kind {
            FileType::RegularFile => {}
            FileType::Directory => return Err(Errno::ISDIR.into()),
            _ => return Err(Error::invalid("it is not a regular file")),
        }
        if mode.writes() {
            volume.lifecycle.check_writable()?;
        }
        let (file, kernel_pages) = volume.nodes.open(entry, mode)?;
        let path: Arc<Path> = path.unwrap_or_else(|| format!("/unlinked/{}", entry.id).into()).into();
        Ok(Arc::new(Self {
            id: new_writer_id(),
            volume: volume.clone(),
            file,
            mode,
            path_hash: stable_hash(&*path),
            path,
            read_ahead: Mutex::default(),
            descriptors: Descriptors::default(),
            is_author: AtomicBool::new(false),
            kernel_pages,
        }))
    }

    /// Opens with `O_TRUNC`.
    pub async fn open_emptied(volume: &Arc<Volume>, entry: &Arc<Entry>, mode: OpenMode) -> Result<Arc<Self>> {
        // With O_RDONLY, the kernel looks for a running program only after we have emptied the file.
        if !mode.writes() && volume.nodes.is_executing(entry) {
            return Err(Errno::TXTBSY.into());
        }
        let handle = Self::open_as(volume, entry, mode, entry.path())?;
        handle.empty().await?;
        Ok(handle)
    }

    pub fn mode(&self) -> OpenMode {
        self.mode
    }

    /// Decides what the kernel does with the file's pages as it opens this handle. Call it once.
    pub fn choose_caching(&self) -> Caching {
        let may_keep = self.mode.reads() && self.mode.opener == Opener::Kernel;
        match self.volume.kernel.retention() {
            Retention::MappedFiles => {
                let (were_kept, pages) = (self.kernel_pages.are_kept(), &self.kernel_pages);
                let caching = pages.note_open(may_keep && !self.mode.writes());
                if were_kept && caching != Caching::Keep {
                    self.volume.nodes.mapped_files.remove(self.file.id);
                }
                caching
            }
            Retention::Everything if may_keep => Caching::Keep,
            Retention::Everything | Retention::Nothing => Caching::Bypass,
        }
    }

    /// `O_TRUNC`, or `ftruncate` to nothing. Either begins a rewrite.
    pub async fn empty(&self) -> Result<()> {
        self.become_author();
        self.volume.truncation.truncate(&self.file, 0, self.mode.writes().then(|| self.as_overwriter())).await
    }

    /// Notes that the handle's client has created or emptied the file, and so expects its holes to be zeros.
    pub fn become_author(&self) {
        if !self.is_author.swap(true, SeqCst) {
            self.volume.nodes.count_authors(self.entry(), 1);
        }
    }

    /// Makes the gap before `start` an error to read, in an expendable file. The client may have written the start
    /// earlier, to a file that was then evicted, so that this write went to a new file.
    pub(super) fn distrust_gap_before(&self, start: u64) {
        let (volume, entry) = (&self.volume, self.entry());
        if start > self.size() && volume.expendables.covers(entry) && !volume.nodes.has_authors(entry) {
            self.file.stored.distrust_gap_before(start);
        }
    }

    pub(super) fn as_overwriter(&self) -> Writer {
        Writer { id: self.id, only_appends: false }
    }

    pub fn entry(&self) -> &Arc<Entry> {
        &self.file.stored.entry
    }

    pub(super) fn requester(&self) -> Requester {
        Requester::Client(self.mode.client)
    }

    /// Deletes an expendable file on which a read has failed with EIO, before the reader gets the error. True if it was
    /// deleted.
    pub async fn discard_if_damaged(&self, error: &Error) -> bool {
        if error.errno != Errno::IO || !self.volume.expendables.are_in_use() {
            return false;
        }
        task::leave_io_thread().await;
        let stored = &self.file.stored;
        let is_being_filled =
            !stored.has_lost_any(&EVERYTHING) && stored.has_unfinished_writers() && !stored.unreadable().is_empty();
        !is_being_filled && self.volume.expendables.discard_damaged(self.entry())
    }

    pub fn size(&self) -> u64 {
        self.file.stored.size()
    }

    /// Takes a place among the control commands on this file.
    pub fn queue_command(&self, span: Span, mode: LockMode) -> Claim {
        self.volume.nodes.command_order(self.entry()).claim(span, mode)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.mode.writes() {
            self.finish_on_drop();
        }
        if *self.is_author.get_mut() {
            self.volume.nodes.count_authors(self.entry(), -1);
        }
        // A client that uses O_DIRECT on an expendable file has a cache of its own. Freeing the buffers lets the next
        // file reuse them while they are still in the CPU's caches.
        if self.mode.opener == Opener::KernelDirect && self.entry().has_single_use_id() {
            self.volume.cache.drop_unused(&self.file);
        }
        self.volume.nodes.close(self.entry(), self.mode);
        if self.kernel_pages.are_kept() {
            self.volume.sizer.share_out_now();
        }
    }
}
