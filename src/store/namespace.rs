//! Making, finding, moving and removing names.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLockWriteGuard;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};

use super::Owner;
use super::descriptors::Part;
use super::entry::{Entry, Links, Name, ROOT_ID};
use super::member::open_directory;
use crate::base::error::{Errno, Result, if_exists};

/// What to make.
#[derive(Clone, Copy)]
pub enum NewEntry<'a> {
    File,
    Directory,
    Symlink(&'a OsStr),
    Special(FileType, u64),
}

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

impl Entry {
    fn directory(&self) -> Result<Arc<OwnedFd>> {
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
        let child = Self::find(&self.store, directory.as_fd(), name)?;
        let mut links = child.links.lock();
        if !links.names.iter().any(|known| known.is(self, name)) {
            links.names.push(Name { parent: self.clone(), name: name.into() });
            child.drop_retained_link(&mut links)?;
        }
        drop(links);
        Ok(child)
    }

    fn drop_retained_link(&self, links: &mut Links) -> Result<()> {
        if links.retained {
            fs::unlinkat(&self.store.set.unlinked, self.retained_name(), AtFlags::empty())?;
            (links.retained, links.unlinked) = (false, false);
            self.store.unlinked.lock().remove(&self.id);
        }
        Ok(())
    }

    pub fn make(self: &Arc<Self>, name: &OsStr, new_entry: NewEntry, owner: Owner) -> Result<Arc<Self>> {
        check_name(name)?;
        let _changing = self.lock_for_change();
        let directory = self.directory()?;
        let private = Mode::from(0o700);
        let mut opened = None;
        match new_entry {
            NewEntry::File => opened = Some(self.create_file(&directory, name)?),
            NewEntry::Directory => fs::mkdirat(&directory, name, private)?,
            NewEntry::Symlink(target) => fs::symlinkat(target, &directory, name)?,
            NewEntry::Special(kind, device) => fs::mknodat(&directory, name, kind, private, device)?,
        }
        let finish = || {
            let made = self.child(&directory, name)?;
            if let Some(file) = opened {
                self.store.descriptors.get_or_open(made.id, Part::Head, || Ok(file))?;
            }
            made.initialise(owner).map(|()| made.clone()).inspect_err(|_| made.retire_inode())
        };
        let removal = if matches!(new_entry, NewEntry::Directory) { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        finish().inspect_err(|_| _ = fs::unlinkat(&directory, name, removal))
    }

    fn create_file(&self, directory: &OwnedFd, name: &OsStr) -> Result<OwnedFd> {
        self.store.open_data(0, directory.as_fd(), name, OFlags::CREATE | OFlags::EXCL)
    }

    fn initialise(&self, owner: Owner) -> Result<()> {
        // A record kept by inode number may be a dead predecessor's.
        self.update_record(|record| *record = Default::default())?;
        self.set_first_owner(owner)
    }

    /// Makes a file with no name, as `O_TMPFILE` does.
    pub fn make_unnamed(&self, owner: Owner) -> Result<Arc<Self>> {
        let home = &self.store.set.unlinked;
        let draft = OsString::from(format!("new-{:016x}", fastrand::u64(..)));
        self.create_file(home, &draft)?;
        let made = Self::find(&self.store, home.as_fd(), &draft)?;
        fs::renameat(home, &draft, home, made.retained_name())?;
        made.links.lock().retained = true;
        made.note_unlinked(&mut made.links.lock());
        made.initialise(owner)?;
        Ok(made)
    }

    fn note_unlinked(self: &Arc<Self>, links: &mut Links) {
        links.unlinked = true;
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
        victim.lose_name(self, &directory, name, || Ok(fs::unlinkat(&directory, name, flags)?))?;
        Ok(victim)
    }

    /// Runs `removal`, which takes one of this entry's names away.
    fn lose_name(
        self: &Arc<Self>,
        parent: &Arc<Self>,
        directory: &OwnedFd,
        name: &OsStr,
        removal: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // Holding the inode keeps its number from being reused until the table has let it go.
        let inode = fs::openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        let (held, record) = (self.held_bytes().unwrap_or(0), self.record.lock().clone());
        let mut links = self.links.lock();
        let is_last_link = self.kind == FileType::Directory || fs::fstat(&inode)?.st_nlink == 1;
        let home = &self.store.set.unlinked;
        // Even with no room to retain it, a file must be deletable. Its users then get ESTALE.
        let retained = matches!(self.kind, FileType::RegularFile | FileType::Symlink)
            && links.names.len() == 1
            && fs::linkat(directory, name, home, self.retained_name(), AtFlags::empty()).is_ok();
        if let Err(error) = removal() {
            if retained {
                _ = fs::unlinkat(home, self.retained_name(), AtFlags::empty());
            }
            return Err(error);
        }
        links.names.retain(|known| !known.is(parent, name));
        links.last_directory = (is_last_link && self.kind == FileType::RegularFile).then(|| parent.clone());
        if let Ok(mut status) = fs::fstat(&inode) {
            status.st_nlink = if is_last_link { 0 } else { status.st_nlink - u8::from(retained) as libc::nlink_t };
            links.last_seen = Some(Box::new(status));
        }
        links.retained |= retained;
        if retained && is_last_link {
            self.note_unlinked(&mut links);
        } else if is_last_link {
            links.unlinked = self.kind == FileType::RegularFile;
            drop(links);
            self.retire_inode();
            self.store.set.records.forget(self.inode)?;
            self.delete_data(&record, held)?;
        }
        Ok(())
    }

    /// Gives the entry that was replaced, if any.
    pub fn rename(
        self: &Arc<Self>,
        name: &OsStr,
        new_parent: &Arc<Self>,
        new_name: &OsStr,
        flags: RenameFlags,
    ) -> Result<Option<Arc<Self>>> {
        let (first, second) = if self.id < new_parent.id { (self, new_parent) } else { (new_parent, self) };
        let _changing = (first.lock_for_change(), (first.id != second.id).then(|| second.lock_for_change()));
        let (from, to) = (self.directory()?, new_parent.directory()?);
        let moved = self.child(&from, name)?;
        let target = if_exists(new_parent.child(&to, new_name))?;
        let rename = || Ok(fs::renameat_with(&from, name, &to, new_name, flags)?);
        let forward = |action: &dyn Fn() -> Result<()>| moved.change_name((self, name), (new_parent, new_name), action);
        match target {
            None => forward(&rename)?,
            Some(target) if target.id == moved.id => rename()?,
            // The kernel holds both inodes, so no other rename takes these two locks the other way round.
            Some(other) if flags.contains(RenameFlags::EXCHANGE) => {
                other.change_name((new_parent, new_name), (self, name), &|| forward(&rename))?;
            }
            Some(victim) => {
                return victim.lose_name(new_parent, &to, new_name, || forward(&rename)).map(|()| Some(victim));
            }
        }
        Ok(None)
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

    /// The directory's names at one moment, without `.` and `..`.
    pub fn list(&self) -> Result<Vec<Listed>> {
        let _names_stay = self.listing.read();
        let mut listed = list_directory(&*self.directory()?)?;
        let table = self.store.entries.lock();
        listed.iter_mut().for_each(|item| item.id = table.id_of(item.id));
        Ok(listed)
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

fn read_directory(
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

pub(super) fn list_directory(directory: &OwnedFd) -> Result<Vec<Listed>> {
    let mut listed = Vec::new();
    read_directory(directory, 0, |id, _, kind, name| {
        if name != "." && name != ".." {
            listed.push(Listed { id, kind, name: name.into() });
        }
        true
    })?;
    Ok(listed)
}
