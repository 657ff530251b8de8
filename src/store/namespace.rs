//! Making, finding, moving and removing names.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLockWriteGuard;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};

use super::Owner;
use super::attributes::backing_mode;
use super::descriptors::Part;
use super::entry::{Entry, Life, Links, Name, Naming, Origin, ROOT_ID};
use super::member::open_directory;
use crate::base::error::{Errno, Result, if_exists};
use crate::base::task;

/// What to make.
#[derive(Clone, Copy)]
pub enum NewEntry<'a> {
    File,
    Directory,
    Symlink(&'a OsStr),
    Special(FileType, u64),
}

/// How the daemon removes a file of its own accord.
#[derive(Clone, Copy, PartialEq)]
pub enum Eviction {
    /// Nothing refers to the file's data, so it is deleted with the name.
    AtOnce,
    UntilPurged,
}

const NAMES_AT_ONCE: usize = 512;

pub struct Listed {
    pub id: u64,
    pub kind: FileType,
    pub name: OsString,
}

/// Only a single, ordinary name keeps a lookup inside its directory.
fn check_name(name: &OsStr) -> Result<()> {
    match name.as_bytes() {
        b"" | b"." | b".." => Err(Errno::INVAL.into()),
        bytes if bytes.contains(&b'/') => Err(Errno::INVAL.into()),
        _ => Ok(()),
    }
}

/// Usually the final mode, which saves a call. Set-id bits must wait until the owner is right.
fn first_mode(kind: FileType, owner: Owner) -> u32 {
    backing_mode(kind, owner.mode & 0o777)
}

impl Entry {
    fn directory(&self) -> Result<Arc<OwnedFd>> {
        task::assert_may_block();
        if self.kind == FileType::Directory { self.descriptor() } else { Err(Errno::NOTDIR.into()) }
    }

