//! The process between `spillfs run` and its command. It passes signals on, and lasts until all that the command has
//! started has ended, so that none of them outlives the volume.
//!
//! A process cannot tell whether a signal was sent to it alone or to its whole group. But `run` reports the signals
//! that it gets to this process. A signal that both have seen went to the group, so the command has it already.

use std::ffi::OsString;
use std::io::{PipeReader, Read};
use std::os::fd::RawFd;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitStatus};

use super::job_command::{exit_code, wait_for_child};
use super::job_signals::{JobSignals, is_ignored_by};
use crate::base::error::{Context, Error, Result};
use crate::base::inherited::take_inherited;
use crate::base::process::{own_subcommand, start_thread};
use crate::base::terminal::complain;

/// The most time between `run` and the supervisor seeing one signal to the whole group.
const PAIRING_TIME: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A command that ends this soon after it was told to may have left workers that are still saving their state.
const TIME_TO_OBEY: Duration = Duration::from_secs(60);
/// After the command's end: how long its orphans have to end by themselves, and then after SIGTERM.
const TIME_BEFORE_TERM: Duration = Duration::from_secs(2);
const TIME_BEFORE_KILL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
enum Witness {
    Run,
    Supervisor,
}

enum Event {
    Signal(Witness, i32),
    RunWasKilled,
    Ended(Pid, WaitStatus),
    AllEnded,
}

struct Received {
    signal: Signal,
    time: Instant,
    reached_group: bool,
    /// The processes that it has been passed on to.
    told: Vec<Pid>,
}

impl Received {
    fn new(signal: Signal, time: Instant, reached_group: bool) -> Self {
        Self { signal, time, reached_group, told: Vec::new() }
    }

    /// Sends the signal to `pid`, unless that process has had it already.
    fn pass_on(&mut self, pid: Pid) {
        let has_it = self.reached_group && process::getpgid(Some(pid)) == Ok(process::getpgrp());
        if !has_it && !self.told.contains(&pid) {
            self.told.push(pid);
            _ = process::kill_process(pid, self.signal);
        }
    }
}

struct Supervisor {
    events: mpsc::Receiver<Event>,
    command: Pid,
    ending: Option<(WaitStatus, Instant)>,
    /// Signals that only `run` or only the supervisor has seen so far.
    unpaired: Vec<(Witness, Signal, Instant)>,
    /// The latest signal of each number.
    received: Vec<Received>,
}

/// Gives the command's status. `signal_pipe` has a byte for each signal to `run`, and ends if that is killed.
pub fn supervise(signal_pipe: RawFd, session: RawFd, command: &[OsString]) -> Result<ExitCode> {
    let (pipe, _keeps_the_volume) = (PipeReader::from(take_inherited(signal_pipe)?), take_inherited(session)?);
    let mut signals = JobSignals::catch()?;
    _ = process::set_child_subreaper(Some(process::getpid()));
    let mut wrapper = own_subcommand("job-process");
    wrapper.arg(std::process::id().to_string()).arg("--").args(command);
    signals.outlive();
    let command = Pid::from_child(&wrapper.spawn().context(|| "cannot start the command")?);
    // Signals caught so far came before the command existed. Forget them, so that they are passed on when `run` reports
    // them.
    signals.forget_caught();

    let (sender, events) = mpsc::channel();
    let [own, reported, ends] = [(); 3].map(|()| sender.clone());
    signals.listen(move |signal| _ = own.send(Event::Signal(Witness::Supervisor, signal)))?;
    start_thread(move || {
        let signals = std::io::BufReader::new(pipe)
            .bytes()
            .map_while(Result::ok)
            .map(|signal| Event::Signal(Witness::Run, signal.into()));
        signals.chain([Event::RunWasKilled]).for_each(|event| _ = reported.send(event));
    })?;
    start_thread(move || {
        let ended = std::iter::from_fn(wait_for_child).map(|(pid, status)| Event::Ended(pid, status));
        ended.chain([Event::AllEnded]).for_each(|event| _ = ends.send(event));
    })?;

    let mut supervisor = Supervisor { events, command, ending: None, unpaired: Vec::new(), received: Vec::new() };
    while supervisor.ending.is_none() && supervisor.take_next_event() {}
    let (status, ended) = supervisor.ending.ok_or_else(|| Error::io("cannot wait for the command"))?;
    supervisor.see_orphans_out(status, ended);
    Ok(exit_code(status))
}

