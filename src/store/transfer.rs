//! Moving a file's bytes to and from its lanes, and making them durable.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::OFlags;

use super::Store;
use super::entry::Entry;
use super::file::StoredFile;
use super::sums::sum_of;
use crate::base::error::{Errno, Error, Result, if_exists};
use crate::base::ranges::{Ranges, Span, length, round_up};
use crate::engine::{Buffer, DriveError, PAGE, Segment, SharedMemory, descriptor_path};

/// The most ranges of unsynced data that are told apart.
const MOST_UNSYNCED_RANGES: usize = 64;

impl Store {
    /// Whatever the drive said, the client's bytes did not move: that is EIO.
    fn blame(&self, failure: DriveError) -> Error {
        Error::io(format!("{}: {}", self.set.describe(failure.drive), failure.error))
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
    pub fn segments(&self, span: &Span, at: usize) -> Result<Vec<Segment>> {
        let segment = |(piece, lane, offset): (Span, u64, u64)| {
            let (drive, file) = self.lane(lane, OFlags::empty()).map_err(|error| Error::io(error.to_string()))?;
            let len = length(&piece) as usize;
            Ok(Segment { file, drive, offset, at: at + (piece.start - span.start) as usize, len, required: len })
        };
        self.layout().pieces(span).map(segment).collect()
    }

    /// `pages`, cut off at the first sector boundary at or after `end`.
    fn up_to(&self, pages: &Span, end: u64) -> Span {
        pages.start..round_up(end, self.store().set.alignment()).clamp(pages.start, pages.end)
    }

    pub fn data_end(&self) -> u64 {
        self.state.lock().data_end
    }

    /// Reads whole pages into a buffer that starts at file offset `base`. Damage is recorded as loss.
    pub async fn read(&self, mut buffer: Buffer, base: u64, pages: &Ranges) -> (Buffer, Result<()>) {
        let _slot = self.store().transfer_slots.acquire().await;
        let data_end = self.data_end();
        let mut segments = Vec::new();
        for span in pages.iter() {
            let stored = self.up_to(&span, data_end);
            buffer[(stored.end - base) as usize..(span.end - base) as usize].fill(0);
            match self.segments(&stored, (span.start - base) as usize) {
                Ok(more) => segments.extend(more),
                Err(error) => return (buffer, Err(error)),
            }
        }
        for segment in &mut segments {
            segment.required = segment.len.min(data_end.saturating_sub(base + segment.at as u64) as usize);
        }
        let (buffer, result) = self.store().engine.read(buffer, segments).await;
        let result = result.map_err(|failure| self.store().blame(failure));
        let result = result
            .inspect_err(|error| tracing::error!("cannot read {}: {error}", self.entry.describe()))
            .and_then(|()| pages.iter().try_for_each(|span| self.verify(&buffer, base, &span)));
        (buffer, result)
    }

    fn verify(&self, buffer: &[u8], base: u64, pages: &Span) -> Result<()> {
        let stored = pages.start..pages.end.min(round_up(self.data_end(), PAGE));
        let damaged = self.mismatches(&stored, |page| sum_of(page_in(buffer, page - base)))?;
        let Some((_, lane, _)) = damaged.iter().flat_map(|span| self.layout().pieces(&span)).next() else {
            return Ok(());
        };
        let store = self.store().set.describe(self.layout().store_of(self.identity().unwrap_or(0), lane));
        let error = Error::io(format!("{store}: the data does not match its checksum"));
        self.store().checksum_failures.add(damaged.total() / PAGE);
        self.lose(&damaged, &error);
        Err(error)
    }

    /// Writes whole pages from a buffer that starts at file offset `base`. A failure is recorded as loss.
    pub async fn write(&self, buffer: Arc<Buffer>, base: u64, pages: &Ranges) -> Result<()> {
        let _slot = self.store().transfer_slots.acquire().await;
        let steps = async {
            let mut segments = Vec::new();
            for span in pages.iter() {
                segments.extend(self.segments(&self.up_to(&span, self.size()), (span.start - base) as usize)?);
                self.save_sums(&span, |page| sum_of(page_in(&buffer, page - base)))?;
            }
            self.store().engine.write(buffer, segments).await.map_err(|failure| self.store().blame(failure))
        };
        let result = steps.await;
        self.note_written(pages, &result);
        result
    }

    /// Records how a write to the drive ended.
    pub fn note_written(&self, pages: &Ranges, result: &Result<()>) {
        if let Err(error) = result {
            return self.lose(pages, error);
        }
        let mut state = self.state.lock();
        for span in pages.iter() {
            state.data_end = state.data_end.max(span.end.min(state.size));
            state.unsynced.insert(span);
        }
        if state.unsynced.iter().nth(MOST_UNSYNCED_RANGES).is_some() {
            state.unsynced = state.unsynced.coarsened(MOST_UNSYNCED_RANGES / 2);
        }
    }

    /// Reads whole pages below `data_end` into a client's memory. False if they fail their
    /// checksums, which proves nothing about the drive, since the client may have written there.
    pub async fn read_shared(&self, memory: &Arc<SharedMemory>, at: usize, pages: &Span) -> Result<bool> {
        let _slot = self.store().transfer_slots.acquire().await;
        let result = self.store().engine.read_shared(memory.clone(), self.segments(pages, at)?).await;
        let result = result.map_err(|failure| self.store().blame(failure));
        result.inspect_err(|error| tracing::error!("cannot read {}: {error}", self.entry.describe()))?;
        Ok(self.mismatches(pages, shared_sums(memory, at, pages.start))?.is_empty())
    }

    /// Writes whole pages from a client's memory. The caller reports the result to `note_written`.
    pub async fn write_shared(&self, memory: &Arc<SharedMemory>, at: usize, pages: &Span) -> Result<()> {
        let _slot = self.store().transfer_slots.acquire().await;
        self.save_sums(pages, shared_sums(memory, at, pages.start))?;
        let result = self.store().engine.write_shared(memory.clone(), self.segments(pages, at)?).await;
        result.map_err(|failure| self.store().blame(failure))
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

    /// Every lane that exists, and the sums.
    pub(super) fn data_files(&self) -> Result<Vec<(usize, Arc<OwnedFd>)>> {
        let lanes =
            (0..self.layout().stores).filter_map(|lane| if_exists(self.lane(lane, OFlags::empty())).transpose());
        let mut files = lanes.collect::<Result<Vec<_>>>()?;
        files.extend(self.sums_file(OFlags::empty())?.map(|sums| (0, sums)));
        Ok(files)
    }

    /// Makes the committed file durable, with every directory entry it depends on.
    pub async fn sync(&self) -> Result<()> {
        let (set, engine) = (&self.store().set, &self.store().engine);
        let slot = self.store().transfer_slots.acquire().await;
        let mut files = self.data_files()?;
        if set.layout.is_striped() {
            files.push((0, self.entry.descriptor()?));
            files.extend(set.members.iter().map(|member| member.stripes.clone()).enumerate());
        }
        files.extend(set.checksum.then(|| (0, set.sums.clone())));
        let at_stake = self.state.lock().unsynced.clone();
        let result = engine.sync(files).await.map_err(|failure| self.store().blame(failure));
        drop(slot);
        // After a failed flush the drive may have dropped anything it had not yet made durable.
        result.inspect_err(|error| self.lose(&at_stake, error))?;
        self.state.lock().unsynced = Ranges::default();
        self.entry.sync_ancestors().await
    }
}

impl Entry {
    pub async fn sync_directory(&self) -> Result<()> {
        self.unsynced.store(true, Relaxed);
        self.sync_names().await?;
        self.sync_ancestors().await
    }

    async fn sync_ancestors(&self) -> Result<()> {
        let parents: Vec<_> = self.whereabouts.lock().names.iter().map(|name| name.parent.clone()).collect();
        for parent in parents {
            for directory in std::iter::successors(Some(parent), |entry| entry.parent()) {
                directory.sync_names().await?;
            }
        }
        Ok(())
    }

    fn take_unsynced(&self) -> bool {
        let _no_change_under_way = self.listing.read();
        self.unsynced.swap(false, Relaxed)
    }

    async fn sync_names(&self) -> Result<()> {
        // One at a time, or a second caller would return while the first is still syncing.
        let _syncing = self.syncing.lock().await;
        if !self.take_unsynced() {
            return Ok(());
        }
        let directory = match self.descriptor() {
            Err(error) if error.errno == Errno::STALE => return Ok(()),
            other => other,
        };
        let synced = async { self.store.engine.sync(vec![(0, directory?)]).await.map_err(|f| self.store.blame(f)) };
        synced.await.inspect_err(|_| self.unsynced.store(true, Relaxed))
    }
}
