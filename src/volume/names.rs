//! Changes to names. The caller has checked permissions.

use std::ffi::OsStr;
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, RenameFlags};

use super::commits::{Commits, Event};
use super::expendable::{Change, Expendables, Name, in_present};
use super::lifecycle::Lifecycle;
use super::nodes::Nodes;
use super::space::Space;
use crate::base::error::{Errno, Result};
use crate::base::task;
use crate::cache::Cache;
use crate::store::{Entry, NewEntry, Owner};

pub(super) const SET_GID: u32 = 0o2000;

/// A set-group-id directory passes its group on.
fn inherit(parent: &Entry, mut owner: Owner, new_entry: NewEntry) -> Owner {
    let above = parent.owner();
    if above.mode & SET_GID != 0 {
        owner.gid = above.gid;
        owner.mode |= if matches!(new_entry, NewEntry::Directory) { SET_GID } else { 0 };
    }
    owner
}

pub struct Names {
    pub(super) lifecycle: Arc<Lifecycle>,
    pub(super) cache: Arc<Cache>,
    pub(super) commits: Arc<Commits>,
    pub(super) nodes: Arc<Nodes>,
    pub(super) expendables: Arc<Expendables>,
    pub(super) space: Arc<Space>,
}

impl Names {
    pub fn look_up(&self, parent: &Arc<Entry>, name: &OsStr) -> Result<Arc<Entry>> {
        let entry = in_present(parent, |parent| parent.lookup(name))?;
        self.expendables.note(Change::LookedUp(&entry));
        if self.expendables.discard_if_lost(&entry) { Err(Errno::NOENT.into()) } else { Ok(entry) }
    }

    /// Runs an action that adds a name to `parent`. If need be, frees space for it, and makes `parent` again after the
    /// daemon has removed it.
    fn add_to<T>(&self, parent: &Arc<Entry>, action: impl Fn(&Arc<Entry>) -> Result<T>) -> Result<T> {
        self.space.with_room(|| 0, || self.expendables.in_remade(parent, &action))
    }

    pub fn make(&self, parent: &Arc<Entry>, name: &OsStr, new_entry: NewEntry, owner: Owner) -> Result<Arc<Entry>> {
        self.lifecycle.check_writable()?;
        let owner = inherit(parent, owner, new_entry);
        let made = self.add_to(parent, |parent| parent.make(name, new_entry, owner))?;
        self.expendables.note(Change::Made(&made, 0));
        Ok(made)
    }

    pub fn make_unnamed(&self, parent: &Entry, owner: Owner) -> Result<Arc<Entry>> {
        self.lifecycle.check_writable()?;
        self.space.with_room(|| 0, || parent.make_unnamed(inherit(parent, owner, NewEntry::File)))
    }

    pub(super) fn make_draft(&self, parent: &Entry, owner: Owner) -> Result<Arc<Entry>> {
        self.space.with_room(|| 0, || parent.make_draft(inherit(parent, owner, NewEntry::File)))
    }

    /// Gives a committed draft of that size its name.
    pub(super) fn publish(&self, (parent, name): Name, draft: &Arc<Entry>, size: u64) -> Result<()> {
        let parent = self.add_to(parent, |parent| parent.publish(name, draft).map(|()| parent.clone()))?;
        self.expendables.note(Change::Made(draft, size));
        self.nodes.drop_known_attributes(&parent);
        Ok(())
    }

    /// It blocks.
    pub fn link(&self, parent: &Arc<Entry>, name: &OsStr, entry: &Arc<Entry>) -> Result<()> {
        if entry.is_unlinked() {
            self.refuse_if_over_limit(entry, (parent, name))?;
            if let Some(file) = self.cache.find(entry.id) {
                task::block_on(self.commits.claim_and_handle(&file, Event::Naming))?;
            }
        }
        self.add_to(parent, |parent| parent.link(name, entry))?;
        self.expendables.note(Change::Linked(entry));
        Ok(())
    }

    fn refuse_if_over_limit(&self, entry: &Entry, name: Name) -> Result<()> {
        match entry.kind {
            FileType::RegularFile => {
                self.expendables.refuse_if_over_limit(name, || Ok(self.nodes.attributes(entry)?.size))
            }
            _ => Ok(()),
        }
    }

    /// The space is freed once nothing refers to the file.
    pub async fn remove(&self, parent: &Arc<Entry>, name: &OsStr, flags: AtFlags) -> Result<()> {
        let (removed, parent) = in_present(parent, |parent| Ok((parent.remove(name, flags)?, parent.clone())))?;
        self.after_removal(&removed, (&parent, name)).await;
        Ok(())
    }

    async fn after_removal(&self, entry: &Arc<Entry>, name: Name<'_>) {
        self.expendables.note(Change::Removed(entry, name));
        self.nodes.reap(entry).await;
    }

    pub async fn rename(&self, old: Name<'_>, new: Name<'_>, flags: RenameFlags) -> Result<()> {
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
                .for_each(|entry| self.expendables.note(Change::Moving(entry)));
            Ok((moved, other, new_parent.clone()))
        };
        let (moved, other, new_parent) = self.add_to(new.0, rename)?;
        let new = (&new_parent, new.1);
        let other = other.filter(|other| other.id != moved.id);
        let exchanged = other.as_ref().filter(|_| exchanges).map(|other| (other, new));
        if let Some(replaced) = other.as_ref().filter(|_| !exchanges) {
            self.after_removal(replaced, new).await;
            task::leave_io_thread().await;
        }
        self.expendables.note(Change::Moved(&[(&moved, old)].into_iter().chain(exchanged).collect::<Vec<_>>()));
        Ok(())
    }
}
