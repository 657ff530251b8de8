//! The ceiling for cache hits: a fuser filesystem that only answers reads of `file` from RAM.
//!
//! usage: ram-filesystem MOUNTPOINT BYTES

use std::ffi::OsStr;
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    Config, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags, KernelConfig,
    LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEntry, ReplyOpen, Request,
};

const TTL: Duration = Duration::from_secs(3600);

struct Ram(Vec<u8>);

impl Ram {
    fn attributes(&self, ino: INodeNo) -> FileAttr {
        let kind = if ino.0 == 1 { FileType::Directory } else { FileType::RegularFile };
        let (size, [atime, mtime, ctime, crtime]) = (self.0.len() as u64, [UNIX_EPOCH; 4]);
        FileAttr {
            ino,
            size,
            blocks: 0,
            atime,
            mtime,
            ctime,
            crtime,
            kind,
            perm: 0o755,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }
}

impl Filesystem for Ram {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        _ = (config.add_capabilities(InitFlags::FUSE_ASYNC_DIO), config.set_max_background(128));
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&TTL, &self.attributes(INodeNo(2)), Generation(0));
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&TTL, &self.attributes(inode));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let rest = self.0.get(offset as usize..).unwrap_or_default();
        reply.data(&rest[..rest.len().min(size as usize)]);
    }
}

fn main() -> std::io::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let mut config = Config::default();
    (config.n_threads, config.clone_fd) = (Some(2), true);
    let ram = Ram(vec![7; arguments[2].parse().map_err(std::io::Error::other)?]);
    fuser::Session::new(ram, &arguments[1], &config)?.run()
}
