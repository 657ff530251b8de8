//! `DIR[:GPU]`

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

#[derive(Clone)]
pub struct Target {
    pub directory: PathBuf,
    pub gpu: Option<usize>,
}

impl Target {
    /// A directory whose own name ends like a GPU's number is taken whole.
    pub fn parse(text: OsString) -> Self {
        let split = || {
            let bytes = text.as_bytes();
            let colon = bytes.iter().rposition(|&byte| byte == b':')?;
            let gpu = str::from_utf8(&bytes[colon + 1..]).ok()?.parse().ok()?;
            Some(Self { directory: OsStr::from_bytes(&bytes[..colon]).into(), gpu: Some(gpu) })
        };
        split().filter(|_| !Path::new(&text).is_dir()).unwrap_or(Self { directory: text.into(), gpu: None })
    }
}
