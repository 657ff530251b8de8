//! Keeps each directory's count of its files in step with what clients do to them.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::FileType;

use super::Expendables;
use super::eviction::{Evictor, Patience};
use super::{Place, nanoseconds};
use crate::base::error::{Errno, Error, Result};
use crate::base::ranges::round_up;
use crate::base::size::format_size;
use crate::engine::PAGE;
use crate::policy::{CountedFile, MOST_READS};
use crate::store::{Attributes, Entry};

/// A use that changes only the time is put on the drive at most this often.
const SECONDS_BETWEEN_SAVES: u32 = 60;
const BILLION: u64 = 1_000_000_000;

/// An empty file counts too, so that a limit also bounds their number.
fn counted_size(size: u64) -> u64 {
    round_up(size.clamp(1, 1 << 62), PAGE)
}

/// Encodes a file's last use as an access time. The lowest bit of the nanoseconds says whether it was read more than
/// once.
pub(super) fn as_access_time(file: CountedFile) -> SystemTime {
    UNIX_EPOCH + Duration::from_nanos(file.used_at & !1 | u64::from(file.reads == MOST_READS))
}

fn as_found(inode: u64, attributes: &Attributes, now: u64) -> CountedFile {
    let (accessed, modified) = (nanoseconds(attributes.accessed), nanoseconds(attributes.modified));
    let (used_at, reads) =
        (accessed.max(modified).min(now), if accessed > modified { 1 + accessed as u8 % 2 } else { 0 });
    CountedFile { inode, bytes: counted_size(attributes.size), used_at, reads, saved_at: (used_at / BILLION) as u32 }
}

impl Place {
    /// Checks the inode, since another file may have taken the path meanwhile.
    fn get(&self, entry: &Entry) -> Option<CountedFile> {
        self.directory.files.lock().get(&self.path).filter(|file| file.inode == entry.inode)
    }

    pub(super) fn uncount(&self, entry: &Entry) -> Option<CountedFile> {
        let files = &mut *self.directory.files.lock();
        files.get(&self.path).filter(|file| file.inode == entry.inode).and_then(|_| files.remove(&self.path))
    }

    /// Takes the lock anew for each file, so that clients are not held up.
    pub(super) fn uncount_below(&self) {
        let prefix = [&self.path, &b"/"[..]].concat();
        while self.directory.files.lock().remove_one_below(&prefix) {}
    }

    /// Refuses a file that is larger than the limit, which would evict all others and then be evicted itself.
    pub(super) fn refuse_if_larger(&self, size: u64) -> Result<()> {
        if counted_size(size) <= self.directory.limit() {
            return Ok(());
        }
        let limit = format_size(self.directory.limit());
        Err(Error::new(Errno::NOSPC, format!("the file is larger than its expendable directory's limit of {limit}")))
    }
}

impl Expendables {
    /// How the file is counted, or would be. `None` for one with other names, whose deletion would free nothing.
    fn counted_at(&self, place: &Place, entry: &Entry) -> Option<CountedFile> {
        place.get(entry).or_else(|| {
            let attributes = self.nodes.attributes(entry).ok()?;
            let is_expendable = attributes.kind == FileType::RegularFile && attributes.links == 1;
            is_expendable.then(|| as_found(entry.inode, &attributes, self.now()))
        })
    }

