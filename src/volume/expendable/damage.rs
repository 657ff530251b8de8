//! A lost or damaged file in an expendable directory disappears, so that its client makes it anew.

use std::sync::Arc;

use super::Expendables;
use super::eviction::Cause;
use crate::base::ranges::EVERYTHING;
use crate::store::Entry;

impl Expendables {
    /// True if the file is expendable, and so has gone.
    pub(in crate::volume) fn discard_damaged(self: &Arc<Self>, entry: &Arc<Entry>) -> bool {
        if let Some(place) = self.place_of(entry)
            && self.evict(&place, entry, Cause::Damage).is_ok()
        {
            place.uncount(entry);
            place.directory.counters.damaged_files.add(1);
        }
        entry.is_evicted()
    }

    /// Like `discard_damaged`, but only if the file has lost data and no unfinished writer may still rewrite it.
    pub(in crate::volume) fn discard_if_lost(self: &Arc<Self>, entry: &Arc<Entry>) -> bool {
        let is_suspect = entry.kind.is_file() && self.are_in_use() && entry.may_have_lost_data();
        let file = (is_suspect && self.covers(entry)).then(|| self.cache.open(entry).ok()).flatten();
        file.is_some_and(|file| file.stored.has_lost_any(&EVERYTHING) && !file.stored.has_unfinished_writers())
            && self.discard_damaged(entry)
    }
}
