//! Each FUSE request, handed to the volume or the control file.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, IoctlFlags, KernelConfig, LockOwner,
    OpenFlags, PollEvents, PollFlags, PollNotifier, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty,
    ReplyEntry, ReplyIoctl, ReplyLseek, ReplyOpen, ReplyPoll, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId,
    TimeOrNow, WriteFlags,
};
use rustix::fs::{AtFlags, FallocateFlags, FileType, RenameFlags, XattrFlags};

use super::Adapter;
use super::convert::{self, TTL};
use super::opened::Opened;
use super::special::Special;
use crate::base::error::{Errno, Error, Result};
use crate::base::task;
use crate::engine::PAGE;
use crate::store::{Attributes, Entry, Template};
use crate::volume::{Changes, Destination, OpenMode, Source, WriteRequest};

/// Gives the value, or answers the request with the error and returns.
macro_rules! or_reply {
    ($reply:ident, $result:expr) => {
        match $result {
            Ok(value) => value,
            Err(error) => return $reply.error(Error::from(error).into()),
        }
    };
}

fn finish(reply: ReplyEmpty, result: Result<()>) {
    or_reply!(reply, result);
    reply.ok();
}

/// Answers from whichever thread completes the work.
fn finish_later(reply: ReplyEmpty, work: impl Future<Output = Result<()>> + Send + 'static) {
    task::start(async { finish(reply, work.await) });
}

fn send_xattr(reply: ReplyXattr, room: u32, bytes: Result<Vec<u8>>) {
    let bytes = or_reply!(reply, bytes);
    match room as usize {
        0 => reply.size(bytes.len() as u32),
        room if room < bytes.len() => reply.error(fuser::Errno::ERANGE),
        _ => reply.data(&bytes),
    }
}

impl Adapter {
    /// Nothing in `.spillfs` can be changed.
    fn entry(&self, inode: INodeNo) -> Result<Arc<Entry>> {
        if Special::of(inode).is_some() { Err(Errno::PERM.into()) } else { self.volume.entry(inode.0) }
    }

    fn parent_of(&self, parent: INodeNo, name: &OsStr) -> Result<Arc<Entry>> {
        if Special::named(parent, name).is_some() { Err(Errno::PERM.into()) } else { self.entry(parent) }
    }

    fn attributes(&self, inode: INodeNo) -> Result<Attributes> {
        Special::of(inode)
            .map_or_else(|| self.volume.attributes(&*self.entry(inode)?), |special| Ok(special.attributes()))
    }

    fn introduce(&self, reply: ReplyEntry, entry: Result<Arc<Entry>>) {
        let attributes = or_reply!(reply, entry.and_then(|entry| self.volume.introduce(&entry)));
        reply.entry_with_ttls(&convert::FIRST_ATTRIBUTES_TTL, &TTL, &convert::attributes(&attributes), Generation(0));
    }

    fn make(
        &self,
        parent: INodeNo,
        name: &OsStr,
        template: Template,
        owner: fuser::Owner,
        mode: u32,
    ) -> Result<Arc<Entry>> {
        self.volume.make(&self.parent_of(parent, name)?, name, template, convert::owner(owner, mode))
    }

    fn remove(&self, parent: INodeNo, name: &OsStr, flags: AtFlags, reply: ReplyEmpty) {
        let (volume, parent, name) =
            (self.volume.clone(), or_reply!(reply, self.parent_of(parent, name)), name.to_owned());
        finish_later(reply, async move { volume.remove(&parent, &name, flags).await });
    }

    fn open_mode(&self, request: &Request, flags: i32) -> (OpenMode, FopenFlags) {
        let access = flags & libc::O_ACCMODE;
        let client = self.opened.process_of(&convert::caller(request));
        let (reads, writes, appends) =
            (access != libc::O_WRONLY, access != libc::O_RDONLY, flags & libc::O_APPEND != 0);
        let mode = OpenMode { reads, writes, appends, by_kernel: true, client };
        let mut reply = FopenFlags::empty();
        // Any handle that reads may be mapped. With O_DIRECT, the kernel bypasses its cache for a cached one too.
        let wants_cache = self.control.page_cache.load(Relaxed) && flags & libc::O_DIRECT == 0;
        let may_cache = reads && (wants_cache || !self.maps_direct_handles);
        reply.set(FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES, !may_cache);
        reply.set(FopenFlags::FOPEN_NOFLUSH, !mode.writes);
        (mode, reply)
    }

