//! When data reaches the drive: at close, at fsync, in its own time, and at unmount.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use futures::{StreamExt, stream};

use super::{FlushMode, Handle, Volume};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::range_lock::Claim;
use crate::base::ranges::{EVERYTHING, Span};
use crate::base::size::MIB;
use crate::base::task;
use crate::cache::CachedFile;

const MOST_WRITING_PROCESSES: usize = 64;

/// Whether the kernel may still send requests when the volume shuts down.
#[derive(Clone, Copy, PartialEq)]
pub enum Clients {
    Gone,
    Connected,
}

#[derive(Clone, Copy, PartialEq)]
enum Closer {
    /// It has just finished its changes.
    Writer,
    Bystander,
}

impl Handle {
    pub fn note_writer(&self, process: u32) {
        let mut writing = self.writing_processes.lock();
        if !writing.contains(&process) && writing.len() < MOST_WRITING_PROCESSES {
            writing.push(process);
        }
    }

    /// Of processes that share a descriptor, one that lets go says nothing of whether another is done. If
    /// that was the last close after all, the release follows.
    fn is_finished_by_close_of(&self, process: u32) -> bool {
        let mut writing = self.writing_processes.lock();
        let has_written = writing.contains(&process);
        writing.retain(|&other| other != process);
        writing.is_empty() && (has_written || process == self.mode.client)
    }

    /// What `close` does.
    pub async fn flush(&self, process: u32) -> Result<()> {
        if !self.mode.writes {
            return Ok(());
        }
        self.is_closed.store(true, SeqCst);
        let (started, _no_writes) = (Instant::now(), self.file.ranges.shared(EVERYTHING).await);
        task::leave_io_thread().await;
        let has_finished = self.is_finished_by_close_of(process) && self.finish_as_writer()?;
        let committed = match self.volume.defers_write_back(&self.file) {
            true => Ok(()),
            false => self.volume.commit_claimed(&self.file).await,
        };
        self.report_close(
            if has_finished { Closer::Writer } else { Closer::Bystander },
            &EVERYTHING,
            started,
            committed,
        )
    }

    /// A write transfer has the standing of a write that was closed. Of those that overwrite a file at the same
    /// time, the last commits for all: a crash loses the file anyway while any is under way.
    pub(super) async fn finish_transfer(&self, span: &Span) -> Result<()> {
        let (started, volume, stored) = (Instant::now(), &self.volume, &self.file.stored);
        let (defers, leaves_commit) = (volume.defers_write_back(&self.file), stored.has_unfinished_overwriters());
        let _no_writes = self.file.ranges.shared(if defers || leaves_commit { span.clone() } else { EVERYTHING }).await;
        if leaves_commit && !defers {
            volume.cache.flush(&self.file, span).await;
        }
        task::leave_io_thread().await;
        stored.finish_writer(None);
        let committed = if defers || leaves_commit { Ok(()) } else { volume.commit_claimed(&self.file).await };
        self.report_close(Closer::Writer, span, started, committed)
    }

    /// False if it has changed nothing since it last finished. The caller keeps writes out.
    fn finish_as_writer(&self) -> Result<bool> {
        let stored = &self.file.stored;
        if !stored.is_unfinished(self.id) {
            return Ok(false);
        }
        // A writer that has just been refused may close because of that, and not because it is done.
        if self.volume.closing.load(SeqCst) {
            return Err(Error::new(Errno::NOTCONN, "the volume was unmounted while the file was being written"));
        }
        stored.finish_writer(Some(self.id));
        Ok(true)
    }

    /// Puts the size on record if the close could not commit, and reports any loss in `span`.
    fn report_close(&self, closer: Closer, span: &Span, started: Instant, committed: Result<()>) -> Result<()> {
        let (volume, stored) = (&self.volume, &self.file.stored);
        let recorded = if closer == Closer::Writer || !stored.has_unfinished_writers() {
            stored.record_closed_size()
        } else {
            Ok(())
        };
        volume.counters.flush_latency.record(started.elapsed());
        stored.check_intact(span).and(committed).and(recorded)
    }

    /// What `fsync` does.
    pub async fn sync(&self) -> Result<()> {
        let (started, _no_writes) = (Instant::now(), self.file.ranges.shared(EVERYTHING).await);
        task::leave_io_thread().await;
        let has_finished = self.finish_as_writer()?;
        self.volume.commit_claimed(&self.file).await?;
        if has_finished {
            self.file.stored.record_closed_size()?;
        }
        self.file.stored.sync().await?;
        self.volume.counters.flush_latency.record(started.elapsed());
        self.file.stored.check_intact(&EVERYTHING)
    }

    /// Says that its last descriptor and mapping are gone.
    pub fn release(&self) {
        self.is_closed.store(true, SeqCst);
    }

    /// A handle that goes away unclosed was cut off from its client, and stays unfinished.
    pub(super) fn finish_on_drop(&self) {
        let has_finished = self.is_closed.load(SeqCst) && self.finish_as_writer().unwrap_or(false);
        let (volume, file, id) = (self.volume.clone(), self.file.clone(), self.id);
        task::spawn(async move {
            task::leave_io_thread().await;
            // Waiting for the file would hold up every later write, and those writers will commit it.
            let leaves_commit =
                !has_finished && !file.stored.is_unfinished(id) && file.stored.has_unfinished_overwriters();
            if file.stored.has_intent()
                && !leaves_commit
                && !volume.closing.load(SeqCst)
                && let Err(error) = volume.commit_after_release(&file, has_finished).await
            {
                tracing::error!("{}: {error}", file.stored.entry.describe());
            }
        });
    }
}

