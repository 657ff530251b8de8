//! An open file.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use rustix::fs::FileType;

use super::Volume;
use super::page_cache::KernelPages;
use crate::base::error::{Errno, Error, Result};
use crate::base::range_lock::{Claim, LockMode};
use crate::base::ranges::{EVERYTHING, Span};
use crate::base::task;
use crate::base::text::stable_hash;
use crate::cache::CachedFile;
use crate::engine::Requester;
use crate::policy::ReadAhead;
use crate::store::{Entry, Writer};

#[derive(Clone, Copy, Default)]
pub struct OpenMode {
    pub reads: bool,
    pub writes: bool,
    pub appends: bool,
    pub executes: bool,
    /// As `O_DIRECT`.
    pub is_direct: bool,
    /// Its file gets a name once it is whole on the drives.
    pub is_draft: bool,
    /// The kernel may keep pages of the file while this handle lasts.
    pub by_kernel: bool,
    /// The process whose accesses these are.
    pub client: u32,
}

pub struct Handle {
    pub(super) id: u64,
    pub(super) volume: Arc<Volume>,
    pub(super) file: Arc<CachedFile>,
    pub(super) mode: OpenMode,
    /// Where the file was when it was opened.
    pub(super) path: Arc<Path>,
    pub(super) path_hash: u64,
    pub(super) read_ahead: Mutex<ReadAhead>,
    /// The processes that have written through it, and not closed it since.
    pub(super) writing_processes: Mutex<Vec<u32>>,
    /// A descriptor of it was closed since it was last written through.
    pub(super) is_closed: AtomicBool,
    /// It counts among its node's `authors`.
    is_author: AtomicBool,
    pub(super) kernel_pages: Arc<KernelPages>,
}

impl Volume {
    pub fn open_file(self: &Arc<Self>, entry: &Arc<Entry>, mode: OpenMode) -> Result<Arc<Handle>> {
        let handle = self.open_even_if_lost(entry, mode)?;
        if !mode.reads {
            return Ok(handle);
        }
        // Some clients check nothing but `open`.
        if let Err(error) = handle.file.stored.check_intact(&EVERYTHING) {
            return Err(if self.discard_damaged(entry) { Errno::STALE.into() } else { error });
        }
        if handle.size() > 0 {
            self.count_read(entry);
        }
        Ok(handle)
    }

    fn open_even_if_lost(self: &Arc<Self>, entry: &Arc<Entry>, mode: OpenMode) -> Result<Arc<Handle>> {
        self.open_as(entry, mode, entry.path())
    }

    /// `path` is for labels, the learner and the trace.
    pub(super) fn open_as(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        mode: OpenMode,
        path: Option<PathBuf>,
    ) -> Result<Arc<Handle>> {
        match entry.kind {
            FileType::RegularFile => {}
            FileType::Directory => return Err(Errno::ISDIR.into()),
            _ => return Err(Error::invalid("it is not a regular file")),
        }
        if mode.writes {
            self.check_writable()?;
        }
        // Counted first, so that an unlink cannot delete the data while it is being opened.
        let kernel_pages = self.nodes.update(entry, |node| {
            if entry.is_deleted.load(SeqCst) || entry.is_evicted.load(SeqCst) {
                return Err(Errno::STALE);
            }
            node.handles += 1;
            node.kernel_handles += u32::from(mode.by_kernel);
            node.executions += u32::from(mode.executes);
            Ok(node.kernel_pages.get_or_insert_default().clone())
        })?;
        let file = self.cache.open(entry).inspect_err(|_| self.uncount_handle(entry, mode))?;
        let path: Arc<Path> = path.unwrap_or_else(|| format!("/unlinked/{}", entry.id).into()).into();
        Ok(Arc::new(Handle {
            id: self.next_handle.fetch_add(1, SeqCst),
            volume: self.clone(),
            file,
            mode,
            path_hash: stable_hash(&*path),
            path,
            read_ahead: Mutex::default(),
            writing_processes: Mutex::default(),
            is_closed: AtomicBool::new(false),
            is_author: AtomicBool::new(false),
            kernel_pages,
        }))
    }

