//! Finding, making and removing names.

use std::ffi::OsStr;
use std::sync::Arc;

use fuser::{Generation, INodeNo, ReplyEmpty, ReplyEntry};
use rustix::fs::AtFlags;

use super::Adapter;
use super::convert::{self, TTL};
use super::reply::or_reply;
use super::special::Special;
use crate::base::error::{Errno, Result};
use crate::store::{Entry, NewEntry};

impl Adapter {
    /// Nothing in `.spillfs` can be changed.
    pub(super) fn entry(&self, inode: INodeNo) -> Result<Arc<Entry>> {
        if Special::of(inode).is_some() { Err(Errno::PERM.into()) } else { self.volume.entry(inode.0) }
    }

    pub(super) fn parent_of(&self, parent: INodeNo, name: &OsStr) -> Result<Arc<Entry>> {
        if Special::named(parent, name).is_some() { Err(Errno::PERM.into()) } else { self.entry(parent) }
    }

    pub(super) fn add_lookup(&self, reply: ReplyEntry, entry: Result<Arc<Entry>>) {
        let attributes = or_reply!(reply, entry.and_then(|entry| self.volume.add_lookup(&entry)));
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
        self.volume.make(&self.parent_of(parent, name)?, name, new_entry, convert::owner(owner, mode))
    }

    pub(super) fn remove(&self, parent: INodeNo, name: &OsStr, flags: AtFlags, reply: ReplyEmpty) {
        let (volume, parent, name) =
            (self.volume.clone(), or_reply!(reply, self.parent_of(parent, name)), name.to_owned());
        self.change_and_finish(reply, async move { volume.remove(&parent, &name, flags).await });
    }
}
