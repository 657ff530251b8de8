//! The command line: one file to a subcommand.

mod bench;
mod check;
mod completions;
mod ctl;
mod doctor;
mod export;
mod interval;
mod job_summary;
mod keyboard;
mod manual;
mod mount;
mod mount_flags;
mod options;
mod run;
mod stats;
mod timeline;
mod top;
mod tune;
mod unmount;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::base::terminal::complain;
use crate::client::{end_stuck_daemons, watch_for_stuck_daemons};
use crate::daemon::{become_command, log};
use crate::tools::probe;

/// NVMe swap space for tensors, as a mountpoint
#[derive(Parser)]
#[command(name = "spillfs", version, max_term_width = 110)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command with a scratch volume, which goes when the command ends
    Run(run::Arguments),
    /// Mount a set of stores, and return once the mount is ready
    Mount(mount::Arguments),
    /// Write everything out, unmount, and wait for the daemon to exit
    Unmount(unmount::Arguments),
    /// Send control commands to a mount, and print their results
    Ctl(ctl::Arguments),
    /// Verify and repair an unmounted set of stores
    Check(check::Arguments),
    /// Copy files out of an unmounted set of stores, without FUSE
    Export(export::Arguments),
    /// Print what a mount has done since it started
    Stats(stats::Arguments),
    /// Watch a mount live
    Top(top::Arguments),
    /// Turn a trace into a timeline that Perfetto opens
    Timeline(timeline::Arguments),
    /// Check this machine, a mount and its stores, and say how to fix what is wrong
    Doctor(doctor::Arguments),
    /// Measure writes and reads by each route
    Bench(bench::Arguments),
    /// Find the engine options that suit a drive
    Tune(tune::Arguments),
    /// Print a completion script for a shell
    Completions(completions::Arguments),
    /// Print the man page
    Manual,
    #[command(hide = true)]
    BenchClient,
    #[command(hide = true)]
    BenchDaemon(mount::Arguments),
    #[command(hide = true)]
    GpuWorker,
    #[command(hide = true)]
    JobProcess { supervisor: i32, program: OsString, arguments: Vec<OsString> },
    #[command(hide = true)]
    JobSupervisor { signal_pipe: i32, session: i32, command: Vec<OsString> },
    #[command(hide = true)]
    JobDaemon(run::DaemonArguments),
    #[command(hide = true)]
    JobHolder(run::Flags),
    #[command(hide = true)]
    EndStuckDaemons,
    #[command(hide = true)]
    ReceiveMemory { socket: PathBuf },
    #[command(hide = true)]
    Probe { subject: probe::Subject, path: PathBuf },
}

/// The command line without the subcommands that only spillfs itself runs.
fn public_command() -> clap::Command {
    let whole = Arguments::command();
    clap::Command::new("spillfs")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .subcommand_required(true)
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned())
}

/// A killed daemon that cannot exit keeps its stores locked, and even resolving the path of its mount would hang.
fn guard_against_stuck_daemons(command: &Command) {
    use Command::*;
    if matches!(command, Run(_) | JobHolder(_) | Mount(_) | Unmount(_) | Check(_) | Export(_) | EndStuckDaemons) {
        end_stuck_daemons();
    }
    if matches!(command, Unmount(_) | Ctl(_) | Stats(_) | Top(_) | Timeline(_) | Doctor(_)) {
        // These commands still work if the watching thread cannot start.
        _ = watch_for_stuck_daemons(None);
    }
}

/// Runs the `spillfs` command with this process's arguments.
pub fn run() -> ExitCode {
    // A debug build unwinds, and a daemon that has lost a thread hangs its clients.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));
    let command = Arguments::parse().command;
    // A job's standard error belongs to its command, so only warnings go there.
    let is_part_of_job = matches!(command, Command::Run(_) | Command::JobDaemon(_) | Command::JobHolder(_));
    log::start(if is_part_of_job { LevelFilter::WARN } else { LevelFilter::INFO });
    guard_against_stuck_daemons(&command);
    let outcome = match command {
        Command::Run(arguments) => Ok(run::run(&arguments)),
        Command::Mount(arguments) => mount::run(&arguments),
        Command::Unmount(arguments) => unmount::run(&arguments),
        Command::Ctl(arguments) => ctl::run(&arguments),
        Command::Check(arguments) => check::run(&arguments),
        Command::Export(arguments) => export::run(&arguments),
        Command::Stats(arguments) => stats::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Timeline(arguments) => timeline::run(&arguments),
        Command::Doctor(arguments) => Ok(doctor::run(&arguments)),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Tune(arguments) => tune::run(&arguments),
        Command::Completions(arguments) => completions::run(&arguments, public_command()),
        Command::Manual => manual::run(public_command()),
        Command::BenchClient => crate::bench::run_client().map(|()| ExitCode::SUCCESS),
        Command::BenchDaemon(arguments) => mount::run_as_child(&arguments),
        Command::GpuWorker => return crate::gpu::run_worker(),
        Command::JobProcess { supervisor, program, arguments } => {
            return become_command(supervisor, &program, &arguments);
        }
        Command::JobSupervisor { signal_pipe, session, command } => Ok(run::supervise(signal_pipe, session, &command)),
        Command::JobDaemon(arguments) => run::serve(&arguments),
        Command::JobHolder(flags) => run::hold(&flags),
        Command::EndStuckDaemons => Ok(ExitCode::SUCCESS),
        Command::ReceiveMemory { socket } => return crate::control::run_receiver(&socket),
        Command::Probe { subject, path } => {
            probe::answer(subject, &path);
            Ok(ExitCode::SUCCESS)
        }
    };
    log::report_omissions();
    outcome.unwrap_or_else(|error| {
        complain(error);
        ExitCode::FAILURE
    })
}
