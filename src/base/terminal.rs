//! Printing and progress. None of it may fail because a pipe closed or a drive filled.

use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr, stdout};
use std::time::{Duration, Instant};

pub fn say(line: impl Display) {
    _ = writeln!(stdout(), "{line}");
}

pub fn complain(line: impl Display) {
    _ = writeln!(stderr(), "spillfs: {line}");
}

/// A status on standard error: one line that is rewritten on a terminal, and a line now and then in a log.
pub struct Progress {
    is_terminal: bool,
    shown: Option<Instant>,
}

impl Progress {
    pub fn new() -> Self {
        Self { is_terminal: stderr().is_terminal(), shown: None }
    }

    pub fn show(&mut self, status: impl FnOnce() -> String) {
        let interval = Duration::from_millis(if self.is_terminal { 100 } else { 2000 });
        if self.shown.is_none_or(|shown| shown.elapsed() >= interval) {
            self.shown = Some(Instant::now());
            _ = if self.is_terminal {
                write!(stderr(), "\r{}\x1b[K", status())
            } else {
                writeln!(stderr(), "{}", status())
            };
        }
    }

    /// Erases the status line, so that other output can be printed.
    pub fn clear(&self) {
        if self.is_terminal && self.shown.is_some() {
            _ = write!(stderr(), "\r\x1b[K");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}
