//! `.spillfs` and the files in it.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::{FopenFlags, INodeNo};
use rustix::fs::FileType;

use super::Adapter;
use super::opened::Opened;
use super::stream::LineStream;
use crate::base::error::{Errno, Result};
use crate::base::process::Caller;
use crate::control::Session;
use crate::store::{Attributes, Owner, ROOT_ID};
use crate::volume::{OpenMode, SPECIAL_DIRECTORY};

#[derive(Clone, Copy, PartialEq)]
pub enum Special {
    Directory,
    Control,
    Stats,
    Metrics,
    Trace,
}

/// The trace names every user's files, so only the mounting user reads it.
const FILES: [(Special, &str, u32); 4] = [
    (Special::Control, "control", 0o666),
    (Special::Stats, "stats", 0o444),
    (Special::Metrics, "metrics", 0o444),
    (Special::Trace, "trace", 0o400),
];

impl Special {
    fn id(self) -> u64 {
        u64::MAX - 16 + self as u64
    }

    pub fn of(inode: INodeNo) -> Option<Self> {
        FILES.iter().map(|file| file.0).chain([Self::Directory]).find(|special| special.id() == inode.0)
    }

    pub fn named(parent: INodeNo, name: &OsStr) -> Option<Self> {
        match parent.0 {
            ROOT_ID => (name == SPECIAL_DIRECTORY).then_some(Self::Directory),
            id if id == Self::Directory.id() => FILES.iter().find(|file| file.1 == name).map(|file| file.0),
            _ => None,
        }
    }

    pub fn attributes(self) -> Attributes {
        let file = FILES.iter().find(|file| file.0 == self);
        let (kind, mode) = file.map_or((FileType::Directory, 0o555), |file| (FileType::RegularFile, file.2));
        let owner = Owner { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw(), mode };
        let now = SystemTime::now();
        let id = self.id();
        Attributes {
            id,
            kind,
            owner,
            links: 1,
            size: 0,
            held_bytes: 0,
            device: 0,
            accessed: now,
            modified: now,
            changed: now,
        }
    }

    pub fn files() -> impl Iterator<Item = (u64, &'static str)> {
        FILES.iter().map(|file| (file.0.id(), file.1))
    }
}

impl Adapter {
    pub(super) fn open_special(
        &self,
        special: Special,
        caller: &Caller,
        mode: OpenMode,
    ) -> Result<(Opened, FopenFlags)> {
        let streaming = FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_STREAM;
        match special {
            Special::Control => {
                let session = Session::open(&self.control, caller, mode.reads)?;
                let stream = session.replies.clone().map(|lines| LineStream::new(lines, &self.blocked_reads));
                Ok((Opened::Control(session, stream), streaming))
            }
            _ if mode.writes => Err(Errno::ACCESS.into()),
            Special::Trace => {
                Ok((Opened::Trace(LineStream::new(self.volume.trace.subscribe()?, &self.blocked_reads)), streaming))
            }
            _ => {
                let report = Arc::new((Default::default(), self.reports.take(caller.uid, 1)?));
                Ok((Opened::Report(report), FopenFlags::FOPEN_DIRECT_IO))
            }
        }
    }

    /// `text` is made afresh at each read from its start.
    pub(super) fn read_report<'a>(&self, inode: INodeNo, text: &'a mut Vec<u8>, offset: u64, size: u32) -> &'a [u8] {
        if offset == 0 || text.is_empty() {
            *text = match Special::of(inode) {
                Some(Special::Metrics) => self.control.metrics().into(),
                _ => format!("{:#}\n", self.control.stats()).into(),
            };
        }
        let rest = text.get(offset as usize..).unwrap_or_default();
        &rest[..rest.len().min(size as usize)]
    }
}
