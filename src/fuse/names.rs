//! Finding, making and removing names.

use std::ffi::OsStr;
use std::sync::Arc;

use fuser::{Generation, INodeNo, ReplyEmpty, ReplyEntry};
use rustix::fs::AtFlags;

use super::Adapter;
use super::convert::{self, TTL};
use super::reply::or_reply;
use super::special_inodes::{Kind, Special};
use crate::base::error::{Errno, Result, if_exists};
use crate::store::{Entry, NewEntry, ROOT_ID};
use crate::volume::SPECIAL_DIRECTORY;

/// Whether the name is the control directory. Below the root, a real `.spillfs` that an earlier release stored takes
/// precedence.
fn is_special(parent: &Arc<Entry>, name: &OsStr) -> Result<bool> {
    Ok(name == SPECIAL_DIRECTORY && (parent.id == ROOT_ID || if_exists(parent.lookup(name))?.is_none()))
}

impl Adapter {
    /// Nothing in `.spillfs` can be changed.
    pub(super) fn entry(&self, inode: INodeNo) -> Result<Arc<Entry>> {
        if Special::of(inode).is_some() { Err(Errno::PERM.into()) } else { self.volume.nodes.entry(inode.0) }
    }

    pub(super) fn parent_of(&self, parent: INodeNo, name: &OsStr) -> Result<Arc<Entry>> {
        let parent = self.entry(parent)?;
        if is_special(&parent, name)? { Err(Errno::PERM.into()) } else { Ok(parent) }
    }

    pub(super) fn look_up(&self, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        if let Some(special) = Special::of(parent) {
            return self.look_up_in_special(special, name, reply);
        }
        let parent = or_reply!(reply, self.entry(parent));
        match or_reply!(reply, is_special(&parent, name)) {
            true => self.specials.add_lookup(parent, Kind::Directory).answer_lookup(reply),
            false => self.add_lookup(reply, self.volume.names.look_up(&parent, name)),
        }
    }

    pub(super) fn add_lookup(&self, reply: ReplyEntry, entry: Result<Arc<Entry>>) {
        let attributes = or_reply!(reply, entry.and_then(|entry| self.volume.nodes.add_lookup(&entry)));
        reply.entry_with_ttls(&convert::FIRST_ATTRIBUTES_TTL, &TTL, &convert::attributes(&attributes), Generation(0));
    }

    pub(super) fn make(
        &self,
        parent: INodeNo,
        name: &OsStr,
        new_entry: NewEntry,
        owner: fuser::Owner,
        mode: u32,
    ) -> Result<Arc<Entry>> {
        self.volume.names.make(&self.parent_of(parent, name)?, name, new_entry, convert::owner(owner, mode))
    }

    pub(super) fn remove(&self, parent: INodeNo, name: &OsStr, flags: AtFlags, reply: ReplyEmpty) {
        let (volume, parent, name) =
            (self.volume.clone(), or_reply!(reply, self.parent_of(parent, name)), name.to_owned());
        self.change_and_finish(reply, async move { volume.names.remove(&parent, &name, flags).await });
    }
}