impl Volume {
    /// An unlinked file cannot outlive the daemon, so closing it need not write.
    fn defers_write_back(&self, file: &CachedFile) -> bool {
        self.options.flush == FlushMode::Lazy || file.stored.entry.is_unlinked()
    }

    /// Writes what is dirty, and commits unless a writer is unfinished. The claim it gives keeps writers out.
    pub(super) async fn commit(&self, file: &Arc<CachedFile>) -> Result<Claim> {
        let no_writes = file.ranges.shared(EVERYTHING).await;
        self.commit_claimed(file).await.map(|()| no_writes)
    }

    async fn commit_claimed(&self, file: &Arc<CachedFile>) -> Result<()> {
        self.cache.flush(file, &EVERYTHING).await;
        task::leave_io_thread().await;
        self.commit_clean(file)
    }

    /// The caller keeps writers out, and nothing of the file is dirty.
    pub(super) fn commit_clean(&self, file: &Arc<CachedFile>) -> Result<()> {
        let mut committed = file.stored.commit();
        // On a copy-on-write filesystem even a record needs new space.
        while committed.as_ref().is_err_and(|error| error.errno == Errno::NOSPC)
            && self.store.free_space.get().is_some_and(|free| free(MIB))
        {
            committed = file.stored.commit();
        }
        let committed = committed.context(|| "cannot finish writing");
        self.keep_until_committed(file);
        committed
    }

    /// Were the file forgotten with its intent on record, its next open would take that for a crash.
    fn keep_until_committed(&self, file: &Arc<CachedFile>) {
        if file.stored.has_intent() && !file.stored.entry.is_deleted.load(SeqCst) {
            self.uncommitted.lock().insert(file.id, file.clone());
        } else {
            self.uncommitted.lock().remove(&file.id);
        }
    }

    /// Follows the end of a handle that could write, which mapped writes may have come after its close.
    async fn commit_after_release(&self, file: &Arc<CachedFile>, has_finished: bool) -> Result<()> {
        let (stored, no_writes) = (&file.stored, file.ranges.shared(EVERYTHING).await);
        task::leave_io_thread().await;
        self.keep_until_committed(file);
        if stored.has_unfinished_writers() {
            // They commit it when they are done.
            return if has_finished { stored.record_closed_size() } else { Ok(()) };
        }
        if !self.defers_write_back(file) {
            return self.commit_claimed(file).await;
        }
        stored.record_closed_size()?;
        stored.release_preallocation()?;
        drop(no_writes);
        if self.nodes.update(&stored.entry, |node| std::mem::replace(&mut node.awaits_commit, true)) {
            return Ok(());
        }
        loop {
            file.until_clean().await;
            let _no_writes = file.ranges.shared(EVERYTHING).await;
            if file.is_clean() {
                task::leave_io_thread().await;
                self.nodes.update(&stored.entry, |node| node.awaits_commit = false);
                return if self.closing.load(SeqCst) { Ok(()) } else { self.commit_clean(file) };
            }
        }
    }

    /// Writes every file out. Reports the first that has lost data on the way.
    async fn flush_all(&self) -> Result<()> {
        let is_last = self.closing.load(SeqCst);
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
                // First, since a block that is written heals nothing, and a salvage should find it.
                self.cache.flush(&file, &EVERYTHING).await;
                task::leave_io_thread().await;
                stored.cut_off_writers();
            }
            let committed = self.commit_claimed(&file).await.inspect_err(|_| self.store.scan_at_next_mount());
            committed.and_then(|()| stored.check_intact(&EVERYTHING)).context(|| stored.entry.describe())
        };
        task::run_all(stream::iter(self.cache.all_files()).map(flush).buffer_unordered(64)).await
    }

    /// Makes the whole volume durable.
    pub async fn sync_all(self: &Arc<Self>) -> Result<()> {
        let (flushed, volume) = (self.flush_all().await, self.clone());
        task::unblock(move || volume.store.sync(&|| volume.lose_unsynced())).await.and(flushed)
    }

    /// Leaves nothing for the drives to do. A client that is still there gets errors, and not what the drives have.
    async fn discard_all(&self) {
        for file in self.cache.all_files() {
            let _no_access = file.ranges.exclusive(EVERYTHING).await;
            self.cache.discard(&file, &EVERYTHING).await;
            file.stored.abandon();
        }
    }

    /// Writes everything out, unless the volume is scratch, and refuses changes from then on.
    pub fn shut_down(&self, clients: Clients) -> Result<()> {
        if self.store.set.is_scratch() {
            self.closing.store(true, SeqCst);
            self.save_expendables();
            task::block_on(self.discard_all());
            return Ok(());
        }
        _ = self.store.set.announce_closing();
        if let Some(kernel) = self.kernel.get().filter(|_| clients == Clients::Connected) {
            self.nodes.open_in_kernel().into_iter().for_each(|id| kernel.drop_pages(id, &EVERYTHING));
            kernel.await_write_backs().unwrap_or_else(|error| tracing::error!("{error}"));
            // They may yet unlink a file, which the next mount must then sweep up.
            self.store.scan_at_next_mount();
        }
        self.closing.store(true, SeqCst);
        let flushed = task::block_on(self.flush_all());
        self.uncommitted.lock().clear();
        self.cache.wake_prefetchers();
        self.save_expendables();
        self.store.close(&|| self.lose_unsynced()).and(flushed)
    }
}
