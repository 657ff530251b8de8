//! Opening, reading and writing files.

use std::ffi::OsStr;
use std::io::IoSlice;
use std::sync::Arc;

use fuser::{
    FileHandle, FopenFlags, Generation, INodeNo, LockOwner, OpenFlags, ReplyCreate, ReplyData, ReplyOpen, ReplyWrite,
    Request,
};

use super::Adapter;
use super::convert::{self, TTL};
use super::opened::Opened;
use super::reply::or_reply;
use super::special_inodes::Special;
use crate::base::error::{Errno, Result};
use crate::base::process::Caller;
use crate::base::ranges::Span;
use crate::base::task;
use crate::store::Entry;
use crate::volume::{AccessMode, Caching, Destination, Handle, OpenMode, Opener, QueuedWrite, Source, WriteRequest};

/// The kernel's `__FMODE_EXEC`, among the flags of an open for `execve`.
const FOR_EXECUTION: i32 = 0x20;

/// Any handle that reads may be mapped. The kernel drops a file's pages whenever a handle with `FOPEN_DIRECT_IO` is
/// mapped, so a handle that is to keep them cannot have that flag. With O_DIRECT, it bypasses its cache all the same.
fn open_flags(handle: &Handle, maps_direct_handles: bool) -> FopenFlags {
    let (mode, caching, mut flags) = (handle.mode(), handle.choose_caching(), FopenFlags::empty());
    let may_cache = caching != Caching::Bypass || (mode.reads() && !maps_direct_handles);
    flags.set(FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES, !may_cache);
    flags.set(FopenFlags::FOPEN_KEEP_CACHE, caching == Caching::Keep);
    flags.set(FopenFlags::FOPEN_NOFLUSH, !mode.writes());
    flags
}

/// Whether a client that creates a file with these flags expects it to hold nothing yet.
fn starts_afresh(flags: i32) -> bool {
    flags & (libc::O_EXCL | libc::O_TRUNC) != 0
}

impl Adapter {
    /// An append must not make an evicted file anew, since its later parts would then be read as the whole.
    pub(super) fn refuse_append_to_evicted(&self, parent: INodeNo, name: &OsStr, flags: i32) -> Result<()> {
        let continues = flags & libc::O_APPEND != 0 && !starts_afresh(flags);
        if continues && self.volume.expendables.may_be_evicted((&self.entry(parent)?, name)) {
            let notice = "an append got ENOENT, since the file that it continues may have been evicted; \
                          start a file in an expendable directory with O_TRUNC or O_EXCL";
            self.volume.notices.add(notice.into());
            return Err(Errno::NOENT.into());
        }
        Ok(())
    }

    fn open_mode(&self, caller: &Caller, flags: i32) -> OpenMode {
        let access = match (flags & libc::O_ACCMODE, flags & libc::O_APPEND != 0) {
            (libc::O_RDONLY, _) if flags & FOR_EXECUTION != 0 => AccessMode::Execute,
            (libc::O_RDONLY, _) => AccessMode::Read,
            (libc::O_WRONLY, false) => AccessMode::Write,
            (libc::O_WRONLY, true) => AccessMode::Append,
            (_, false) => AccessMode::ReadWrite,
            (_, true) => AccessMode::ReadAppend,
        };
        let opener = if flags & libc::O_DIRECT != 0 { Opener::KernelDirect } else { Opener::Kernel };
        OpenMode { access, opener, client: self.opened.process_of(caller) }
    }

    pub(super) fn created(&self, caller: &Caller, flags: i32, reply: ReplyCreate, entry: Result<Arc<Entry>>) {
        let (entry, mode) = (or_reply!(reply, entry), self.open_mode(caller, flags));
        let attributes = convert::attributes(&or_reply!(reply, self.volume.nodes.add_lookup(&entry)));
        let opened = task::scope(|| {
            Handle::open(&self.volume, &entry, mode).inspect_err(|_| self.volume.nodes.forget(entry.id, 1))
        });
        let opened = or_reply!(reply, opened);
        if starts_afresh(flags) {
            opened.become_author();
        }
        let open_flags = open_flags(&opened, self.maps_direct_handles);
        reply.created(&TTL, &attributes, Generation(0), self.opened.add(Opened::File(opened)), open_flags);
    }

