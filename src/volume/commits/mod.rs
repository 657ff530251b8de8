//! Writes changes out and commits them. Every commit of the volume is made here, as [`rule`] decides.

mod descriptors;
mod rule;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde::Serialize;

pub(super) use descriptors::Descriptors;
use rule::{Action, Due, Unfinished, Write};
pub(super) use rule::{Closer, Event};

use super::lifecycle::Lifecycle;
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::ranges::{EVERYTHING, Span};
use crate::base::size::MIB;
use crate::base::task;
use crate::cache::{Cache, CachedFile};
use crate::store::Store;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum FlushMode {
    /// `close` returns once the data is with the drive
    Close,
    /// `close` leaves the data in the cache; `fsync`, a lack of room and unmounting write it
    Lazy,
}

pub(super) struct Commits {
    flush: FlushMode,
    store: Arc<Store>,
    cache: Arc<Cache>,
    lifecycle: Arc<Lifecycle>,
    /// Files whose intent is on record, and that perhaps no handle or block refers to. Were such a file forgotten, its
    /// next open would take the intent for a crash's.
    uncommitted: Mutex<HashMap<u64, Arc<CachedFile>>>,
    /// The files that a task waits to commit.
    awaited: Mutex<HashSet<u64>>,
}

impl Commits {
    pub fn new(flush: FlushMode, store: Arc<Store>, cache: Arc<Cache>, lifecycle: Arc<Lifecycle>) -> Self {
        Self { flush, store, cache, lifecycle, uncommitted: Mutex::default(), awaited: Mutex::default() }
    }

    fn decide(&self, file: &CachedFile, event: Event) -> Action {
        let stored = &file.stored;
        let unfinished = match (stored.has_unfinished_overwriters(), stored.has_unfinished_writers()) {
            (true, _) => Unfinished::Overwriters,
            (_, true) => Unfinished::Appenders,
            _ => Unfinished::None,
        };
        let is_due_later = self.flush == FlushMode::Lazy || (stored.entry.is_unlinked() && event != Event::Naming);
        rule::decide(event, unfinished, if is_due_later { Due::Later } else { Due::AtClose })
    }

    /// The caller keeps writes out of all that the action writes.
    async fn act(&self, file: &Arc<CachedFile>, action: Action, own_range: &Span) -> Result<()> {
        match action.write {
            Write::All => self.cache.flush(file, &EVERYTHING).await,
            Write::OwnRange => self.cache.flush(file, own_range).await,
            Write::Nothing | Write::WhenIdle => {}
        }
        task::leave_io_thread().await;
        let committed = if action.write == Write::All { self.commit_clean(file) } else { Ok(()) };
        committed.and(if action.records_size { file.stored.record_closed_size() } else { Ok(()) })
    }

    /// The caller keeps writes out of the file.
    pub async fn handle(&self, file: &Arc<CachedFile>, event: Event) -> Result<()> {
        task::leave_io_thread().await;
        self.act(file, self.decide(file, event), &EVERYTHING).await
    }

    /// Like `handle`, for a caller that holds no claim on the file.
    pub async fn claim_and_handle(&self, file: &Arc<CachedFile>, event: Event) -> Result<()> {
        let _no_writes = file.ranges.shared(EVERYTHING).await;
        self.handle(file, event).await
    }

    /// Ends the changes of the open file with that id, if it has made any. The caller keeps writes out.
    pub fn finish_writer(&self, file: &CachedFile, id: u64) -> Result<Closer> {
        if !file.stored.is_unfinished(id) {
            return Ok(Closer::Bystander);
        }
        // A writer that has just been refused may close because of that, and not because it is done.
        if self.lifecycle.is_closing() {
            return Err(Error::new(Errno::NOTCONN, "the volume was unmounted while the file was being written"));
        }
        file.stored.finish_writer(Some(id));
        Ok(Closer::Writer)
    }

    pub async fn end_transfer(&self, file: &Arc<CachedFile>, span: &Span) -> Result<()> {
        let action = self.decide(file, Event::TransferEnd);
        let _no_writes = file.ranges.shared(if action.write == Write::All { EVERYTHING } else { span.clone() }).await;
        task::leave_io_thread().await;
        file.stored.finish_writer(None);
        self.act(file, action, span).await
    }

