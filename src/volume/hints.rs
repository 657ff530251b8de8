//! Cache commands: prefetch, evict, flush, pin and unpin.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use futures::{StreamExt, stream};
use rustix::fs::FileType;

use super::commits::Event;
use super::paths::{READ, SEARCH, WRITE, permit};
use super::{Handle, OpenMode, Volume};
use crate::base::credentials::Credentials;
use crate::base::error::{Context, Errno, Result};
use crate::base::ranges::{EVERYTHING, Span, length, overlap, round_up, widen};
use crate::base::task;
use crate::base::text::quoted;
use crate::cache::NewPins;
use crate::engine::PAGE;
use crate::store::Entry;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hint {
    Prefetch,
    Evict,
    Flush,
    Pin,
    Unpin,
}

impl Hint {
    pub fn loads(self) -> bool {
        matches!(self, Self::Prefetch | Self::Pin)
    }
}

/// A file and a range, with the path that the caller knows the file by, which for a hard link may not be the entry's.
type HintTarget = (Arc<Entry>, PathBuf, Span);

#[derive(Default)]
pub struct Covered {
    pub files: u64,
    pub bytes: u64,
    /// Files and directories that the caller may not read.
    pub skipped: u64,
}

impl Handle {
    /// Refuses at once a pin that can never fit.
    pub fn check_hint(&self, hint: Hint, span: &Span) -> Result<()> {
        let cache = &self.volume.cache;
        let is_too_large = length(&overlap(span, &(0..self.size()))) > cache.holding_limit();
        if hint == Hint::Pin && is_too_large { Err(cache.pin_refusal()) } else { Ok(()) }
    }

    /// Gives how many of the file's bytes it covered. A prefetch stops at half the cache.
    pub async fn hint(&self, hint: Hint, span: &Span) -> Result<u64> {
        let pins = new_pins(&self.volume, hint).await;
        let bytes = self.apply_hint(hint, span, pins.as_ref()).await?;
        if let Some(pins) = pins {
            pins.keep();
        }
        Ok(bytes)
    }

    async fn apply_hint(&self, hint: Hint, span: &Span, pins: Option<&NewPins<'_>>) -> Result<u64> {
        let (cache, file) = (&self.volume.cache, &self.file);
        if matches!(hint, Hint::Flush | Hint::Evict) {
            self.collect_mapped_writes(span).await?;
        }
        let within = || overlap(span, &(0..self.size()));
        match hint {
            Hint::Prefetch | Hint::Pin => {
                self.check_hint(hint, span)?;
                let _claim = file.ranges.shared(span.clone()).await;
                let span = overlap(&within(), &(0..span.start.saturating_add(cache.holding_limit())));
                file.stored.check_intact(&span)?;
                return cache.load(file, &span, pins, self.requester()).await.map(|()| length(&span));
            }
            Hint::Unpin => cache.unpin(file, span),
            Hint::Flush if *span == EVERYTHING => self.volume.commits.claim_and_handle(file, Event::Flush).await?,
            Hint::Flush => {
                let _no_writes = file.ranges.shared(span.clone()).await;
                cache.flush(file, span).await;
            }
            Hint::Evict => {
                let pages = widen(span, PAGE);
                let _claim = file.ranges.exclusive(pages.clone()).await;
                cache.flush(file, &pages).await;
                for unpinned in cache.pinned(file, &pages).gaps(&pages) {
                    cache.discard(file, &unpinned).await;
                }
                if within() == (0..self.size()) {
                    self.volume.nodes.evict_mapped_file(file.id);
                }
            }
        }
        if hint == Hint::Flush {
            file.stored.check_intact(span)?;
        }
        Ok(length(&within()))
    }
}

async fn new_pins(volume: &Volume, hint: Hint) -> Option<NewPins<'_>> {
    if hint == Hint::Pin { Some(volume.cache.begin_pinning(|| volume.sizer.share_out_now()).await) } else { None }
}

/// Loading needs the right to read; the other hints need the right to read or to write.
pub fn permit_hint(caller: &Credentials, entry: &Entry, hint: Hint) -> Result<()> {
    match permit(caller, entry, if entry.kind == FileType::Directory { READ | SEARCH } else { READ }) {
        Err(_) if !hint.loads() && entry.kind == FileType::RegularFile => permit(caller, entry, WRITE),
        other => other,
    }
}

/// Applies a hint to every file below a directory that the caller may use. `top` is the directory, and the caller's
/// path for it.
pub async fn hint_tree(
    volume: Arc<Volume>,
    caller: Credentials,
    top: (Arc<Entry>, PathBuf),
    hint: Hint,
) -> Result<Covered> {
    let walker = volume.clone();
    let (files, mut covered) = task::unblock(move || files_below(&walker, &caller, top, hint)).await?;
    let pins = new_pins(&volume, hint).await;
    let apply = async |(entry, path, span): HintTarget| {
        let applied =
            async { Handle::open(&volume, &entry, OpenMode::default())?.apply_hint(hint, &span, pins.as_ref()).await };
        match applied.await {
            Err(error) if error.errno == Errno::STALE => Ok(0),
            other => other.context(|| quoted(path)),
        }
    };
    let outcomes: Vec<Result<u64>> = stream::iter(files).map(apply).buffer_unordered(16).collect().await;
    for bytes in outcomes {
        covered.bytes += bytes?;
        covered.files += 1;
    }
    if let Some(pins) = pins {
        pins.keep();
    }
    Ok(covered)
}

fn files_below(
    volume: &Volume,
    caller: &Credentials,
    top: (Arc<Entry>, PathBuf),
    hint: Hint,
) -> Result<(Vec<HintTarget>, Covered)> {
    let (mut directories, mut files, mut covered) = (vec![top], Vec::new(), Covered::default());
    let (mut room, mut seen) = (volume.cache.holding_limit(), HashSet::new());
    while let Some((directory, directory_path)) = directories.pop() {
        let mut listed = directory.list().unwrap_or_default();
        listed.sort_by(|a, b| a.name.cmp(&b.name));
        // Only a file that is cached has anything to evict, flush or unpin.
        let is_cached = |id| volume.cache.find(id).is_some() || volume.nodes.mapped_files.contains(id);
        let is_of_use = |kind, id| {
            kind == FileType::Directory || (kind == FileType::RegularFile && (hint.loads() || is_cached(id)))
        };
        for item in listed.into_iter().filter(|item| is_of_use(item.kind, item.id) && seen.insert(item.id)) {
            let Ok(entry) = directory.lookup(&item.name) else { continue };
            let path = directory_path.join(&item.name);
            if permit_hint(caller, &entry, hint).is_err() {
                covered.skipped += 1;
            } else if entry.kind == FileType::Directory {
                directories.push((entry, path));
            } else if hint.loads() {
                let size = volume.nodes.attributes(&entry)?.size;
                if size > room {
                    files.push((entry, path, 0..room));
                    return if hint == Hint::Pin { Err(volume.cache.pin_refusal()) } else { Ok((files, covered)) };
                }
                room = room.saturating_sub(round_up(size, PAGE));
                files.push((entry, path, 0..size));
            } else {
                files.push((entry, path, EVERYTHING));
            }
        }
    }
    Ok((files, covered))
}