    fn uncount_handle(self: &Arc<Self>, entry: &Arc<Entry>, mode: OpenMode) {
        let leaves_pages = self.nodes.update(entry, |node| {
            node.handles -= 1;
            node.kernel_handles -= u32::from(mode.by_kernel);
            node.executions -= u32::from(mode.executes);
            if self.keeps_kernel_pages.load(SeqCst) {
                return false;
            }
            let kernel_pages = if node.handles == 0 { node.kernel_pages.take() } else { node.kernel_pages.clone() };
            node.kernel_handles == 0 && kernel_pages.is_some_and(|pages| pages.clear())
        });
        if leaves_pages {
            // The next open would drop them unused.
            let (volume, id) = (self.clone(), entry.id);
            task::spawn(async move { _ = volume.on_kernel(move |kernel| kernel.drop_pages(id, &EVERYTHING)).await });
        }
        self.reap_later(entry.clone());
    }

    /// Opens with `O_TRUNC`.
    pub async fn open_emptied(self: &Arc<Self>, entry: &Arc<Entry>, mode: OpenMode) -> Result<Arc<Handle>> {
        // With O_RDONLY, the kernel looks for a running program only after we have emptied the file.
        if !mode.writes && self.nodes.update(entry, |node| node.executions > 0) {
            return Err(Errno::TXTBSY.into());
        }
        let handle = self.open_even_if_lost(entry, mode)?;
        handle.empty().await?;
        Ok(handle)
    }
}

impl Handle {
    pub fn mode(&self) -> OpenMode {
        self.mode
    }

    /// `O_TRUNC`, or `ftruncate` to nothing. Either begins a rewrite.
    pub async fn empty(&self) -> Result<()> {
        self.become_author();
        self.volume.truncate(&self.file, 0, self.mode.writes.then(|| self.as_overwriter())).await
    }

    /// Its client has asked for a file with nothing in it.
    pub fn become_author(&self) {
        if !self.is_author.swap(true, SeqCst) {
            self.volume.nodes.update(self.entry(), |node| node.authors += 1);
        }
    }

    /// A client that writes past the end of an expendable file may believe that it wrote the start before, when in
    /// truth that was evicted, and this very call has made the file anew.
    pub(super) fn distrust_gap_before(&self, start: u64) {
        let (volume, entry) = (&self.volume, self.entry());
        if start > self.size() && volume.expendables.hold(entry) && volume.nodes.update(entry, |node| node.authors == 0)
        {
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

    /// An expendable file that a read fails on has gone by the time the reader hears of that. True if it has.
    pub async fn discard_if_damaged(&self, error: &Error) -> bool {
        if error.errno != Errno::IO || !self.volume.expendables.are_in_use() {
            return false;
        }
        task::leave_io_thread().await;
        let stored = &self.file.stored;
        let is_being_filled =
            !stored.has_lost_any(&EVERYTHING) && stored.has_unfinished_writers() && !stored.unreadable().is_empty();
        !is_being_filled && self.volume.discard_damaged(self.entry())
    }

    pub fn can_read(&self) -> bool {
        self.mode.reads
    }

    pub fn size(&self) -> u64 {
        self.file.stored.size()
    }

    /// Takes a place among the control commands on this file.
    pub fn queue_command(&self, span: Span, mode: LockMode) -> Claim {
        let order = self.volume.nodes.update(self.entry(), |node| node.order.get_or_insert_default().clone());
        order.claim(span, mode)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.mode.writes {
            self.finish_on_drop();
        }
        if *self.is_author.get_mut() {
            self.volume.nodes.update(self.entry(), |node| node.authors -= 1);
        }
        // Its client has a cache of its own. The next file gets these buffers while the processor still caches them.
        if self.mode.is_direct && self.entry().has_single_use_id() {
            self.volume.cache.drop_unused(&self.file);
        }
        self.volume.uncount_handle(self.entry(), self.mode);
    }
}
