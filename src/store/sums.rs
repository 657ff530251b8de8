//! A CRC-32 for each page of a file. A small file keeps them in its record, and a larger one in a file of their own.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use rustix::fs::{self, FallocateFlags, Mode, OFlags};

use super::descriptors::Part;
use super::entry::data_name;
use super::file::{Backing, StoredFile};
use super::record::Sum;
use crate::base::error::{Context, Errno, Result, if_exists};
use crate::base::ranges::{Ranges, Span, cut, length, narrow, widen};
use crate::base::size::{KIB, MIB};
use crate::base::task;
use crate::engine::{PAGE, SharedMemory, copy_bulk_inspecting};

/// The largest file whose sums are in its record, which stays in memory while the kernel knows the file.
const LARGEST_SMALL_FILE: u64 = 256 * KIB;
const SUM_OF_ZEROS: Sum = [0; 4];
/// Stands for a page that went to the drive without passing through host memory.
const NO_SUM: Sum = *b"none";
static CRC_OF_ZEROS: LazyLock<u32> = LazyLock::new(|| crc32fast::hash(&[0; PAGE as usize]));

/// Zero for a page of zeros, so that holes in the data match holes in the sums.
fn sum_from(crc: u32) -> Sum {
    (crc ^ *CRC_OF_ZEROS).to_le_bytes()
}

pub(super) fn sums_of(pages: &[u8]) -> Vec<Sum> {
    pages.chunks(PAGE as usize).map(|page| sum_from(crc32fast::hash(page))).collect()
}

pub(super) fn sums_of_shared(memory: &SharedMemory, at: usize, pages: &Span) -> Vec<Sum> {
    memory.page_crcs(at, length(pages) as usize).into_iter().map(sum_from).collect()
}

/// The sums of some pages in a row, which were made while those were copied.
#[derive(Default)]
pub struct KnownSums {
    pages: Span,
    sums: Vec<Sum>,
}

impl KnownSums {
    /// Copies the bytes of `span` in a file, and sums its whole pages in the same pass.
    pub fn copying(span: &Span, to: &mut [u8], from: &[u8]) -> Self {
        let pages = narrow(span, PAGE);
        if pages.is_empty() {
            to.copy_from_slice(from);
            return Self::default();
        }
        let (start, end) = ((pages.start - span.start) as usize, (pages.end - span.start) as usize);
        let mut sums = Vec::with_capacity(indices_of(&pages).len());
        to[..start].copy_from_slice(&from[..start]);
        copy_bulk_inspecting(&mut to[start..end], &from[start..end], |page| sums.push(sum_from(crc32fast::hash(page))));
        to[end..].copy_from_slice(&from[end..]);
        Self { pages, sums }
    }

    /// The sums of `pages`, computed from `bytes` only for the pages that are not known.
    pub(super) fn completed(&self, pages: &Span, bytes: &[u8]) -> Vec<Sum> {
        let sum_of_page = |(page, bytes): (Span, &[u8])| match self.pages.contains(&page.start) {
            true => self.sums[((page.start - self.pages.start) / PAGE) as usize],
            false => sum_from(crc32fast::hash(bytes)),
        };
        cut(pages, PAGE).zip(bytes.chunks(PAGE as usize)).map(sum_of_page).collect()
    }
}

fn indices_of(span: &Span) -> std::ops::Range<usize> {
    (span.start / PAGE) as usize..span.end.div_ceil(PAGE) as usize
}

/// Where the sums of `span` lie in the file of sums.
fn place_of(span: &Span) -> Span {
    let (indices, size) = (indices_of(span), size_of::<Sum>() as u64);
    indices.start as u64 * size..indices.end as u64 * size
}

impl StoredFile {
    pub fn has_sums(&self) -> bool {
        self.store().set.checksum
    }

    /// Whether using its sums may block.
    pub(super) fn has_sums_file(&self) -> bool {
        self.has_sums() && self.state.lock().small_sums.is_none()
    }

    /// `None` if there is no file of sums, unless `flags` creates it.
    pub(super) fn sums_file(&self, flags: OFlags) -> Result<Option<Arc<OwnedFd>>> {
        if self.has_sums_file() { self.open_sums_file(flags) } else { Ok(None) }
    }

    fn open_sums_file(&self, flags: OFlags) -> Result<Option<Arc<OwnedFd>>> {
        task::assert_may_block();
        let store = self.store();
        let open = || {
            let name = data_name(self.identity()?);
            Ok(fs::openat(&store.set.sums, name, store.plain_flags() | flags, Mode::from(0o600))?)
        };
        if_exists(store.descriptors.get_or_open(self.entry.id, Part::Sums, open)).context(|| store.set.describe(0))
    }

