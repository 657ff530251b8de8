//! Single keys from the terminal, for a command that redraws it.

use std::io::{IsTerminal, stdin, stdout};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{LocalModes, OptionalActions, SpecialCodeIndex, Termios, tcgetattr, tcgetpgrp, tcsetattr};

/// Puts the terminal's settings back when it is dropped.
pub struct Keyboard {
    settings_before: Termios,
}

impl Keyboard {
    /// None unless this process is in the foreground of a terminal, and writes to one.
    pub fn listen() -> Option<Self> {
        if !stdout().is_terminal() || tcgetpgrp(stdin()).ok()? != rustix::process::getpgrp() {
            return None;
        }
        let settings_before = tcgetattr(stdin()).ok()?;
        let mut settings = settings_before.clone();
        // Ctrl-C arrives as a key, since its signal would end the process with these settings in force.
        settings.local_modes.remove(LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG);
        settings.special_codes[SpecialCodeIndex::VMIN] = 1;
        tcsetattr(stdin(), OptionalActions::Now, &settings).ok()?;
        Some(Self { settings_before })
    }

    /// Waits that long for `q` or Ctrl-C, or for the terminal to go.
    pub fn quits_within(&self, wait: Duration) -> bool {
        let (input, start) = (stdin(), Instant::now());
        let interrupt = self.settings_before.special_codes[SpecialCodeIndex::VINTR];
        while let Some(left) = wait.checked_sub(start.elapsed()) {
            let mut key = [0];
            if poll(&mut [PollFd::new(&input, PollFlags::IN)], Timespec::try_from(left).ok().as_ref()) == Ok(1)
                && (rustix::io::read(&input, &mut key) != Ok(1) || [b'q', b'Q', interrupt].contains(&key[0]))
            {
                return true;
            }
        }
        false
    }
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        _ = tcsetattr(stdin(), OptionalActions::Now, &self.settings_before);
    }
}
