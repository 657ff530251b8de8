//! The inode numbers of `.spillfs` and what is in it.
//!
//! Every directory has a `.spillfs` of its own, so that a bind of any one has it, and a session knows its directory.

use std::collections::HashMap;
use std::sync::Arc;

use fuser::INodeNo;
use parking_lot::Mutex;

use crate::base::error::{Errno, Result};
use crate::store::{Entry, FIRST_RESERVED_ID, ROOT_ID};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Directory,
    Control,
    Stats,
    Metrics,
    Trace,
    PythonHook,
    Socket,
}

const KINDS: [Kind; 7] =
    [Kind::Directory, Kind::Control, Kind::Stats, Kind::Metrics, Kind::Trace, Kind::PythonHook, Kind::Socket];
const IDS_A_SLOT: u64 = 8;
const SLOTS: u64 = (u64::MAX - FIRST_RESERVED_ID) / IDS_A_SLOT;
const ROOT_SLOT: u64 = 0;

#[derive(Clone, Copy, PartialEq)]
pub struct Special {
    pub kind: Kind,
    /// Identifies the directory that the `.spillfs` is in. For a socket, it is the socket's number.
    pub slot: u64,
}

impl Special {
    pub fn id(self) -> u64 {
        FIRST_RESERVED_ID + self.slot % SLOTS * IDS_A_SLOT + self.kind as u64
    }

    pub fn of(inode: INodeNo) -> Option<Self> {
        let index = inode.0.checked_sub(FIRST_RESERVED_ID)?;
        Some(Self { kind: *KINDS.get((index % IDS_A_SLOT) as usize)?, slot: index / IDS_A_SLOT })
    }

    pub fn is_in_root(self) -> bool {
        self.slot == ROOT_SLOT
    }
}

struct Slot {
    directory: Arc<Entry>,
    /// The kernel's lookups of all the slot's inodes together.
    lookups: u64,
}

struct Table {
    slots: HashMap<u64, Slot>,
    by_directory: HashMap<u64, u64>,
    last_slot: u64,
}

pub struct SpecialInodes(Mutex<Table>);

impl SpecialInodes {
    pub fn new(root: &Arc<Entry>) -> Self {
        let slots = [(ROOT_SLOT, Slot { directory: root.clone(), lookups: u64::MAX / 2 })].into();
        Self(Mutex::new(Table { slots, by_directory: [(ROOT_ID, ROOT_SLOT)].into(), last_slot: ROOT_SLOT }))
    }

    /// Hands a special inode to the kernel, which will [`forget`](Self::forget) it.
    pub fn add_lookup(&self, directory: Arc<Entry>, kind: Kind) -> Special {
        let Table { slots, by_directory, last_slot } = &mut *self.0.lock();
        let slot = *by_directory.entry(directory.id).or_insert_with(|| {
            *last_slot += 1;
            *last_slot
        });
        slots.entry(slot).or_insert(Slot { directory, lookups: 0 }).lookups += 1;
        Special { kind, slot }
    }

    pub fn forget(&self, special: Special, lookups: u64) {
        let mut table = self.0.lock();
        let Some(slot) = table.slots.get_mut(&special.slot).filter(|_| special.kind != Kind::Socket) else { return };
        slot.lookups = slot.lookups.saturating_sub(lookups);
        if slot.lookups == 0
            && let Some(slot) = table.slots.remove(&special.slot)
        {
            table.by_directory.remove(&slot.directory.id);
            // Unlock first, since dropping the entry may do I/O on its store.
            drop(table);
        }
    }

    pub fn directory_of(&self, special: Special) -> Result<Arc<Entry>> {
        Ok(self.0.lock().slots.get(&special.slot).ok_or(Errno::STALE)?.directory.clone())
    }
}
