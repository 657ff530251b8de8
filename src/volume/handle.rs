//! An open file.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use parking_lot::Mutex;
use rustix::fs::FileType;

use super::Volume;
use crate::base::error::{Errno, Error, Result};
use crate::base::ranges::{EVERYTHING, Span};
use crate::base::text::stable_hash;
use crate::cache::{CachedFile, Claim};
use crate::policy::Streams;
use crate::store::Entry;

#[derive(Clone, Copy, Default)]
pub struct OpenMode {
    pub reads: bool,
    pub writes: bool,
    /// The kernel may keep pages of the file while this handle lasts.
    pub by_kernel: bool,
    /// The process whose accesses these are.
    pub client: u32,
}

pub struct Handle {
    pub(super) volume: Arc<Volume>,
    pub(super) file: Arc<CachedFile>,
    pub(super) mode: OpenMode,
    /// Where the file was when it was opened.
    pub(super) path: Arc<Path>,
    pub(super) path_hash: u64,
    pub(super) streams: Mutex<Streams>,
    /// The process that last wrote through it.
    pub(super) last_writer: AtomicU32,
}

impl Volume {
    pub fn open_file(self: &Arc<Self>, entry: &Arc<Entry>, mode: OpenMode) -> Result<Arc<Handle>> {
        match entry.kind {
            FileType::RegularFile => {}
            FileType::Directory => return Err(Errno::ISDIR.into()),
            _ => return Err(Error::invalid("it is not a regular file")),
        }
        if mode.writes {
            self.check_writable()?;
        }
        let file = self.cache.open(entry)?;
        if mode.reads {
            // Some clients check nothing but `open`.
            file.stored.check_intact(&EVERYTHING)?;
        }
        self.nodes.update(entry, |node| {
            if node.condemned || (node.lookups == 0 && node.handles == 0 && entry.is_unlinked()) {
                return Err(Errno::STALE);
            }
            node.handles += 1;
            node.writers += u32::from(mode.writes);
            node.kernel_handles += u32::from(mode.by_kernel);
            Ok(())
        })?;
        let path: Arc<Path> = entry.path().unwrap_or_else(|| format!("/unlinked/{}", entry.id).into()).into();
        let path_hash = stable_hash(&*path);
        Ok(Arc::new(Handle {
            volume: self.clone(),
            file,
            mode,
            path,
            path_hash,
            streams: Mutex::default(),
            last_writer: mode.client.into(),
        }))
    }

    /// Opens with `O_TRUNC`.
    pub async fn open_emptied(self: &Arc<Self>, entry: &Arc<Entry>, mode: OpenMode) -> Result<Arc<Handle>> {
        // Whatever it had lost is about to go.
        let handle = self.open_file(entry, OpenMode { reads: false, ..mode })?;
        self.truncate(&handle.file, 0, mode.writes).await?;
        Ok(handle)
    }
}

impl Handle {
    pub fn entry(&self) -> &Arc<Entry> {
        &self.file.stored.entry
    }

    pub fn size(&self) -> u64 {
        self.file.stored.size()
    }

    /// Takes a place among the control commands on this file.
    pub fn take_turn(&self, span: Span, changes_data: bool) -> Claim {
        let order = self.volume.nodes.update(self.entry(), |node| node.order.get_or_insert_default().clone());
        order.claim(span, changes_data)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.volume.nodes.update(self.entry(), |node| {
            node.handles -= 1;
            node.writers -= u32::from(self.mode.writes);
            node.kernel_handles -= u32::from(self.mode.by_kernel);
        });
        self.volume.reap_later(self.entry().clone());
        if self.mode.writes {
            self.volume.settle_later(&self.file);
        }
    }
}