    /// Stores the sums of the pages from `start` on in memory, without blocking. False if the file keeps its sums in a
    /// file of sums.
    fn save_small_sums(&self, start: u64, sums: &[Sum]) -> bool {
        let Some(all) = &mut self.state.lock().small_sums else { return false };
        for (index, &sum) in ((start / PAGE) as usize..).zip(sums) {
            if index >= all.len() && sum != SUM_OF_ZEROS {
                all.resize(index + 1, SUM_OF_ZEROS);
            }
            all.get_mut(index).into_iter().for_each(|kept| *kept = sum);
        }
        true
    }

    fn save_sums_now(&self, start: u64, sums: &[Sum]) -> Result<()> {
        if self.save_small_sums(start, sums) {
            return Ok(());
        }
        let (file, bytes) = (self.open_sums_file(OFlags::CREATE)?.ok_or(Errno::NOENT)?, sums.as_flattened());
        match rustix::io::pwrite(file, bytes, place_of(&(start..start)).start) {
            Ok(written) if written < bytes.len() => Err(Errno::NOSPC),
            other => other.map(drop),
        }
        .context(|| format!("{}: cannot write checksums", self.store().set.describe(0)))
    }

    /// Stores the sums of the pages from `start` on.
    pub(super) async fn save_sums(&self, start: u64, sums: &[Sum]) -> Result<()> {
        if self.save_small_sums(start, sums) {
            return Ok(());
        }
        task::leave_io_thread().await;
        self.save_sums_now(start, sums)
    }

    /// For pages that another process is about to write straight to the backing files.
    pub async fn forgo_sums(&self, pages: &Span) -> Result<()> {
        if self.has_sums() { self.save_sums(pages.start, &vec![NO_SUM; indices_of(pages).len()]).await } else { Ok(()) }
    }

    async fn load_sums(&self, pages: &Span) -> Result<Vec<Sum>> {
        if let Some(all) = &self.state.lock().small_sums {
            return Ok(indices_of(pages).map(|index| all.get(index).copied().unwrap_or(SUM_OF_ZEROS)).collect());
        }
        task::leave_io_thread().await;
        let mut sums = vec![SUM_OF_ZEROS; indices_of(pages).len()];
        if let Some(file) = self.open_sums_file(OFlags::empty())? {
            rustix::io::pread(file, sums.as_flattened_mut(), place_of(pages).start)
                .context(|| "cannot read checksums")?;
        }
        Ok(sums)
    }

    /// The pages of `pages` that do not match their sums, given a way to sum what was read.
    pub(super) async fn mismatches(&self, pages: &Span, sum_all: impl FnOnce() -> Vec<Sum>) -> Result<Ranges> {
        if !self.has_sums() || pages.is_empty() {
            return Ok(Ranges::default());
        }
        let (sums, cut_page) = (self.load_sums(pages).await?, self.state.lock().cut_page);
        let mut differing = Ranges::default();
        for ((page, sum), found) in cut(pages, PAGE).zip(sums).zip(sum_all()) {
            if sum == NO_SUM || Some(page.start) == cut_page {
                self.store().unchecked.read_bytes.add(PAGE);
            } else if found != sum {
                differing.insert(page);
            }
        }
        Ok(differing)
    }

    /// Makes sure that the sums of `span` have space. An intent must be on record.
    pub(super) fn reserve_sums(&self, backing: &mut Backing, span: &Span) -> Result<()> {
        if self.has_sums() && !self.has_sums_file() {
            // A client's own attributes may have taken the record's room.
            if span.end.max(self.size()) <= LARGEST_SMALL_FILE && self.reserve_small_sums(span.end).is_ok() {
                return Ok(());
            }
            self.move_sums_to_file(backing)?;
        }
        let place = widen(&place_of(span), PAGE);
        if backing.sums_reserved.covers(&place) {
            return Ok(());
        }
        let Some(file) = self.sums_file(OFlags::CREATE)? else { return Ok(()) };
        match fs::fallocate(file, FallocateFlags::KEEP_SIZE, place.start, length(&place)) {
            Ok(()) | Err(Errno::OPNOTSUPP) => backing.sums_reserved.insert(place),
            Err(errno) => return Err(errno.into()),
        }
        Ok(())
    }

