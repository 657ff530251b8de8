//! A regular file in the store: its size, and the ranges it has lost.
//!
//! The caller keeps conflicting operations apart. Writes to different ranges may run together,
//! while `commit` and `truncate` run with no write under way.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::SystemTime;

use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::descriptors::Part;
use super::entry::{Entry, PRIVATE, data_name};
use super::layout::Layout;
use super::record::{Record, Sum};
use super::write_state::WriteState;
use super::{Attributes, Store};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::ranges::{EVERYTHING, Ranges, Span, length, round_down};
use crate::engine::PAGE;

pub struct StoredFile {
    pub entry: Arc<Entry>,
    /// Held across system calls that change the backing files' lengths or extents. Taken before `state`.
    pub(super) backing: Mutex<Backing>,
    /// Never held across a system call, so completions may take it.
    pub(super) state: Mutex<Contents>,
    /// Shared by the writes that are with the drive. See `keeping_writes_out`.
    pub(super) writes: async_lock::RwLock<()>,
    pub(super) io_permit: Mutex<Weak<async_lock::SemaphoreGuardArc>>,
    /// A copy of the record's identity, since the record's lock is held across system calls.
    identity: OnceLock<u64>,
}

#[derive(Default)]
pub(super) struct Backing {
    pub write_state: WriteState,
    /// The file size that the backing files are sized for.
    pub length: u64,
    /// A size for which the backing files' lengths and their charge are exact, so that a commit need not check them.
    pub exact_size: Option<u64>,
    /// The end of the furthest write that had space reserved. Beyond it, space is preallocated.
    pub reserved_end: u64,
    /// Pages that have space on the drive, a superset of those with data. Complete within `extents_known`.
    pub reserved: Ranges,
    pub extents_known: Ranges,
    /// Like `reserved`, for the file of sums, by its own offsets.
    pub sums_reserved: Ranges,
}

#[derive(Default)]
pub(super) struct Contents {
    pub size: u64,
    /// From here on the drive holds only zeros. The backing files reach at least this far, unless stripes are lost.
    pub data_end: u64,
    pub lost: Ranges,
    /// As in the record. Reading these ranges is an error, but unlike lost ranges they do not fail a writer's `fsync`
    /// or `close`.
    pub unwritten: Ranges,
    /// Written since the last sync.
    pub unsynced: Ranges,
    /// Until the commit: the modification and change times, which late writes to the drive would disturb.
    pub times: Option<(SystemTime, SystemTime)>,
    /// After a crash, a page whose checksum may belong to bytes that were rolled back.
    pub cut_page: Option<u64>,
    /// A small file's sums, which are copied into its record whenever the record is saved. Sums past the end of the
    /// vector are zero.
    pub small_sums: Option<Vec<Sum>>,
}

impl StoredFile {
    /// At most one `StoredFile` may exist for an entry. Finishes what a crash interrupted.
    pub fn open(entry: Arc<Entry>) -> Result<Self> {
        let record = entry.record.lock().clone();
        let size = match record.intent {
            Some(intent) => intent.size,
            None => entry.take_first_size().map_or_else(|| entry.status().map(|status| status.st_size as u64), Ok)?,
        };
        let mut lost: Ranges = record.lost.within(&(0..size)).collect();
        lost.insert(record.intent.map_or(0..0, |intent| intent.keep..intent.size));
        let write_state = WriteState::found(record.intent);
        let backing = Backing {
            write_state,
            exact_size: record.intent.is_none().then_some(size),
            length: size,
            reserved_end: size,
            extents_known: if size == 0 && entry.held_bytes()? == 0 { EVERYTHING.into() } else { Ranges::default() },
            ..Backing::default()
        };
        let cut_at = record.intent.map(|intent| intent.keep).filter(|keep| !keep.is_multiple_of(PAGE));
        // A file without an identity has never been written with checksums, and so starts as a small one.
        let small_sums = record.sums.or_else(|| record.identity.is_none().then(Vec::new));
        let state = Contents {
            size,
            data_end: size,
            lost,
            unwritten: record.unwritten.within(&(0..size)).collect(),
            cut_page: cut_at.map(|offset| round_down(offset, PAGE)),
            small_sums: small_sums.filter(|_| entry.store.set.checksum),
            ..Contents::default()
        };
        if record.intent.is_some() {
            entry.held_bytes()?;
        }
        let (writes, io_permit, identity) = Default::default();
        let file = Self { entry, backing: Mutex::new(backing), state: Mutex::new(state), writes, io_permit, identity };
        file.find_missing_stripes()?;
        // On a full drive this may fail, and the file must still be readable and removable.
        if file.store().set.writable
            && let Err(error) = file.commit()
        {
            tracing::warn!("cannot tidy {}: {error}", file.entry.describe());
            file.store().scan_at_next_mount();
        }
        Ok(file)
    }

    pub(super) fn store(&self) -> &Store {
        &self.entry.store
    }

    pub(super) fn layout(&self) -> Layout {
        self.store().set.layout
    }

    pub(super) fn identity(&self) -> Result<u64> {
        let identity =
            self.identity.get().copied().or_else(|| self.entry.record.lock().identity).ok_or(Errno::NOENT)?;
        Ok(*self.identity.get_or_init(|| identity))
    }

