//! A regular file in the store: its size, its mark, and the ranges it has lost.
//!
//! The caller keeps conflicting operations apart. Writes to different ranges may run together,
//! while `commit` and `truncate` run with no write under way.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::descriptors::Part;
use super::entry::{Entry, data_name};
use super::layout::Layout;
use super::record::Mark;
use super::{Attributes, Store};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::ranges::{EVERYTHING, Ranges, Span, length};
use crate::base::size::MIB;

pub struct StoredFile {
    pub entry: Arc<Entry>,
    /// Held across system calls that change the backing files' shape. Taken before `state`.
    pub(super) shape: Mutex<Shape>,
    /// Never held across a system call, so completions may take it.
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct Shape {
    pub mark: Option<Mark>,
    /// The file size that the backing files are sized for.
    pub length: u64,
    /// The end of the furthest write that was promised space. Beyond it, space is a guess.
    pub claimed: u64,
    /// Pages that have space on the drive, a superset of those with data. Complete within `surveyed`.
    pub reserved: Ranges,
    pub surveyed: Ranges,
    /// The same for the file of sums, by its own offsets.
    pub sums_reserved: Ranges,
    /// The backing files may not match `length`.
    pub ragged: bool,
    /// The mark was left by a crash, and not yet acted on.
    pub interrupted: bool,
    /// The page where settled data ends is being rewritten, together with its checksum.
    pub extends_a_page: bool,
}

#[derive(Default)]
pub(super) struct State {
    pub size: u64,
    /// From here on the drive holds only zeros.
    pub data_end: u64,
    pub lost: Ranges,
    /// Written since the last sync.
    pub unsynced: Ranges,
    /// While marked: the modification and change times, which late writes to the drive would disturb.
    pub times: Option<(SystemTime, SystemTime)>,
    /// After a crash, a page whose checksum may belong to bytes that were rolled back.
    pub unchecked_page: Option<u64>,
}

impl StoredFile {
    /// At most one may exist for an entry. Finishes what a crash interrupted.
    pub fn open(entry: Arc<Entry>) -> Result<Self> {
        let record = entry.record.lock().clone();
        let size = match record.mark {
            Some(mark) => mark.size,
            None => entry.status()?.st_size as u64,
        };
        let mut lost: Ranges = record.lost.within(&(0..size)).collect();
        lost.insert(record.mark.map_or(0..0, |mark| mark.keep..mark.size));
        let interrupted = record.mark.is_some();
        let shape = Shape { mark: record.mark, length: size, claimed: size, interrupted, ..Shape::default() };
        let unchecked_page = record.mark.and_then(|mark| super::sums::page_cut_at(mark.keep));
        let state = State { size, data_end: size, lost, unchecked_page, ..State::default() };
        entry.held_bytes()?;
        let file = Self { entry, shape: Mutex::new(shape), state: Mutex::new(state) };
        file.find_missing_stripes()?;
        if interrupted && file.store().set.writable {
            // On a full drive this may fail, and the file must still be readable and removable.
            _ = file.commit().inspect_err(|error| tracing::warn!("cannot tidy {}: {error}", file.entry.describe()));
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
        self.entry.record.lock().identity.ok_or_else(|| Errno::NOENT.into())
    }

    /// A lane and the number of its store. With one store, the only lane is the file itself.
    pub(super) fn lane(&self, lane: u64, flags: OFlags) -> Result<(usize, Arc<OwnedFd>)> {
        let store = self.store();
        if !self.layout().is_striped() {
            return Ok((0, self.entry.descriptor()?));
        }
        let identity = self.identity()?;
        let member = self.layout().store_of(identity, lane);
        let stripes = store.set.members[member].stripes.as_fd();
        let open = || store.open_data(member, stripes, data_name(identity).as_ref(), flags);
        let file = store.descriptors.get_or_open(self.entry.id, Part::Lane(lane), open);
        Ok((member, file.context(|| store.set.describe(member))?))
    }

    pub fn size(&self) -> u64 {
        self.state.lock().size
    }

    pub fn is_marked(&self) -> bool {
        self.shape.lock().mark.is_some()
    }

    /// Whether any of `span` may be other than zero on the drive.
    pub fn may_hold_data(&self, span: &Span) -> bool {
        let state = self.state.lock();
        !state.lost.covers(&(span.start..span.end.min(state.data_end)))
    }

    /// Corrects the attributes that the drive does not have yet.
    pub fn overlay(&self, attributes: &mut Attributes) {
        attributes.held_bytes = attributes.held_bytes.saturating_sub(self.guessed_bytes());
        let state = self.state.lock();
        attributes.size = state.size;
        if let Some((modified, changed)) = state.times {
            (attributes.modified, attributes.changed) = (modified, changed.max(attributes.changed));
        }
    }

    pub fn set_times(&self, accessed: Option<SystemTime>, modified: Option<SystemTime>) -> Result<()> {
        let _no_commit = self.shape.lock();
        self.entry.set_times(accessed, modified)?;
        if let (Some(times), Some(modified)) = (&mut self.state.lock().times, modified) {
            times.0 = modified;
        }
        Ok(())
    }

    pub(super) fn set_mark(&self, shape: &mut Shape, mark: Mark) -> Result<()> {
        if shape.mark == Some(mark) {
            return Ok(());
        }
        let store = self.store();
        let needs_identity = self.layout().is_striped() || store.set.checksum;
        let lost = self.lost();
        self.entry.update_record(|record| {
            if needs_identity && record.identity.is_none() {
                record.identity = Some(store.next_identity.fetch_add(1, Relaxed));
            }
            (record.mark, record.lost) = (Some(mark), lost);
        })?;
        shape.mark = Some(mark);
        Ok(())
    }

    fn finish_recovery(&self, shape: &mut Shape) -> Result<()> {
        if shape.interrupted { self.commit_shape(shape) } else { Ok(()) }
    }

    /// Marks the file ahead of a change to `span`.
    pub(super) fn mark_for(&self, shape: &mut Shape, span: &Span) -> Result<()> {
        self.finish_recovery(shape)?;
        let size = self.size();
        let mark = shape.mark.unwrap_or(Mark { keep: size, size });
        if mark.keep > 0 && span.start >= mark.keep {
            self.set_mark(shape, mark)?;
            return self.protect_last_page(shape, mark.keep);
        }
        // The recorded size only has to be one that the client has asked for, so it may lag.
        let end = size.max(span.end);
        let is_current = mark.keep == 0 && mark.size > 0 && end < mark.size + MIB;
        self.set_mark(shape, Mark { keep: 0, size: if is_current { mark.size } else { end } })
    }

    /// Marks the file and reserves space, so that a write to `span` may be acknowledged.
    pub fn prepare_write(&self, span: &Span, guess_ahead: bool) -> Result<()> {
        let mut shape = self.shape.lock();
        self.finish_recovery(&mut shape)?;
        let size = self.size();
        let unchanged = shape.mark.unwrap_or(Mark { keep: size, size });
        self.mark_for(&mut shape, span)?;
        // A refused write must not show in what a crash leaves.
        self.reserve(&mut shape, span, guess_ahead).inspect_err(|_| _ = self.set_mark(&mut shape, unchanged))?;
        self.state.lock().touch();
        Ok(())
    }

    /// Shows a prepared write in the size before its bytes are in place.
    pub fn foresee_write(&self, span: &Span) {
        let mut state = self.state.lock();
        state.size = state.size.max(span.end);
    }

    /// Notes that `span` has new contents, in the cache or on the drive.
    pub fn accept_write(&self, span: &Span) {
        let mut state = self.state.lock();
        state.size = state.size.max(span.end);
        state.lost.remove(span);
    }

    /// After a lazy close: a crash must now show as an error, not as a shorter file.
    pub fn promise(&self) -> Result<()> {
        let mut shape = self.shape.lock();
        match shape.mark {
            Some(mark) => self.set_mark(&mut shape, Mark { size: self.size().max(mark.keep), ..mark }),
            None => Ok(()),
        }
    }

    /// Trims the backing files and takes the mark off. Everything accepted must have been written.
    pub fn commit(&self) -> Result<()> {
        self.commit_shape(&mut self.shape.lock())
    }

    fn commit_shape(&self, shape: &mut Shape) -> Result<()> {
        let Some(mark) = shape.mark else { return Ok(()) };
        let mut steps = || {
            if shape.interrupted {
                // Stripes found missing must be on record before they are made anew as holes.
                shape.mark = None;
                self.set_mark(shape, mark).inspect_err(|_| shape.mark = Some(mark))?;
            }
            self.resize(shape, self.size())?;
            self.settle_last_page(shape)?;
            let lost = self.lost();
            let times = self.state.lock().times;
            if let Some((modified, _)) = times {
                self.entry.set_times(None, Some(modified))?;
            }
            self.entry.update_record(|record| (record.mark, record.lost) = (None, lost))?;
            (shape.mark, shape.interrupted, shape.claimed) = (None, false, self.size());
            self.state.lock().times = None;
            self.entry.settle_charge()
        };
        steps().inspect_err(|_| self.store().needs_scan.store(true, Relaxed))
    }

    /// For an unlinked file about to be purged: there is nothing left to commit.
    pub fn abandon(&self) {
        *self.shape.lock() = Shape::default();
        self.state.lock().lost.insert(EVERYTHING);
    }

    pub fn lost(&self) -> Ranges {
        self.state.lock().lost.clone()
    }

    /// Fails if any of `span` was lost.
    pub fn check_intact(&self, span: &Span) -> Result<()> {
        let Some(lost) = self.state.lock().lost.within(span).next() else { return Ok(()) };
        Err(Error::io(format!(
            "bytes {} to {} of {} were lost; rewrite them, truncate them away or remove the file",
            lost.start,
            lost.end,
            self.entry.describe()
        )))
    }

    /// Records that acknowledged bytes are gone.
    pub fn lose(&self, spans: &Ranges, cause: &Error) {
        let mut state = self.state.lock();
        let within: Vec<Span> = spans.within(&(0..state.size)).collect();
        within.iter().for_each(|span| state.lost.insert(span.clone()));
        drop(state);
        let (Some(first), Some(last)) = (within.first(), within.last()) else { return };
        self.store().lost_bytes.add(within.iter().map(length).sum());
        tracing::error!("{} lost data between bytes {} and {}: {cause}", self.entry.describe(), first.start, last.end);
        if self.store().set.writable {
            // If this fails, the mark or the checksum still tells the next mount.
            _ = self.entry.update_record(|record| within.into_iter().for_each(|span| record.lost.insert(span)));
        }
    }
}

impl State {
    pub fn touch(&mut self) {
        let now = SystemTime::now();
        self.times = Some((now, now));
    }
}
