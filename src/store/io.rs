//! Moving a file's bytes to and from its lanes.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use async_lock::SemaphoreGuardArc;
use futures::future;
use rustix::fs::OFlags;

use super::Store;
use super::file::StoredFile;
use super::record::Sum;
use super::sums::{KnownSums, sums_of, sums_of_shared};
use crate::base::error::{Errno, Error, Result, if_exists};
use crate::base::ranges::{Ranges, Span, length, round_up};
use crate::base::task;
use crate::engine::{Buffer, DriveError, Operation, PAGE, Requester, Segment, SharedMemory, descriptor_path};

/// The most ranges of unsynced data that are told apart.
const MOST_UNSYNCED_RANGES: usize = 64;

impl Store {
    /// Reports a drive's error as EIO, whatever its errno was.
    pub(super) fn drive_error(&self, failure: DriveError) -> Error {
        match failure.error.errno {
            // The client's own memory is at fault.
            Errno::FAULT => failure.error,
            _ => Error::io(format!("{}: {}", self.set.describe(failure.drive), failure.error)),
        }
    }
}

/// `span`, in a buffer that starts at file offset `base`.
fn bytes_in<'a>(buffer: &'a [u8], base: u64, span: &Span) -> &'a [u8] {
    &buffer[(span.start - base) as usize..(span.end - base) as usize]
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

    /// All the I/O of a file shares one permit, so that a file on a stuck drive cannot use up the permits.
    pub(super) async fn io_permit(&self) -> Arc<SemaphoreGuardArc> {
        if let Some(permit) = self.io_permit.lock().upgrade() {
            return permit;
        }
        let permit = Arc::new(self.store().io_permits.acquire_arc().await);
        *self.io_permit.lock() = Arc::downgrade(&permit);
        permit
    }

    /// A large file's sums take time to compute, and are read and written with blocking calls.
    async fn leave_io_thread_for_sums(&self) {
        if self.has_sums_file() {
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
        // Read again before recording a permanent loss, since the bytes may have been corrupted in transit.
        let (buffer, damaged) = self.read_and_verify(buffer, base, &suspect, requester).await;
        task::leave_io_thread().await;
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
        let mismatches = async {
            result.map_err(|failure| self.read_error(failure))?;
            let mut found = Ranges::default();
            for stored in pages.within(&(0..round_up(data_end, PAGE))) {
                found.extend(self.mismatches(&stored, || sums_of(bytes_in(&buffer, base, &stored))).await?.iter());
            }
            Ok(found)
        };
        let mismatches = mismatches.await;
        (buffer, mismatches)
    }

    fn read_error(&self, failure: DriveError) -> Error {
        let error = self.store().drive_error(failure);
        tracing::error!("cannot read {}: {error}", self.entry.describe());
        error
    }

    /// The store that holds the first of `pages`.
    fn describe_store_of(&self, pages: &Ranges) -> String {
        let lane = pages.iter().flat_map(|span| self.layout().pieces(&span)).next().map_or(0, |(_, lane, _)| lane);
        self.store().set.describe(self.layout().store_of(self.identity().unwrap_or(0), lane))
    }

    /// Writes whole pages from a buffer that starts at file offset `base`. A failure is recorded as loss.
    pub async fn write(
        &self,
        buffer: Arc<Buffer>,
        base: u64,
        pages: &Ranges,
        known: KnownSums,
        requester: Requester,
    ) -> Result<()> {
        let _permit = self.io_permit().await;
        // Read the size once: the file may grow during the write, and `note_written` must get the ranges that were
        // really written.
        let size = self.size();
        let stored: Ranges = pages.iter().map(|span| self.up_to(&span, size)).collect();
        let writing = || async {
            let mut segments = Vec::new();
            for span in stored.iter() {
                segments.extend(self.segments(&span, (span.start - base) as usize).await?);
            }
            let _no_extension = self.writes.read().await;
            Ok(self.store().engine.write(buffer.clone(), segments, requester).await)
        };
        let sums_in = |span: &Span| known.completed(span, bytes_in(&buffer, base, span));
        let result = self.write_with_sums(pages, writing, sums_in).await;
        self.note_written(if result.is_ok() { &stored } else { pages }, &result);
        result
    }

    /// Computes the sums while the drives write. After a failure it returns on a thread that may block.
    async fn write_with_sums<F: Future<Output = Result<Result<(), DriveError>>>>(
        &self,
        pages: &Ranges,
        write: impl Fn() -> F,
        sums_in: impl Fn(&Span) -> Vec<Sum>,
    ) -> Result<()> {
        let (store, mut wanted_space) = (self.store(), pages.total());
        loop {
            let summing = async {
                for span in pages.iter().filter(|_| self.has_sums()) {
                    self.leave_io_thread_for_sums().await;
                    self.save_sums(span.start, &sums_in(&span)).await?;
                }
                Ok(())
            };
            let (result, is_full): (Result<()>, _) = match future::join(write(), summing).await {
                (Ok(Ok(())), Ok(())) => return Ok(()),
                (Ok(Err(failure)), _) => {
                    let is_full = failure.error.errno == Errno::NOSPC;
                    (Err(store.drive_error(failure)), is_full)
                }
                (Err(error), _) | (_, Err(error)) => (Err(error.clone()), error.errno == Errno::NOSPC),
            };
            task::leave_io_thread().await;
            // A copy-on-write filesystem needs new space for an overwrite too.
            if !(is_full && store.free_space.get().is_some_and(|free| free(wanted_space))) {
                return result;
            }
            wanted_space = wanted_space.saturating_mul(2);
        }
    }

    /// Records how a write of exactly these bytes to the drive ended.
    pub fn note_written(&self, spans: &Ranges, result: &Result<()>) {
        if let Err(error) = result {
            return self.lose(spans, error);
        }
        debug_assert!(spans.within(&(0..self.size())).all(|span| self.is_within_backing_files(&span)));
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
        result.map_err(|failure| self.read_error(failure))?;
        Ok(self.mismatches(pages, || sums_of_shared(memory, at, pages)).await?.is_empty())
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
        let writing = || async {
            let segments = self.segments(pages, at).await?;
            let _no_extension = self.writes.read().await;
            Ok(self.store().engine.move_shared(Operation::Write, memory.clone(), segments, requester).await)
        };
        self.write_with_sums(&pages.clone().into(), writing, |pages| sums_of_shared(memory, at, pages)).await
    }

    /// A blocking read that heeds neither checksums nor loss. Where a lane is missing or short, `bytes` is left
    /// unchanged.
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
