//! An inode of the backing namespace, found again by parent and name.
//!
//! Every path is resolved one name at a time from a directory descriptor, never following a link.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once, Weak};

use parking_lot::{Mutex, RwLock};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};

use super::Store;
use super::descriptors::Part;
use super::member::open_directory;
use super::record::{Owner, Record};
use crate::base::error::{Errno, Result};
use crate::base::ranges::round_up;
use crate::base::task;
use crate::base::text::quoted;
use crate::engine::{PAGE, descriptor_path};

pub const ROOT_ID: u64 = 1;
pub(super) const PRIVATE: u32 = 0o600;
/// Ids from here up are left to the layers above.
pub const FIRST_RESERVED_ID: u64 = u64::MAX << 44;
/// An id is the backing inode number, plus the multiple of this step that makes it unique among live entries.
const ID_STEP: u64 = 1 << 48;
/// An expendable file's id is this plus its serial. Such an id is never reused, so it does no harm if the kernel keeps
/// it after an eviction.
const FIRST_SINGLE_USE_ID: u64 = 1 << 62;

#[derive(Default)]
pub(super) struct EntryTable {
    by_inode: HashMap<u64, (u64, Weak<Entry>)>,
    ids: HashSet<u64>,
}

impl EntryTable {
    pub fn id_of(&self, inode: u64) -> u64 {
        self.by_inode.get(&inode).map_or(inode, |(id, _)| *id)
    }

    fn claim_id(&mut self, inode: u64) -> u64 {
        let mut id = inode;
        while id <= ROOT_ID || id >= FIRST_RESERVED_ID || !self.ids.insert(id) {
            id = id.wrapping_add(ID_STEP);
        }
        id
    }
}

#[derive(Clone)]
pub(super) struct Name {
    pub parent: Arc<Entry>,
    pub name: OsString,
}

impl Name {
    pub fn is(&self, parent: &Entry, name: &OsStr) -> bool {
        self.parent.id == parent.id && self.name == name
    }
}

/// What keeps an inode on the drive.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Naming {
    /// A name that it has been looked up by.
    #[default]
    Known,
    /// A name that has not been looked up. A link in the `unlinked` directory lets the daemon reach it.
    Unknown,
    /// Only a link in the `unlinked` directory.
    Retained,
    /// Nothing.
    Gone,
}

impl Naming {
    pub fn has_retained_link(self) -> bool {
        matches!(self, Self::Unknown | Self::Retained)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Life {
    /// It is being written under no name, so a crash needs no intent to undo that.
    Draft,
    Live,
    /// The daemon removed its name, which the kernel may still have cached.
    Evicted,
    /// It has no name and no user, and its data is being deleted.
    Deleted,
    EvictedAndDeleted,
}

#[derive(Default)]
pub(super) struct Links {
    /// The names it has been looked up by. A hard link may give it more.
    pub names: Vec<Name>,
    pub naming: Naming,
    /// The directory that its last name was in.
    pub last_directory: Option<Arc<Entry>>,
    /// Of a directory that the daemon has removed: where it is made again if a client turns out to need it.
    pub former_name: Option<Name>,
    /// The inode's `stat` when its last known name was removed.
    pub last_seen: Option<Box<Stat>>,
}

/// How an inode came to be looked at.
#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
    /// By this name in this directory, which the caller keeps from changing.
    Existing(BorrowedFd<'a>, &'a OsStr),
    JustMade,
}

pub struct Entry {
    pub id: u64,
    pub kind: FileType,
    pub store: Arc<Store>,
    pub inode: u64,
    /// No other entry of this mount has it.
    serial: u64,
    pub(super) life: Mutex<Life>,
    /// Of a directory: held to read or change its names.
    pub(super) listing: RwLock<()>,
    /// Of a directory: its names may have changed since it was last synced.
    pub(super) unsynced: AtomicBool,
    pub(super) syncing: async_lock::Mutex<()>,
    /// Lock order: `listing`, `record`, `links`.
    pub(super) record: Mutex<Record>,
    pub(super) links: Mutex<Links>,
    /// The bytes charged to the volume for it, once measured.
    pub(super) charged: Mutex<Option<u64>>,
    /// Lanes from this one on do not exist.
    pub(super) lanes: AtomicU64,
    /// The owner of the backing file, which only the daemon changes.
    pub(super) backing_owner: Mutex<Owner>,
    pub(super) in_census: Once,
    /// Its size when it was found, until it is first opened. Only an open file changes it.
    first_size: AtomicU64,
}

impl Entry {
    fn new(store: &Arc<Store>, (id, serial): (u64, u64), status: &Stat, origin: Origin) -> Arc<Self> {
        let (layout, is_new) = (store.set.layout, matches!(origin, Origin::JustMade));
        Arc::new(Self {
            id,
            kind: FileType::from_raw_mode(status.st_mode),
            store: store.clone(),
            inode: status.st_ino,
            serial,
            life: Mutex::new(Life::Live),
            listing: RwLock::default(),
            unsynced: AtomicBool::new(true),
            syncing: async_lock::Mutex::new(()),
            record: Mutex::default(),
            links: Mutex::default(),
            charged: Mutex::new(if is_new { Some(0) } else { (!layout.is_striped()).then(|| allocated(status)) }),
            lanes: AtomicU64::new(if is_new || !layout.is_striped() { 0 } else { layout.stores }),
            backing_owner: Mutex::new(Owner::of(status)),
            in_census: Once::new(),
            first_size: AtomicU64::new(status.st_size as u64),
        })
    }