    /// Applies `change` to the file's count, after evicting to make room for any growth. If no room can be made,
    /// `Patience::UntilClosed` fails with ENOSPC, and `Patience::None` exceeds the limit. Without a `patience`, nothing
    /// is evicted.
    fn recount(
        self: &Arc<Self>,
        (mut place, entry): (Place, &Entry),
        first: CountedFile,
        patience: Option<Patience>,
        change: impl Fn(CountedFile) -> CountedFile,
    ) -> Result<()> {
        let directory = place.directory.clone();
        let limit = if directory.is_counted.load(SeqCst) { directory.limit() } else { u64::MAX };
        let (mut evictor, mut freed) = (Evictor::new(self, patience.unwrap_or(Patience::None)), 0);
        let mut must_make_way = self.waiting_for_space.get() > 0;
        let mut is_forced = patience.is_none();
        loop {
            let mut files = directory.files.lock();
            let before = files.get(&place.path);
            let file = change(before.filter(|file| file.inode == entry.inode).unwrap_or(first));
            let growth = file.bytes.saturating_sub(before.map_or(0, |file| file.bytes));
            // A directory that is over its limit already is trimmed in the background.
            if freed >= growth || is_forced || (files.bytes().saturating_add(growth) <= limit && !must_make_way) {
                files.put(&place.path, file);
                break;
            }
            drop(files);
            match evictor.evict_from(std::slice::from_ref(&directory)) {
                Some(bytes) => freed += bytes,
                None if must_make_way => must_make_way = false,
                None if patience == Some(Patience::None) => is_forced = true,
                None => {
                    let cause = format!("files in use fill the expendable directory's limit of {}", format_size(limit));
                    return Err(Error::new(Errno::NOSPC, cause));
                }
            }
        }
        // The file may have been renamed or removed meanwhile, by a thread that found no count to move yet.
        loop {
            let now = self.place_of(entry);
            if now.as_ref() == Some(&place) {
                return Ok(());
            }
            let Some((file, now)) = place.uncount(entry).zip(now) else { return Ok(()) };
            now.directory.files.lock().put(&now.path, file);
            place = now;
        }
    }

    /// Counts a file that a scan has found, or that has a single name again. It may be older than all others, so
    /// trimming is left to the background.
    pub(super) fn count_found(self: &Arc<Self>, entry: &Entry) {
        if let Some(place) = self.place_of(entry)
            && let Some(file) = self.counted_at(&place, entry)
        {
            _ = self.recount((place, entry), file, None, |file| file);
        }
    }

    /// Counts a file that has just got its name. `carried` is its count under its previous name.
    pub(super) fn count_named(self: &Arc<Self>, entry: &Entry, carried: Option<CountedFile>) {
        if let Some(place) = self.place_of(entry)
            && let Some(file) = carried.or_else(|| self.counted_at(&place, entry))
        {
            let used_at = self.now();
            _ = self.recount((place, entry), file, Some(Patience::None), |file| CountedFile { used_at, ..file });
        }
    }

    /// Like `count_named`, for a new file, whose attributes need not be read from the drive.
    pub(super) fn count_made(self: &Arc<Self>, entry: &Entry, size: u64) {
        let file = CountedFile { inode: entry.inode, bytes: counted_size(size), used_at: 0, reads: 0, saved_at: 0 };
        self.count_named(entry, Some(file));
    }

    pub(super) fn count_read(self: &Arc<Self>, entry: &Entry) {
        let Some(place) = self.place_of(entry) else { return };
        let Some(before) = self.counted_at(&place, entry) else { return };
        let (used_at, directory) = (self.now(), &place.directory);
        let second = (used_at / BILLION) as u32;
        let is_saved = before.reads == MOST_READS && second.abs_diff(before.saved_at) < SECONDS_BETWEEN_SAVES;
        let saved_at = if is_saved { before.saved_at } else { second };
        let read = |file: CountedFile| CountedFile { used_at, reads: MOST_READS.min(file.reads + 1), saved_at, ..file };
        _ = self.recount((place.clone(), entry), before, None, read);
        directory.counters.hits.add(1);
        if !is_saved && self.store.set.is_durable {
            directory.unsaved.lock().push(place.path);
        }
    }

    /// Makes room for the file to reach `size`. That counts as a use of the file.
    pub(in crate::volume) fn make_room_for_growth(self: &Arc<Self>, entry: &Entry, size: u64) -> Result<()> {
        let Some(place) = self.place_of(entry) else { return Ok(()) };
        let Some(before) = self.counted_at(&place, entry) else { return Ok(()) };
        if counted_size(size) > before.bytes {
            place.refuse_if_larger(size)?;
        }
        let used_at = self.now();
        let grow = |file: CountedFile| CountedFile { bytes: file.bytes.max(counted_size(size)), used_at, ..file };
        self.recount((place, entry), before, Some(Patience::UntilClosed), grow)
    }

    /// Corrects the count after a truncation, or after a growth that failed.
    pub(super) fn count_size(self: &Arc<Self>, entry: &Entry, size: u64) {
        if let Some(place) = self.place_of(entry)
            && let Some(before) = place.get(entry)
        {
            let bytes = counted_size(size);
            _ = self.recount((place, entry), before, None, |file| CountedFile { bytes, ..file });
        }
    }
}
