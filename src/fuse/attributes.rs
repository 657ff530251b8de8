//! Attributes, and extended ones.

use fuser::{FileHandle, INodeNo, ReplyAttr, ReplyXattr};

use super::Adapter;
use super::convert::{self, TTL};
use super::reply::or_reply;
use super::special_inodes::{Kind, Special};
use crate::base::error::Result;
use crate::base::task;
use crate::volume::Changes;

pub fn send_xattr(reply: ReplyXattr, room: u32, bytes: Result<Vec<u8>>) {
    let bytes = or_reply!(reply, bytes);
    match room as usize {
        0 => reply.size(bytes.len() as u32),
        room if room < bytes.len() => reply.error(fuser::Errno::ERANGE),
        _ => reply.data(&bytes),
    }
}

impl Adapter {
    pub(super) fn send_attributes(&self, inode: INodeNo, reply: ReplyAttr) {
        let attributes = match Special::of(inode) {
            Some(special) => special.attributes(),
            None => or_reply!(reply, self.entry(inode).and_then(|entry| self.volume.nodes.attributes(&entry))),
        };
        reply.attr(&TTL, &convert::attributes(&attributes));
    }

    pub(super) fn change(&self, inode: INodeNo, handle: Option<FileHandle>, mut changes: Changes, reply: ReplyAttr) {
        // A shell's `>` truncates the control file.
        if Special::of(inode).is_some_and(|special| special.kind == Kind::Control)
            && changes.mode.or(changes.uid).or(changes.gid).is_none()
        {
            return self.send_attributes(inode, reply);
        }
        let (volume, entry) = (self.volume.clone(), or_reply!(reply, self.entry(inode)));
        let emptier = handle.and_then(|handle| self.opened.file(handle).ok()).filter(|_| changes.size == Some(0));
        let change = async move {
            if let Some(file) = emptier {
                or_reply!(reply, file.empty().await);
                changes.size = None;
            }
            or_reply!(reply, volume.attributes.change(&entry, changes).await);
            let attributes = or_reply!(reply, volume.nodes.attributes(&entry));
            reply.attr(&TTL, &convert::attributes(&attributes));
        };
        self.changing(|_| task::spawn(change));
    }
}