    /// The room doubles, so that a file that grows a page at a time seldom rewrites its record.
    fn reserve_small_sums(&self, end: u64) -> Result<()> {
        let pages = indices_of(&(0..end)).end;
        self.entry.update_record(|record| {
            if let Some(sums) = record.sums.as_mut().filter(|sums| sums.len() < pages) {
                sums.resize(pages.next_power_of_two(), SUM_OF_ZEROS);
            }
        })?;
        if let Some(sums) = self.state.lock().small_sums.as_mut().filter(|sums| sums.len() < pages) {
            sums.resize(pages.next_power_of_two(), SUM_OF_ZEROS);
        }
        Ok(())
    }

    /// The record drops its sums when it is next saved. Until then they still cover all the data that a crash would
    /// keep.
    pub(super) fn move_sums_to_file(&self, backing: &Backing) -> Result<()> {
        loop {
            let Some(sums) = self.state.lock().small_sums.clone() else { return Ok(()) };
            let file = File::from(self.open_sums_file(OFlags::CREATE)?.ok_or(Errno::NOENT)?.try_clone()?);
            // A crash may have left an earlier attempt.
            if file.metadata()?.len() > 0 {
                file.set_len(0)?;
            }
            file.write_all_at(sums.as_flattened(), 0)?;
            if !sums.is_empty() && self.may_outlast_power_loss(backing) {
                let backend = self.store().engine.backend();
                backend.sync_now(&file.into()).and_then(|()| backend.sync_now(&self.store().set.sums))?;
            }
            // A write to the drive may have ended meanwhile.
            if self.state.lock().small_sums.take_if(|now| *now == sums).is_some() {
                return Ok(());
            }
        }
    }

    /// Gives the room that the sums take in the record to the client's own attributes.
    pub fn make_room_in_record(&self) -> Result<()> {
        let backing = self.backing.lock();
        if self.entry.record.lock().sums.is_none() {
            return Ok(());
        }
        self.move_sums_to_file(&backing)?;
        self.entry.update_record(|record| record.sums = None)
    }

    pub(super) fn resize_sums(&self, size: u64) -> Result<()> {
        if let Some(sums) = &mut self.state.lock().small_sums {
            sums.truncate(indices_of(&(0..size)).end);
        }
        let Some(file) = self.sums_file(OFlags::empty())? else { return Ok(()) };
        let wanted = place_of(&(0..size)).end;
        if fs::fstat(&file)?.st_size as u64 > wanted {
            fs::ftruncate(&file, wanted)?;
        }
        Ok(())
    }

    pub(super) fn clear_sums(&self, pages: &Span) -> Result<()> {
        if let Some(sums) = &mut self.state.lock().small_sums {
            sums.iter_mut()
                .take(indices_of(pages).end)
                .skip(indices_of(pages).start)
                .for_each(|sum| *sum = SUM_OF_ZEROS);
        }
        let Some(file) = self.sums_file(OFlags::empty())? else { return Ok(()) };
        let place = place_of(pages);
        Ok(fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, place.start, length(&place))?)
    }

    /// After a crash, the sum of the page that an append began in may be that of bytes that were rolled back.
    pub(super) fn recompute_cut_page(&self) -> Result<()> {
        let cut_page = self.state.lock().cut_page;
        if let Some(page) = cut_page.filter(|_| self.has_sums()) {
            self.compute_sums(&(page..page + PAGE))?;
        }
        self.state.lock().cut_page = None;
        Ok(())
    }

    /// Gives sums to a file that was written without.
    pub(super) fn compute_all_sums(&self) -> Result<()> {
        let (size, fresh) = (self.size(), || self.store().next_identity.fetch_add(1, Relaxed));
        let room = (size <= LARGEST_SMALL_FILE).then(|| vec![SUM_OF_ZEROS; indices_of(&(0..size)).end]);
        self.entry.update_record(|record| {
            (record.identity, record.sums) = (record.identity.or_else(|| Some(fresh())), None)
        })?;
        let fits = self.entry.update_record(|record| record.sums = room.clone()).is_ok();
        self.state.lock().small_sums = room.filter(|_| fits);
        if self.has_sums_file() {
            self.resize_sums(0)?;
        }
        for pages in self.occupied(&(0..size)).iter().flat_map(|span| cut(&widen(&span, PAGE), MIB)) {
            self.compute_sums(&pages)?;
        }
        let sums = self.state.lock().small_sums.clone();
        self.entry.update_record(|record| record.sums = sums)
    }

    /// Computes the sums of `pages` from what the drive holds, which it takes to be right.
    fn compute_sums(&self, pages: &Span) -> Result<()> {
        let mut bytes = vec![0; length(pages) as usize];
        self.read_unchecked(pages.start, &mut bytes)?;
        self.save_sums_now(pages.start, &sums_of(&bytes))
    }
}
