//! What `close`, `fsync` and the end of an open file do.

use std::time::Instant;

use super::Handle;
use super::commits::{Closer, Event};
use crate::base::error::Result;
use crate::base::ranges::{EVERYTHING, Span};
use crate::base::task;

impl Handle {
    pub fn note_writer(&self, process: u32) {
        self.descriptors.note_writer(process);
    }

    /// What `close` does.
    pub async fn flush(&self, process: u32) -> Result<()> {
        if !self.mode.writes() {
            return Ok(());
        }
        self.descriptors.note_close();
        let (commits, started) = (&self.volume.commits, Instant::now());
        let _no_writes = self.file.ranges.shared(EVERYTHING).await;
        let _alone = self.file.finishing.lock().await;
        task::leave_io_thread().await;
        let closer = match self.descriptors.is_finished_by_close_of(process, self.mode.client) {
            true => commits.finish_writer(&self.file, self.id)?,
            false => Closer::Bystander,
        };
        let committed = commits.handle(&self.file, Event::Close(closer)).await;
        self.report_flush(started, &EVERYTHING).and(committed)
    }

    pub(super) async fn finish_transfer(&self, span: &Span) -> Result<()> {
        let started = Instant::now();
        let committed = self.volume.commits.end_transfer(&self.file, span).await;
        self.report_flush(started, span).and(committed)
    }

    /// Fails if any of `span` is lost.
    fn report_flush(&self, started: Instant, span: &Span) -> Result<()> {
        self.volume.observer.counters.flush_latency.record(started.elapsed());
        self.file.stored.check_intact(span)
    }

    /// What `fsync` does.
    pub async fn sync(&self) -> Result<()> {
        let (commits, started) = (&self.volume.commits, Instant::now());
        let _no_writes = self.file.ranges.shared(EVERYTHING).await;
        let alone = self.file.finishing.lock().await;
        task::leave_io_thread().await;
        commits.handle(&self.file, Event::Sync(commits.finish_writer(&self.file, self.id)?)).await?;
        drop(alone);
        self.file.stored.sync().await?;
        self.report_flush(started, &EVERYTHING)
    }

    /// Notes that the handle's last descriptor and mapping are gone.
    pub fn release(&self) {
        self.descriptors.note_close();
    }

    pub(super) fn finish_on_drop(&self) {
        let (commits, file, id) = (self.volume.commits.clone(), self.file.clone(), self.id);
        let finished = self.descriptors.is_closed().then(|| commits.finish_writer(&file, id).ok()).flatten();
        task::spawn(async move {
            if let Err(error) = commits.release(&file, id, finished.unwrap_or(Closer::Bystander)).await {
                tracing::error!("{}: {error}", file.stored.entry.describe());
            }
        });
    }
}
