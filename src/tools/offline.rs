//! Opening a set of stores with no mount, for `check` and `export`.

use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::FileType;

use crate::base::error::Result;
use crate::base::process::raise_limits;
use crate::base::quota::Users;
use crate::base::size::{MIB, format_size};
use crate::base::terminal::Progress;
use crate::cache::CacheSize;
use crate::client::mountpoint::resolved;
use crate::engine::EngineOptions;
use crate::store::{Entry, SetAccess, SetOptions};
use crate::volume::{FlushMode, Volume, VolumeOptions};

pub fn open(paths: &[PathBuf], access: SetAccess, purpose: &str) -> Result<Arc<Volume>> {
    raise_limits();
    let paths = paths.iter().map(|path| resolved(path)).collect::<Result<_>>()?;
    // Small enough to lock under the usual limit of 8 MiB.
    let engine = EngineOptions { block_size: MIB / 4, io_threads: 1, ..EngineOptions::default() };
    let options = VolumeOptions {
        cache_size: CacheSize::Fixed(6 * MIB),
        flush: FlushMode::Close,
        learns: false,
        read_only: true,
        users: Users::One,
        clock: std::time::Instant::elapsed,
    };
    Volume::open(&SetOptions::new(paths, access, purpose), engine, options)
}

/// Progress through a known amount of data.
pub struct FileProgress {
    verb: &'static str,
    total: (u64, u64),
    pub files: u64,
    pub bytes: u64,
    pub progress: Progress,
}

impl FileProgress {
    pub fn of(verb: &'static str, volume: &Volume, tops: &[Arc<Entry>]) -> Self {
        let mut total = (0, 0);
        let mut count = |entry: &Arc<Entry>| {
            if entry.kind == FileType::RegularFile {
                total = (total.0 + 1, volume.nodes.attributes(entry)?.size.saturating_add(total.1));
            }
            Ok(())
        };
        // What cannot be counted is reported when its turn comes.
        for top in tops {
            _ = count(top);
            top.walk(&mut count);
        }
        let mut tally = Self { verb, total, files: 0, bytes: 0, progress: Progress::new() };
        tally.advance(0, 0);
        tally
    }

    pub fn advance(&mut self, files: u64, bytes: u64) {
        (self.files, self.bytes) = (self.files + files, self.bytes + bytes);
        let Self { verb, total, files, bytes, .. } = *self;
        self.progress.show(|| {
            format!("{verb}: {files} of {} files, {} of {}", total.0, format_size(bytes), format_size(total.1))
        });
    }
}
