//! Going to the background, while the parent waits to hear that the mount is ready.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};

use super::log;
use crate::base::error::{Context, Error, Result};

/// Set for the copy of this program that becomes the daemon.
const DETACHED: &str = "SPILLFS_DETACHED";
const READY: &[u8] = b"ready";

pub fn is_detached() -> bool {
    std::env::var_os(DETACHED).is_some()
}

/// Runs this command again as a daemon.
pub fn detach() -> Result<ExitCode> {
    let mut arguments = std::env::args_os();
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0(arguments.next().unwrap_or_default()).args(arguments).stdin(Stdio::null());
    Ok(start(command)?.map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS))
}

/// Waits until the daemon is ready. `None` if it has ended instead, and said why.
pub(super) fn start(mut command: Command) -> Result<Option<Child>> {
    let mut daemon = command.env(DETACHED, "1").stdout(Stdio::piped()).spawn().context(|| "cannot start the daemon")?;
    let mut report = Vec::new();
    if let Some(mut pipe) = daemon.stdout.take() {
        pipe.read_to_end(&mut report)?;
    }
    if report == READY {
        return Ok(Some(daemon));
    }
    match daemon.wait()? {
        status if status.code().is_some() => Ok(None),
        status => Err(Error::io(format!("the daemon ended before the mount was ready ({status})"))),
    }
}

/// Lets go of the terminal and of the waiting parent.
pub(super) fn leave_terminal() -> Result<()> {
    let nothing = File::options().write(true).open("/dev/null")?;
    _ = rustix::process::setsid();
    log::replace_stderr(&nothing)?;
    _ = std::io::stdout().write_all(READY).and_then(|()| std::io::stdout().flush());
    Ok(rustix::stdio::dup2_stdout(&nothing)?)
}
