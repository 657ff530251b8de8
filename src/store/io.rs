//! Moving a file's bytes to and from its lanes.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use async_lock::SemaphoreGuardArc;
use futures::future;
use rustix::fs::OFlags;

use super::Store;
use super::file::StoredFile;
use super::sums::sum_of;
use crate::base::error::{Errno, Error, Result, if_exists};
use crate::base::ranges::{Ranges, Span, length, round_up};
use crate::base::task;
use crate::engine::{Buffer, DriveError, Operation, PAGE, Requester, Segment, SharedMemory, descriptor_path};

/// The most ranges of unsynced data that are told apart.
const MOST_UNSYNCED_RANGES: usize = 64;

impl Store {
    /// Whatever the drive said, the client's bytes did not move: that is EIO.
    pub(super) fn drive_error(&self, failure: DriveError) -> Error {
        match failure.error.errno {
            // The client's own memory is at fault.
            Errno::FAULT => failure.error,
            _ => Error::io(format!("{}: {}", self.set.describe(failure.drive), failure.error)),
        }
    }
}

fn page_in(buffer: &[u8], at: u64) -> &[u8] {
    &buffer[at as usize..][..PAGE as usize]
}

fn shared_sums(memory: &SharedMemory, at: usize, start: u64) -> impl FnMut(u64) -> [u8; 4] {
    let mut copy = Vec::new();
    move |page| {
        copy.resize(PAGE as usize, 0);
        memory.copy_out(at + (page - start) as usize, &mut copy);
        sum_of(&copy)
    }
}

impl StoredFile {
    /// The lanes' share of `span`, for memory that holds the first byte of `span` at `at`.
    pub async fn segments(&self, span: &Span, at: usize) -> Result<Vec<Segment>> {
        let mut segments = Vec::new();
        for (piece, lane, offset) in self.layout().pieces(span) {
            let (drive, file) = match self.open_lane(lane) {
                Some(open) => open,
                None => {
                    task::leave_io_thread().await;
                    self.lane(lane, OFlags::empty()).map_err(|error| Error::io(error.to_string()))?
                }
            };
            let (at, len) = (at + (piece.start - span.start) as usize, length(&piece) as usize);
            segments.push(Segment { file, drive, offset, at, len, required: len });
        }
        Ok(segments)
    }

    /// All the I/O of a file shares one, so that a file on a stuck drive cannot take them all.
    pub(super) async fn io_permit(&self) -> Arc<SemaphoreGuardArc> {
        if let Some(permit) = self.io_permit.lock().upgrade() {
            return permit;
        }
        let permit = Arc::new(self.store().io_permits.acquire_arc().await);
        *self.io_permit.lock() = Arc::downgrade(&permit);
        permit
    }

    /// Computing sums takes time, and their file is read and written with blocking calls.
    async fn leave_io_thread_for_sums(&self) {
        if self.store().set.checksum {
            task::leave_io_thread().await;
        }
    }

    /// `pages`, cut off at the first sector boundary at or after `end`.
    fn up_to(&self, pages: &Span, end: u64) -> Span {
        pages.start..round_up(end, self.store().set.alignment()).clamp(pages.start, pages.end)
    }

    pub fn data_end(&self) -> u64 {
        self.state.lock().data_end
    }

    /// Reads whole pages into a buffer that starts at file offset `base`. Damage is recorded as loss.
    pub async fn read(&self, buffer: Buffer, base: u64, pages: &Ranges, requester: Requester) -> (Buffer, Result<()>) {
        let (buffer, suspect) = self.read_and_verify(buffer, base, pages, requester).await;
        let suspect = match suspect {
            Ok(suspect) if !suspect.is_empty() => suspect,
            other => return (buffer, other.map(drop)),
        };
        // The fault may have been on the way from the drive, and a loss is for good.
        let (buffer, damaged) = self.read_and_verify(buffer, base, &suspect, requester).await;
        let result = damaged.and_then(|damaged| {
            if damaged.is_empty() {
                self.store().engine.stats.retries.add(1);
                let store = self.describe_store_of(&suspect);
                tracing::warn!("{store}: a read of {} matched its checksum only when repeated", self.entry.describe());
                return Ok(());
            }
            let error =
                Error::io(format!("{}: the data does not match its checksum", self.describe_store_of(&damaged)));
            self.store().checksum_failures.add(damaged.total() / PAGE);
            self.lose(&damaged, &error);
            Err(error)
        });
        (buffer, result)
    }

    /// Gives the pages that do not match their sums.
    async fn read_and_verify(
        &self,
        mut buffer: Buffer,
        base: u64,
        pages: &Ranges,
        requester: Requester,
    ) -> (Buffer, Result<Ranges>) {
        let _permit = self.io_permit().await;
        let data_end = self.data_end();
        let mut segments = Vec::new();
        for span in pages.iter() {
            let stored = self.up_to(&span, data_end);
            buffer[(stored.end - base) as usize..(span.end - base) as usize].fill(0);
            match self.segments(&stored, (span.start - base) as usize).await {
                Ok(more) => segments.extend(more),
                Err(error) => return (buffer, Err(error)),
            }
        }
        for segment in &mut segments {
            segment.required = segment.len.min(data_end.saturating_sub(base + segment.at as u64) as usize);
        }
        let (buffer, result) = self.store().engine.read(buffer, segments, requester).await;
        self.leave_io_thread_for_sums().await;
        let result = result.map_err(|failure| self.store().drive_error(failure));
        let result = result.inspect_err(|error| tracing::error!("cannot read {}: {error}", self.entry.describe()));
        let mismatches = result.and_then(|()| {
            let mut found = Vec::new();
            for stored in pages.within(&(0..round_up(data_end, PAGE))) {
                found.extend(self.mismatches(&stored, |page| sum_of(page_in(&buffer, page - base)))?.iter());
            }
            Ok(found.into_iter().collect())
        });
        (buffer, mismatches)
    }