    pub(super) fn root(store: &Arc<Store>) -> Result<Arc<Self>> {
        let status = fs::fstat(&store.set.files)?;
        let root = Self::new(store, (ROOT_ID, store.new_serial()), &status, Origin::JustMade);
        *root.record.lock() = store.set.records.load(&descriptor_path(&store.set.files).join("."), status.st_ino)?;
        store.entries.lock().by_inode.insert(status.st_ino, (ROOT_ID, Arc::downgrade(&root)));
        Ok(root)
    }

    /// The one entry for an inode that is, or is to be, in this directory. A new entry gets `serial`.
    pub(super) fn entry_for(&self, status: &Stat, origin: Origin, serial: u64) -> Result<Arc<Self>> {
        let store = &self.store;
        let is_expendable = FileType::from_raw_mode(status.st_mode).is_file()
            && store.has_expendable.load(Relaxed)
            && self.holds_expendable_files();
        loop {
            let mut table = store.entries.lock();
            if let Some((_, known)) = table.by_inode.get(&status.st_ino) {
                match known.upgrade() {
                    Some(entry) => return Ok(entry),
                    // The entry is being dropped, and leaves the table once it has cleaned up.
                    None => drop(table),
                }
                std::thread::yield_now();
                continue;
            }
            let id = table.claim_id(if is_expendable { FIRST_SINGLE_USE_ID + serial } else { status.st_ino });
            let entry = Self::new(store, (id, serial), status, origin);
            // Another thread that finds the entry in the table waits on this lock until the record is loaded.
            let mut record = entry.record.lock();
            table.by_inode.insert(status.st_ino, (entry.id, Arc::downgrade(&entry)));
            drop(table);
            match origin {
                _ if !entry.has_record() => {}
                // A record that is kept by inode number may belong to a deleted file that had the same number.
                Origin::JustMade => store.set.records.forget(status.st_ino)?,
                Origin::Existing(directory, name) => {
                    let loaded = store.set.records.load(&descriptor_path(directory).join(name), status.st_ino);
                    *record = loaded.inspect_err(|_| record.lost.insert(crate::base::ranges::EVERYTHING))?;
                }
            }
            if let Some(unsynced) = record.unsynced.take_if(|since| store.epochs.is_lost(since.epoch)) {
                let size = record.intent.map_or(status.st_size as u64, |intent| intent.size);
                record.intent = Some(unsynced.after_power_loss(size));
            }
            drop(record);
            return Ok(entry);
        }
    }

    pub(super) fn take_first_size(&self) -> Option<u64> {
        Some(self.first_size.swap(u64::MAX, Relaxed)).filter(|&size| size != u64::MAX)
    }

    pub fn has_single_use_id(&self) -> bool {
        self.id == FIRST_SINGLE_USE_ID + self.serial
    }

    /// False if the record has neither a lost range nor an intent.
    pub fn may_have_lost_data(&self) -> bool {
        let record = self.record.lock();
        record.intent.is_some() || !record.lost.is_empty()
    }

    /// Where the bytes begin that no sync has covered, if there are any.
    pub fn first_unsynced_byte(&self) -> Option<u64> {
        let Record { unsynced, intent, .. } = *self.record.lock();
        let unsynced = unsynced.filter(|since| !self.store.epochs.is_durable(since.epoch));
        unsynced.map(|since| since.synced_size).into_iter().chain(intent.map(|intent| intent.keep)).min()
    }

    pub(super) fn has_record(&self) -> bool {
        matches!(self.kind, FileType::RegularFile | FileType::Directory)
    }

