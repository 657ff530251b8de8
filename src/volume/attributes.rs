//! Changes to attributes. The caller has checked permissions.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::SystemTime;

use rustix::fs::{FileType, XattrFlags};

use super::kernel::Kernel;
use super::names::SET_GID;
use super::space::Space;
use super::truncation::Truncation;
use crate::base::error::{Errno, Result};
use crate::cache::Cache;
use crate::store::{Entry, Owner};

const SET_UID: u32 = 0o4000;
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

pub struct Attributes {
    pub(super) cache: Arc<Cache>,
    pub(super) kernel: Arc<Kernel>,
    pub(super) space: Arc<Space>,
    pub(super) truncation: Arc<Truncation>,
}

impl Attributes {
    pub fn set_xattr(&self, entry: &Arc<Entry>, name: &OsStr, value: &[u8], flags: XattrFlags) -> Result<()> {
        let set = || entry.set_xattr(name, value, flags);
        self.space.with_room(
            || 0,
            || match set() {
                Err(error) if error.errno == Errno::NOSPC && entry.kind.is_file() => {
                    self.cache.open(entry)?.stored.make_room_in_record().and_then(|()| set())
                }
                other => other,
            },
        )
    }

    pub async fn change(&self, entry: &Arc<Entry>, changes: Changes) -> Result<()> {
        if let Some(size) = changes.size {
            if entry.kind != FileType::RegularFile {
                return Err(Errno::INVAL.into());
            }
            self.truncation.truncate(&self.cache.open(entry)?, size, None).await?;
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

    /// Clears the set-id bits, as a write does.
    pub fn drop_set_id(&self, entry: &Entry) -> Result<()> {
        self.drop_set_id_unless(entry, || false)
    }

    pub fn drop_set_id_unless(&self, entry: &Entry, is_exempt: impl FnOnce() -> bool) -> Result<()> {
        let owner = entry.owner();
        if without_set_id(owner.mode) != owner.mode && !is_exempt() {
            entry.set_owner(Owner { mode: without_set_id(owner.mode), ..owner })?;
            self.kernel.tell(|kernel| kernel.drop_attributes(entry.id));
        }
        Ok(())
    }
}
