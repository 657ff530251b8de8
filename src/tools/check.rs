//! Verifying and repairing an unmounted set of stores.

use std::path::PathBuf;

use rustix::fs::FileType;

use super::offline::{self, FileProgress};
use crate::base::error::Result;
use crate::base::size::format_size;
use crate::base::terminal::Progress;
use crate::store::{Recovery, Scan, SetAccess};
use crate::volume::{Clients, LostRanges, read_out};

pub struct CheckSummary {
    pub files: u64,
    pub bytes: u64,
    pub has_checksums: bool,
    pub recovery: Recovery,
}

pub fn check(stores: &[PathBuf], access: SetAccess, mut on_damage: impl FnMut(String)) -> Result<CheckSummary> {
    let volume = offline::open(stores, access, "being checked")?;
    let mut scanning = Progress::new();
    let recovery = volume
        .durability
        .recover(Scan::Always, |so_far| scanning.show(|| format!("scanning: {} files", so_far.files)))?;
    drop(scanning);

    let mut tally = FileProgress::of("reading", &volume, std::slice::from_ref(&volume.root));
    let unreachable = volume.root.walk(|entry| {
        if entry.kind != FileType::RegularFile {
            return Ok(());
        }
        let lost = read_out(&volume, entry, LostRanges::Skip, |_, bytes| {
            tally.advance(0, bytes.len() as u64);
            Ok(())
        })?;
        if let Some(first) = lost.iter().next() {
            tally.progress.clear();
            on_damage(format!(
                "{}: {} lost, first at byte {}",
                entry.describe(),
                format_size(lost.total()),
                first.start
            ));
        }
        tally.advance(1, 0);
        Ok(())
    });
    tally.progress.clear();
    unreachable.iter().for_each(|error| on_damage(error.to_string()));
    volume.shut_down(Clients::Gone)?;
    Ok(CheckSummary { files: tally.files, bytes: tally.bytes, has_checksums: volume.store.set.checksum, recovery })
}
