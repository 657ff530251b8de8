//! Reading a directory.

use std::ffi::OsStr;

use fuser::{INodeNo, ReplyDirectory};
use rustix::fs::FileType;

use super::special::Special;
use super::{Adapter, convert};
use crate::base::error::Result;
use crate::base::process::Caller;
use crate::store::ROOT_ID;
use crate::volume::Listing;

impl Adapter {
    pub(super) fn list(
        &self,
        caller: &Caller,
        inode: INodeNo,
        listing: &mut Listing,
        offset: u64,
        reply: &mut ReplyDirectory,
    ) -> Result<()> {
        let mut add = |id, next, kind, name: &OsStr| !reply.add(INodeNo(id), next, convert::kind(kind), name);
        if Special::of(inode).is_none() {
            return self.volume.list(caller, &*self.volume.entry(inode.0)?, listing, offset, add);
        }
        let dots = [(inode.0, FileType::Directory, "."), (ROOT_ID, FileType::Directory, "..")];
        let files = Special::files().map(|(id, name)| (id, FileType::RegularFile, name));
        let items = (1..).zip(dots.into_iter().chain(files));
        items.skip(offset as usize).all(|(next, (id, kind, name))| add(id, next, kind, name.as_ref()));
        Ok(())
    }
}
