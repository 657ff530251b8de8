//! `spillfs.json`: what makes a directory a store, and which set it belongs to.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;

use rustix::fs::{self, Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result, if_exists};

pub const FORMAT_VERSION: u64 = 2;
pub const MANIFEST: &str = "spillfs.json";
pub const DRAFT_SUFFIX: &str = ".new";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u64,
    pub set: String,
    pub index: usize,
    /// Where the set's stores were made. Only their number is checked; the paths are for messages.
    pub stores: Vec<String>,
    pub stripe_size: u64,
    /// False until every store of the set has its manifest.
    pub complete: bool,
    // The remaining fields are read from the first store only.
    pub records: RecordHome,
    pub checksum: bool,
    pub capacity: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RecordHome {
    Xattr,
    Files,
}

impl Manifest {
    pub fn load(directory: impl AsFd) -> Result<Option<Self>> {
        let Some(text) = read_small_file(directory, MANIFEST)? else { return Ok(None) };
        let damaged = |why: &dyn std::fmt::Display| Error::invalid(format!("its {MANIFEST} is damaged: {why}"));
        let fields: serde_json::Value = serde_json::from_slice(&text).map_err(|why| damaged(&why))?;
        if let Some(format) = fields["format"].as_u64().filter(|format| !(1..=FORMAT_VERSION).contains(format)) {
            return Err(Error::invalid(format!(
                "it has format version {format}, and this spillfs reads up to version {FORMAT_VERSION}; upgrade spillfs"
            )));
        }
        let manifest: Self = serde_json::from_value(fields).map_err(|why| damaged(&why))?;
        let stripe_is_sound =
            manifest.stripe_size.is_power_of_two() && (12..=30).contains(&manifest.stripe_size.ilog2());
        if manifest.index >= manifest.stores.len() || !stripe_is_sound {
            return Err(damaged(&"its index or stripe size is out of range"));
        }
        Ok(Some(manifest))
    }

    fn text(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self).map_err(std::io::Error::from)? + "\n")
    }

    pub fn save(&self, directory: impl AsFd) -> Result<()> {
        replace_small_file(directory, MANIFEST, self.text()?.as_bytes())
    }

    /// Raises the version on the drive. One digit changes, so that is done in place, which works on a full drive too.
    pub fn upgrade(&mut self, directory: impl AsFd) -> Result<()> {
        let was_edited = read_small_file(&directory, MANIFEST)? != Some(self.text()?.into());
        self.format = FORMAT_VERSION;
        if was_edited {
            return self.save(directory);
        }
        let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut file = File::from(fs::openat(directory, MANIFEST, flags, Mode::empty())?);
        file.write_all(self.text()?.as_bytes())?;
        Ok(file.sync_all()?)
    }
}

pub fn read_small_file(directory: impl AsFd, name: &str) -> Result<Option<Vec<u8>>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let Some(file) = if_exists(fs::openat(directory, name, flags, Mode::empty()))? else { return Ok(None) };
    let mut bytes = Vec::new();
    File::from(file).take(1 << 20).read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

/// Replaces a file atomically and durably.
pub fn replace_small_file(directory: impl AsFd, name: &str, bytes: &[u8]) -> Result<()> {
    let draft = format!("{name}{DRAFT_SUFFIX}");
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut file = File::from(fs::openat(&directory, &draft, flags, Mode::from(0o644))?);
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::renameat(&directory, &draft, &directory, name)?;
    Ok(fs::fsync(directory)?)
}
