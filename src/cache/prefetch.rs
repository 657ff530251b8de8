//! Fetching blocks before they are asked for. A prefetch never waits, and yields to reads and writes.

use std::sync::Arc;

use event_listener::EventListener;

use super::guards::{ExclusiveBlock, Obstacle, Request};
use super::reclaim::Purpose;
use super::{Cache, CachedFile};
use crate::base::range_lock::LockMode;
use crate::base::ranges::{Ranges, Span, cut, overlap, widen};
use crate::base::size::MIB;
use crate::base::task;
use crate::engine::{PAGE, Requester};
use crate::policy::{Forecast, NextUse};

#[derive(Clone, Copy)]
pub struct Prefetch {
    pub requester: Requester,
    /// The ticks until the block is read, if that is known.
    pub distance: Option<u64>,
}

/// The prefetch cannot start yet. Try again after [`Cache::next_change`].
pub struct Declined;

impl Cache {
    pub fn prefetch(self: &Arc<Self>, file: &Arc<CachedFile>, index: u64, how: Prefetch) -> Result<(), Declined> {
        let base = index.saturating_mul(self.block_size());
        let whole = base..base.saturating_add(self.block_size());
        let claim = file.ranges.try_claim(whole.clone(), LockMode::Shared).ok_or(Declined)?;
        self.fetch(file, &whole, how.requester, Some(how), claim)
    }

    /// Gets the drives working on all of a range that the caller holds and is about to read.
    pub fn start_reading(self: &Arc<Self>, file: &Arc<CachedFile>, span: &Span, requester: Requester) {
        let mut pieces = cut(span, self.block_size());
        _ = pieces.try_for_each(|piece| self.fetch(file, &piece, requester, None, ()));
    }

    /// How far ahead of a reader the drives must be for their queues to stay full.
    pub fn enough_for_the_drives(&self) -> u64 {
        (16 * MIB).max(4 * self.block_size()) * self.store.set.members.len() as u64
    }

    pub fn wake_prefetchers(&self) {
        self.progress.notify(usize::MAX);
    }

    /// Ends once a prefetch that is declined after this call is worth trying again.
    pub fn next_change(&self) -> EventListener {
        self.progress.listen()
    }

    /// Starts to read `piece` of a block, and keeps `claim` until that is done.
    fn fetch(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        piece: &Span,
        requester: Requester,
        speculation: Option<Prefetch>,
        claim: impl Send + 'static,
    ) -> Result<(), Declined> {
        let size = file.stored.size();
        let wanted = overlap(piece, &(0..size));
        if wanted.is_empty() || file.stored.has_lost_any(&wanted) {
            return Ok(());
        }
        let mut request = self.request(file, wanted.start / self.block_size(), size);
        let (pages, distance) = (widen(&wanted, PAGE), speculation.and_then(|how| how.distance));
        let mut taken = self.take_missing(&mut request, &pages, requester, speculation);
        if taken.as_ref().is_err_and(|obstacle| *obstacle == Obstacle::NoBuffer) && self.may_start_fetch(requester) {
            request.spare =
                Some(self.try_allocate(request.size, Purpose::Prefetch(distance.unwrap_or(0))).ok_or(Declined)?);
            taken = self.take_missing(&mut request, &pages, requester, speculation);
            self.return_spare(&mut request);
        }
        let Some((taken, missing)) = taken.map_err(|_| Declined)? else { return Ok(()) };
        let background_bytes = if requester == Requester::Background { self.block_size() } else { 0 };
        self.background_bytes.add(background_bytes);
        let (cache, file) = (self.clone(), file.clone());
        task::spawn(async move {
            // The error is ignored: a client that asks for the block reads it again, and gets the error then.
            let (taken, _) = cache.fill(&file, taken, &missing, requester).await;
            drop((cache.put_back(taken), claim));
            cache.end_background_work(background_bytes);
        });
        Ok(())
    }

    fn may_start_fetch(&self, requester: Requester) -> bool {
        self.room_for_readers.total_listeners() == 0
            && self.room_for_writers.total_listeners() == 0
            && (requester != Requester::Background || self.background_bytes.get() < self.background_limit())
    }

    /// Takes the block, and gives the parts of `pages` that it lacks. `None` if it lacks none, or another task is
    /// filling it.
    fn take_missing(
        &self,
        request: &mut Request,
        pages: &Span,
        requester: Requester,
        speculation: Option<Prefetch>,
    ) -> Result<Option<(ExclusiveBlock, Ranges)>, Obstacle> {
        let mut slot = self.slot((request.file.id, request.index));
        let needs_nothing = slot.block().is_some_and(|block| block.hold().is_none() || block.valid.covers(pages));
        let taken = if needs_nothing { None } else { Some(self.try_take(&mut slot, request)?) };
        let taken = taken.map(|taken| (taken.valid.gaps(pages).into_iter().collect::<Ranges>(), taken));
        let block = slot.block().ok_or(Obstacle::NoBuffer)?;
        if let Some(distance) = speculation.and_then(|how| how.distance) {
            (block.forecast, block.is_awaited) =
                (Forecast { next_use: NextUse::Read, tick: self.now() + distance }, true);
        }
        let Some((missing, taken)) = taken else { return Ok(None) };
        (block.is_in_background, block.is_awaited) = (requester == Requester::Background, true);
        if speculation.is_some() {
            block.unread_bytes += missing.total();
            self.stats.prefetched_bytes.add(missing.total());
        }
        Ok(Some((taken, missing)))
    }
}
