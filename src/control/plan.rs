//! Plan files: one `read` or `write` a line, in the order of a step. Lines of the trace work too.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::sync::Arc;

use rustix::fs::FileType;
use serde::Deserialize;

use super::command::GivenPath;
use super::reply::Fields;
use super::words::{Words, shown, significant};
use super::{Session, command};
use crate::base::credentials::Credentials;
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::size::{MIB, format_size};
use crate::base::task;
use crate::base::text::{quoted, unescaped};
use crate::policy::PlannedAccess;
use crate::volume::{Destination, Handle, READ, WRITE};

const LARGEST_PLAN: u64 = 256 * MIB;
/// How many requests may overtake one that belongs to the same call.
const DISORDER: usize = 8;

#[derive(Debug, PartialEq)]
struct Line {
    is_write: bool,
    path: GivenPath,
    offset: u64,
    length: Option<u64>,
}

#[derive(Deserialize)]
struct TraceLine {
    op: String,
    #[serde(default)]
    path: String,
    #[serde(default)]
    offset: u64,
    size: Option<u64>,
}

pub fn check_size(handle: Arc<Handle>) -> Result<Arc<Handle>> {
    let refusal = || Error::new(Errno::FBIG, format!("a plan has at most {}", format_size(LARGEST_PLAN)));
    (handle.size() <= LARGEST_PLAN).then_some(handle).ok_or_else(refusal)
}

pub async fn load(session: Arc<Session>, caller: Credentials, handle: Arc<Handle>) -> Result<Fields> {
    let control = session.control.clone();
    let _permit = control.bulk_permits.acquire_arc().await;
    task::unblock(move || {
        let name = handle.entry().path().unwrap_or_default();
        let accesses = lines(&handle)?.filter_map(|(number, line)| {
            let resolve = |line: Line| resolve(&session, &caller, &line).context(|| quoted(&line.path.path));
            let resolved = line.and_then(|line| parse(&line)?.map(resolve).transpose());
            resolved
                .map(|access| access.filter(|access| !access.span.is_empty()))
                .context(|| format!("line {number}"))
                .transpose()
        });
        Ok(Fields::default()
            .with("accesses", control.volume.prefetcher.load_plan(caller.caller.uid, &name, joined(accesses))?))
    })
    .await
}

/// Reads a file of the volume with blocking calls.
struct FileReader<'a> {
    handle: &'a Handle,
    offset: u64,
}

impl Read for FileReader<'_> {
    fn read(&mut self, mut room: &mut [u8]) -> std::io::Result<usize> {
        let (wanted, mut taken) = (self.offset..LARGEST_PLAN.min(self.offset + room.len() as u64), Ok(0));
        let reading = self.handle.read(wanted, Destination::Client, |parts| taken = room.write_vectored(parts));
        task::block_on(reading).map_err(|error| std::io::Error::other(error.to_string()))?;
        taken.inspect(|&count| self.offset += count as u64)
    }
}

/// The plan's lines, with their numbers. The file is never in memory whole.
fn lines(handle: &Handle) -> Result<impl Iterator<Item = (u64, Result<Vec<u8>>)>> {
    let mut file = BufReader::with_capacity(MIB as usize, FileReader { handle, offset: 0 });
    let start = file.fill_buf()?;
    if start.contains(&0) {
        return Err(Error::invalid("it is not UTF-8 text; if it is UTF-16, save it again as UTF-8"));
    }
    let separator = if start.contains(&b'\n') { b'\n' } else { b'\r' };
    let next_line = move || {
        let mut line = Vec::new();
        match file.by_ref().take(MIB).read_until(separator, &mut line) {
            Ok(0) => None,
            Ok(count) if count as u64 == MIB => Some(Err(Error::invalid("it is longer than 1 MiB"))),
            read => Some(read.map(|_| line).map_err(Error::from)),
        }
    };
    Ok((1..).zip(std::iter::from_fn(next_line)))
}

/// Joins adjacent requests into one access, since a trace shows one call as several requests, which may cut a block in
/// two.
fn joined(mut requests: impl Iterator<Item = Result<PlannedAccess>>) -> impl Iterator<Item = Result<PlannedAccess>> {
    let mut recent = VecDeque::<PlannedAccess>::new();
    std::iter::from_fn(move || {
        while recent.len() <= DISORDER {
            let access = match requests.next() {
                None => break,
                Some(Ok(access)) => access,
                failure => return failure,
            };
            let same_run =
                |earlier: &&mut PlannedAccess| earlier.path == access.path && earlier.is_write == access.is_write;
            match recent.iter_mut().rev().take_while(same_run).find(|earlier| earlier.span.end == access.span.start) {
                Some(earlier) => earlier.span.end = access.span.end,
                None => recent.push_back(access),
            }
        }
        recent.pop_front().map(Ok)
    })
}

fn resolve(session: &Session, caller: &Credentials, line: &Line) -> Result<PlannedAccess> {
    let located = session.locate(caller, &line.path)?;
    let (volume, path) = (&session.control.volume, located.rooted());
    if volume.names.find(caller, path, 0).is_ok_and(|entry| entry.kind == FileType::Directory) {
        return Err(Errno::ISDIR.into());
    }
    let length = line.length.map_or_else(
        || {
            let entry = volume
                .names
                .find(caller, path, 0)
                .context(|| "length= is needed for a file that does not exist yet")?;
            Ok(volume.nodes.attributes(&entry)?.size.saturating_sub(line.offset))
        },
        Ok::<_, Error>,
    );
    let path = volume.names.canonical(caller, path, if line.is_write { WRITE } else { READ })?;
    let span = line.offset..line.offset.saturating_add(length?);
    Ok(PlannedAccess { path, span, is_write: line.is_write })
}

/// `None` for a line that is not an access.
fn parse(line: &[u8]) -> Result<Option<Line>> {
    let Some(line) = significant(line) else { return Ok(None) };
    if line.starts_with(b"{") {
        let traced: TraceLine = serde_json::from_slice(line).map_err(|why| Error::invalid(why.to_string()))?;
        let path = GivenPath { path: unescaped(&traced.path)?.into(), typo: None };
        let line = Line { is_write: traced.op == "write", path, offset: traced.offset, length: traced.size };
        // An unlinked file has no path to find it by.
        return Ok(((line.is_write || traced.op == "read") && line.path.path.is_relative()).then_some(line));
    }
    let (mut words, split) = Words::split(line);
    split?;
    if !matches!(words.verb.as_str(), "read" | "write") {
        return Err(Error::invalid(format!("{} is neither read nor write", shown(words.verb.as_bytes()))));
    }
    let (offset, length) = (words.size("offset")?.unwrap_or(0), words.size("length")?);
    let line = Line { is_write: words.verb == "write", path: command::path(&mut words)?, offset, length };
    words.finish().map(|()| Some(line))
}