    /// Changes the record, on the drive first.
    pub(super) fn update_record(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        task::assert_may_block();
        let mut record = self.record.lock();
        let mut changed = record.clone();
        change(&mut changed);
        if changed != *record {
            self.store.set.records.save(&*self.descriptor()?, self.inode, &changed)?;
            self.store.epochs.count_move(record.unsynced, changed.unsynced);
            *record = changed;
        }
        Ok(())
    }

    pub(super) fn retained_name(&self) -> OsString {
        self.serial.to_string().into()
    }

    fn first_name(&self) -> Option<Name> {
        self.links.lock().names.first().cloned()
    }

    /// A directory that it is in, and its name there.
    pub fn name(&self) -> Option<(Arc<Self>, OsString)> {
        self.first_name().map(|Name { parent, name }| (parent, name))
    }

    pub fn parent(&self) -> Option<Arc<Self>> {
        self.links.lock().names.first().map(|name| name.parent.clone())
    }

    /// Runs `action` on a directory and name that stay this entry's until it returns.
    pub(super) fn at<T>(&self, action: impl FnOnce(BorrowedFd, &OsStr, &Links) -> Result<T>) -> Result<T> {
        task::assert_may_block();
        loop {
            let name = self.first_name();
            let directory = name.as_ref().map(|name| name.parent.descriptor());
            let links = self.links.lock();
            return match (links.names.first(), name.as_ref().zip(directory)) {
                (Some(now), Some((then, directory))) if now.is(&then.parent, &then.name) => {
                    action(directory?.as_fd(), &now.name, &links)
                }
                (Some(_), _) => continue,
                (None, _) if self.id == ROOT_ID => action(self.store.set.files.as_fd(), ".".as_ref(), &links),
                (None, _) if links.naming.has_retained_link() => {
                    action(self.store.set.unlinked.as_fd(), &self.retained_name(), &links)
                }
                // The kernel answers ESTALE by looking the path up again.
                (None, _) => Err(Errno::STALE.into()),
            };
        }
    }

    /// A descriptor of a regular file or directory.
    pub(super) fn descriptor(&self) -> Result<Arc<OwnedFd>> {
        let descriptors = &self.store.descriptors;
        descriptors.get_or_open(self.id, Part::Head, || {
            // Open the ancestors from the top down, since recursion in a deep tree could overflow the stack.
            let ancestors = std::iter::successors(self.parent(), |entry| entry.parent());
            let unopened: Vec<_> = ancestors.take_while(|up| descriptors.get(up.id, Part::Head).is_none()).collect();
            for ancestor in unopened.iter().rev() {
                _ = ancestor.descriptor();
            }
            self.at(|directory, name, _| match self.kind {
                FileType::RegularFile => self.store.open_data(0, directory, name, OFlags::empty(), PRIVATE),
                _ => open_directory(directory, name),
            })
        })
    }

    /// Where it is in the volume, if it has a known name.
    pub fn path(&self) -> Option<PathBuf> {
        let names: Vec<Name> = std::iter::successors(self.first_name(), |name| name.parent.first_name()).collect();
        (self.id == ROOT_ID || !names.is_empty()).then(|| names.iter().rev().map(|name| &name.name).collect())
    }

    pub fn describe(&self) -> String {
        self.path().map_or_else(|| format!("an unlinked file (inode {})", self.id), quoted)
    }

    pub fn is_unlinked(&self) -> bool {
        matches!(self.links.lock().naming, Naming::Retained | Naming::Gone)
    }

    pub(super) fn is_draft(&self) -> bool {
        *self.life.lock() == Life::Draft
    }

    pub fn is_evicted(&self) -> bool {
        matches!(*self.life.lock(), Life::Evicted | Life::EvictedAndDeleted)
    }

    pub fn is_deleted(&self) -> bool {
        matches!(*self.life.lock(), Life::Deleted | Life::EvictedAndDeleted)
    }

    fn change_life(&self, steps: &[(Life, Life)]) -> bool {
        let life = &mut *self.life.lock();
        steps.iter().find(|(from, _)| from == life).map(|&(_, to)| *life = to).is_some()
    }

    /// Call this before the file's name is removed, so that no client opens the file meanwhile.
    pub fn begin_eviction(&self) -> bool {
        self.change_life(&[(Life::Live, Life::Evicted)])
    }

    pub fn undo_eviction(&self) {
        self.change_life(&[(Life::Evicted, Life::Live)]);
    }