    pub(super) fn open_file(
        &self,
        request: &Request,
        inode: INodeNo,
        flags: OpenFlags,
        drops_set_id: bool,
        reply: ReplyOpen,
    ) {
        let (mode, maps_direct_handles) =
            (self.open_mode(&convert::caller(request), flags.0), self.maps_direct_handles);
        if let Some(special) = Special::of(inode) {
            let (opened, open_flags) = or_reply!(reply, self.open_special(special, &convert::caller(request), mode));
            return reply.opened(self.opened.add(opened), open_flags);
        }
        let (volume, table, entry) = (self.volume.clone(), self.opened.clone(), or_reply!(reply, self.entry(inode)));
        let opening = async move {
            if drops_set_id {
                or_reply!(reply, volume.attributes.drop_set_id(&entry));
            }
            let opened = match flags.0 & libc::O_TRUNC {
                0 => Handle::open(&volume, &entry, mode),
                _ => Handle::open_emptied(&volume, &entry, mode).await,
            };
            let opened = or_reply!(reply, opened);
            let open_flags = open_flags(&opened, maps_direct_handles);
            reply.opened(table.add(Opened::File(opened)), open_flags);
        };
        if mode.writes() { self.changing(|_| task::spawn(opening)) } else { task::start(opening) }
    }

    /// Stores pages that were changed through a mapping.
    pub(super) fn write_back(&self, handle: FileHandle, offset: u64, data: &[u8], reply: ReplyWrite) {
        let request = WriteRequest { offset, source: Source::Mapping, syncs: false };
        let queued =
            self.write_backs.while_queueing(|| self.opened.file(handle)?.queue_write(request, data.len() as u64));
        self.run_write(queued, data, reply);
    }

    pub(super) fn write_file(
        &self,
        file: &Arc<Handle>,
        offset: u64,
        data: &[u8],
        flags: OpenFlags,
        lock_owner: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let source = if lock_owner.is_some() || !file.mode().reads() { Source::Client } else { Source::PageCache };
        // The kernel leaves O_SYNC to us when a file bypasses its cache.
        let request = WriteRequest { offset, source, syncs: flags.0 & libc::O_DSYNC != 0 };
        self.run_write(file.queue_write(request, data.len() as u64), data, reply);
    }

    fn run_write(&self, queued: Result<QueuedWrite>, data: &[u8], reply: ReplyWrite) {
        let (len, unanswered) = (data.len() as u32, self.write_backs.count_request());
        or_reply!(reply, queued).run(data, &self.threads, move |written| {
            let _until_the_answer = unanswered;
            or_reply!(reply, written);
            reply.written(len);
        });
    }

    /// The kernel sets `lock_owner` only on direct I/O, so it tells a read into a client's memory from one into the
    /// page cache.
    pub(super) fn read_file(&self, file: Arc<Handle>, wanted: Span, lock_owner: Option<LockOwner>, reply: ReplyData) {
        let destination = if lock_owner.is_some() { Destination::Client } else { Destination::PageCache };
        let unanswered = self.write_backs.count_request();
        let reading = async move {
            let (_until_the_answer, mut reply) = (unanswered, Some(reply));
            let send = |parts: &[IoSlice]| {
                if let Some(reply) = reply.take() {
                    reply.data_vectored(parts);
                }
            };
            if let (Err(error), Some(reply)) = (file.read(wanted, destination, send).await, reply) {
                file.discard_if_damaged(&error).await;
                reply.error(error.into());
            }
        };
        match self.threads.spare_turn() {
            Some(_turn) => task::scope_with_io(|| task::spawn(reading)),
            None => task::start(reading),
        }
    }
}
