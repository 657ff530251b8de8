//! Clients' extended attributes, kept on the backing file beside our own.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use rustix::fs::{self, XattrFlags};

use super::entry::Entry;
use super::records::RECORD_XATTR;
use crate::base::error::{Errno, Result};
use crate::engine::descriptor_path;

/// Linux's limit on a value, and on a list of names.
const LONGEST: usize = 64 << 10;
/// Put before a client's name that starts like ours.
const ESCAPE: &[u8] = b"user.spillfs.";

/// ACLs and security labels are refused: they would be stored but not obeyed.
fn is_supported(name: &[u8]) -> bool {
    name.starts_with(b"user.") || name.starts_with(b"trusted.")
}

fn stored_name(name: &OsStr) -> Result<OsString> {
    match name.as_bytes() {
        name if !is_supported(name) => Err(Errno::OPNOTSUPP.into()),
        name if name.starts_with(RECORD_XATTR.as_bytes()) => Ok(OsString::from_vec([ESCAPE, name].concat())),
        _ => Ok(name.into()),
    }
}

impl Entry {
    fn by_path<T>(&self, action: impl FnOnce(&Path) -> Result<T, Errno>) -> Result<T> {
        self.at(|directory, name, _| Ok(action(&descriptor_path(directory).join(name))?))
    }

    pub fn xattr(&self, name: &OsStr) -> Result<Vec<u8>> {
        let name = stored_name(name).map_err(|_| Errno::NODATA)?;
        let mut value = Vec::with_capacity(LONGEST);
        self.by_path(|path| fs::lgetxattr(path, name, rustix::buffer::spare_capacity(&mut value)))?;
        Ok(value)
    }

    pub fn set_xattr(&self, name: &OsStr, value: &[u8], flags: XattrFlags) -> Result<()> {
        let name = stored_name(name)?;
        let set = || self.by_path(|path| fs::lsetxattr(path, name, value, flags));
        if !self.has_record() {
            return set();
        }
        let record = self.record.lock();
        self.store.set.records.reserving_room(&*self.descriptor()?, &record, set)
    }

    pub fn remove_xattr(&self, name: &OsStr) -> Result<()> {
        let name = stored_name(name)?;
        self.by_path(|path| fs::lremovexattr(path, name))
    }

    pub fn xattr_names(&self) -> Result<Vec<OsString>> {
        let mut list = vec![0; LONGEST];
        let len = self.by_path(|path| fs::llistxattr(path, &mut list[..]))?;
        let names = list[..len].split(|&byte| byte == 0);
        let names = names.filter(|name| is_supported(name) && *name != RECORD_XATTR.as_bytes());
        Ok(names.map(|name| OsStr::from_bytes(name.strip_prefix(ESCAPE).unwrap_or(name)).into()).collect())
    }
}