    /// A lane and the number of its store. With one store, the only lane is the file itself.
    pub(super) fn lane(&self, lane: u64, flags: OFlags) -> Result<(usize, Arc<OwnedFd>)> {
        let store = self.store();
        if !self.layout().is_striped() {
            return Ok((0, self.entry.descriptor()?));
        }
        let identity = self.identity()?;
        let member = self.layout().store_of(identity, lane);
        if flags.contains(OFlags::CREATE) {
            self.entry.lanes.fetch_max(lane + 1, Relaxed);
        } else if lane >= self.entry.lanes.load(Relaxed) {
            return Err(Errno::NOENT).context(|| store.set.describe(member));
        }
        let stripes = store.set.members[member].stripes.as_fd();
        let open = || store.open_data(member, stripes, data_name(identity).as_ref(), flags, PRIVATE);
        let file = store.descriptors.get_or_open(self.entry.id, Part::Lane(lane), open);
        Ok((member, file.context(|| store.set.describe(member))?))
    }

    /// Like `lane`, but only if the lane is already open, so it makes no system call.
    pub(super) fn open_lane(&self, lane: u64) -> Option<(usize, Arc<OwnedFd>)> {
        let (descriptors, layout) = (&self.store().descriptors, self.layout());
        match layout.is_striped() {
            true => {
                Some(layout.store_of(*self.identity.get()?, lane)).zip(descriptors.get(self.entry.id, Part::Lane(lane)))
            }
            false => Some(0).zip(descriptors.get(self.entry.id, Part::Head)),
        }
    }

    pub fn size(&self) -> u64 {
        self.state.lock().size
    }

    /// Whether any of `span` may be other than zero on the drive.
    pub fn may_hold_data(&self, span: &Span) -> bool {
        let state = self.state.lock();
        !state.lost.covers(&(span.start..span.end.min(state.data_end)))
    }

    /// Corrects the attributes that the drive does not have yet.
    pub fn overlay(&self, attributes: &mut Attributes) {
        attributes.held_bytes = attributes.held_bytes.saturating_sub(self.preallocated_bytes());
        let state = self.state.lock();
        attributes.size = state.size;
        if let Some((modified, changed)) = state.times {
            (attributes.modified, attributes.changed) = (modified, changed.max(attributes.changed));
        }
    }

    pub fn set_times(&self, accessed: Option<SystemTime>, modified: Option<SystemTime>) -> Result<()> {
        let _no_commit = self.backing.lock();
        self.entry.set_times(accessed, modified)?;
        if let (Some(times), Some(modified)) = (&mut self.state.lock().times, modified) {
            times.0 = modified;
        }
        Ok(())
    }

    /// Shows a prepared write in the size before its bytes are in place.
    pub fn extend_for_write(&self, span: &Span) {
        let mut state = self.state.lock();
        state.size = state.size.max(span.end);
    }

    /// Notes that `span` has new contents, in the cache or on the drive.
    pub fn accept_write(&self, span: &Span) {
        let mut state = self.state.lock();
        state.size = state.size.max(span.end);
        state.forget_faults(span);
    }

    pub fn lost(&self) -> Ranges {
        self.state.lock().lost.clone()
    }

    pub fn has_lost_any(&self, span: &Span) -> bool {
        self.state.lock().lost.touches(span)
    }

    /// Fails if any of `span` was lost. The error names no path, since the file may have other names that the client
    /// should not learn.
    pub fn check_intact(&self, span: &Span) -> Result<()> {
        let Some(lost) = self.state.lock().lost.within(span).next() else { return Ok(()) };
        let advice = "rewrite them, truncate them away or remove the file";
        Err(Error::io(format!("bytes {} to {} were lost; {advice}", lost.start, lost.end)))
    }

    /// Like [`Self::check_intact`], and also fails for the unwritten gaps of an expendable file.
    pub fn check_readable(&self, span: &Span) -> Result<()> {
        self.check_intact(span)?;
        let Some(hole) = self.state.lock().unwritten.within(span).next() else { return Ok(()) };
        let cause = "an expendable file has no zeros there unless it was sized first, since it may have been evicted";
        Err(Error::io(format!("bytes {} to {} have not been written; {cause}", hole.start, hole.end)))
    }

    /// Everything that [`Self::check_readable`] refuses.
    pub fn unreadable(&self) -> Ranges {
        let state = self.state.lock();
        state.lost.iter().chain(state.unwritten.within(&(0..state.size))).collect()
    }

    /// Makes the gap between the end of the file and a prepared write at `start` an error to read.
    pub fn distrust_gap_before(&self, start: u64) {
        let state = &mut *self.state.lock();
        state.unwritten.insert(state.size..start);
    }

    /// Records that acknowledged bytes are gone.
    pub fn lose(&self, spans: &Ranges, cause: &Error) {
        if let Err(error) = self.try_to_lose(spans, cause) {
            // The intent or the checksum still tells the next mount.
            tracing::warn!("cannot record the loss in {}: {error}", self.entry.describe());
        }
    }

    /// Like [`Self::lose`], but reports a failure to save the record. If it fails, the loss holds only while the file
    /// is open.
    pub fn try_to_lose(&self, spans: &Ranges, cause: &Error) -> Result<()> {
        let mut state = self.state.lock();
        let within: Vec<Span> = spans.within(&(0..state.size)).collect();
        state.lost.extend(within.clone());
        drop(state);
        let (Some(first), Some(last)) = (within.first(), within.last()) else { return Ok(()) };
        self.store().lost_bytes.add(within.iter().map(length).sum());
        tracing::error!("{} lost data between bytes {} and {}: {cause}", self.entry.describe(), first.start, last.end);
        let record_loss = |record: &mut Record| record.lost.extend(within.clone());
        if self.store().set.writable { self.entry.update_record(record_loss) } else { Ok(()) }
    }
}

impl Contents {
    /// For a span that has new contents, or is no longer part of the file.
    pub fn forget_faults(&mut self, span: &Span) {
        self.lost.remove(span);
        self.unwritten.remove(span);
    }

    pub fn touch(&mut self) {
        let now = SystemTime::now();
        self.times = Some((now, now));
    }
}