    fn lock_for_change(&self) -> RwLockWriteGuard<'_, ()> {
        let guard = self.listing.write();
        self.unsynced.store(true, Relaxed);
        guard
    }

    pub fn lookup(self: &Arc<Self>, name: &OsStr) -> Result<Arc<Self>> {
        let _names_stay = self.listing.read();
        self.child(&*self.directory()?, name)
    }

    /// The caller holds `listing`.
    fn child(self: &Arc<Self>, directory: &OwnedFd, name: &OsStr) -> Result<Arc<Self>> {
        check_name(name)?;
        let status = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
        self.adopt(self.entry_for(&status, Origin::Existing(directory.as_fd(), name), self.store.new_serial())?, name)
    }

    fn adopt(self: &Arc<Self>, child: Arc<Self>, name: &OsStr) -> Result<Arc<Self>> {
        let mut links = child.links.lock();
        if !links.names.iter().any(|known| known.is(self, name)) {
            links.names.push(Name { parent: self.clone(), name: name.into() });
            child.drop_retained_link(&mut links)?;
        }
        drop(links);
        child.enter_census().map(|()| child)
    }

    /// For the daemon's own use: it checks no permission and follows no link.
    pub fn at_path(self: &Arc<Self>, path: &std::path::Path) -> Result<Arc<Self>> {
        path.iter().try_fold(self.clone(), |parent, name| parent.lookup(name))
    }

    fn drop_retained_link(&self, links: &mut Links) -> Result<()> {
        if links.naming.has_retained_link() {
            fs::unlinkat(&self.store.set.unlinked, self.retained_name(), AtFlags::empty())?;
            links.naming = Naming::Known;
            self.store.unlinked.lock().remove(&self.id);
        }
        Ok(())
    }

    pub fn make(self: &Arc<Self>, name: &OsStr, new_entry: NewEntry, owner: Owner) -> Result<Arc<Self>> {
        check_name(name)?;
        let _changing = self.lock_for_change();
        let directory = self.directory()?;
        let mut opened = None;
        match new_entry {
            NewEntry::File => opened = Some(self.create_file(&directory, name, owner)?),
            NewEntry::Directory => fs::mkdirat(&directory, name, first_mode(FileType::Directory, owner).into())?,
            NewEntry::Symlink(target) => fs::symlinkat(target, &directory, name)?,
            NewEntry::Special(kind, device) => fs::mknodat(&directory, name, kind, Mode::from(0o700), device)?,
        }
        let finish = || {
            let made = match opened {
                Some(file) => self.entry_for_new_file(file, self.store.new_serial())?,
                None => {
                    let status = fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
                    self.entry_for(&status, Origin::JustMade, self.store.new_serial())?
                }
            };
            let made = self.adopt(made, name)?;
            made.set_first_owner(owner).map(|()| made.clone()).inspect_err(|_| made.retire_inode())
        };
        let removal = if matches!(new_entry, NewEntry::Directory) { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        finish().inspect_err(|_| _ = fs::unlinkat(&directory, name, removal))
    }

    fn create_file(&self, directory: &OwnedFd, name: &OsStr, owner: Owner) -> Result<OwnedFd> {
        let mode = first_mode(FileType::RegularFile, owner);
        self.store.open_data(0, directory.as_fd(), name, OFlags::CREATE | OFlags::EXCL, mode)
    }

    fn entry_for_new_file(&self, file: OwnedFd, serial: u64) -> Result<Arc<Self>> {
        let made = self.entry_for(&fs::fstat(&file)?, Origin::JustMade, serial)?;
        self.store.descriptors.get_or_open(made.id, Part::Head, || Ok(file)).map(|_| made)
    }

    /// Makes a file with no name, as `O_TMPFILE` does.
    pub fn make_unnamed(&self, owner: Owner) -> Result<Arc<Self>> {
        let serial = self.store.new_serial();
        let file = self.create_file(&self.store.set.unlinked, serial.to_string().as_ref(), owner)?;
        let made = self.entry_for_new_file(file, serial)?;
        made.note_unlinked(&mut made.links.lock());
        made.enter_census()?;
        made.set_first_owner(owner).map(|()| made)
    }

    /// Like [`Self::make_unnamed`], for a file that is opened once and then given to [`Self::publish`].
    pub fn make_draft(&self, owner: Owner) -> Result<Arc<Self>> {
        self.make_unnamed(owner).inspect(|draft| *draft.life.lock() = Life::Draft)
    }

    /// Gives a committed draft its name, unless that is taken.
    pub fn publish(self: &Arc<Self>, name: &OsStr, draft: &Self) -> Result<()> {
        check_name(name)?;
        let _changing = self.lock_for_change();
        let (directory, home, mut links) = (self.directory()?, &self.store.set.unlinked, draft.links.lock());
        match fs::renameat_with(home, draft.retained_name(), &directory, name, RenameFlags::NOREPLACE) {
            // Not every filesystem has the flag.
            Err(Errno::INVAL) => {
                fs::linkat(home, draft.retained_name(), &directory, name, AtFlags::empty())?;
                _ = fs::unlinkat(home, draft.retained_name(), AtFlags::empty());
            }
            other => other?,
        }
        *links = Links { names: vec![Name { parent: self.clone(), name: name.into() }], ..Links::default() };
        *draft.life.lock() = Life::Live;
        self.store.unlinked.lock().remove(&draft.id);
        Ok(())
    }

    fn note_unlinked(self: &Arc<Self>, links: &mut Links) {
        links.naming = Naming::Retained;
        self.store.unlinked.lock().insert(self.id, Arc::downgrade(self));
    }

    pub fn link(self: &Arc<Self>, name: &OsStr, target: &Self) -> Result<()> {
        check_name(name)?;
        let _changing = self.lock_for_change();
        let directory = self.directory()?;
        target.at(|from, old_name, _| Ok(fs::linkat(from, old_name, &directory, name, AtFlags::empty())?))?;
        self.child(&directory, name).map(drop)
    }

    pub fn read_link(&self) -> Result<OsString> {
        self.at(|directory, name, _| Ok(OsString::from_vec(fs::readlinkat(directory, name, Vec::new())?.into_bytes())))
    }

    /// Removes a name. A regular file keeps its data until it is purged or dropped.
    pub fn remove(self: &Arc<Self>, name: &OsStr, flags: AtFlags) -> Result<Arc<Self>> {
        let _changing = self.lock_for_change();
        let directory = self.directory()?;
        let victim = self.child(&directory, name)?;
        victim.lose_name((self, &directory, name), None, || Ok(fs::unlinkat(&directory, name, flags)?))?;
        Ok(victim)
    }

    /// Removes the only name of `victim`, as `decide` says while that name cannot change. EMLINK if it has others.
    pub fn evict(
        self: &Arc<Self>,
        name: &OsStr,
        victim: &Arc<Self>,
        decide: impl FnOnce() -> Result<Eviction>,
    ) -> Result<()> {
        // Measuring the file may `stat` it on every drive, which must not happen under the lock.
        _ = victim.held_bytes();
        let _changing = self.lock_for_change();
        let directory = self.directory()?;
        if !victim.links.lock().names.iter().any(|known| known.is(self, name)) {
            return Err(Errno::NOENT.into());
        }
        let removal = || Ok(fs::unlinkat(&directory, name, AtFlags::empty())?);
        victim.lose_name((self, &directory, name), Some(decide()?), removal)
    }

    /// Removes this directory if it is empty, and remembers its name.
    pub fn remove_if_empty(self: &Arc<Self>) -> Result<()> {
        let (parent, name) = self.name().ok_or(Errno::NOENT)?;
        let _changing = parent.lock_for_change();
        let directory = parent.directory()?;
        let mut links = self.links.lock();
        let known = links.names.iter().find(|known| known.is(&parent, &name)).ok_or(Errno::NOENT)?;
        // Set before the removal, so that a thread which finds the directory gone also finds its former name.
        links.former_name = Some(known.clone());
        drop(links);
        let removal = || Ok(fs::unlinkat(&directory, &name, AtFlags::REMOVEDIR)?);
        self.lose_name((&parent, &directory, &name), None, removal)
            .inspect_err(|_| self.links.lock().former_name = None)
    }

    /// The parent and the name that it had before [`Self::remove_if_empty`].
    pub fn former_name(&self) -> Option<(Arc<Self>, OsString)> {
        self.links.lock().former_name.clone().map(|Name { parent, name }| (parent, name))
    }

    /// Runs `removal`, which takes one of this entry's names away.
    fn lose_name(
        self: &Arc<Self>,
        (parent, directory, name): (&Arc<Self>, &OwnedFd, &OsStr),
        eviction: Option<Eviction>,
        removal: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // Holding the inode keeps its number from being reused until the table has let it go.
        let inode = fs::openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        let (held, record) = (self.held_bytes().unwrap_or(0), self.record.lock().clone());
        let mut links = self.links.lock();
        let is_last_link = self.kind == FileType::Directory || fs::fstat(&inode)?.st_nlink == 1;
        if eviction.is_some() && !is_last_link {
            return Err(Errno::MLINK.into());
        }
        let home = &self.store.set.unlinked;
        // Even with no room to retain it, a file must be deletable. Its users then get ESTALE.
        let retained = matches!(self.kind, FileType::RegularFile | FileType::Symlink)
            && links.names.len() == 1
            && eviction != Some(Eviction::AtOnce)
            && fs::linkat(directory, name, home, self.retained_name(), AtFlags::empty()).is_ok();
        if let Err(error) = removal() {
            if retained {
                _ = fs::unlinkat(home, self.retained_name(), AtFlags::empty());
            }
            return Err(error);
        }
        links.names.retain(|known| !known.is(parent, name));
        // If a power loss brings an evicted name back without its stripes, it is evicted again.
        links.last_directory =
            (is_last_link && self.kind == FileType::RegularFile && eviction.is_none()).then(|| parent.clone());
        if let Ok(mut status) = fs::fstat(&inode) {
            status.st_nlink = if is_last_link { 0 } else { status.st_nlink - u8::from(retained) as libc::nlink_t };
            links.last_seen = Some(Box::new(status));
        }
        if retained && is_last_link {
            self.note_unlinked(&mut links);
        } else if retained {
            links.naming = Naming::Unknown;
        } else if is_last_link {
            links.naming = if self.kind == FileType::RegularFile { Naming::Gone } else { Naming::Known };
            drop(links);
            self.retire_inode();
            self.store.set.records.forget(self.inode)?;
            self.delete_data(&record, held)?;
        }
        Ok(())
    }

    /// Gives the entry that was moved, and the one that had the new name.
    pub fn rename(
        self: &Arc<Self>,
        name: &OsStr,
        new_parent: &Arc<Self>,
        new_name: &OsStr,
        flags: RenameFlags,
    ) -> Result<(Arc<Self>, Option<Arc<Self>>)> {
        let (first, second) = if self.id < new_parent.id { (self, new_parent) } else { (new_parent, self) };
        let _changing = (first.lock_for_change(), (first.id != second.id).then(|| second.lock_for_change()));
        let (from, to) = (self.directory()?, new_parent.directory()?);
        let moved = self.child(&from, name)?;
        let target = if_exists(new_parent.child(&to, new_name))?;
        let rename = || Ok(fs::renameat_with(&from, name, &to, new_name, flags)?);
        let forward = |action: &dyn Fn() -> Result<()>| moved.change_name((self, name), (new_parent, new_name), action);
        match &target {
            None => forward(&rename)?,
            Some(target) if target.id == moved.id => rename()?,
            // The kernel holds both inodes, so no other rename takes these two locks the other way round.
            Some(other) if flags.contains(RenameFlags::EXCHANGE) => {
                other.change_name((new_parent, new_name), (self, name), &|| forward(&rename))?;
            }
            Some(victim) => victim.lose_name((new_parent, &to, new_name), None, || forward(&rename))?,
        }
        Ok((moved, target))
    }

    fn change_name(
        &self,
        old: (&Self, &OsStr),
        new: (&Arc<Self>, &OsStr),
        action: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let mut links = self.links.lock();
        action()?;
        links.names.retain(|known| !known.is(old.0, old.1));
        links.names.push(Name { parent: new.0.clone(), name: new.1.into() });
        Ok(())
    }

    /// The directory's names, without `.` and `..`.
    pub fn list(&self) -> Result<Vec<Listed>> {
        let (mut listed, mut offset) = (Vec::new(), Some(0));
        while let Some(start) = offset {
            let some;
            (some, offset) = self.list_some(start)?;
            listed.extend(some);
        }
        Ok(listed)
    }

    /// A batch of names from `offset` on, small enough not to hold up clients, and the offset of the next batch.
    pub fn list_some(&self, offset: u64) -> Result<(Vec<Listed>, Option<u64>)> {
        let (mut listed, mut rest) = (Vec::new(), None);
        self.list_from(offset, |id, next, kind, name| {
            listed.extend((name != "." && name != "..").then(|| Listed { id, kind, name: name.into() }));
            rest = (listed.len() == NAMES_AT_ONCE).then_some(next);
            rest.is_none()
        })?;
        Ok((listed, rest))
    }

    /// Hands `take` each id, offset of the next name, kind and name from `offset` on, until it gives false.
    pub fn list_from(&self, offset: u64, mut take: impl FnMut(u64, u64, FileType, &OsStr) -> bool) -> Result<()> {
        let _names_stay = self.listing.read();
        read_directory(&*self.directory()?, offset, |inode, next, kind, name| {
            let is_outside = self.id == ROOT_ID && name == "..";
            let id = if is_outside { ROOT_ID } else { self.store.entries.lock().id_of(inode) };
            take(id, next, kind, name)
        })
    }
}

pub(super) fn read_directory(
    directory: &OwnedFd,
    offset: u64,
    mut take: impl FnMut(u64, u64, FileType, &OsStr) -> bool,
) -> Result<()> {
    let reader = open_directory(directory, ".")?;
    fs::seek(&reader, fs::SeekFrom::Start(offset))?;
    for item in fs::Dir::new(reader)? {
        let item = item?;
        let name = OsStr::from_bytes(item.file_name().to_bytes());
        let kind = match item.file_type() {
            FileType::Unknown => {
                FileType::from_raw_mode(fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode)
            }
            kind => kind,
        };
        if !take(item.ino(), item.offset() as u64, kind, name) {
            break;
        }
    }
    Ok(())
}

pub(super) fn names_in(directory: &OwnedFd, is_wanted: impl Fn(&OsStr) -> bool) -> Result<Vec<OsString>> {
    let mut names = Vec::new();
    read_directory(directory, 0, |_, _, _, name| {
        names.extend((name != "." && name != ".." && is_wanted(name)).then(|| name.into()));
        true
    })?;
    Ok(names)
}
