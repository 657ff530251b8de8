//! Puts lines together from writes that may end anywhere.

use crate::base::error::{Errno, Error, Result};

/// Room for the longest path with every byte escaped.
pub const LONGEST_LINE: usize = 20 << 10;

#[derive(Default)]
pub struct Lines {
    unfinished: Vec<u8>,
    /// The rest of a line that was refused for its length is passed over.
    skipping: bool,
}

impl Lines {
    pub fn feed(&mut self, bytes: &[u8], mut take: impl FnMut(Result<&[u8]>)) {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            let (text, is_finished) = part.strip_suffix(b"\n").map_or((part, false), |text| (text, true));
            if !self.skipping && self.unfinished.len() + text.len() > LONGEST_LINE {
                take(Err(Error::new(Errno::TOOBIG, format!("a line has at most {LONGEST_LINE} bytes"))));
                *self = Self { unfinished: Vec::new(), skipping: true };
            }
            if !self.skipping {
                self.unfinished.extend(text);
            }
            if is_finished && !std::mem::take(&mut self.skipping) {
                take(Ok(&self.unfinished));
                self.unfinished.clear();
            }
        }
    }
}
