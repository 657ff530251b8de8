//! Changes to names and attributes. The caller has checked permissions.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::SystemTime;

use rustix::fs::{AtFlags, FileType, RenameFlags, XattrFlags};

use super::Volume;
use super::expendable::in_present;
use crate::base::error::{Errno, Result};
use crate::base::task;
use crate::store::{Entry, NewEntry, Owner};

const SET_UID: u32 = 0o4000;
const SET_GID: u32 = 0o2000;
const GROUP_EXECUTE: u32 = 0o010;

#[derive(Clone, Copy, Default)]
pub struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<SystemTime>,
    pub modified: Option<SystemTime>,
    pub drops_set_id: bool,
}

fn without_set_id(mode: u32) -> u32 {
    mode & !(SET_UID | if mode & GROUP_EXECUTE != 0 { SET_GID } else { 0 })
}

/// A set-group-id directory passes its group on.
fn inherit(parent: &Entry, mut owner: Owner, new_entry: NewEntry) -> Owner {
    let above = parent.owner();
    if above.mode & SET_GID != 0 {
        owner.gid = above.gid;
        owner.mode |= if matches!(new_entry, NewEntry::Directory) { SET_GID } else { 0 };
    }
    owner
}

/// A directory and a name in it.
type Name<'a> = (&'a Arc<Entry>, &'a OsStr);

impl Volume {
    pub fn look_up(self: &Arc<Self>, parent: &Arc<Entry>, name: &OsStr) -> Result<Arc<Entry>> {
        let entry = in_present(parent, |parent| parent.lookup(name))?;
        if entry.kind == FileType::Directory {
            self.note_directory_lookup(&entry);
        }
        if self.discard_if_lost(&entry) { Err(Errno::NOENT.into()) } else { Ok(entry) }
    }

    pub fn make(
        self: &Arc<Self>,
        parent: &Arc<Entry>,
        name: &OsStr,
        new_entry: NewEntry,
        owner: Owner,
    ) -> Result<Arc<Entry>> {
        self.check_writable()?;
        let owner = inherit(parent, owner, new_entry);
        let made = self.with_room(|| 0, || self.in_remade(parent, |parent| parent.make(name, new_entry, owner)))?;
        match made.kind {
            FileType::RegularFile => self.count_made(&made, 0),
            FileType::Directory => self.note_directory_lookup(&made),
            _ => {}
        }
        Ok(made)
    }

    pub fn make_unnamed(self: &Arc<Self>, parent: &Entry, owner: Owner) -> Result<Arc<Entry>> {
        self.check_writable()?;
        self.with_room(|| 0, || parent.make_unnamed(inherit(parent, owner, NewEntry::File)))
    }

    pub(super) fn make_draft(self: &Arc<Self>, parent: &Entry, owner: Owner) -> Result<Arc<Entry>> {
        self.with_room(|| 0, || parent.make_draft(inherit(parent, owner, NewEntry::File)))
    }

    pub fn link(self: &Arc<Self>, parent: &Arc<Entry>, name: &OsStr, entry: &Entry) -> Result<()> {
        if entry.is_unlinked() {
            self.refuse_if_over_limit(entry, (parent, name))?;
        }
        self.with_room(|| 0, || self.in_remade(parent, |parent| parent.link(name, entry)))?;
        self.uncount(entry);
        self.count_named(entry, None);
        Ok(())
    }

    fn refuse_if_over_limit(&self, entry: &Entry, (parent, name): Name) -> Result<()> {
        match self.expendables.place_in(parent, name).filter(|_| entry.kind == FileType::RegularFile) {
            Some(place) => place.refuse_if_larger(self.attributes(entry)?.size),
            None => Ok(()),
        }
    }

    /// The space is freed once nothing refers to the file.
    pub async fn remove(self: &Arc<Self>, parent: &Arc<Entry>, name: &OsStr, flags: AtFlags) -> Result<()> {
        let (removed, parent) = in_present(parent, |parent| Ok((parent.remove(name, flags)?, parent.clone())))?;
        self.after_removal(&removed, (&parent, name)).await;
        Ok(())
    }

    async fn after_removal(self: &Arc<Self>, entry: &Arc<Entry>, (parent, name): Name<'_>) {
        self.expendables.place_in(parent, name).map(|place| place.uncount(entry));
        self.end_expendable(entry);
        self.count_found(entry);
        self.reap(entry).await;
    }

