//! Running a job's command as if it had been started directly.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::process::{self, Pid, Signal, WaitOptions};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::base::error::{Context, Errno, Error, Result};
use crate::base::process::{own_subcommand, status_of};
use crate::base::terminal::complain;
use crate::base::text::quoted;

/// Those that users and schedulers send to a job, often to all its processes at once.
pub const JOB_SIGNALS: [i32; 6] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];
/// A shell reports death by a signal as this plus its number.
const SIGNALLED: i32 = 128;

pub struct Supervisor {
    signals: SignalsInfo<WithRawSiginfo>,
    is_starting: Arc<AtomicBool>,
}

impl Supervisor {
    /// Until [`Self::run`], a signal ends this process, even if it is a container's first.
    pub fn new() -> Result<Self> {
        // What `nohup` ignores stays ignored, and the command inherits that.
        let ignored = status_of("self").map_or(0, |status| status.sigign);
        let forwarded = JOB_SIGNALS.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0);
        let is_starting = Arc::new(AtomicBool::new(true));
        for signal in forwarded.clone() {
            signal_hook::flag::register_conditional_shutdown(signal, SIGNALLED + signal, is_starting.clone())?;
        }
        Ok(Self { signals: SignalsInfo::new(forwarded.chain([SIGCHLD]))?, is_starting })
    }

    /// Gives the command's status, as a shell would.
    pub fn run(&mut self, command: &[OsString], variables: &[(&str, OsString)]) -> Result<ExitCode> {
        self.is_starting.store(false, SeqCst);
        let mut wrapper = own_subcommand("job-process");
        wrapper.arg(std::process::id().to_string()).arg("--").args(command).envs(variables.iter().cloned());
        let child = Pid::from_child(&wrapper.spawn().context(|| "cannot start the command")?);
        for signal in self.signals.forever() {
            // A terminal has sent these to the command as well.
            let is_from_keyboard = signal.si_code == libc::SI_KERNEL && [SIGINT, SIGQUIT].contains(&signal.si_signo);
            if signal.si_signo != SIGCHLD && !is_from_keyboard {
                _ = Signal::from_named_raw(signal.si_signo).map(|signal| process::kill_process(child, signal));
            }
            // A container's first process inherits every orphan.
            while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                let code = status.exit_status().or(status.terminating_signal().map(|signal| SIGNALLED + signal));
                if let Some(code) = code.filter(|_| pid == child) {
                    return Ok(ExitCode::from(code as u8));
                }
            }
        }
        Err(Error::io("cannot wait for the command"))
    }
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
