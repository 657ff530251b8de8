//! Reaching a client's descriptors through /proc. The client is blocked in its write meanwhile,
//! so its thread id is still its own.

use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, Mode, OFlags, Statx, StatxFlags};

use crate::base::error::{Context, Errno, Error, Result};
use crate::base::process::Caller;
use crate::engine::{SharedMemory, descriptor_path};

struct Descriptor {
    /// Opened with `O_PATH`, which has no effect on a device or a pipe.
    handle: OwnedFd,
    status: Statx,
    flags: OFlags,
}

fn inspect(caller: &Caller, number: u32) -> Result<Descriptor> {
    if caller.thread == 0 {
        return Err(Error::new(Errno::SRCH, "the daemon cannot see this process, which is in another pid namespace"));
    }
    let explain = |error: Error| match error.errno {
        Errno::NOENT => Error::new(Errno::BADF, format!("descriptor {number} is not open")),
        _ => error.while_doing("the daemon cannot see this process's descriptors"),
    };
    let path = |area: &str| format!("/proc/{}/{area}/{number}", caller.thread);
    let handle =
        fs::open(path("fd"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map_err(|errno| explain(errno.into()))?;
    // Without this flag a FUSE file would be asked for its attributes, and it may be ours.
    let cached_only = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = fs::statx(&handle, "", cached_only, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?;
    let info = std::fs::read_to_string(path("fdinfo")).map_err(|error| explain(error.into()))?;
    let field = |name: &str, radix| {
        u64::from_str_radix(info.lines().find_map(|line| line.strip_prefix(name))?.trim(), radix).ok()
    };
    // Another thread may have replaced the descriptor, to pair one file with another's access mode.
    let (Some(inode), Some(mount), Some(flags)) = (field("ino:", 10), field("mnt_id:", 10), field("flags:", 8)) else {
        return Err(Error::new(Errno::NOSYS, "naming a descriptor needs Linux 5.14"));
    };
    if (inode, mount) != (status.stx_ino, status.stx_mnt_id) {
        return Err(Error::new(Errno::BADF, format!("descriptor {number} changed while it was inspected")));
    }
    Ok(Descriptor { handle, status, flags: OFlags::from_bits_retain(flags as u32) })
}

impl Descriptor {
    fn allows(&self, access: OFlags) -> bool {
        let mode = self.flags & OFlags::ACCMODE;
        !self.flags.contains(OFlags::PATH) && (mode == access || mode == OFlags::RDWR)
    }
}

pub fn map_memory(caller: &Caller, number: u32) -> Result<SharedMemory> {
    let descriptor = inspect(caller, number)?;
    // All memfds share one device. Opening anything else could block, or have effects.
    let memfds = fs::fstat(fs::memfd_create("probe", fs::MemfdFlags::CLOEXEC)?)?.st_dev;
    if fs::makedev(descriptor.status.stx_dev_major, descriptor.status.stx_dev_minor) != memfds {
        return Err(Error::invalid(format!("descriptor {number} is not a memfd of ordinary pages")));
    }
    if descriptor.status.stx_uid != caller.uid || !descriptor.allows(OFlags::RDWR) {
        return Err(Error::new(Errno::PERM, "the memfd must be the caller's own, and open for reading and writing"));
    }
    let file = fs::open(descriptor_path(&descriptor.handle), OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
    SharedMemory::map(file.context(|| "cannot open the memfd")?)
}

pub struct OpenFile {
    pub id: u64,
    pub reads: bool,
    pub writes: bool,
}

/// `device` is the mount's.
pub fn open_file(caller: &Caller, number: u32, device: Option<(u32, u32)>) -> Result<OpenFile> {
    let descriptor = inspect(caller, number)?;
    if Some((descriptor.status.stx_dev_major, descriptor.status.stx_dev_minor)) != device {
        return Err(Error::new(Errno::XDEV, format!("descriptor {number} is not a file on this mount")));
    }
    let (reads, writes) = (descriptor.allows(OFlags::RDONLY), descriptor.allows(OFlags::WRONLY));
    Ok(OpenFile { id: descriptor.status.stx_ino, reads, writes })
}
