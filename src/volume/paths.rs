//! Resolving paths for control commands, with the permission checks that the kernel would make.

use std::ffi::{OsStr, OsString};
use std::path::{Component, Path};
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::thread::CapabilitySet;

use super::expendable::Limit;
use super::names::Names;
use crate::base::credentials::Credentials;
use crate::base::error::{Errno, Error, Result, if_exists};
use crate::base::process::Caller;
use crate::store::{Entry, NewEntry, Owner};

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
pub(super) const SEARCH: u32 = 1;
const MOST_LINKS: usize = 40;
const STICKY_AND_OPEN: u32 = 0o1002;

/// A relative path, and the directory that it starts from and may not leave.
#[derive(Clone, Copy)]
pub struct RootedPath<'a> {
    pub root: &'a Arc<Entry>,
    pub path: &'a Path,
}

/// Where a path leads.
pub enum Resolved {
    Found(Arc<Entry>),
    /// Only the last name is missing from its directory.
    Absent(Arc<Entry>, OsString),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum MissingDirectories {
    Refuse,
    Make,
}

impl RootedPath<'_> {
    pub(super) fn refuse_as_directory(self) -> Result<()> {
        if self.path.as_os_str().as_encoded_bytes().ends_with(b"/") { Err(Errno::ISDIR.into()) } else { Ok(()) }
    }
}

fn leaves_the_mount() -> Error {
    Error::new(Errno::XDEV, "the path leads outside the mount")
}

/// A path's names, last first.
fn names_of(path: &Path) -> Result<Vec<OsString>> {
    let name = |component| match component {
        Component::RootDir => Err(leaves_the_mount()),
        other => Ok(other.as_os_str().to_owned()),
    };
    path.components().rev().map(name).collect()
}

pub fn permit(caller: &Credentials, entry: &Entry, wanted: u32) -> Result<()> {
    if wanted == 0 {
        return Ok(());
    }
    let owner = entry.owner();
    let allows = |shift: u32| owner.mode >> shift & wanted == wanted;
    let (as_member, as_other) = (allows(3), allows(0));
    let is_allowed = match owner.uid == caller.caller.uid {
        true => allows(6),
        false if as_member == as_other => as_other,
        false => caller.is_in_group(owner.gid).is_some_and(|is_member| is_member == as_member),
    };
    let mut overriding = CapabilitySet::DAC_OVERRIDE;
    overriding.set(CapabilitySet::DAC_READ_SEARCH, wanted & WRITE == 0);
    if is_allowed || caller.is_capable_over(overriding, owner.uid, owner.gid) {
        Ok(())
    } else {
        Err(Errno::ACCESS.into())
    }
}

impl Names {
    /// Follows symbolic links, as long as they stay below the root.
    pub fn resolve(&self, caller: &Credentials, path: RootedPath) -> Result<Resolved> {
        self.resolve_with(caller, path, MissingDirectories::Refuse)
    }

    pub(super) fn resolve_with(
        &self,
        caller: &Credentials,
        RootedPath { root, path }: RootedPath,
        missing: MissingDirectories,
    ) -> Result<Resolved> {
        let (mut above, mut here) = (Vec::new(), root.clone());
        let (mut names, mut links) = (names_of(path)?, 0);
        while let Some(name) = names.pop() {
            if here.kind != FileType::Directory {
                return Err(Errno::NOTDIR.into());
            }
            permit(caller, &here, SEARCH)?;
            if name == ".." {
                here = above.pop().ok_or_else(leaves_the_mount)?;
            } else if name != "." {
                match if_exists(self.look_up(&here, &name))? {
                    None if names.is_empty() => return Ok(Resolved::Absent(here, name)),
                    None if missing == MissingDirectories::Refuse => return Err(Errno::NOENT.into()),
                    None => match self.make_for(caller, &here, &name, NewEntry::Directory) {
                        Err(error) if error.errno == Errno::STALE && links < MOST_LINKS => {
                            links += 1;
                            names.push(name);
                        }
                        made => above.push(std::mem::replace(&mut here, made?)),
                    },
                    Some(link) if link.kind == FileType::Symlink => {
                        links += 1;
                        self.permit_link(caller, &here, &link, links)?;
                        names.extend(names_of(link.read_link()?.as_ref())?);
                    }
                    Some(next) => above.push(std::mem::replace(&mut here, next)),
                }
            }
        }
        Ok(Resolved::Found(here))
    }