    /// Call this when the writable handle with that id is dropped.
    pub async fn release(&self, file: &Arc<CachedFile>, id: u64, closer: Closer) -> Result<()> {
        match self.commit_released(file, id, closer).await {
            // The file has been deleted from the store, so there is nothing left to commit.
            Err(error) if error.errno == Errno::STALE && file.stored.entry.is_unlinked() => Ok(()),
            outcome => outcome,
        }
    }

    async fn commit_released(&self, file: &Arc<CachedFile>, id: u64, closer: Closer) -> Result<()> {
        task::leave_io_thread().await;
        let stored = &file.stored;
        // Claiming the whole file would hold up every later write, and the unfinished writers will commit it anyway.
        let is_left_to_others =
            closer == Closer::Bystander && !stored.is_unfinished(id) && stored.has_unfinished_overwriters();
        if !stored.has_intent() || is_left_to_others || self.lifecycle.is_closing() {
            return Ok(());
        }
        let no_writes = file.ranges.shared(EVERYTHING).await;
        let alone = file.finishing.lock().await;
        task::leave_io_thread().await;
        self.keep_until_committed(file);
        let action = self.decide(file, Event::Release(closer));
        self.act(file, action, &EVERYTHING).await?;
        if action.write != Write::WhenIdle {
            return Ok(());
        }
        stored.release_preallocation()?;
        drop((alone, no_writes));
        self.commit_when_clean(file).await
    }

    async fn commit_when_clean(&self, file: &Arc<CachedFile>) -> Result<()> {
        if !self.awaited.lock().insert(file.id) {
            return Ok(());
        }
        loop {
            file.until_clean().await;
            let _no_writes = file.ranges.shared(EVERYTHING).await;
            if file.is_clean() {
                task::leave_io_thread().await;
                self.awaited.lock().remove(&file.id);
                return if self.lifecycle.is_closing() { Ok(()) } else { self.commit_clean(file) };
            }
        }
    }

    /// Call this after a truncation or an allocation that was no part of a larger change. The caller has the file to
    /// itself.
    pub fn end_reshaping(&self, file: &Arc<CachedFile>) -> Result<()> {
        if file.is_clean() { self.commit_clean(file) } else { Ok(()) }
    }

    fn commit_clean(&self, file: &Arc<CachedFile>) -> Result<()> {
        let mut committed = file.stored.commit();
        // On a copy-on-write filesystem even a record needs new space.
        while committed.as_ref().is_err_and(|error| error.errno == Errno::NOSPC)
            && self.store.free_space.get().is_some_and(|free| free(MIB))
        {
            committed = file.stored.commit();
        }
        self.keep_until_committed(file);
        committed.context(|| "cannot finish writing")
    }

    fn keep_until_committed(&self, file: &Arc<CachedFile>) {
        if file.stored.has_intent() && !file.stored.entry.is_deleted() {
            self.uncommitted.lock().insert(file.id, file.clone());
        } else {
            self.uncommitted.lock().remove(&file.id);
        }
    }

    /// Discards the file's dirty data. Whoever still reads it gets errors.
    pub async fn abandon(&self, file: &CachedFile) {
        self.cache.discard(file, &EVERYTHING).await;
        task::leave_io_thread().await;
        file.stored.abandon();
        self.uncommitted.lock().remove(&file.id);
    }

    /// Writes every file out. Reports the first that has lost data on the way. At the unmount, unfinished writers are
    /// cut off.
    pub async fn flush_all(&self) -> Result<()> {
        let is_last = self.lifecycle.is_closing();
        let flush = async |file: Arc<CachedFile>| {
            let stored = &file.stored;
            if stored.entry.is_unlinked() || !(is_last || stored.has_intent()) {
                return Ok(());
            }
            let _no_writes = file.ranges.shared(EVERYTHING).await;
            task::leave_io_thread().await;
            if !stored.has_intent() {
                return Ok(());
            }
            if is_last {
                // Flush before the loss is recorded. Writing a block back does not clear a loss, and `export --salvage`
                // should find the data on the drive.
                self.cache.flush(&file, &EVERYTHING).await;
                task::leave_io_thread().await;
                stored.cut_off_writers();
            }
            let committed = self.handle(&file, Event::Flush).await.inspect_err(|_| self.store.scan_at_next_mount());
            committed.and_then(|()| stored.check_intact(&EVERYTHING)).context(|| stored.entry.describe())
        };
        let flushed = task::run_all(stream::iter(self.cache.all_files()).map(flush).buffer_unordered(64)).await;
        if is_last {
            self.uncommitted.lock().clear();
        }
        flushed
    }
}
