//! A worker process as the daemon sees it. Every call here blocks.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::{net::UnixStream, process::CommandExt};
use std::process::{Child, Stdio};
use std::time::Duration;

use super::protocol::DAEMON_PID_VARIABLE;
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::process::own_subcommand;

const CUFILE_LOG_VARIABLE: &str = "CUFILE_LOGFILE_PATH";

/// Killed and reaped on drop.
pub struct Process {
    child: Child,
    timeout: Duration,
}

/// The daemon's end, and the worker's.
pub fn socket_pair(timeout: Duration) -> Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(timeout))?;
    ours.set_write_timeout(Some(timeout))?;
    Ok((ours, theirs.into()))
}

impl Process {
    /// The kernel kills the worker when the calling *thread* ends, so that thread must live as long as the worker.
    pub fn spawn(timeout: Duration) -> Result<(Self, UnixStream)> {
        let (socket, theirs) = socket_pair(timeout)?;
        let child = own_subcommand("gpu-worker")
            .env(DAEMON_PID_VARIABLE, std::process::id().to_string())
            .env(CUFILE_LOG_VARIABLE, std::env::var_os(CUFILE_LOG_VARIABLE).unwrap_or_else(|| "/dev/null".into()))
            // Not even root can leave a cufile.log here.
            .current_dir("/proc")
            // Ctrl-C is for the daemon, which may have transfers to finish.
            .process_group(0)
            .stdin(theirs)
            .stdout(Stdio::null())
            .spawn()
            .context(|| "cannot start a GPU worker")?;
        Ok((Self { child, timeout }, socket))
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Ends the process after a failed exchange: ETIMEDOUT if it hung, otherwise EIO.
    pub fn give_up(&mut self, error: &io::Error) -> Error {
        let status = self.kill();
        match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Error::new(
                Errno::TIMEDOUT,
                format!("the GPU worker did not answer within {} s and was killed", self.timeout.as_secs_f64()),
            ),
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
                Error::io(format!("the GPU worker died ({status})"))
            }
            _ => Error::io(format!("the GPU worker was killed after a failed exchange ({error})")),
        }
    }

    /// Waits without limit: until the process is gone, it may still write to a file or to staging memory.
    pub fn kill(&mut self) -> String {
        _ = self.child.kill();
        self.child.wait().map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