    /// As `fs.protected_symlinks`: a link that a stranger planted in a shared directory is not followed.
    fn permit_link(&self, caller: &Credentials, directory: &Entry, link: &Entry, followed: usize) -> Result<()> {
        let (shared, maker) = (directory.owner(), link.owner().uid);
        if shared.mode & STICKY_AND_OPEN == STICKY_AND_OPEN && maker != caller.caller.uid && maker != shared.uid {
            return Err(Errno::ACCESS.into());
        }
        if followed > MOST_LINKS { Err(Errno::LOOP.into()) } else { Ok(()) }
    }

    /// The entry at `path`, if the caller has `wanted` access to it.
    pub fn find(&self, caller: &Credentials, path: RootedPath, wanted: u32) -> Result<Arc<Entry>> {
        match self.resolve(caller, path)? {
            Resolved::Found(entry) => permit(caller, &entry, wanted).map(|()| entry),
            Resolved::Absent(..) => Err(Errno::NOENT.into()),
        }
    }

    /// As `open` with `O_WRONLY | O_CREAT` and mode 0666.
    pub fn find_or_create(&self, caller: &Credentials, path: RootedPath) -> Result<Arc<Entry>> {
        let (parent, name) = match self.resolve(caller, path)? {
            Resolved::Found(entry) => return permit(caller, &entry, WRITE).map(|()| entry),
            Resolved::Absent(parent, name) => (parent, name),
        };
        path.refuse_as_directory()?;
        self.make_for(caller, &parent, &name, NewEntry::File)
    }

    /// As `mkdir -p`.
    fn find_or_make_directory(&self, caller: &Credentials, path: RootedPath) -> Result<Arc<Entry>> {
        match self.resolve_with(caller, path, MissingDirectories::Make)? {
            Resolved::Found(entry) => Ok(entry),
            Resolved::Absent(parent, name) => match self.make_for(caller, &parent, &name, NewEntry::Directory) {
                Err(error) if error.errno == Errno::STALE => self.find(caller, path, 0),
                made => made,
            },
        }
    }

    /// Makes the directory if it is missing.
    pub fn make_expendable(&self, caller: &Credentials, path: RootedPath, limit: Limit) -> Result<Arc<Entry>> {
        self.lifecycle.check_writable()?;
        let directory = self.find_or_make_directory(caller, path)?;
        self.expendables.declare(caller, &directory, limit, &|save| self.space.with_room(|| 0, save))
    }

    pub fn lift_expendable(&self, caller: &Credentials, path: RootedPath) -> Result<()> {
        self.lifecycle.check_writable()?;
        self.expendables.lift(caller, &self.find(caller, path, 0)?, &|save| self.space.with_room(|| 0, save))
    }

    /// Gives the owner that the new entry is to have.
    pub(super) fn permit_making(
        &self,
        caller: &Credentials,
        parent: &Entry,
        name: &OsStr,
        new_entry: NewEntry,
    ) -> Result<Owner> {
        if name == super::SPECIAL_DIRECTORY {
            return Err(Errno::PERM.into());
        }
        permit(caller, parent, WRITE | SEARCH)?;
        let Caller { uid, gid, .. } = caller.caller;
        let mode = if matches!(new_entry, NewEntry::Directory) { 0o777 } else { 0o666 };
        Ok(Owner { uid, gid, mode: mode & !caller.umask() })
    }

    fn make_for(
        &self,
        caller: &Credentials,
        parent: &Arc<Entry>,
        name: &OsStr,
        new_entry: NewEntry,
    ) -> Result<Arc<Entry>> {
        match self.make(parent, name, new_entry, self.permit_making(caller, parent, name, new_entry)?) {
            // Someone else made it meanwhile, and may remove it again.
            Err(error) if error.errno == Errno::EXIST => Err(Errno::STALE.into()),
            made => made.inspect(|_| self.nodes.drop_known_attributes(parent)),
        }
    }

    /// The path, free of links, of something that need not exist yet. The caller needs `wanted` access to it,
    /// or to its directory. For a hard link it may be another path, which the caller must not be shown.
    pub fn canonical(&self, caller: &Credentials, path: RootedPath, wanted: u32) -> Result<std::path::PathBuf> {
        let (entry, name) = match self.resolve(caller, path)? {
            Resolved::Found(entry) => (entry, None),
            Resolved::Absent(parent, name) => (parent, Some(name)),
        };
        permit(caller, &entry, wanted)?;
        let mut path = entry.path().ok_or(Errno::NOENT)?;
        path.extend(name);
        Ok(path)
    }
}
