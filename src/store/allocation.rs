//! The lengths and extents of a file's backing files: reserving space, resizing, and holes.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::fs::{self, Advice, FallocateFlags, OFlags};

use super::extents::allocated_in;
use super::file::{Backing, StoredFile};
use crate::base::error::{Context, Errno, Error, Result, if_exists};
use crate::base::ranges::{Ranges, Span, length, round_up, widen};
use crate::base::size::MIB;
use crate::engine::PAGE;

/// The most space reserved ahead of a growing file.
const LARGEST_PREALLOCATION: u64 = 256 * MIB;

/// Past this many missing stripes on one store, the rest of the file counts as lost.
const MOST_MISSING_STRIPES: usize = 4096;
const EXTENT_QUERY_UNIT: u64 = 256 * MIB;

/// What reserving space past the end does to the size.
#[derive(Clone, Copy, PartialEq)]
pub enum Growth {
    Extend,
    KeepSize,
}

impl StoredFile {
    /// Counts stripes that should be there, and are not, as lost.
    pub(super) fn find_missing_stripes(&self) -> Result<()> {
        let (layout, mut backing) = (self.layout(), self.backing.lock());
        let size = backing.length;
        for lane in (0..layout.stores).take_while(|&lane| layout.is_striped() && layout.lane_length(size, lane) > 0) {
            let file = if_exists(self.lane(lane, OFlags::empty()))?;
            let found = file.map_or(Ok(0), |(_, file)| fs::fstat(file).map(|status| status.st_size as u64))?;
            let mut stripes = layout.file_spans(&(found..layout.lane_length(size, lane)), lane);
            let mut missing: Ranges = stripes.by_ref().take(MOST_MISSING_STRIPES).collect();
            missing.insert(stripes.next().map_or(0..0, |next| next.start..size));
            let mut state = self.state.lock();
            let is_news = missing.iter().any(|span| !state.lost.covers(&span));
            state.lost.extend(missing.iter());
            drop(state);
            if !missing.is_empty() {
                backing.write_state.stripes_found_missing();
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

    /// Fills in `reserved` for `span`, by reading the extents of the parts that have not been queried yet.
    fn load_extents(&self, backing: &mut Backing, span: &Span) -> Result<()> {
        let layout = self.layout();
        for gap in backing.extents_known.gaps(&widen(span, EXTENT_QUERY_UNIT)) {
            for lane in 0..layout.stores {
                let Some((_, file)) = if_exists(self.lane(lane, OFlags::empty()))? else { continue };
                let allocated = allocated_in(&file, &layout.lane_span(&gap, lane))?;
                let spans = allocated.iter().flat_map(|part| layout.file_spans(&part, lane));
                backing.reserved.extend(spans.map(|part| widen(&part, PAGE)));
            }
            backing.extents_known.insert(gap);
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
    pub(super) fn resize(&self, backing: &mut Backing, size: u64) -> Result<()> {
        let layout = self.layout();
        let may_have_more = backing.write_state.needs_resize();
        backing.write_state.resize_begun();
        backing.exact_size = None;
        let mut shrank = false;
        for lane in 0..layout.stores {
            let wanted = layout.lane_length(size, lane);
            if wanted == 0 && layout.lane_length(backing.length, lane) == 0 && layout.is_striped() && !may_have_more {
                continue;
            }
            let file = match wanted {
                0 => if_exists(self.lane(lane, OFlags::empty()))?,
                _ => Some(self.lane(lane, OFlags::CREATE)?),
            };
            if let Some((member, file)) = file {
                shrank |= self.set_length(&file, wanted).context(|| self.store().set.describe(member))?;
            }
        }
        if layout.is_striped() {
            self.set_length(&*self.entry.descriptor()?, size)?;
        }
        self.resize_sums(size)?;
        backing.sums_reserved = Ranges::default();
        if shrank {
            backing.reserved.remove(&(round_up(size, PAGE)..u64::MAX));
        }
        backing.length = size;
        backing.write_state.resize_done();
        Ok(())
    }

    /// Makes sure that `span` has space on the drives. An intent must be on record.
    pub(super) fn reserve(&self, backing: &mut Backing, span: &Span) -> Result<()> {
        self.reserve_with(backing, span, |_| 0)
    }

    /// Like `reserve`, and preallocates for a file that keeps growing, because the backing filesystem serialises writes
    /// that extend a file.
    pub(super) fn reserve_ahead(&self, backing: &mut Backing, span: &Span) -> Result<()> {
        let pages = widen(span, PAGE);
        self.reserve_with(backing, span, |length| match length > 0 && pages.contains(&round_up(length, PAGE)) {
            true => self.affordable_preallocation(pages.end),
            false => 0,
        })
    }

    /// `extra` gives how much more to try for, from the length of the backing files.
    fn reserve_with(&self, backing: &mut Backing, span: &Span, extra: impl FnOnce(u64) -> u64) -> Result<()> {
        if backing.write_state.needs_resize() {
            self.resize(backing, backing.length)?;
        }
        let pages = widen(span, PAGE);
        // Writing the last page may lengthen the file to a sector boundary.
        backing.exact_size.take_if(|size| pages.end > *size);
        self.load_extents(backing, &pages)?;
        self.reserve_sums(backing, &pages)?;
        if !backing.reserved.covers(&pages) || pages.end > round_up(backing.length, PAGE) {
            let ahead = extra(backing.length);
            if ahead == 0 || self.allocate(backing, pages.start..pages.end + ahead, Growth::Extend).is_err() {
                self.allocate(backing, span.clone(), Growth::Extend)?;
            }
        }
        (backing.reserved_end, backing.length) = (backing.reserved_end.max(span.end), backing.length.max(span.end));
        Ok(())
    }

    fn affordable_preallocation(&self, end: u64) -> u64 {
        let available = self.store().usage().map_or(0, |usage| usage.available);
        round_up(end.min(LARGEST_PREALLOCATION).min(available / 16), PAGE).min((i64::MAX as u64).saturating_sub(end))
    }

    fn allocate(&self, backing: &mut Backing, span: Span, growth: Growth) -> Result<()> {
        let grow = growth == Growth::Extend;
        backing.exact_size = None;
        self.load_extents(backing, &span)?;
        let gaps = backing.reserved.gaps(&widen(&span, PAGE));
        self.entry.charge(gaps.iter().map(length).sum())?;
        let old_length = backing.length;
        let new_length = if grow { old_length.max(span.end) } else { old_length };
        // A file that ends on a sector boundary then needs no trim at commit.
        let limit = if grow { round_up(new_length, self.store().set.alignment()) } else { u64::MAX };
        let flags = if grow { FallocateFlags::empty() } else { FallocateFlags::KEEP_SIZE };
        let mut steps = || {
            // If the gaps cover the whole extension, `fallocate` itself lengthens the lanes.
            let adds_all = gaps.iter().any(|gap| gap.start <= old_length && gap.end >= limit);
            let has_lengthened = Cell::new(adds_all);
            for gap in &gaps {
                self.for_each_lane(&(gap.start..gap.end.min(limit)), |file, part| {
                    let length_now = if grow && old_length > 0 { fs::fstat(file)?.st_size as u64 } else { 0 };
                    let _no_writes = (part.end > length_now).then(|| self.keeping_writes_out(length_now));
                    match rustix::io::retry_on_intr(|| fs::fallocate(file, flags, part.start, length(&part))) {
                        Err(Errno::OPNOTSUPP) => {
                            has_lengthened.set(false);
                            Ok(())
                        }
                        other => other,
                    }
                })?;
            }
            if new_length > old_length {
                match has_lengthened.get() {
                    true if self.layout().is_striped() => fs::ftruncate(self.entry.descriptor()?, limit)?,
                    true => {}
                    false => self.grow(limit)?,
                }
                (backing.length, backing.exact_size) = (limit, Some(limit));
            }
            Ok(())
        };
        let outcome: Result<()> = steps();
        match outcome {
            Ok(()) => backing.reserved.extend(gaps),
            Err(_) => {
                // Free what the failed attempt allocated, except pages that a write in flight needs.
                backing.write_state.resize_begun();
                _ = self.shrink_to_reserved(backing);
            }
        }
        outcome
    }

    /// True if the file shrank.
    fn set_length(&self, file: &OwnedFd, wanted: u64) -> Result<bool> {
        let actual = fs::fstat(file)?.st_size as u64;
        if actual != wanted {
            self.truncate_lane(file, actual, wanted)?;
            if !wanted.is_multiple_of(PAGE) {
                // The filesystem zeroes the rest of the last block through the page cache. Write that page out and drop it,
                // since all other I/O on the file is direct.
                crate::engine::write_out_cached_pages(file);
                _ = fs::fadvise(file, 0, None, Advice::DontNeed);
            }
        }
        Ok(actual > wanted)
    }

    fn truncate_lane(&self, file: &OwnedFd, actual: u64, wanted: u64) -> rustix::io::Result<()> {
        let _no_writes = (wanted > actual).then(|| self.keeping_writes_out(actual));
        fs::ftruncate(file, wanted)
    }

    /// Hold this while a lane of that length is lengthened. If it ends inside a page, ext4 zeroes the rest of that page
    /// through the page cache, and does not wait for a direct write to it. That write could then be undone, and the next
    /// `fsync` would fail.
    fn keeping_writes_out(&self, lane_length: u64) -> Option<async_lock::RwLockWriteGuard<'_, ()>> {
        (!lane_length.is_multiple_of(PAGE)).then(|| self.writes.write_blocking())
    }

    /// Lengthens the lanes that are too short for a file of `size` bytes.
    pub(super) fn grow(&self, size: u64) -> Result<()> {
        let lengthen = |file: &OwnedFd, wanted: u64| match fs::fstat(file)?.st_size as u64 {
            actual if actual < wanted => self.truncate_lane(file, actual, wanted),
            _ => Ok(()),
        };
        if self.layout().is_striped() {
            // Lengthen the head too, so that a size which its filesystem cannot hold is refused here and not at close.
            lengthen(&*self.entry.descriptor()?, size)?;
        }
        self.for_each_lane(&(0..size), |file, part| lengthen(file, part.end))
    }

    fn shrink_to_reserved(&self, backing: &mut Backing) -> Result<()> {
        self.resize(backing, round_up(backing.reserved_end, PAGE))?;
        self.entry.recount_charge()
    }

    /// Gives 0 if the lock stays taken, since `stat` must not wait for a writer whose drive is stuck.
    pub(super) fn preallocated_bytes(&self) -> u64 {
        let backing = self.backing.try_lock_for(Duration::from_millis(10));
        backing.map_or(0, |backing| backing.length.saturating_sub(round_up(backing.reserved_end, PAGE)))
    }

    /// Gives back preallocated space. Safe while writes are under way.
    pub fn release_preallocation(&self) -> Result<()> {
        let mut backing = self.backing.lock();
        if backing.length > round_up(backing.reserved_end, PAGE) {
            self.shrink_to_reserved(&mut backing)
        } else {
            Ok(())
        }
    }

    /// `fallocate`.
    pub fn preallocate(&self, span: &Span, growth: Growth) -> Result<()> {
        let mut backing = self.backing.lock();
        let size = self.size();
        self.record_intent(&mut backing, |backing, size| backing.write_state.intent_so_far(size))?;
        if backing.write_state.needs_resize() {
            self.resize(&mut backing, size)?;
        }
        if growth == Growth::KeepSize {
            return self.allocate(&mut backing, span.clone(), growth);
        }
        self.reserve(&mut backing, span)?;
        if span.end > size {
            backing.write_state.hole_added(span.end);
            let mut state = self.state.lock();
            state.size = span.end;
            state.touch();
        }
        Ok(())
    }

    /// The caller has zeroed the rest of the last page, and dropped what it had cached beyond it.
    pub fn truncate(&self, size: u64) -> Result<()> {
        let mut backing = self.backing.lock();
        let old = self.size();
        backing.exact_size = None;
        if size > old {
            self.grow(size).inspect_err(|_| backing.write_state.resize_begun())?;
            backing.write_state.hole_added(size);
            backing.length = backing.length.max(size);
        }
        let mut state = self.state.lock();
        (state.size, state.data_end) = (size, state.data_end.min(size));
        state.forget_faults(&(size.min(old)..u64::MAX));
        state.touch();
        drop(state);
        backing.reserved_end = size;
        if size < old {
            self.resize(&mut backing, size).inspect_err(|_| backing.length = size)?;
            self.entry.recount_charge()?;
        }
        Ok(())
    }

    /// Frees whole pages. An intent must be on record, and nothing of them may be dirty in the cache.
    pub fn punch(&self, pages: &Span) -> Result<()> {
        let mut backing = self.backing.lock();
        backing.exact_size = None;
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let punched = self.for_each_lane(pages, |file, part| fs::fallocate(file, flags, part.start, length(&part)));
        let punched = punched.and_then(|()| self.clear_sums(pages));
        match &punched {
            Ok(()) => {
                let mut state = self.state.lock();
                state.forget_faults(pages);
                state.touch();
            }
            Err(Error { errno: Errno::OPNOTSUPP, .. }) => return punched,
            Err(error) => self.lose(&pages.clone().into(), error),
        }
        backing.reserved.remove(pages);
        backing.sums_reserved = Ranges::default();
        self.entry.recount_charge().and(punched)
    }

    /// The first part of `span` that is not a hole.
    pub fn first_occupied(&self, span: &Span) -> Option<Span> {
        let mut backing = self.backing.lock();
        if span.is_empty() || self.load_extents(&mut backing, span).is_err() {
            return Some(span.clone()).filter(|span| !span.is_empty());
        }
        // Lost and unwritten ranges count as data, so that a program which skips holes still gets their EIO.
        let state = self.state.lock();
        let sets = [&backing.reserved, &state.lost, &state.unwritten];
        let firsts_from = |start| sets.into_iter().filter_map(move |set| set.within(&(start..span.end)).next());
        let mut run = firsts_from(span.start).min_by_key(|part| part.start)?;
        while let Some(next) = firsts_from(run.end).find(|next| next.start == run.end) {
            run.end = next.end;
        }
        Some(run)
    }

    /// How much of `span` has no space on the drives yet.
    pub fn unreserved_bytes(&self, span: &Span) -> u64 {
        let mut backing = self.backing.lock();
        _ = self.load_extents(&mut backing, span);
        backing.reserved.gaps(span).iter().map(length).sum()
    }

    /// The parts of `span` that are not holes.
    pub fn occupied(&self, span: &Span) -> Ranges {
        std::iter::successors(self.first_occupied(span), |last| self.first_occupied(&(last.end..span.end))).collect()
    }
}