    /// The store that holds the first of `pages`.
    fn describe_store_of(&self, pages: &Ranges) -> String {
        let lane = pages.iter().flat_map(|span| self.layout().pieces(&span)).next().map_or(0, |(_, lane, _)| lane);
        self.store().set.describe(self.layout().store_of(self.identity().unwrap_or(0), lane))
    }

    /// Writes whole pages from a buffer that starts at file offset `base`. A failure is recorded as loss.
    pub async fn write(&self, buffer: Arc<Buffer>, base: u64, pages: &Ranges, requester: Requester) -> Result<()> {
        let _permit = self.io_permit().await;
        // The file may grow while the drive works, so only this one reading says where the last page was cut.
        let size = self.size();
        let stored: Ranges = pages.iter().map(|span| self.up_to(&span, size)).collect();
        let steps = async {
            let mut segments = Vec::new();
            for span in stored.iter() {
                segments.extend(self.segments(&span, (span.start - base) as usize).await?);
            }
            let writing = self.store().engine.write(buffer.clone(), segments, requester);
            let save_sums = |span| self.save_sums(&span, |page| sum_of(page_in(&buffer, page - base)));
            self.with_sums(writing, || pages.iter().try_for_each(save_sums)).await
        };
        let result = steps.await;
        self.note_written(if result.is_ok() { &stored } else { pages }, &result);
        result
    }

    /// The sums are made while the drives work.
    async fn with_sums(
        &self,
        writing: impl Future<Output = Result<(), DriveError>>,
        save_sums: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let summing = async {
            self.leave_io_thread_for_sums().await;
            save_sums()
        };
        let (written, summed) = future::join(writing, summing).await;
        let result = written.map_err(|failure| self.store().drive_error(failure)).and(summed);
        if result.is_err() {
            // The loss is about to be recorded.
            task::leave_io_thread().await;
        }
        result
    }

    /// Records how a write of exactly these bytes to the drive ended.
    pub fn note_written(&self, spans: &Ranges, result: &Result<()>) {
        if let Err(error) = result {
            return self.lose(spans, error);
        }
        debug_assert!(spans.iter().all(|span| self.is_within_backing_files(&span)));
        let mut state = self.state.lock();
        for span in spans.iter() {
            state.data_end = state.data_end.max(span.end.min(state.size));
            state.unsynced.insert(span);
        }
        if state.unsynced.len() > MOST_UNSYNCED_RANGES {
            state.unsynced = state.unsynced.coarsened(MOST_UNSYNCED_RANGES / 2);
        }
    }

    /// For assertions. It passes over a lane that is not open.
    fn is_within_backing_files(&self, span: &Span) -> bool {
        self.layout().pieces(span).all(|(piece, lane, offset)| {
            let status = self.open_lane(lane).and_then(|(_, file)| rustix::fs::fstat(file).ok());
            status.is_none_or(|status| offset + length(&piece) <= status.st_size as u64)
        })
    }

    /// Reads whole pages below `data_end` into a client's memory. False if they fail their
    /// checksums, which proves nothing about the drive, since the client may have written there.
    pub async fn read_shared(
        &self,
        memory: &Arc<SharedMemory>,
        at: usize,
        pages: &Span,
        requester: Requester,
    ) -> Result<bool> {
        let _permit = self.io_permit().await;
        let result = self
            .store()
            .engine
            .move_shared(Operation::Read, memory.clone(), self.segments(pages, at).await?, requester)
            .await;
        self.leave_io_thread_for_sums().await;
        let result = result.map_err(|failure| self.store().drive_error(failure));
        result.inspect_err(|error| tracing::error!("cannot read {}: {error}", self.entry.describe()))?;
        Ok(self.mismatches(pages, shared_sums(memory, at, pages.start))?.is_empty())
    }

    /// Writes whole pages from a client's memory. The caller reports the result to `note_written`.
    pub async fn write_shared(
        &self,
        memory: &Arc<SharedMemory>,
        at: usize,
        pages: &Span,
        requester: Requester,
    ) -> Result<()> {
        let _permit = self.io_permit().await;
        let writing =
            self.store().engine.move_shared(Operation::Write, memory.clone(), self.segments(pages, at).await?, requester);
        self.with_sums(writing, || self.save_sums(pages, shared_sums(memory, at, pages.start))).await
    }

    /// A blocking read that heeds neither checksums nor loss. What the lanes lack is left as it is.
    pub fn read_unchecked(&self, start: u64, bytes: &mut [u8]) -> Result<()> {
        for (piece, lane, offset) in self.layout().pieces(&(start..self.size().min(start + bytes.len() as u64))) {
            let Some((_, file)) = if_exists(self.lane(lane, OFlags::empty()))? else { continue };
            let plain = File::open(descriptor_path(file))?;
            match plain.read_exact_at(&mut bytes[(piece.start - start) as usize..][..length(&piece) as usize], offset) {
                Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {}
                other => other?,
            }
            _ = rustix::fs::fadvise(&plain, 0, None, rustix::fs::Advice::DontNeed);
        }
        Ok(())
    }
}
