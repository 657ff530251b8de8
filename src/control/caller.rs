//! Looking at a client's descriptors and system call through /proc. The client is blocked in its write meanwhile,
//! so its thread id is still its own.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::fs::{self, AtFlags, FileType, MemfdFlags, Mode, OFlags, Statx, StatxFlags};

use crate::base::error::{Context, Errno, Error, Result};
use crate::base::mounts::{self, Mount};
use crate::base::process::Caller;
use crate::engine::{PAGE, descriptor_path};

struct Descriptor {
    /// Opened with `O_PATH`, which has no effect on a device or a pipe.
    handle: OwnedFd,
    status: Statx,
    flags: OFlags,
    /// Before Linux 5.14 nothing shows that `flags` are those of this very file.
    is_verified: bool,
}

fn inspect(caller: &Caller, number: u32) -> Result<Descriptor> {
    if caller.thread == 0 {
        let cause = "the daemon cannot see this process, which is in another pid namespace";
        return Err(Error::new(Errno::SRCH, format!("{cause}; use register-socket, and paths or handle=")));
    }
    let explain = |error: Error| match error.errno {
        Errno::NOENT => Error::new(Errno::BADF, format!("descriptor {number} is not open")),
        _ => error.while_doing("the daemon cannot see this process's descriptors"),
    };
    let path = |area: &str| format!("/proc/{}/{area}/{number}", caller.thread);
    let handle =
        fs::open(path("fd"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map_err(|errno| explain(errno.into()))?;
    // Without `STATX_DONT_SYNC`, a FUSE file's daemon would be asked for its attributes, and that may be this daemon.
    let cached_only = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = fs::statx(&handle, "", cached_only, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?;
    let info = std::fs::read_to_string(path("fdinfo")).map_err(|error| explain(error.into()))?;
    let field = |name: &str, radix| {
        u64::from_str_radix(info.lines().find_map(|line| line.strip_prefix(name))?.trim(), radix).ok()
    };
    let flags = field("flags:", 8).ok_or_else(|| Error::new(Errno::NOSYS, "the kernel shows no descriptor's flags"))?;
    // Another thread may have replaced the descriptor, to pair one file with another's access mode.
    let identity = field("ino:", 10).zip(field("mnt_id:", 10));
    if identity.is_some_and(|identity| identity != (status.stx_ino, status.stx_mnt_id)) {
        return Err(Error::new(Errno::BADF, format!("descriptor {number} changed while it was inspected")));
    }
    Ok(Descriptor { handle, status, flags: OFlags::from_bits_retain(flags as u32), is_verified: identity.is_some() })
}

impl Descriptor {
    fn allows(&self, access: OFlags) -> bool {
        let mode = self.flags & OFlags::ACCMODE;
        !self.flags.contains(OFlags::PATH) && (mode == access || mode == OFlags::RDWR)
    }
}

/// Whether the file is a memfd, or lies on tmpfs or hugetlbfs. Judged by its device number, because opening any other
/// file, or calling `statfs` on it, could block or have side effects.
fn is_shared_memory(caller: &Caller, status: &Statx) -> bool {
    let device = (status.stx_dev_major, status.stx_dev_minor);
    // The memfds of each page size share one device.
    let huge_page = MemfdFlags::from_bits_retain(status.stx_blksize.trailing_zeros() << libc::MFD_HUGE_SHIFT);
    let is_memfd = |kind| {
        let probe = fs::memfd_create("probe", MemfdFlags::CLOEXEC | kind).and_then(fs::fstat);
        probe.is_ok_and(|probe| probe.st_dev == fs::makedev(device.0, device.1))
    };
    let is_in_memory = |mount: &Mount| mount.device == device && matches!(mount.kind.as_str(), "tmpfs" | "hugetlbfs");
    FileType::from_raw_mode(status.stx_mode.into()) == FileType::RegularFile
        && (is_memfd(MemfdFlags::empty())
            || is_memfd(MemfdFlags::HUGETLB | huge_page)
            || mounts::seen_by(caller.thread).iter().any(is_in_memory))
}

pub fn open_memory(caller: &Caller, number: u32) -> Result<OwnedFd> {
    let descriptor = inspect(caller, number)?;
    if !is_shared_memory(caller, &descriptor.status) {
        return Err(Error::invalid(format!("descriptor {number} is not a memfd, or a file on tmpfs or hugetlbfs")));
    }
    // Its owner could reopen it for writing anyway, so the flags need not be verified.
    if descriptor.status.stx_uid != caller.uid || !descriptor.allows(OFlags::RDWR) {
        return Err(Error::new(Errno::PERM, "the memory must be the caller's own, and open for reading and writing"));
    }
    // Without `O_NONBLOCK`, a lease (`F_SETLEASE`) on the file would block the open.
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    fs::open(descriptor_path(&descriptor.handle), flags, Mode::empty()).context(|| "cannot open the memory")
}

#[derive(Clone, Copy)]
pub struct OpenFile {
    pub id: u64,
    pub reads: bool,
    pub writes: bool,
    /// If false, `reads` and `writes` may describe another file.
    pub is_verified: bool,
}

/// `device` is the mount's.
pub fn open_file(caller: &Caller, number: u32, device: Option<(u32, u32)>) -> Result<OpenFile> {
    let descriptor = inspect(caller, number)?;
    if Some((descriptor.status.stx_dev_major, descriptor.status.stx_dev_minor)) != device {
        return Err(Error::new(Errno::XDEV, format!("descriptor {number} is not a file on this mount")));
    }
    let (reads, writes) = (descriptor.allows(OFlags::RDONLY), descriptor.allows(OFlags::WRONLY));
    Ok(OpenFile { id: descriptor.status.stx_ino, reads, writes, is_verified: descriptor.is_verified })
}

/// Whether a piece of `len` bytes is certainly all that the caller's system call writes.
pub fn is_whole_write(caller: &Caller, len: u64) -> bool {
    // The kernel cuts a write after this many pages or iovecs, each of which holds at least a byte.
    const MOST_PAGES: u64 = 256;
    if len < MOST_PAGES {
        return true;
    }
    let read = || std::fs::read_to_string(format!("/proc/{}/syscall", caller.thread)).unwrap_or_default();
    // The caller may not have gone to sleep on its request yet.
    let retry = |text: &String| {
        text.starts_with("running").then(|| std::thread::sleep(Duration::from_micros(100))).map(|()| read())
    };
    let call = std::iter::successors(Some(read()), retry).take(2000).last().unwrap_or_default();
    let words: Vec<&str> = call.split(' ').collect();
    let count = words.get(3).and_then(|count| u64::from_str_radix(count.strip_prefix("0x")?, 16).ok());
    match (words[0].parse(), count) {
        (Ok(libc::SYS_write), Some(bytes)) => bytes == len,
        (Ok(libc::SYS_writev), Some(iovecs)) => iovecs.saturating_mul(2).saturating_add(len / PAGE) < MOST_PAGES,
        _ => false,
    }
}
