//! Asks a backing file which of its ranges have space, written or only reserved.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{self, SeekFrom};

use crate::base::error::{Errno, Result};
use crate::base::ranges::{Ranges, Span, length, overlap};

const FS_IOC_FIEMAP: u32 = 0xc020_660b;
const EXTENTS_AT_ONCE: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct FiemapExtent {
    logical: u64,
    physical: u64,
    length: u64,
    flags_and_spare: [u64; 4],
}

/// `struct fiemap`, with room for its answer.
#[repr(C)]
struct Query {
    start: u64,
    length: u64,
    flags: u32,
    found: u32,
    room: u32,
    spare: u32,
    extents: [FiemapExtent; EXTENTS_AT_ONCE],
}

pub fn allocated_in(file: &OwnedFd, span: &Span) -> Result<Ranges> {
    by_fiemap(file, span).map_or_else(|| by_seeking(file, span), Ok)
}

fn by_fiemap(file: &OwnedFd, span: &Span) -> Option<Ranges> {
    let (mut allocated, mut rest) = (Ranges::default(), span.clone());
    while !rest.is_empty() {
        let (room, extents) = (EXTENTS_AT_ONCE as u32, [FiemapExtent::default(); EXTENTS_AT_ONCE]);
        let mut query = Query { start: rest.start, length: length(&rest), flags: 0, found: 0, room, spare: 0, extents };
        // SAFETY: the query has the kernel's layout, and room for as many extents as it says.
        if unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP as _, &raw mut query) } != 0 {
            return None;
        }
        for extent in query.extents.iter().take(query.found as usize) {
            let end = extent.logical.saturating_add(extent.length);
            allocated.insert(overlap(&(extent.logical..end), span));
            rest.start = end.max(rest.start + 1);
        }
        if query.found < room {
            break;
        }
    }
    Some(allocated)
}

/// `SEEK_DATA` misses space that is reserved but unwritten, which is then only reserved a second time.
fn by_seeking(file: &OwnedFd, span: &Span) -> Result<Ranges> {
    let (mut data, mut at) = (Ranges::default(), span.start);
    while at < span.end {
        let start = match fs::seek(file, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => break,
            other => other?,
        };
        at = fs::seek(file, SeekFrom::Hole(start))?.max(start + 1);
        data.insert(start..at.min(span.end));
    }
    Ok(data)
}
