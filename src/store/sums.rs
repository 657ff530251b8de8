//! `--checksum`: a CRC-32 for each page, in a file beside the data.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use rustix::fs::{self, FallocateFlags, Mode, OFlags};

use super::descriptors::Part;
use super::entry::data_name;
use super::file::{Backing, StoredFile};
use crate::base::error::{Context, Errno, Result, if_exists};
use crate::base::ranges::{Ranges, Span, cut, length, widen};
use crate::base::size::MIB;
use crate::engine::PAGE;

const SUM_SIZE: u64 = 4;
static CRC_OF_ZEROS: LazyLock<u32> = LazyLock::new(|| crc32fast::hash(&[0; PAGE as usize]));

/// Zero for a page of zeros, so that holes in the data match holes in the sums.
pub fn sum_of(page: &[u8]) -> [u8; SUM_SIZE as usize] {
    (crc32fast::hash(page) ^ *CRC_OF_ZEROS).to_le_bytes()
}

fn place_of(span: &Span) -> Span {
    span.start / PAGE * SUM_SIZE..span.end.div_ceil(PAGE) * SUM_SIZE
}

impl StoredFile {
    /// `None` without `--checksum`, and for a file that has no sums, unless `flags` creates them.
    pub(super) fn sums_file(&self, flags: OFlags) -> Result<Option<Arc<OwnedFd>>> {
        let store = self.store();
        if !store.set.checksum {
            return Ok(None);
        }
        let open = || {
            let name = data_name(self.identity()?);
            Ok(fs::openat(&store.set.sums, name, store.plain_flags() | flags, Mode::from(0o600))?)
        };
        if_exists(store.descriptors.get_or_open(self.entry.id, Part::Sums, open)).context(|| store.set.describe(0))
    }

    /// Stores the sums of whole pages, given the sum of the page at each offset.
    pub(super) fn save_sums(&self, pages: &Span, sum_at: impl FnMut(u64) -> [u8; 4]) -> Result<()> {
        let Some(file) = self.sums_file(OFlags::CREATE)? else { return Ok(()) };
        let sums: Vec<u8> = pages.clone().step_by(PAGE as usize).flat_map(sum_at).collect();
        match rustix::io::pwrite(file, &sums, place_of(pages).start) {
            Ok(written) if written < sums.len() => Err(Errno::NOSPC),
            other => other.map(drop),
        }
        .context(|| format!("{}: cannot write checksums", self.store().set.describe(0)))
    }

    /// The pages of `pages` that do not match their sums.
    pub(super) fn mismatches(&self, pages: &Span, mut sum_at: impl FnMut(u64) -> [u8; 4]) -> Result<Ranges> {
        if !self.store().set.checksum || pages.is_empty() {
            return Ok(Ranges::default());
        }
        let mut sums = vec![0; length(&place_of(pages)) as usize];
        if let Some(file) = self.sums_file(OFlags::empty())? {
            rustix::io::pread(file, &mut sums[..], place_of(pages).start).context(|| "cannot read checksums")?;
        }
        let unchecked = self.state.lock().unchecked_page;
        let pairs = cut(pages, PAGE).zip(sums.chunks(SUM_SIZE as usize));
        let differing = pairs.filter(|(page, sum)| sum_at(page.start) != *sum && Some(page.start) != unchecked);
        Ok(differing.map(|(page, _)| page).collect())
    }

    pub(super) fn reserve_sums(&self, backing: &mut Backing, span: &Span) -> Result<()> {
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

    pub(super) fn resize_sums(&self, size: u64) -> Result<()> {
        let Some(file) = self.sums_file(OFlags::empty())? else { return Ok(()) };
        let wanted = place_of(&(0..size)).end;
        if fs::fstat(&file)?.st_size as u64 > wanted {
            fs::ftruncate(&file, wanted)?;
        }
        Ok(())
    }

    pub(super) fn clear_sums(&self, pages: &Span) -> Result<()> {
        let Some(file) = self.sums_file(OFlags::empty())? else { return Ok(()) };
        let place = place_of(pages);
        Ok(fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, place.start, length(&place))?)
    }

    /// After a crash, the sum of the page that an append began in may be that of bytes that were rolled back.
    pub(super) fn recompute_cut_page(&self) -> Result<()> {
        let unchecked = self.state.lock().unchecked_page;
        if let Some(page) = unchecked.filter(|_| self.store().set.checksum) {
            self.compute_sums(&(page..page + PAGE))?;
        }
        self.state.lock().unchecked_page = None;
        Ok(())
    }

    /// Gives sums to a file written without `--checksum`.
    pub(super) fn compute_all_sums(&self) -> Result<()> {
        let fresh = || self.store().next_identity.fetch_add(1, Relaxed);
        self.entry.update_record(|record| _ = record.identity.get_or_insert_with(fresh))?;
        self.resize_sums(0)?;
        let occupied = self.occupied(&(0..self.size()));
        occupied.iter().flat_map(|span| cut(&widen(&span, PAGE), MIB)).try_for_each(|pages| self.compute_sums(&pages))
    }

    /// Trusts what the drive holds for `pages`.
    fn compute_sums(&self, pages: &Span) -> Result<()> {
        let mut bytes = vec![0; length(pages) as usize];
        self.read_unchecked(pages.start, &mut bytes)?;
        self.save_sums(pages, |page| sum_of(&bytes[(page - pages.start) as usize..][..PAGE as usize]))
    }
}
