//! The shape of a file's backing files: reserving space, resizing, and holes.

use std::os::fd::OwnedFd;

use rustix::fs::{self, Advice, FallocateFlags, OFlags};

use super::extents::allocated_in;
use super::file::{Shape, StoredFile};
use crate::base::error::{Context, Errno, Error, Result, if_exists};
use crate::base::ranges::{Ranges, Span, length, round_up, widen};
use crate::base::size::MIB;
use crate::engine::PAGE;

/// The most space reserved ahead of a growing file.
const LARGEST_GUESS: u64 = 256 * MIB;

/// Past this many on one store, the rest of the file counts as lost.
const MOST_MISSING_STRIPES: usize = 4096;
const SURVEY_UNIT: u64 = 256 * MIB;

/// What reserving space past the end does to the size.
#[derive(Clone, Copy, PartialEq)]
pub enum Growth {
    Extend,
    KeepSize,
}

impl StoredFile {
    /// Counts stripes that should be there, and are not, as lost.
    pub(super) fn find_missing_stripes(&self) -> Result<()> {
        let (layout, mut shape) = (self.layout(), self.shape.lock());
        let size = shape.length;
        for lane in (0..layout.stores).take_while(|&lane| layout.is_striped() && layout.lane_length(size, lane) > 0) {
            let file = if_exists(self.lane(lane, OFlags::empty()))?;
            let found = file.map_or(Ok(0), |(_, file)| fs::fstat(file).map(|status| status.st_size as u64))?;
            let mut stripes = layout.file_spans(&(found..layout.lane_length(size, lane)), lane);
            let mut missing: Ranges = stripes.by_ref().take(MOST_MISSING_STRIPES).collect();
            missing.insert(stripes.next().map_or(0..0, |next| next.start..size));
            let mut state = self.state.lock();
            let is_news = missing.iter().any(|span| !state.lost.covers(&span));
            missing.iter().for_each(|span| state.lost.insert(span));
            drop(state);
            if !missing.is_empty() {
                shape.write_state.stripes_found_missing();
            }
            if is_news {
                let store = self.store().set.describe(layout.store_of(self.identity().unwrap_or(0), lane));
                tracing::error!(
                    "{} lost data: {store}: its stripes there are missing or cut short",
                    self.entry.describe()
                );
            }
        }
        Ok(())
    }

    /// Makes `reserved` true for `span`, by asking the drives about what has not been asked before.
    fn survey(&self, shape: &mut Shape, span: &Span) -> Result<()> {
        let layout = self.layout();
        for gap in shape.surveyed.gaps(&widen(span, SURVEY_UNIT)) {
            for lane in 0..layout.stores {
                let Some((_, file)) = if_exists(self.lane(lane, OFlags::empty()))? else { continue };
                let allocated = allocated_in(&file, &layout.lane_span(&gap, lane))?;
                allocated
                    .iter()
                    .flat_map(|part| layout.file_spans(&part, lane))
                    .for_each(|part| shape.reserved.insert(widen(&part, PAGE)));
            }
            shape.surveyed.insert(gap);
        }
        Ok(())
    }

    /// Runs `action` on the part of each lane that holds bytes of `span`.
    fn for_each_lane(&self, span: &Span, action: impl Fn(&OwnedFd, Span) -> Result<(), Errno>) -> Result<()> {
        for lane in 0..self.layout().stores {
            let part = self.layout().lane_span(span, lane);
            if !part.is_empty() {
                let (member, file) = self.lane(lane, OFlags::CREATE)?;
                action(&file, part).context(|| self.store().set.describe(member))?;
            }
        }
        Ok(())
    }

    /// Makes the backing files exactly those of a file of `size` bytes.
    pub(super) fn resize(&self, shape: &mut Shape, size: u64) -> Result<()> {
        let layout = self.layout();
        let may_have_more = shape.write_state.needs_resize();
        shape.write_state.resize_begun();
        let mut shrank = false;
        for lane in 0..layout.stores {
            let wanted = layout.lane_length(size, lane);
            if wanted == 0 && layout.lane_length(shape.length, lane) == 0 && layout.is_striped() && !may_have_more {
                continue;
            }
            let file = match wanted {
                0 => if_exists(self.lane(lane, OFlags::empty()))?,
                _ => Some(self.lane(lane, OFlags::CREATE)?),
            };
            if let Some((member, file)) = file {
                shrank |= set_length(&file, wanted).context(|| self.store().set.describe(member))?;
            }
        }
        if layout.is_striped() {
            set_length(&*self.entry.descriptor()?, size)?;
        }
        self.resize_sums(size)?;
        shape.sums_reserved = Ranges::default();
        if shrank {
            shape.reserved.remove(&(round_up(size, PAGE)..u64::MAX));
        }
        shape.length = size;
        shape.write_state.resize_done();
        Ok(())
    }

