//! Running a job's command as if it had been started directly.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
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
        let outside_the_job = children();
        _ = process::set_child_subreaper(Some(process::getpid()));
        let mut wrapper = own_subcommand("job-process");
        wrapper.arg(std::process::id().to_string()).arg("--").args(command).envs(variables.iter().cloned());
        let child = Pid::from_child(&wrapper.spawn().context(|| "cannot start the command")?);
        let mut passed_on = Vec::new();
        let status = loop {
            let signal = self.pass_on_next_signal(&[child])?;
            passed_on.extend(signal.filter(|signal| !passed_on.contains(signal)));
            if let Some(status) = reap().into_iter().find_map(|(pid, status)| (pid == child).then_some(status)) {
                break status;
            }
        };
        // A shell dies of a signal without passing it on, and its children would run on without their volume.
        let fatal = passed_on.into_iter().find(|signal| status.terminating_signal() == Some(signal.as_raw()));
        fatal.map_or(Ok(()), |signal| self.end_orphans(signal, &outside_the_job))?;
        let code = status.exit_status().or(status.terminating_signal().map(|signal| SIGNALLED + signal));
        Ok(ExitCode::from(code.unwrap_or(1) as u8))
    }

    /// Waits for a signal, and gives it if it was one to pass on.
    fn pass_on_next_signal(&mut self, to: &[Pid]) -> Result<Option<Signal>> {
        let next = self.signals.forever().next().ok_or_else(|| Error::io("cannot wait for the command"))?;
        // A terminal has sent these to the command as well.
        let is_from_keyboard = next.si_code == libc::SI_KERNEL && [SIGINT, SIGQUIT].contains(&next.si_signo);
        let signal = Signal::from_named_raw(next.si_signo).filter(|_| next.si_signo != SIGCHLD && !is_from_keyboard);
        to.iter().for_each(|pid| _ = signal.map(|signal| process::kill_process(*pid, signal)));
        Ok(signal)
    }

    /// Gives each the signal once, and waits for all.
    fn end_orphans(&mut self, signal: Signal, outside_the_job: &[Pid]) -> Result<()> {
        let mut signalled = Vec::new();
        loop {
            reap();
            let orphans: Vec<Pid> = children().into_iter().filter(|pid| !outside_the_job.contains(pid)).collect();
            if orphans.is_empty() {
                return Ok(());
            }
            orphans
                .iter()
                .filter(|pid| !signalled.contains(*pid))
                .for_each(|pid| _ = process::kill_process(*pid, signal));
            self.pass_on_next_signal(&orphans)?;
            signalled = orphans;
        }
    }
}

fn reap() -> Vec<(Pid, WaitStatus)> {
    std::iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok().flatten()).collect()
}

/// With the orphans that this process has inherited.
fn children() -> Vec<Pid> {
    let listed = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    listed.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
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
