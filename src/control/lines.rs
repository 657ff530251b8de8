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
    /// Takes at most one line's worth of `bytes`, and gives the line if that finished it or made it too long.
    pub fn feed(&mut self, bytes: &mut &[u8]) -> Option<Result<Vec<u8>>> {
        let part = bytes.split_inclusive(|&byte| byte == b'\n').next()?;
        *bytes = &bytes[part.len()..];
        let (text, is_finished) = part.strip_suffix(b"\n").map_or((part, false), |text| (text, true));
        if self.skipping {
            self.skipping = !is_finished;
            return None;
        }
        if self.unfinished.len() + text.len() > LONGEST_LINE {
            *self = Self { unfinished: Vec::new(), skipping: !is_finished };
            return Some(Err(Error::new(Errno::TOOBIG, format!("a line has at most {LONGEST_LINE} bytes"))));
        }
        self.unfinished.reserve_exact(text.len());
        self.unfinished.extend(text);
        is_finished.then(|| Ok(std::mem::take(&mut self.unfinished)))
    }
}
