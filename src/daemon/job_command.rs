//! Running a job's command as if it had been started directly.

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};

use super::job_signals::{JobSignals, SIGNALLED};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::inherited::inheritable;
use crate::base::process::own_subcommand;
use crate::base::terminal::complain;
use crate::base::text::quoted;

/// Starts the supervisor, tells it of each signal, and gives the command's status.
/// The supervisor keeps `session` open too, so that the volume lasts even if this process is killed.
pub fn run_command(
    signals: JobSignals,
    session: impl AsFd,
    command: &[OsString],
    variables: &[(&str, OsString)],
) -> Result<ExitCode> {
    let (reader, mut writer) = std::io::pipe()?;
    let handed_over = [inheritable(reader)?, inheritable(session)?];
    let mut supervisor = own_subcommand("job-supervisor");
    // A signal that reaches both the supervisor and this process is assumed to have reached the command too. So the
    // supervisor's name leaves out "spillfs", or `pkill -f spillfs` would signal both and not the command.
    supervisor.arg0("supervisor").args(handed_over.each_ref().map(|file| file.as_raw_fd().to_string()));
    supervisor.arg("--").args(command).envs(variables.iter().cloned());
    signals.outlive();
    signals.listen(move |signal| _ = writer.write(&[signal as u8]))?;
    let supervisor = Pid::from_child(&supervisor.spawn().context(|| "cannot start the command")?);
    drop(handed_over);
    // As a container's first process, this one has other children to reap.
    let status = std::iter::from_fn(wait_for_child).find(|(pid, _)| *pid == supervisor);
    Ok(exit_code(status.ok_or_else(|| Error::io("cannot wait for the command"))?.1))
}

/// `None` once there is no child.
pub(super) fn wait_for_child() -> Option<(Pid, WaitStatus)> {
    rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty())).ok().flatten()
}

/// As a shell would give it.
pub(super) fn exit_code(status: WaitStatus) -> ExitCode {
    let code = status.exit_status().or(status.terminating_signal().map(|signal| SIGNALLED + signal));
    ExitCode::from(code.unwrap_or(1) as u8)
}

/// The child's side: becomes the command, which gets SIGTERM if its supervisor is killed.
pub fn become_command(supervisor: i32, program: &OsString, arguments: &[OsString]) -> ExitCode {
    _ = process::set_parent_process_death_signal(Some(Signal::TERM));
    if Pid::as_raw(process::getppid()) != supervisor {
        return ExitCode::FAILURE;
    }
    let error = Error::from(Command::new(program).args(arguments).exec());
    complain(format!("cannot run {}: {error}", quoted(program)));
    ExitCode::from(if error.errno == Errno::NOENT { 127 } else { 126 })
}
