//! Plan files: one `read` or `write` a line, in the order of a step. Lines of the trace work too.

use std::sync::Arc;

use rustix::fs::FileType;
use serde::Deserialize;

use super::command::GivenPath;
use super::reply::Fields;
use super::words::{Words, shown, significant};
use super::{Control, command};
use crate::base::credentials::Credentials;
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::size::{MIB, format_size};
use crate::base::task;
use crate::base::text::{quoted, unescaped};
use crate::policy::{MOST_PLANNED_BLOCKS, PlannedAccess};
use crate::volume::{Destination, Handle, READ, WRITE};

const LARGEST_PLAN: u64 = 16 * MIB;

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

pub async fn load(control: Arc<Control>, caller: Credentials, handle: Arc<Handle>) -> Result<Fields> {
    let _permit = control.bulk_permits.acquire_arc().await;
    let mut text = Vec::new();
    handle
        .read(0..LARGEST_PLAN, Destination::Client, |parts| parts.iter().for_each(|part| text.extend_from_slice(part)))
        .await?;
    task::unblock(move || {
        let accesses = resolve_all(&control, &caller, &text)?;
        control.volume.load_plan(caller.caller.uid, &handle.entry().path().unwrap_or_default(), &accesses)?;
        Ok(Fields::default().with("accesses", accesses.len()))
    })
    .await
}

fn resolve_all(control: &Control, caller: &Credentials, text: &[u8]) -> Result<Vec<PlannedAccess>> {
    if text.contains(&0) {
        return Err(Error::invalid("it is not UTF-8 text; if it is UTF-16, save it again as UTF-8"));
    }
    let separator = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    let mut accesses = Vec::new();
    for (number, line) in (1..).zip(text.split(|&byte| byte == separator)) {
        let resolve = |line: Line| resolve(control, caller, &line).context(|| quoted(&line.path.path));
        let resolved = parse(line).and_then(|line| line.map(resolve).transpose());
        if let Some(access) = resolved.context(|| format!("line {number}"))?.filter(|access| !access.span.is_empty()) {
            add(&mut accesses, access);
        }
        if accesses.len() as u64 > MOST_PLANNED_BLOCKS {
            break;
        }
    }
    if accesses.is_empty() { Err(Error::invalid("it has no accesses")) } else { Ok(accesses) }
}

/// A trace shows one call as several requests, which may cut a block in two.
fn add(accesses: &mut Vec<PlannedAccess>, access: PlannedAccess) {
    let same_run = |earlier: &&mut PlannedAccess| earlier.path == access.path && earlier.is_write == access.is_write;
    let mut run = accesses.iter_mut().rev().take(8).take_while(same_run);
    match run.find(|earlier| earlier.span.end == access.span.start) {
        Some(earlier) => earlier.span.end = access.span.end,
        None => accesses.push(access),
    }
}

fn resolve(control: &Control, caller: &Credentials, line: &Line) -> Result<PlannedAccess> {
    let (volume, path) = (&control.volume, control.relative_path(caller, &line.path)?);
    if volume.find(caller, path, 0).is_ok_and(|entry| entry.kind == FileType::Directory) {
        return Err(Errno::ISDIR.into());
    }
    let length = line.length.map_or_else(
        || {
            let entry =
                volume.find(caller, path, 0).context(|| "length= is needed for a file that does not exist yet")?;
            Ok(volume.attributes(&entry)?.size.saturating_sub(line.offset))
        },
        Ok::<_, Error>,
    );
    let path = volume.canonical(caller, path, if line.is_write { WRITE } else { READ })?;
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