    pub async fn rename(self: &Arc<Self>, old: Name<'_>, new: Name<'_>, flags: RenameFlags) -> Result<()> {
        if flags.contains(RenameFlags::WHITEOUT) {
            return Err(Errno::INVAL.into());
        }
        let (source, old_parent) = in_present(old.0, |parent| Ok((parent.lookup(old.1)?, parent.clone())))?;
        let (old, exchanges) = ((&old_parent, old.1), flags.contains(RenameFlags::EXCHANGE));
        if old.0.id != new.0.id {
            self.refuse_if_over_limit(&source, new)?;
        }
        let rename = |new_parent: &Arc<Entry>| {
            let _no_eviction = (source.kind == FileType::Directory || exchanges).then(|| self.expendables.hold_tree());
            let (moved, other) = old.0.rename(old.1, new_parent, new.1, flags)?;
            [Some(&moved), other.as_ref().filter(|_| exchanges)]
                .into_iter()
                .flatten()
                .for_each(|entry| self.keep_in_scan(entry));
            Ok((moved, other, new_parent.clone()))
        };
        let (moved, other, new_parent) = self.with_room(|| 0, || self.in_remade(new.0, rename))?;
        let new = (&new_parent, new.1);
        let other = other.filter(|other| other.id != moved.id);
        let exchanged = other.as_ref().filter(|_| exchanges).map(|other| (other, new));
        if let Some(replaced) = other.as_ref().filter(|_| !exchanges) {
            self.after_removal(replaced, new).await;
            task::leave_io_thread().await;
        }
        self.count_moves([Some((&moved, old)), exchanged].into_iter().flatten());
        Ok(())
    }

    /// Each entry comes with the name that it had.
    fn count_moves<'a>(self: &Arc<Self>, moves: impl Iterator<Item = (&'a Arc<Entry>, Name<'a>)>) {
        let uncount = |(entry, (parent, name)): (&'a Arc<Entry>, Name)| {
            let before = self.expendables.place_in(parent, name);
            before.iter().filter(|_| entry.kind == FileType::Directory).for_each(|place| place.uncount_below());
            (entry, before.and_then(|place| place.uncount(entry)))
        };
        for (entry, carried) in moves.map(uncount).collect::<Vec<_>>() {
            match entry.kind {
                FileType::Directory => self.count_below(entry),
                _ => self.count_named(entry, carried),
            }
        }
    }

    pub fn set_xattr(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
    ) -> Result<()> {
        let set = || entry.set_xattr(name, value, flags);
        self.with_room(
            || 0,
            || match set() {
                Err(error) if error.errno == Errno::NOSPC && entry.kind.is_file() => {
                    self.cache.open(entry)?.stored.make_room_in_record().and_then(|()| set())
                }
                other => other,
            },
        )
    }

    pub async fn change(self: &Arc<Self>, entry: &Arc<Entry>, changes: Changes) -> Result<()> {
        if let Some(size) = changes.size {
            if entry.kind != FileType::RegularFile {
                return Err(Errno::INVAL.into());
            }
            self.truncate(&self.cache.open(entry)?, size, None).await?;
        }
        if changes.mode.or(changes.uid).or(changes.gid).is_some() {
            let old = entry.owner();
            let kept = if changes.drops_set_id { without_set_id(old.mode) } else { old.mode };
            let mode = changes.mode.map_or(kept, |mode| mode & 0o7777);
            entry.set_owner(Owner {
                uid: changes.uid.unwrap_or(old.uid),
                gid: changes.gid.unwrap_or(old.gid),
                mode,
            })?;
        } else if changes.drops_set_id {
            self.drop_set_id(entry)?;
        }
        match self.cache.find(entry.id) {
            _ if changes.accessed.or(changes.modified).is_none() => Ok(()),
            Some(file) => file.stored.set_times(changes.accessed, changes.modified),
            None => entry.set_times(changes.accessed, changes.modified),
        }
    }

    /// What a write does to a set-id file.
    pub fn drop_set_id(&self, entry: &Entry) -> Result<()> {
        self.drop_set_id_unless(entry, || false)
    }

    pub fn drop_set_id_unless(&self, entry: &Entry, is_exempt: impl FnOnce() -> bool) -> Result<()> {
        let owner = entry.owner();
        if without_set_id(owner.mode) != owner.mode && !is_exempt() {
            entry.set_owner(Owner { mode: without_set_id(owner.mode), ..owner })?;
            self.drop_kernel_attributes(entry.id);
        }
        Ok(())
    }
}
