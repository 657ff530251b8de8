//! `.spillfs` and the files in it.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{FopenFlags, Generation, INodeNo, ReplyEntry};
use rustix::fs::FileType;

use super::Adapter;
use super::convert::{self, TTL};
use super::opened::Opened;
use super::reply::or_reply;
use super::special_inodes::{Kind, Special};
use super::stream::LineStream;
use crate::base::error::{Errno, Result};
use crate::base::process::Caller;
use crate::control::Session;
use crate::store::{Attributes, Owner};
use crate::volume::OpenMode;

/// What `spillfs run --deepspeed` has every Python process of its job import.
const PYTHON_HOOK: &str = include_str!("../../python/spillfs/_sitecustomize.py");

impl Special {
    /// The files of a `.spillfs`. Only the root's has the trace, since that names files in every directory.
    pub fn files(self) -> impl Iterator<Item = (Self, &'static str)> {
        let everywhere = [(Kind::Control, "control"), (Kind::Stats, "stats"), (Kind::Metrics, "metrics")];
        let in_root = [(Kind::Trace, "trace"), (Kind::PythonHook, "sitecustomize.py")];
        let files = everywhere.into_iter().chain(in_root.into_iter().filter(move |_| self.is_in_root()));
        files.map(move |(kind, name)| (Self { kind, ..self }, name))
    }

    pub fn attributes(self) -> Attributes {
        let (kind, mode) = match self.kind {
            // Anyone may bind a socket in it, which then only the daemon's user can connect to.
            Kind::Directory => (FileType::Directory, 0o777),
            Kind::Socket => (FileType::Socket, 0o600),
            Kind::Control => (FileType::RegularFile, 0o666),
            Kind::Stats | Kind::Metrics | Kind::PythonHook => (FileType::RegularFile, 0o444),
            // The trace names every user's files.
            Kind::Trace => (FileType::RegularFile, 0o400),
        };
        let owner = Owner { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw(), mode };
        let now = SystemTime::now();
        Attributes {
            id: self.id(),
            kind,
            owner,
            links: 1,
            size: if self.kind == Kind::PythonHook { PYTHON_HOOK.len() as u64 } else { 0 },
            held_bytes: 0,
            device: 0,
            accessed: now,
            modified: now,
            changed: now,
        }
    }

    pub fn answer_lookup(self, reply: ReplyEntry) {
        let ttl = if self.kind == Kind::Socket { Duration::ZERO } else { TTL };
        reply.entry(&ttl, &convert::attributes(&self.attributes()), Generation(0));
    }
}

impl Adapter {
    /// A socket is the same inode in every `.spillfs`, so the daemon finds it in the root's.
    pub(super) fn look_up_in_special(&self, parent: Special, name: &OsStr, reply: ReplyEntry) {
        let found = match parent.files().find(|(_, known)| *known == name) {
            Some((file, _)) => {
                self.specials.add_lookup(or_reply!(reply, self.specials.directory_of(parent)), file.kind)
            }
            None => {
                let slot = or_reply!(reply, self.control.sockets.number_of(name).ok_or(Errno::NOENT));
                Special { kind: Kind::Socket, slot }
            }
        };
        found.answer_lookup(reply);
    }

    pub(super) fn bind_socket(&self, name: &OsStr, user: u32, reply: ReplyEntry) {
        let slot = or_reply!(reply, self.control.sockets.bind(name, user));
        Special { kind: Kind::Socket, slot }.answer_lookup(reply);
    }

    pub(super) fn open_special(
        &self,
        special: Special,
        caller: &Caller,
        mode: OpenMode,
    ) -> Result<(Opened, FopenFlags)> {
        let streaming = FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_STREAM;
        match special.kind {
            Kind::Control => {
                let session = Session::open(&self.control, caller, self.specials.directory_of(special)?, mode.reads())?;
                let stream = session.replies.clone().map(|lines| LineStream::new(lines, &self.blocked_reads));
                Ok((Opened::Control(session, stream), streaming))
            }
            _ if mode.writes() => Err(Errno::ACCESS.into()),
            Kind::Trace => Ok((
                Opened::Trace(LineStream::new(self.volume.observer.trace.subscribe()?, &self.blocked_reads)),
                streaming,
            )),
            _ => {
                let report = Arc::new((Default::default(), self.reports.take(caller.uid, 1)?));
                Ok((Opened::Report(report), FopenFlags::FOPEN_DIRECT_IO))
            }
        }
    }

    /// `text` is made afresh at each read from its start.
    pub(super) fn read_report<'a>(&self, inode: INodeNo, text: &'a mut Vec<u8>, offset: u64, size: u32) -> &'a [u8] {
        if offset == 0 || text.is_empty() {
            *text = match Special::of(inode).map(|special| special.kind) {
                Some(Kind::Metrics) => self.control.metrics().into(),
                Some(Kind::PythonHook) => PYTHON_HOOK.into(),
                _ => format!("{:#}\n", self.control.stats()).into(),
            };
        }
        let rest = text.get(offset as usize..).unwrap_or_default();
        &rest[..rest.len().min(size as usize)]
    }
}
