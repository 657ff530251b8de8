//! fuser's trait, which must be one block. Each request is handed on from here.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, FileHandle, Filesystem, FopenFlags, INodeNo, IoctlFlags, KernelConfig, LockOwner, OpenFlags,
    PollEvents, PollFlags, PollNotifier, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry,
    ReplyIoctl, ReplyLseek, ReplyOpen, ReplyPoll, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow,
    WriteFlags,
};
use rustix::fs::{AtFlags, FallocateFlags, FileType, RenameFlags, XattrFlags};

use super::attributes::send_xattr;
use super::opened::Opened;
use super::reply::{finish, or_reply};
use super::special_inodes::Special;
use super::{Adapter, convert};
use crate::base::error::{Errno, Result};
use crate::base::task;
use crate::engine::PAGE;
use crate::store::NewEntry;
use crate::volume::Changes;

/// `_IOR(0xE7, 1, char[16])`, which gives what `handle=` in the control file takes.
const NAME_HANDLE: u32 = 0x8010_E701;

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        self.negotiate(config);
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), fuser::Errno> {
        // If the read is not blocked yet, the interrupt is offered again when its handler returns. File I/O cannot be
        // interrupted.
        self.blocked_reads.interrupt(request.0);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        task::scope(|| self.look_up(parent, name, reply));
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        self.changing(move |this| match Special::of(inode) {
            Some(special) => this.specials.forget(special, lookups),
            None => this.volume.nodes.forget(inode.0, lookups),
        });
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.send_attributes(inode, reply);
    }

    fn setattr(
        &self,
        _: &Request,
        inode: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _changed: Option<SystemTime>,
        handle: Option<FileHandle>,
        _created: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        drops_set_id: bool,
        reply: ReplyAttr,
    ) {
        let (accessed, modified) = (accessed.map(convert::time), modified.map(convert::time));
        self.change(inode, handle, Changes { mode, uid, gid, size, accessed, modified, drops_set_id }, reply);
    }

    fn readlink(&self, _: &Request, inode: INodeNo, reply: ReplyData) {
        let target = or_reply!(reply, self.entry(inode).and_then(|entry| entry.read_link()));
        reply.data(target.as_bytes());
    }

    fn mknod(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        device: u32,
        owner: fuser::Owner,
        reply: ReplyEntry,
    ) {
        let new_entry = match FileType::from_raw_mode(mode) {
            FileType::RegularFile => NewEntry::File,
            FileType::Socket if Special::of(parent).is_some() => return self.bind_socket(name, owner.uid, reply),
            kind => NewEntry::Special(kind, device.into()),
        };
        let name = name.to_owned();
        self.changing(move |this| this.add_lookup(reply, this.make(parent, &name, new_entry, owner, mode)));
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        owner: fuser::Owner,
        reply: ReplyEntry,
    ) {
        let name = name.to_owned();
        self.changing(move |this| this.add_lookup(reply, this.make(parent, &name, NewEntry::Directory, owner, mode)));
    }

    fn symlink(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: fuser::Owner,
        reply: ReplyEntry,
    ) {
        let (name, target) = (name.to_owned(), target.as_os_str().to_owned());
        self.changing(move |this| {
            this.add_lookup(reply, this.make(parent, &name, NewEntry::Symlink(&target), owner, 0o777))
        });
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(parent, name, AtFlags::empty(), reply);
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(parent, name, AtFlags::REMOVEDIR, reply);
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: fuser::RenameFlags,
        _: Option<fuser::Owner>,
        reply: ReplyEmpty,
    ) {
        let old = (or_reply!(reply, self.parent_of(parent, name)), name.to_owned());
        let new = (or_reply!(reply, self.parent_of(new_parent, new_name)), new_name.to_owned());
        let (volume, flags) = (self.volume.clone(), RenameFlags::from_bits_retain(flags.bits()));
        self.change_and_finish(
            reply,
            async move { volume.names.rename((&old.0, &old.1), (&new.0, &new.1), flags).await },
        );
    }

    fn link(&self, _: &Request, inode: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (entry, name) = (or_reply!(reply, self.entry(inode)), name.to_owned());
        let parent = or_reply!(reply, self.parent_of(parent, &name));
        self.changing(move |this| {
            this.add_lookup(reply, this.volume.names.link(&parent, &name, &entry).map(|()| entry))
        });
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, drops_set_id: bool, reply: ReplyOpen) {
        self.open_file(request, inode, flags, drops_set_id, reply);
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        flags: i32,
        _: bool,
        owner: fuser::Owner,
        reply: ReplyCreate,
    ) {
        let (caller, name) = (convert::caller(request), name.to_owned());
        self.changing(move |this| {
            or_reply!(reply, this.refuse_append_to_evicted(parent, &name, flags));
            let made = this.make(parent, &name, NewEntry::File, owner, mode).map_err(|error| match error.errno {
                // A control command made it since the kernel looked, so the kernel must look again.
                Errno::EXIST if flags & libc::O_EXCL == 0 => Errno::STALE.into(),
                _ => error,
            });
            this.created(&caller, flags, reply, made);
        });
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        mode: u32,
        _umask: u32,
        flags: i32,
        _: bool,
        owner: fuser::Owner,
        reply: ReplyCreate,
    ) {
        let (caller, parent) = (convert::caller(request), or_reply!(reply, self.entry(parent)));
        let owner = convert::owner(owner, mode);
        self.changing(move |this| this.created(&caller, flags, reply, this.volume.names.make_unnamed(&parent, owner)));
    }

    fn read(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        flags: OpenFlags,
        lock_owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        match or_reply!(reply, self.opened.get(handle)) {
            Opened::File(file) => self.read_file(file, offset..offset.saturating_add(size.into()), lock_owner, reply),
            Opened::Report(report) => reply.data(self.read_report(inode, &mut report.0.lock(), offset, size)),
            Opened::Control(_, Some(stream)) | Opened::Trace(stream) => {
                stream.read(request.request_id().0, size as usize, flags.0 & libc::O_NONBLOCK == 0, reply);
            }
            Opened::Control(_, None) | Opened::Directory(_) => reply.error(fuser::Errno::EBADF),
        }
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        write_flags: WriteFlags,
        flags: OpenFlags,
        lock_owner: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let caller = convert::caller(request);
        if write_flags.contains(WriteFlags::FUSE_WRITE_CACHE) {
            return self.write_back(handle, offset, data, reply);
        }
        match or_reply!(reply, self.opened.get(handle)) {
            Opened::File(file) => {
                if write_flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) {
                    or_reply!(reply, self.volume.attributes.drop_set_id(file.entry()));
                }
                file.note_writer(self.opened.process_of(&caller));
                self.write_file(&file, offset, data, flags, lock_owner, reply);
            }
            // The commands start once the write has been answered.
            Opened::Control(session, _) => {
                let commands = data.to_vec();
                self.changing(move |_| {
                    let taken = or_reply!(reply, session.write(&caller, offset, &commands));
                    reply.written(taken as u32);
                });
            }
            _ => reply.error(fuser::Errno::EBADF),
        }
    }

    fn flush(&self, request: &Request, _: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        match or_reply!(reply, self.opened.get(handle)) {
            Opened::File(file) => {
                let process = self.opened.process_of(&convert::caller(request));
                self.change_and_finish(reply, async move { file.flush(process).await });
            }
            Opened::Control(session, _) => task::scope(|| finish(reply, session.flush(&convert::caller(request)))),
            _ => reply.ok(),
        }
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.changing(move |this| {
            if let Some(Opened::File(file)) = this.opened.remove(handle) {
                this.control.file_handles.forget(handle.0);
                file.release();
            }
            reply.ok();
        });
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, _data_only: bool, reply: ReplyEmpty) {
        match or_reply!(reply, self.opened.get(handle)) {
            Opened::File(file) => self.change_and_finish(reply, async move { file.sync().await }),
            _ => reply.ok(),
        }
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(self.opened.add(Opened::Directory(Arc::default())), FopenFlags::empty());
    }

    fn readdir(&self, request: &Request, inode: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let Ok(Opened::Directory(listing)) = self.opened.get(handle) else { return reply.error(fuser::Errno::EBADF) };
        or_reply!(reply, self.list(&convert::caller(request), inode, &mut listing.lock(), offset, &mut reply));
        reply.ok();
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.opened.remove(handle);
        reply.ok();
    }

    fn fsyncdir(&self, _: &Request, inode: INodeNo, _: FileHandle, _data_only: bool, reply: ReplyEmpty) {
        match self.entry(inode) {
            Ok(entry) => self.change_and_finish(reply, async move { entry.sync_directory().await }),
            Err(_) => reply.ok(),
        }
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let usage = or_reply!(reply, self.volume.space.usage());
        let (total, free, available) =
            (usage.total / PAGE, usage.total.saturating_sub(usage.used) / PAGE, usage.available / PAGE);
        reply.statfs(total, free, available, usage.files, usage.free_files, PAGE as u32, 255, PAGE as u32);
    }

    fn setxattr(&self, _: &Request, inode: INodeNo, name: &OsStr, value: &[u8], flags: i32, _: u32, reply: ReplyEmpty) {
        let flags = XattrFlags::from_bits_retain(flags as u32);
        let (entry, name, value) = (or_reply!(reply, self.entry(inode)), name.to_owned(), value.to_vec());
        self.changing(move |this| finish(reply, this.volume.attributes.set_xattr(&entry, &name, &value, flags)));
    }

    fn getxattr(&self, _: &Request, inode: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        send_xattr(
            reply,
            room,
            self.entry(inode).map_err(|_| Errno::NODATA.into()).and_then(|entry| entry.xattr(name)),
        );
    }

    fn listxattr(&self, _: &Request, inode: INodeNo, room: u32, reply: ReplyXattr) {
        let names = self.entry(inode).map_or(Ok(Vec::new()), |entry| entry.xattr_names());
        send_xattr(
            reply,
            room,
            names.map(|names| names.iter().flat_map(|name| [name.as_bytes(), b"\0"].concat()).collect()),
        );
    }

    fn removexattr(&self, _: &Request, inode: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (entry, name) = (or_reply!(reply, self.entry(inode)), name.to_owned());
        self.changing(move |_| finish(reply, entry.remove_xattr(&name)));
    }

    fn ioctl(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: IoctlFlags,
        command: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        match self.opened.file(handle) {
            Ok(file) if command == NAME_HANDLE => {
                let name = or_reply!(reply, self.control.file_handles.name(handle.0, &file));
                reply.ioctl(0, &name);
            }
            _ => reply.error(fuser::Errno::ENOTTY),
        }
    }

    fn poll(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        notifier: PollNotifier,
        _: PollEvents,
        _: PollFlags,
        reply: ReplyPoll,
    ) {
        let is_readable = match or_reply!(reply, self.opened.get(handle)) {
            Opened::Control(_, Some(stream)) | Opened::Trace(stream) => stream.poll(notifier),
            _ => true,
        };
        let mut events = PollEvents::POLLOUT | PollEvents::POLLWRNORM;
        events.set(PollEvents::POLLIN | PollEvents::POLLRDNORM, is_readable);
        reply.poll(events);
    }

    fn fallocate(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let (file, flags) = (or_reply!(reply, self.opened.file(handle)), FallocateFlags::from_bits_retain(mode as u32));
        self.change_and_finish(reply, async move { file.allocate(offset, len, flags).await });
    }

    fn lseek(&self, _: &Request, _: INodeNo, handle: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        let found = self.opened.file(handle).and_then(|file| file.seek(offset as u64, whence));
        let found = or_reply!(reply, found);
        reply.offset(found as i64);
    }
}