    /// Makes sure that `span` has space on the drives. An intent must be on record.
    pub(super) fn reserve(&self, shape: &mut Shape, span: &Span) -> Result<()> {
        self.reserve_with(shape, span, |_| 0)
    }

    /// Extending writes run one at a time, so a file that keeps growing gets room in advance.
    pub(super) fn reserve_ahead(&self, shape: &mut Shape, span: &Span) -> Result<()> {
        let pages = widen(span, PAGE);
        self.reserve_with(shape, span, |length| match length > 0 && pages.contains(&round_up(length, PAGE)) {
            true => self.affordable_guess(pages.end),
            false => 0,
        })
    }

    /// `extra` gives how much more to try for, from the length of the backing files.
    fn reserve_with(&self, shape: &mut Shape, span: &Span, extra: impl FnOnce(u64) -> u64) -> Result<()> {
        if shape.write_state.needs_resize() {
            self.resize(shape, shape.length)?;
        }
        let pages = widen(span, PAGE);
        self.survey(shape, &pages)?;
        self.reserve_sums(shape, &pages)?;
        if !shape.reserved.covers(&pages) || pages.end > round_up(shape.length, PAGE) {
            let ahead = extra(shape.length);
            if ahead == 0 || self.allocate(shape, pages.start..pages.end + ahead, Growth::Extend).is_err() {
                self.allocate(shape, span.clone(), Growth::Extend)?;
            }
        }
        (shape.claimed, shape.length) = (shape.claimed.max(span.end), shape.length.max(span.end));
        Ok(())
    }

    fn affordable_guess(&self, end: u64) -> u64 {
        let available = self.store().usage().map_or(0, |usage| usage.available);
        round_up(end.min(LARGEST_GUESS).min(available / 16), PAGE).min((i64::MAX as u64).saturating_sub(end))
    }

    fn allocate(&self, shape: &mut Shape, span: Span, growth: Growth) -> Result<()> {
        let grow = growth == Growth::Extend;
        self.survey(shape, &span)?;
        let gaps = shape.reserved.gaps(&widen(&span, PAGE));
        self.entry.charge(gaps.iter().map(length).sum())?;
        let old_length = shape.length;
        let new_length = if grow { old_length.max(span.end) } else { old_length };
        // A file that ends on a sector boundary then needs no trim at commit.
        let limit = if grow { round_up(new_length, self.store().set.alignment()) } else { u64::MAX };
        let flags = if grow { FallocateFlags::empty() } else { FallocateFlags::KEEP_SIZE };
        let mut steps = || {
            for gap in &gaps {
                self.for_each_lane(&(gap.start..gap.end.min(limit)), |file, part| {
                    match rustix::io::retry_on_intr(|| fs::fallocate(file, flags, part.start, length(&part))) {
                        Err(Errno::OPNOTSUPP) => Ok(()),
                        other => other,
                    }
                })?;
            }
            if new_length > old_length {
                self.grow(new_length.max(limit))?;
                shape.length = new_length.max(limit);
            }
            Ok(())
        };
        let outcome: Result<()> = steps();
        match outcome {
            Ok(()) => gaps.into_iter().for_each(|gap| shape.reserved.insert(gap)),
            Err(_) => {
                // What a failed attempt took goes back, but not a page that a write in flight needs.
                shape.write_state.resize_begun();
                _ = self.shrink_to_claim(shape);
            }
        }
        outcome
    }

    /// Lengthens the lanes that are too short for a file of `size` bytes.
    pub(super) fn grow(&self, size: u64) -> Result<()> {
        let lengthen = |file: &OwnedFd, wanted: u64| match fs::fstat(file)?.st_size as u64 {
            actual if actual < wanted => fs::ftruncate(file, wanted),
            _ => Ok(()),
        };
        if self.layout().is_striped() {
            // So that a size the namespace cannot hold is refused now, and not at close.
            lengthen(&*self.entry.descriptor()?, size)?;
        }
        self.for_each_lane(&(0..size), |file, part| lengthen(file, part.end))
    }

