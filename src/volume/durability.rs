//! When data reaches the drive: at close, at fsync, in its own time, and at unmount.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use futures::{StreamExt, stream};

use super::{FlushMode, Handle, Volume};
use crate::base::error::{Context, Result};
use crate::base::ranges::{EVERYTHING, Span};
use crate::base::task;
use crate::cache::{CachedFile, Claim};

impl Handle {
    pub fn note_writer(&self, process: u32) {
        self.last_writer.store(process, SeqCst);
    }

    /// What `close` does.
    pub async fn flush(&self, process: u32) -> Result<()> {
        if !self.mode.writes {
            return Ok(());
        }
        if [self.mode.client, self.last_writer.load(SeqCst)].contains(&process) {
            return self.finish_writing(&EVERYTHING).await;
        }
        // A child that lets go of an inherited descriptor says nothing of whether its parent is
        // done, so the mark stays. If that was the last close after all, the release follows.
        let _no_writes = self.file.ranges.shared(EVERYTHING).await;
        if !self.volume.defers(&self.file) {
            self.volume.cache.flush(&self.file, &EVERYTHING).await;
        }
        self.file.stored.check_intact(&EVERYTHING)
    }

    /// Keeps the promise of the flush mode, and reports any loss in `span`.
    pub(super) async fn finish_writing(&self, span: &Span) -> Result<()> {
        let started = Instant::now();
        let finished = if self.volume.defers(&self.file) {
            // Writes that were acknowledged early are in the cache, or on record as lost, after this.
            let _no_writes = self.file.ranges.shared(span.clone()).await;
            task::leave_io_thread().await;
            self.file.stored.promise()
        } else {
            self.volume.commit(&self.file).await.map(drop)
        };
        self.volume.counters.flush_latency.record(started.elapsed());
        self.file.stored.check_intact(span).and(finished)
    }

    /// What `fsync` does.
    pub async fn sync(&self) -> Result<()> {
        let started = Instant::now();
        let _no_writes = self.volume.commit(&self.file).await?;
        self.file.stored.sync().await?;
        self.volume.counters.flush_latency.record(started.elapsed());
        self.file.stored.check_intact(&EVERYTHING)
    }
}

impl Volume {
    /// An unlinked file cannot outlive the daemon, so closing it need not write.
    fn defers(&self, file: &CachedFile) -> bool {
        self.options.flush == FlushMode::Lazy || file.stored.entry.is_unlinked()
    }

    /// Writes what is dirty and takes the mark off. The claim it gives keeps writers out.
    pub(super) async fn commit(&self, file: &CachedFile) -> Result<Claim> {
        let no_writes = file.ranges.shared(EVERYTHING).await;
        self.commit_claimed(file).await.map(|()| no_writes)
    }

    async fn commit_claimed(&self, file: &CachedFile) -> Result<()> {
        self.cache.flush(file, &EVERYTHING).await;
        task::leave_io_thread().await;
        file.stored.commit().context(|| format!("cannot finish writing {}", file.stored.entry.describe()))
    }

    /// Follows a writer's last close, which mapped writes may have come after.
    pub(super) fn settle_later(self: &Arc<Self>, file: &Arc<CachedFile>) {
        let (volume, file) = (self.clone(), file.clone());
        task::spawn(async move {
            task::leave_io_thread().await;
            if file.stored.is_marked()
                && let Err(error) = volume.settle(&file).await
            {
                tracing::error!("{error}");
            }
        });
    }

    async fn settle(&self, file: &CachedFile) -> Result<()> {
        // A writer that has it open again may be in mid-file, and settles it when it is done.
        let has_writers = || self.nodes.update(&file.stored.entry, |node| node.writers > 0);
        let no_writes = file.ranges.shared(EVERYTHING).await;
        if has_writers() {
            return Ok(());
        }
        if !self.defers(file) {
            return self.commit_claimed(file).await;
        }
        task::leave_io_thread().await;
        file.stored.promise()?;
        file.stored.release_guess()?;
        drop(no_writes);
        let set_settling =
            |settling| self.nodes.update(&file.stored.entry, |node| std::mem::replace(&mut node.settling, settling));
        if set_settling(true) {
            return Ok(());
        }
        loop {
            self.cache.until_clean(file.id).await;
            let _no_writes = file.ranges.shared(EVERYTHING).await;
            if self.cache.is_clean(file.id) {
                task::leave_io_thread().await;
                set_settling(false);
                return if has_writers() { Ok(()) } else { file.stored.commit() };
            }
        }
    }

    /// Commits every file. Reports the first that has lost data on the way.
    pub async fn flush_all(&self) -> Result<()> {
        let commit = async |file: Arc<CachedFile>| {
            let was_marked = file.stored.is_marked() && !file.stored.entry.is_unlinked();
            if was_marked || self.closing.load(SeqCst) && !file.stored.entry.is_unlinked() {
                self.commit(&file).await?;
            }
            if was_marked { file.stored.check_intact(&EVERYTHING) } else { Ok(()) }
        };
        let outcomes: Vec<Result<()>> =
            stream::iter(self.cache.all_files()).map(commit).buffer_unordered(64).collect().await;
        outcomes.into_iter().collect()
    }

    /// What `syncfs` does.
    pub async fn sync_all(&self) -> Result<()> {
        let flushed = self.flush_all().await;
        task::leave_io_thread().await;
        self.store.set.sync().and(flushed)
    }

    /// Writes everything out, and refuses changes from then on. `has_clients` if the mount is still served.
    pub fn shut_down(&self, has_clients: bool) -> Result<()> {
        _ = self.store.set.announce(true);
        if let Some(kernel) = self.kernel.get().filter(|_| has_clients) {
            self.nodes.open_in_kernel().into_iter().for_each(|id| kernel.drop_pages(id, &EVERYTHING));
        }
        self.closing.store(true, SeqCst);
        let flushed = task::block_on(self.flush_all());
        self.cache.wake_prefetchers();
        self.store.close(has_clients).and(flushed)
    }
}
