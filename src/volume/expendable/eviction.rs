//! Deleting files to make room.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use event_listener::Listener;

use super::Expendables;
use super::{Directory, Place};
use crate::base::error::{Errno, Error, Result};
use crate::base::ranges::EVERYTHING;
use crate::base::text::quoted;
use crate::policy::CountedFile;
use crate::store::{Entry, Eviction};
use crate::volume::nodes::FORGET_DELAY;

/// What to do while every file is in use.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    None,
    /// Wait briefly for a file to be released, since the kernel reports that only after `close` has returned.
    UntilClosed,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    Room,
    /// A damaged file is deleted even if it is open or pinned.
    Damage,
}

/// One search for room. A file that is in use counts as just used, and is not tried again in the same pass.
pub(super) struct Evictor<'a> {
    expendables: &'a Arc<Expendables>,
    patience: Patience,
    pass_began: Option<u64>,
    found_none_since: Option<Instant>,
}

impl<'a> Evictor<'a> {
    pub fn new(expendables: &'a Arc<Expendables>, patience: Patience) -> Self {
        Self { expendables, patience, pass_began: None, found_none_since: None }
    }

    /// Evicts one file, and gives its size.
    pub fn evict_from(&mut self, directories: &[Arc<Directory>]) -> Option<u64> {
        let expendables = self.expendables;
        let mut freed = None;
        while expendables.may_evict() {
            let before = *self.pass_began.get_or_insert_with(|| expendables.now());
            let candidates = directories.iter().filter_map(|directory| {
                let (used_at, path) = directory.files.lock().next_before(before)?;
                Some((used_at, Place { directory: directory.clone(), path }))
            });
            let Some((_, place)) = candidates.min_by_key(|(used_at, _)| *used_at) else {
                let waited = self.found_none_since.get_or_insert_with(Instant::now).elapsed();
                let left = FORGET_DELAY.checked_sub(waited).filter(|_| self.patience == Patience::UntilClosed)?;
                // A pass that began without a listener may have missed a close, so the next follows at once.
                freed.take().map(|freed: event_listener::EventListener| freed.wait_timeout(left));
                freed = Some(expendables.nodes.space_freed.listen());
                self.pass_began = None;
                continue;
            };
            let Some(file) = place.directory.files.lock().remove(&place.path) else { continue };
            if self.try_evict(&place, file) {
                self.found_none_since = None;
                return Some(file.bytes);
            }
        }
        None
    }

    /// False if the file could not be evicted, and so is counted again.
    fn try_evict(&self, place: &Place, file: CountedFile) -> bool {
        match place.find().and_then(|entry| self.expendables.evict(place, &entry, Cause::Room)) {
            Ok(()) => {
                place.directory.counters.evictions.add(1);
                place.directory.counters.evicted_bytes.add(file.bytes);
                true
            }
            // The file has left that path, or has a second link. Either way it does not count any more.
            Err(Error { errno: Errno::NOENT | Errno::NOTDIR | Errno::MLINK | Errno::STALE, .. }) => true,
            Err(error) => {
                if error.errno != Errno::BUSY {
                    let path = place.directory.entry.path().unwrap_or_default().join(OsStr::from_bytes(&place.path));
                    tracing::warn!("cannot evict {}: {error}", quoted(path));
                }
                let (used_at, files) = (self.expendables.now(), &mut *place.directory.files.lock());
                let file = files.get(&place.path).unwrap_or(file);
                files.put(&place.path, CountedFile { used_at, ..file });
                false
            }
        }
    }
}

impl Place {
    /// Looks the path up, following no symbolic link.
    pub(super) fn find(&self) -> Result<Arc<Entry>> {
        self.directory.entry.at_path(OsStr::from_bytes(&self.path).as_ref())
    }
}

impl Expendables {
    /// Still true during an unmount's last writes, which may need the room.
    fn may_evict(&self) -> bool {
        !self.lifecycle.is_read_only && !self.upkeep.has_stopped()
    }

    /// The only place where the daemon deletes a client's file. ENOENT unless the file is still at `place`.
    pub(super) fn evict(self: &Arc<Self>, place: &Place, entry: &Arc<Entry>, cause: Cause) -> Result<()> {
        if !self.may_evict() {
            return Err(Errno::ROFS.into());
        }
        let tree_stays = self.tree.read();
        let is_there = |(parent, name): &_| self.place_in(parent, OsStr::new(name)).as_ref() == Some(place);
        let (parent, name) = entry.name().filter(|name| entry.kind.is_file() && is_there(name)).ok_or(Errno::NOENT)?;
        let mut is_marked = false;
        let evicted = parent.evict(&name, entry, || {
            let is_open = self.nodes.keeping_shut(entry, |is_open| {
                is_marked = (!is_open || cause == Cause::Damage) && entry.begin_eviction();
                is_open
            });
            let cached = self.cache.find(entry.id);
            let is_pinned = || cached.as_ref().is_some_and(|file| !self.cache.pinned(file, &EVERYTHING).is_empty());
            if cause == Cause::Room && (is_open || is_pinned()) {
                return Err(Errno::BUSY.into());
            }
            self.may_have_evicted.store(true, SeqCst);
            Ok(if is_open || cached.is_some() { Eviction::UntilPurged } else { Eviction::AtOnce })
        });
        drop(tree_stays);
        if evicted.is_err() && !entry.is_unlinked() {
            if is_marked {
                entry.undo_eviction();
            }
            return evicted;
        }
        self.emptied.add(&parent);
        self.nodes.note_eviction(entry, &parent);
        evicted
    }

    /// Evicts what it takes for `needed` more bytes to fit the volume, and at least `least`. False if that cannot help.
    pub(in crate::volume) fn evict_for_space(self: &Arc<Self>, needed: u64, least: u64) -> bool {
        let available = self.store.usage().map_or(0, |usage| usage.available);
        let (mut evictor, mut freed) = (Evictor::new(self, Patience::UntilClosed), 0);
        while needed > available.saturating_add(self.bytes()) {
            if !self.upkeep.is_scanning() || self.lifecycle.check_writable().is_err() {
                return false;
            }
            self.nodes.space_freed.listen().wait_timeout(FORGET_DELAY);
        }
        let (shortfall, directories) = (self.store.shortfall(needed).unwrap_or(0).max(least), self.all());
        self.waiting_for_space.add(1);
        while freed < shortfall
            && let Some(bytes) = evictor.evict_from(&directories)
        {
            freed = freed.saturating_add(bytes);
        }
        self.waiting_for_space.subtract(1);
        freed > 0
    }
}