    /// False if its deletion has begun already.
    pub fn begin_deletion(&self) -> bool {
        self.change_life(&[
            (Life::Draft, Life::Deleted),
            (Life::Live, Life::Deleted),
            (Life::Evicted, Life::EvictedAndDeleted),
        ])
    }

    /// Must come before the inode number can be used again.
    pub(super) fn retire_inode(&self) {
        let mut table = self.store.entries.lock();
        if table.by_inode.get(&self.inode).is_some_and(|(id, _)| *id == self.id) {
            table.by_inode.remove(&self.inode);
        }
    }

    /// Deletes an unlinked file's data. Nothing may use it afterwards.
    pub fn purge(&self) {
        if let Err(error) = self.try_purge() {
            tracing::warn!("cannot free the space of {} before the next mount: {error}", self.describe());
            self.store.scan_at_next_mount();
        }
    }

    fn try_purge(&self) -> Result<()> {
        if !self.is_unlinked() {
            return Ok(());
        }
        let held = self.held_bytes().unwrap_or(0);
        let record = self.record.lock().clone();
        let mut links = self.links.lock();
        if std::mem::replace(&mut links.naming, Naming::Gone) == Naming::Gone {
            return Ok(());
        }
        self.retire_inode();
        self.store.set.records.forget(self.inode)?;
        fs::unlinkat(&self.store.set.unlinked, self.retained_name(), AtFlags::empty())?;
        drop(links);
        self.delete_data(&record, held)
    }

    /// Call this after the inode's last link has been removed.
    pub(super) fn delete_data(&self, record: &Record, held: u64) -> Result<()> {
        let (store, last_directory) = (&self.store, self.links.lock().last_directory.take());
        store.descriptors.close(self.id, self.lanes.load(Relaxed));
        let deleted = store.delete_data(record, self.lanes.load(Relaxed), last_directory);
        store.space.release(held);
        store.unlinked.lock().remove(&self.id);
        deleted
    }
}

pub(super) fn data_name(identity: u64) -> String {
    format!("{identity:016x}")
}

/// The data a backing file holds, less the filesystem's own index blocks.
pub(super) fn allocated(status: &Stat) -> u64 {
    let (blocks, whole) = (status.st_blocks as u64 * 512, round_up(status.st_size as u64, PAGE));
    let index_allowance = whole / 256 + PAGE;
    match FileType::from_raw_mode(status.st_mode) {
        FileType::RegularFile if blocks <= whole + index_allowance => blocks.min(whole),
        FileType::RegularFile => blocks,
        _ => 0,
    }
}

impl Store {
    /// Every entry that anything refers to.
    pub fn live_entries(&self) -> Vec<Arc<Entry>> {
        let entries: Vec<_> = self.entries.lock().by_inode.values().map(|(_, entry)| entry.clone()).collect();
        entries.iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn new_serial(&self) -> u64 {
        self.next_serial.fetch_add(1, Relaxed)
    }

    pub(super) fn plain_flags(&self) -> OFlags {
        let access = if self.set.writable { OFlags::RDWR } else { OFlags::RDONLY };
        access | OFlags::NOFOLLOW | OFlags::CLOEXEC
    }

    /// Opens a file that holds data on store number `member`.
    pub(super) fn open_data(
        &self,
        member: usize,
        directory: BorrowedFd,
        name: &OsStr,
        more: OFlags,
        mode: u32,
    ) -> Result<OwnedFd> {
        let mut flags = self.plain_flags() | more;
        flags.set(OFlags::DIRECT, self.set.members[member].direct.is_some());
        match fs::openat(directory, name, flags | OFlags::NOATIME, Mode::from(mode)) {
            Err(Errno::PERM) => Ok(fs::openat(directory, name, flags, Mode::from(mode))?),
            other => Ok(other?),
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.purge();
        if self.links.get_mut().naming == Naming::Unknown {
            // The inode lives on under a name we never looked up.
            _ = fs::unlinkat(&self.store.set.unlinked, self.retained_name(), AtFlags::empty());
        }
        self.store.descriptors.close(self.id, self.lanes.load(Relaxed));
        self.retire_inode();
        self.store.entries.lock().ids.remove(&self.id);
        // Drop the ancestors in a loop, since recursion in a deep tree could overflow the stack.
        let mut names = std::mem::take(&mut self.links.get_mut().names);
        while let Some(name) = names.pop() {
            if let Some(mut parent) = Arc::into_inner(name.parent) {
                names.append(&mut parent.links.get_mut().names);
            }
        }
    }
}
