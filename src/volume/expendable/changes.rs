//! What the rest of the volume tells the expendable directories, and asks of them before a change.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::FileType;

use super::Expendables;
use crate::base::error::Result;
use crate::store::Entry;

/// A directory and a name in it.
pub type Name<'a> = (&'a Arc<Entry>, &'a OsStr);

pub enum Change<'a> {
    /// Every directory that a client reaches is reported this way first.
    LookedUp(&'a Arc<Entry>),
    /// A new entry, and its size.
    Made(&'a Arc<Entry>, u64),
    /// The entry has got another name, or its first.
    Linked(&'a Arc<Entry>),
    /// The entry has lost that name.
    Removed(&'a Arc<Entry>, Name<'a>),
    /// The entry has been renamed. For a directory, the rename still holds the `tree` lock.
    Moving(&'a Arc<Entry>),
    /// The renamed entries, each with its old name. An exchange moves two.
    Moved(&'a [(&'a Arc<Entry>, Name<'a>)]),
    Read(&'a Arc<Entry>),
    /// The file has that size after a truncation, or after a growth that failed.
    Resized(&'a Arc<Entry>, u64),
}

impl Expendables {
    pub(in crate::volume) fn note(self: &Arc<Self>, change: Change) {
        match change {
            Change::LookedUp(entry) | Change::Made(entry, _) if entry.kind == FileType::Directory => {
                self.note_directory_lookup(entry)
            }
            Change::Made(entry, size) if entry.kind == FileType::RegularFile => self.count_made(entry, size),
            Change::Linked(entry) => {
                self.place_of(entry).map(|place| place.uncount(entry));
                self.count_named(entry, None);
            }
            Change::Removed(entry, (parent, name)) => {
                self.place_in(parent, name).map(|place| place.uncount(entry));
                if self.get(entry).is_some() {
                    self.directories.write().remove(&entry.id);
                }
                self.count_found(entry);
            }
            // The mount's scan may already have passed the directory's new parent, and would then miss it.
            Change::Moving(entry) if entry.kind == FileType::Directory && self.store.is_being_scanned() => {
                self.scan_later([entry.clone()])
            }
            Change::Moved(moves) => self.count_moves(moves),
            Change::Read(entry) => self.count_read(entry),
            Change::Resized(entry, size) => self.count_size(entry, size),
            Change::LookedUp(_) | Change::Made(..) | Change::Moving(_) => {}
        }
    }

    fn count_moves(self: &Arc<Self>, moves: &[(&Arc<Entry>, Name)]) {
        let uncount = |&(entry, (parent, name)): &(&Arc<Entry>, Name)| {
            let before = self.place_in(parent, name)?;
            if entry.kind == FileType::Directory {
                before.uncount_below();
            }
            before.uncount(entry)
        };
        for ((entry, _), carried) in moves.iter().zip(moves.iter().map(uncount).collect::<Vec<_>>()) {
            match entry.kind {
                FileType::Directory => self.count_below(entry),
                _ => self.count_named(entry, carried),
            }
        }
    }

    /// Whether that name, which is absent, may be so because its file was evicted.
    pub fn may_be_evicted(&self, (parent, name): Name) -> bool {
        // A directory that eviction has emptied and removed has no place, only a former name.
        self.may_have_evicted.load(SeqCst) && (self.place_in(parent, name).is_some() || parent.former_name().is_some())
    }

    /// For a file that is to get that name. `size` is asked only if there is a limit.
    pub(in crate::volume) fn refuse_if_over_limit(
        &self,
        (parent, name): Name,
        size: impl FnOnce() -> Result<u64>,
    ) -> Result<()> {
        self.place_in(parent, name).map_or(Ok(()), |place| place.refuse_if_larger(size()?))
    }
}