    fn shrink_to_claim(&self, shape: &mut Shape) -> Result<()> {
        self.resize(shape, round_up(shape.claimed, PAGE))?;
        self.entry.settle_charge()
    }

    pub(super) fn guessed_bytes(&self) -> u64 {
        let shape = self.shape.lock();
        shape.length.saturating_sub(round_up(shape.claimed, PAGE))
    }

    /// Gives back space reserved on a guess. Safe while writes are under way.
    pub fn release_guess(&self) -> Result<()> {
        let mut shape = self.shape.lock();
        if shape.length > round_up(shape.claimed, PAGE) { self.shrink_to_claim(&mut shape) } else { Ok(()) }
    }

    /// `fallocate`.
    pub fn preallocate(&self, span: &Span, growth: Growth) -> Result<()> {
        let mut shape = self.shape.lock();
        let size = self.size();
        self.record_intent(&mut shape, |shape, size| shape.write_state.intent_so_far(size))?;
        if shape.write_state.needs_resize() {
            self.resize(&mut shape, size)?;
        }
        if growth == Growth::KeepSize {
            return self.allocate(&mut shape, span.clone(), growth);
        }
        self.reserve(&mut shape, span)?;
        if span.end > size {
            shape.write_state.hole_added(span.end);
            let mut state = self.state.lock();
            state.size = span.end;
            state.touch();
        }
        Ok(())
    }

    /// The caller has zeroed the rest of the last page, and dropped what it had cached beyond it.
    pub fn truncate(&self, size: u64) -> Result<()> {
        let mut shape = self.shape.lock();
        let old = self.size();
        if size > old {
            self.grow(size).inspect_err(|_| shape.write_state.resize_begun())?;
            shape.write_state.hole_added(size);
            shape.length = shape.length.max(size);
        }
        let mut state = self.state.lock();
        (state.size, state.data_end) = (size, state.data_end.min(size));
        state.lost.remove(&(size..u64::MAX));
        state.touch();
        drop(state);
        shape.claimed = size;
        if size < old {
            self.resize(&mut shape, size).inspect_err(|_| shape.length = size)?;
            self.entry.settle_charge()?;
        }
        Ok(())
    }

    /// Frees whole pages. Nothing of them may be dirty in the cache.
    pub fn punch(&self, pages: &Span) -> Result<()> {
        let mut shape = self.shape.lock();
        self.record_intent(&mut shape, |shape, size| {
            shape.write_state.intent_to_write(size, &(pages.start..pages.end.min(size)))
        })?;
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let punched = self.for_each_lane(pages, |file, part| fs::fallocate(file, flags, part.start, length(&part)));
        let punched = punched.and_then(|()| self.clear_sums(pages));
        match &punched {
            Ok(()) => {
                let mut state = self.state.lock();
                state.lost.remove(pages);
                state.touch();
            }
            Err(Error { errno: Errno::OPNOTSUPP, .. }) => return punched,
            Err(error) => self.lose(&pages.clone().into(), error),
        }
        shape.reserved.remove(pages);
        shape.sums_reserved = Ranges::default();
        self.entry.settle_charge().and(punched)
    }

    /// The parts of `span` that are not holes.
    pub fn occupied(&self, span: &Span) -> Ranges {
        let mut shape = self.shape.lock();
        if span.is_empty() || self.survey(&mut shape, span).is_err() {
            return span.clone().into();
        }
        let mut parts: Ranges = shape.reserved.within(span).collect();
        // A copier that skips holes must still meet the error.
        self.state.lock().lost.within(span).for_each(|lost| parts.insert(lost));
        parts
    }
}

/// True if the file shrank.
fn set_length(file: &OwnedFd, wanted: u64) -> Result<bool> {
    let actual = fs::fstat(file)?.st_size as u64;
    if actual != wanted {
        fs::ftruncate(file, wanted)?;
        if !wanted.is_multiple_of(PAGE) {
            // The filesystem zeroes the rest of the last block through the page cache.
            crate::engine::write_out_cached_pages(file);
            _ = fs::fadvise(file, 0, None, Advice::DontNeed);
        }
    }
    Ok(actual > wanted)
}
