//! The ceiling that FUSE sets: a daemon with spillfs's copies, O_DIRECT and early replies, and none of its bookkeeping,
//! checksums or safety. It serves only the benchmarks' aligned requests.
//!
//! usage: bare-filesystem MOUNTPOINT DIRECTORY

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use fuser::*;
use parking_lot::{Mutex, RwLock};
use rustix::fs::{FallocateFlags, fallocate};

const TTL: Duration = Duration::from_secs(3600);
const FLAGS: FopenFlags = FopenFlags::FOPEN_DIRECT_IO.union(FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES);
const LONGEST: usize = 1 << 20;
/// ext4 serialises direct writes that extend a file, so a file that grows past this is extended ahead of them.
const EXTENSION: u64 = 4 << 20;

struct Opened {
    file: File,
    /// Shared by the writes that have been answered and are not done.
    writing: RwLock<()>,
    written_end: AtomicU64,
    allocated_end: Mutex<u64>,
}

#[derive(Default)]
struct Bare {
    paths: Mutex<HashMap<u64, PathBuf>>,
    opened: Mutex<HashMap<u64, Arc<Opened>>>,
    numbers: AtomicU64,
}

fn with_buffer<T>(len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local!(static MEMORY: RefCell<Vec<u8>> = RefCell::new(vec![1; LONGEST + 4096]));
    MEMORY.with_borrow_mut(|memory| {
        let start = memory.as_ptr().align_offset(4096);
        work(&mut memory[start..start + len])
    })
}

fn kind_of(metadata: &Metadata) -> FileType {
    if metadata.is_dir() { FileType::Directory } else { FileType::RegularFile }
}

fn attributes(ino: INodeNo, metadata: &Metadata) -> FileAttr {
    let ([atime, mtime, ctime, crtime], [uid, gid, rdev, flags]) = ([UNIX_EPOCH; 4], [0; 4]);
    let (size, blocks, kind, perm, nlink, blksize) = (metadata.len(), 0, kind_of(metadata), 0o755, 1, 4096);
    FileAttr { ino, size, blocks, atime, mtime, ctime, crtime, kind, perm, nlink, uid, gid, rdev, blksize, flags }
}

fn finish(reply: ReplyEmpty, result: io::Result<()>) {
    match result {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(error.into()),
    }
}

impl Bare {
    fn path(&self, inode: INodeNo) -> PathBuf {
        self.paths.lock()[&inode.0].clone()
    }

    fn remember(&self, path: PathBuf, metadata: &Metadata) -> FileAttr {
        self.paths.lock().insert(metadata.ino(), path);
        attributes(INodeNo(metadata.ino()), metadata)
    }

    fn open_path(&self, path: &PathBuf) -> (FileHandle, Metadata) {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).custom_flags(libc::O_DIRECT).open(path).unwrap();
        let (number, metadata) = (self.numbers.fetch_add(1, Relaxed), file.metadata().unwrap());
        let (written_end, allocated_end) = (metadata.len().into(), metadata.len().into());
        self.opened
            .lock()
            .insert(number, Arc::new(Opened { file, writing: RwLock::new(()), written_end, allocated_end }));
        (FileHandle(number), metadata)
    }

    fn handle(&self, handle: FileHandle) -> Arc<Opened> {
        self.opened.lock()[&handle.0].clone()
    }
}

impl Filesystem for Bare {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_ASYNC_DIO | InitFlags::FUSE_ATOMIC_O_TRUNC | InitFlags::FUSE_PARALLEL_DIROPS;
        _ = config.add_capabilities(wanted | InitFlags::FUSE_HANDLE_KILLPRIV_V2);
        _ = (config.set_max_background(128), config.set_max_write(LONGEST as u32));
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let path = self.path(parent).join(name);
        match path.metadata() {
            Ok(metadata) => reply.entry(&TTL, &self.remember(path, &metadata), Generation(0)),
            Err(error) => reply.error(error.into()),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.path(inode).metadata() {
            Ok(metadata) => reply.attr(&TTL, &attributes(inode, &metadata)),
            Err(error) => reply.error(error.into()),
        }
    }

    fn readdir(&self, _: &Request, inode: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        for (entry, next) in fs::read_dir(self.path(inode)).unwrap().flatten().zip(1..).skip(offset as usize) {
            let metadata = entry.metadata().unwrap();
            if reply.add(INodeNo(metadata.ino()), next, kind_of(&metadata), entry.file_name()) {
                break;
            }
        }
        reply.ok();
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        _: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let path = self.path(parent).join(name);
        let (handle, metadata) = self.open_path(&path);
        reply.created(&TTL, &self.remember(path, &metadata), Generation(0), handle, FLAGS);
    }

    fn open(&self, _: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let only_reads = flags.0 & libc::O_ACCMODE == libc::O_RDONLY;
        reply.opened(
            self.open_path(&self.path(inode)).0,
            if only_reads { FLAGS | FopenFlags::FOPEN_NOFLUSH } else { FLAGS },
        );
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        with_buffer(size as usize, |buffer| {
            let count = self.handle(handle).file.read_at(buffer, offset).unwrap();
            reply.data(&buffer[..count]);
        });
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (opened, end) = (self.handle(handle), offset + data.len() as u64);
        let _writing = opened.writing.read();
        opened.written_end.fetch_max(end, Relaxed);
        reply.written(data.len() as u32);
        let mut allocated_end = opened.allocated_end.lock();
        if end > EXTENSION.max(*allocated_end) {
            *allocated_end = 2 * end;
            fallocate(&opened.file, FallocateFlags::empty(), 0, *allocated_end).unwrap();
        }
        drop(allocated_end);
        with_buffer(data.len(), |buffer| {
            buffer.copy_from_slice(data);
            opened.file.write_all_at(buffer, offset).unwrap();
        });
    }

    fn flush(&self, _: &Request, _: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        let opened = self.handle(handle);
        let (_no_writes, end) = (opened.writing.write(), opened.written_end.load(Relaxed));
        finish(reply, if *opened.allocated_end.lock() > end { opened.file.set_len(end) } else { Ok(()) });
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        let opened = self.handle(handle);
        let _no_writes = opened.writing.write();
        finish(reply, opened.file.sync_all());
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
        let _closed_outside_the_lock = self.opened.lock().remove(&handle.0);
        reply.ok();
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        finish(reply, fs::remove_file(self.path(parent).join(name)));
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        _: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (from, to) = (self.path(parent).join(name), self.path(new_parent).join(new_name));
        let renamed = fs::rename(from, &to).and_then(|()| to.metadata());
        finish(reply, renamed.map(|metadata| _ = self.remember(to, &metadata)));
    }
}

fn main() -> io::Result<()> {
    let (arguments, bare, mut config) = (std::env::args().collect::<Vec<_>>(), Bare::default(), Config::default());
    bare.paths.lock().insert(INodeNo::ROOT.0, arguments[2].clone().into());
    (config.n_threads, config.mount_options) = (Some(5), vec![MountOption::DefaultPermissions, MountOption::NoAtime]);
    Session::new(bare, &arguments[1], &config)?.run()
}
