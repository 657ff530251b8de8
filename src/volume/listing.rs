//! Listing a directory a few names at a time.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use rustix::fs::FileType;

use super::expendable::in_present;
use crate::base::error::{Errno, Result, if_exists};
use crate::base::process::Caller;
use crate::base::quota::{Quota, Share, Users};
use crate::base::size::MIB;
use crate::store::Entry;

const MOST_SNAPSHOT_BYTES: u64 = 16 * MIB;
const LARGEST_SNAPSHOT: usize = 4 << 20;

/// What an open directory remembers between reads.
#[derive(Default)]
pub enum Listing {
    #[default]
    Unread,
    /// The names as they were at the last rewind, so that a loop that renames them ends.
    Snapshot(Snapshot, #[expect(dead_code, reason = "held for its drop")] Share),
    /// There was no room for a snapshot, so offsets are the backing directory's own.
    Streamed,
}

#[derive(Default)]
pub struct Snapshot {
    /// Each id and kind, and where its name ends in `names`.
    items: Vec<(u64, FileType, u32)>,
    names: Vec<u8>,
}

impl Snapshot {
    fn size(&self) -> usize {
        size_of_val(&self.items[..]) + self.names.len()
    }
}

/// Bounds the snapshots of all open directories together.
pub struct Listings(Arc<Quota>);

impl Listings {
    pub(super) fn new(users: Users) -> Self {
        Self(Quota::new(MOST_SNAPSHOT_BYTES, users, "bytes of names", Errno::NOMEM))
    }

    /// Hands `add` each name from `offset` on, with the offset of the next, until it gives false.
    pub fn list(
        &self,
        caller: &Caller,
        directory: &Arc<Entry>,
        listing: &mut Listing,
        offset: u64,
        mut add: impl FnMut(u64, u64, FileType, &OsStr) -> bool,
    ) -> Result<()> {
        // A directory that the daemon removed for being empty lists as empty.
        if_exists(in_present(directory, |directory| self.list_in(caller, directory, listing, offset, &mut add)))
            .map(drop)
    }

    fn list_in(
        &self,
        caller: &Caller,
        directory: &Entry,
        listing: &mut Listing,
        offset: u64,
        mut add: impl FnMut(u64, u64, FileType, &OsStr) -> bool,
    ) -> Result<()> {
        if offset == 0 || matches!(listing, Listing::Unread) {
            *listing = Listing::Unread;
            *listing = self.take_snapshot(caller, directory)?;
        }
        let Listing::Snapshot(Snapshot { items, names }, _) = listing else { return directory.list_from(offset, add) };
        for (index, &(id, kind, end)) in items.iter().enumerate().skip(offset as usize) {
            let start = index.checked_sub(1).map_or(0, |previous| items[previous].2);
            if !add(id, index as u64 + 1, kind, OsStr::from_bytes(&names[start as usize..end as usize])) {
                break;
            }
        }
        Ok(())
    }

    fn take_snapshot(&self, caller: &Caller, directory: &Entry) -> Result<Listing> {
        let room = LARGEST_SNAPSHOT.min(self.0.room_for(caller.uid) as usize);
        let mut snapshot = Snapshot::default();
        directory.list_from(0, |id, _, kind, name| {
            snapshot.names.extend(name.as_bytes());
            snapshot.items.push((id, kind, snapshot.names.len() as u32));
            snapshot.size() <= room
        })?;
        snapshot.items.shrink_to_fit();
        snapshot.names.shrink_to_fit();
        Ok(match self.0.take(caller.uid, snapshot.size() as u64) {
            Ok(share) if snapshot.size() <= room => Listing::Snapshot(snapshot, share),
            _ => Listing::Streamed,
        })
    }
}