impl Supervisor {
    /// False once no process is left.
    fn take_next_event(&mut self) -> bool {
        let is_idle = self.ending.is_none() && self.unpaired.is_empty();
        match if is_idle { self.events.recv().ok() } else { self.events.recv_timeout(POLL_INTERVAL).ok() } {
            Some(Event::Signal(witness, number)) => {
                Signal::from_named_raw(number).into_iter().for_each(|signal| self.pair(witness, signal))
            }
            Some(Event::RunWasKilled) => self.receive(Received::new(Signal::TERM, Instant::now(), false)),
            Some(Event::Ended(pid, status)) if pid == self.command => self.ending = Some((status, Instant::now())),
            Some(Event::AllEnded) => return false,
            Some(Event::Ended(..)) | None => {}
        }
        while self.unpaired.first().is_some_and(|(.., time)| time.elapsed() > PAIRING_TIME) {
            let (_, signal, time) = self.unpaired.remove(0);
            self.receive(Received::new(signal, time, false));
        }
        true
    }

    fn pair(&mut self, witness: Witness, signal: Signal) {
        // `timeout` signals its child and then the group, which counts once.
        let is_repeat = |earlier: &Received| {
            earlier.signal == signal && earlier.reached_group && earlier.time.elapsed() < PAIRING_TIME
        };
        if self.unpaired.iter().any(|&(other, same, _)| other != witness && same == signal) {
            self.unpaired.retain(|(_, other, _)| *other != signal);
            self.receive(Received::new(signal, Instant::now(), true));
        } else if !self.received.iter().any(is_repeat) {
            self.unpaired.push((witness, signal, Instant::now()));
        }
    }

    fn receive(&mut self, mut received: Received) {
        if self.ending.is_none() {
            received.pass_on(self.command);
        }
        self.received.retain(|earlier| earlier.signal != received.signal);
        self.received.push(received);
    }

    /// A job that was told to end may take as long as it needs to save itself. Otherwise its orphans are ended.
    fn see_orphans_out(&mut self, status: WaitStatus, ended: Instant) {
        let is_late = |it: &Received| it.time > ended + PAIRING_TIME;
        // A shell dies of a signal without passing it on.
        let is_fatal = |it: &Received| status.terminating_signal() == Some(it.signal.as_raw());
        let asked_to_end = |it: &Received| {
            let is_request = ![Signal::USR1, Signal::USR2].contains(&it.signal) && it.time + TIME_TO_OBEY > ended;
            !is_late(it) && (is_fatal(it) || is_request)
        };
        let (mut term, mut is_patient, mut has_explained) = (Received::new(Signal::TERM, ended, false), false, false);
        while self.take_next_event() {
            let orphans = children();
            is_patient |= self.received.iter().any(asked_to_end);
            for received in self.received.iter_mut().filter(|it| is_late(it) || is_fatal(it)) {
                for &pid in &orphans {
                    // A script's background jobs ignore Ctrl-C, and its user must still be able to end them.
                    match is_late(received) && is_ignored_by(pid.as_raw_nonzero(), received.signal.as_raw()) {
                        true => term.pass_on(pid),
                        false => received.pass_on(pid),
                    }
                }
            }
            let Some(overdue) = ended.elapsed().checked_sub(TIME_BEFORE_TERM) else { continue };
            if !std::mem::replace(&mut has_explained, true) {
                explain(&orphans, is_patient);
            }
            match overdue < TIME_BEFORE_KILL {
                _ if is_patient => {}
                true => orphans.into_iter().for_each(|pid| term.pass_on(pid)),
                // Give up: without a /proc of this pid namespace, the orphans cannot be found.
                false if orphans.is_empty() => return,
                false => orphans.into_iter().for_each(|pid| _ = process::kill_process(pid, Signal::KILL)),
            }
        }
    }
}

fn explain(orphans: &[Pid], is_patient: bool) {
    let pids: Vec<String> = orphans.iter().map(|pid| pid.as_raw_nonzero().to_string()).collect();
    let fate = match is_patient {
        true => "the volume stays until they end, and they get any further signal",
        false => "they get SIGTERM, since the volume must go",
    };
    complain(format!("the command has left processes running ({}); {fate}", pids.join(", ")));
}

/// This process's children, including the orphans that it has inherited.
fn children() -> Vec<Pid> {
    let listed = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    let only_asking = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let is_child = |pid: &Pid| process::waitid(WaitId::Pid(*pid), only_asking).is_ok();
    listed.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).filter(is_child).collect()
}
