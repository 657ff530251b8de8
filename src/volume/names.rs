//! Changes to names and attributes. The caller has checked permissions.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::SystemTime;

use rustix::fs::{AtFlags, FileType, RenameFlags};

use super::Volume;
use crate::base::error::{Errno, Result};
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
fn inherit(parent: &Entry, mut owner: Owner, new_entry: NewEntry) -> Result<Owner> {
    let above = parent.owner()?;
    if above.mode & SET_GID != 0 {
        owner.gid = above.gid;
        owner.mode |= if matches!(new_entry, NewEntry::Directory) { SET_GID } else { 0 };
    }
    Ok(owner)
}

impl Volume {
    pub fn make(&self, parent: &Arc<Entry>, name: &OsStr, new_entry: NewEntry, owner: Owner) -> Result<Arc<Entry>> {
        self.check_writable()?;
        let owner = inherit(parent, owner, new_entry)?;
        self.with_room(|| parent.make(name, new_entry, owner))
    }

    pub fn make_unnamed(&self, parent: &Entry, owner: Owner) -> Result<Arc<Entry>> {
        self.check_writable()?;
        parent.make_unnamed(inherit(parent, owner, NewEntry::File)?)
    }

    pub fn link(&self, parent: &Arc<Entry>, name: &OsStr, entry: &Entry) -> Result<()> {
        self.with_room(|| parent.link(name, entry))
    }

    /// The space is freed once nothing refers to the file.
    pub async fn remove(&self, parent: &Arc<Entry>, name: &OsStr, flags: AtFlags) -> Result<()> {
        self.reap(&parent.remove(name, flags)?).await;
        Ok(())
    }

    pub async fn rename(
        &self,
        old: (&Arc<Entry>, &OsStr),
        new: (&Arc<Entry>, &OsStr),
        flags: RenameFlags,
    ) -> Result<()> {
        if flags.contains(RenameFlags::WHITEOUT) {
            return Err(Errno::INVAL.into());
        }
        if let Some(replaced) = old.0.rename(old.1, new.0, new.1, flags)? {
            self.reap(&replaced).await;
        }
        Ok(())
    }

    pub async fn change(&self, entry: &Arc<Entry>, changes: Changes) -> Result<()> {
        if let Some(size) = changes.size {
            if entry.kind != FileType::RegularFile {
                return Err(Errno::INVAL.into());
            }
            self.truncate(&self.cache.open(entry)?, size, None).await?;
        }
        if changes.mode.or(changes.uid).or(changes.gid).is_some() {
            let old = entry.owner()?;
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
        let owner = entry.owner()?;
        if without_set_id(owner.mode) != owner.mode && !is_exempt() {
            entry.set_owner(Owner { mode: without_set_id(owner.mode), ..owner })?;
            self.drop_kernel_attributes(entry.id);
        }
        Ok(())
    }
}