    fn created(&self, request: &Request, flags: i32, reply: ReplyCreate, entry: Result<Arc<Entry>>) {
        let (entry, (mode, open_flags)) = (or_reply!(reply, entry), self.open_mode(request, flags));
        let attributes = convert::attributes(&or_reply!(reply, self.volume.introduce(&entry)));
        let opened =
            task::scope(|| self.volume.open_file(&entry, mode).inspect_err(|_| self.volume.forget(entry.id, 1)));
        let handle = self.opened.add(Opened::File(or_reply!(reply, opened)));
        reply.created(&TTL, &attributes, Generation(0), handle, open_flags);
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        self.negotiate(config);
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), fuser::Errno> {
        // One that is not parked yet is offered again when its handler returns. File I/O runs to its end.
        self.waiting.interrupt(request.0);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match Special::named(parent, name) {
            Some(special) => reply.entry(&TTL, &convert::attributes(&special.attributes()), Generation(0)),
            None if Special::of(parent).is_some() => reply.error(fuser::Errno::ENOENT),
            None => self.introduce(reply, self.entry(parent).and_then(|parent| parent.lookup(name))),
        }
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        task::scope(|| self.volume.forget(inode.0, lookups));
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let attributes = or_reply!(reply, self.attributes(inode));
        reply.attr(&TTL, &convert::attributes(&attributes));
    }

    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _changed: Option<SystemTime>,
        _: Option<FileHandle>,
        _created: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        drops_set_id: bool,
        reply: ReplyAttr,
    ) {
        if Special::of(inode) == Some(Special::Control) && mode.or(uid).or(gid).is_none() {
            return self.getattr(request, inode, None, reply);
        }
        let (accessed, modified) = (accessed.map(convert::time), modified.map(convert::time));
        let changes = Changes { mode, uid, gid, size, accessed, modified, drops_set_id };
        let (volume, entry) = (self.volume.clone(), or_reply!(reply, self.entry(inode)));
        task::start(async move {
            or_reply!(reply, volume.change(&entry, changes).await);
            let attributes = or_reply!(reply, volume.attributes(&entry));
            reply.attr(&TTL, &convert::attributes(&attributes));
        });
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
        let template = match FileType::from_raw_mode(mode) {
            FileType::RegularFile => Template::File,
            kind => Template::Special(kind, device.into()),
        };
        self.introduce(reply, self.make(parent, name, template, owner, mode));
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
        self.introduce(reply, self.make(parent, name, Template::Directory, owner, mode));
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
        self.introduce(reply, self.make(parent, name, Template::Symlink(target.as_os_str()), owner, 0o777));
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
        finish_later(reply, async move { volume.rename((&old.0, &old.1), (&new.0, &new.1), flags).await });
    }

    fn link(&self, _: &Request, inode: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let link = |entry: Arc<Entry>| self.volume.link(&self.parent_of(parent, name)?, name, &entry).map(|()| entry);
        self.introduce(reply, self.entry(inode).and_then(link));
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, drops_set_id: bool, reply: ReplyOpen) {
        let (mode, open_flags) = self.open_mode(request, flags.0);
        if let Some(special) = Special::of(inode) {
            let (opened, open_flags) = or_reply!(reply, self.open_special(special, &convert::caller(request), mode));
            return reply.opened(self.opened.add(opened), open_flags);
        }
        let (volume, table, entry) = (self.volume.clone(), self.opened.clone(), or_reply!(reply, self.entry(inode)));
        task::start(async move {
            if drops_set_id {
                or_reply!(reply, volume.drop_set_id(&entry, || false));
            }
            let opened = match flags.0 & libc::O_TRUNC {
                0 => volume.open_file(&entry, mode),
                _ => volume.open_emptied(&entry, mode).await,
            };
            let handle = table.add(Opened::File(or_reply!(reply, opened)));
            reply.opened(handle, open_flags);
        });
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
        let made = self.make(parent, name, Template::File, owner, mode).map_err(|error| match error.errno {
            // A control command made it since the kernel looked, so the kernel must look again.
            Errno::EXIST if flags & libc::O_EXCL == 0 => Errno::STALE.into(),
            _ => error,
        });
        self.created(request, flags, reply, made);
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
        let made = self.entry(parent).and_then(|parent| self.volume.make_unnamed(&parent, convert::owner(owner, mode)));
        self.created(request, flags, reply, made);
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
            Opened::File(file) => task::start(async move {
                let mut reply = Some(reply);
                let send =
                    |parts: &[std::io::IoSlice]| reply.take().into_iter().for_each(|reply| reply.data_vectored(parts));
                // Only a read that goes straight to a client names the owner of its locks.
                let destination = if lock_owner.is_some() { Destination::Client } else { Destination::PageCache };
                let wanted = offset..offset.saturating_add(size.into());
                if let (Err(error), Some(reply)) = (file.read(wanted, destination, send).await, reply) {
                    reply.error(error.into());
                }
            }),
            Opened::Report(report) => {
                let mut text = report.0.lock();
                if offset == 0 || text.is_empty() {
                    *text = self.report(inode);
                }
                let rest = text.get(offset as usize..).unwrap_or_default();
                reply.data(&rest[..rest.len().min(size as usize)]);
            }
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
        let (caller, len) = (convert::caller(request), data.len() as u32);
        // The kernel leaves O_SYNC to us when a file bypasses its cache.
        let (syncs, is_write_back) = (flags.0 & libc::O_DSYNC != 0, write_flags.contains(WriteFlags::FUSE_WRITE_CACHE));
        let queued = if is_write_back {
            let write = WriteRequest { offset, source: Source::Mapping, syncs: false };
            self.arrivals.while_queueing(|| self.opened.file(handle)?.queue_write(write, len.into()))
        } else {
            match or_reply!(reply, self.opened.get(handle)) {
                Opened::File(file) => {
                    if write_flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) {
                        or_reply!(reply, self.volume.drop_set_id(file.entry(), || false));
                    }
                    file.note_writer(self.opened.process_of(&caller));
                    let source =
                        if lock_owner.is_some() || !file.can_read() { Source::Client } else { Source::PageCache };
                    file.queue_write(WriteRequest { offset, source, syncs }, len.into())
                }
                // The commands start once the write has been answered.
                Opened::Control(session, _) => {
                    return task::scope(move || {
                        let taken = or_reply!(reply, session.write(&caller, offset, data));
                        reply.written(taken as u32);
                    });
                }
                _ => Err(Errno::BADF.into()),
            }
        };
        or_reply!(reply, queued).run(data, move |written| {
            or_reply!(reply, written);
            reply.written(len);
        });
    }

    fn flush(&self, request: &Request, _: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        match or_reply!(reply, self.opened.get(handle)) {
            Opened::File(file) => {
                let process = self.opened.process_of(&convert::caller(request));
                finish_later(reply, async move { file.flush(process).await });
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
        task::scope(|| {
            if let Some(Opened::File(file)) = self.opened.remove(handle) {
                file.release();
            }
            reply.ok();
        });
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, _data_only: bool, reply: ReplyEmpty) {
        match or_reply!(reply, self.opened.get(handle)) {
            Opened::File(file) => finish_later(reply, async move { file.sync().await }),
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
            Ok(entry) => finish_later(reply, async move { entry.sync_directory().await }),
            Err(_) => reply.ok(),
        }
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let usage = or_reply!(reply, self.volume.usage());
        let (total, free, available) =
            (usage.total / PAGE, usage.total.saturating_sub(usage.used) / PAGE, usage.available / PAGE);
        reply.statfs(total, free, available, usage.files, usage.free_files, PAGE as u32, 255, PAGE as u32);
    }

    fn setxattr(&self, _: &Request, inode: INodeNo, name: &OsStr, value: &[u8], flags: i32, _: u32, reply: ReplyEmpty) {
        let flags = XattrFlags::from_bits_retain(flags as u32);
        finish(reply, self.entry(inode).and_then(|entry| entry.set_xattr(name, value, flags)));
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
        finish(reply, self.entry(inode).and_then(|entry| entry.remove_xattr(name)));
    }

    fn ioctl(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        _: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        reply.error(fuser::Errno::ENOTTY);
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
        finish_later(reply, async move { file.allocate(offset, len, flags).await });
    }

    fn lseek(&self, _: &Request, _: INodeNo, handle: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        let found = self.opened.file(handle).and_then(|file| file.seek(offset as u64, whence == libc::SEEK_DATA));
        let found = or_reply!(reply, found);
        reply.offset(found as i64);
    }
}
