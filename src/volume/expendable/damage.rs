//! A lost or damaged file in an expendable directory disappears, so that its client makes it anew.

use std::sync::Arc;

use super::eviction::Cause;
use crate::base::ranges::EVERYTHING;
use crate::store::Entry;
use crate::volume::Volume;

impl Volume {
    /// True if the file is expendable, and so has gone.
    pub(in crate::volume) fn discard_damaged(self: &Arc<Self>, entry: &Arc<Entry>) -> bool {
        if let Some(place) = self.expendables.place_of(entry)
            && self.evict(&place, entry, Cause::Damage).is_ok()
        {
            place.uncount(entry);
            place.directory.counters.damaged_files.add(1);
        }
        entry.is_evicted.load(std::sync::atomic::Ordering::SeqCst)
    }

    /// The same, if its record shows a loss that no writer is mending.
    pub(in crate::volume) fn discard_if_lost(self: &Arc<Self>, entry: &Arc<Entry>) -> bool {
        let is_suspect = entry.kind.is_file() && self.expendables.are_in_use() && entry.may_have_lost_data();
        let file = (is_suspect && self.expendables.hold(entry)).then(|| self.cache.open(entry).ok()).flatten();
        file.is_some_and(|file| file.stored.has_lost_any(&EVERYTHING) && !file.stored.has_unfinished_writers())
            && self.discard_damaged(entry)
    }
}
