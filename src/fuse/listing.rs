//! Reading a directory.

use std::ffi::OsStr;

use fuser::{INodeNo, ReplyDirectory};
use rustix::fs::FileType;

use super::special_inodes::Special;
use super::{Adapter, convert};
use crate::base::error::Result;
use crate::base::process::Caller;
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
        let Some(special) = Special::of(inode) else {
            return self.volume.listings.list(caller, &self.volume.nodes.entry(inode.0)?, listing, offset, add);
        };
        let parent = self.specials.directory_of(special)?.id;
        let dots = [(inode.0, FileType::Directory, "."), (parent, FileType::Directory, "..")];
        let files = special.files().map(|(file, name)| (file.id(), FileType::RegularFile, name));
        let items = (1..).zip(dots.into_iter().chain(files));
        items.skip(offset as usize).all(|(next, (id, kind, name))| add(id, next, kind, name.as_ref()));
        Ok(())
    }
}
