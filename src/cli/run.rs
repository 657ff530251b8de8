//! `spillfs run`

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::job_summary::job_summary;
use super::mount_flags::MountFlags;
use crate::base::error::{Context, Error, Result};
use crate::base::process::own_subcommand;
use crate::base::terminal::{complain, say};
use crate::base::text::{quoted, random_name, stable_hash};
use crate::client::mountpoint::resolved;
use crate::control::JobIdentity;
use crate::daemon::{self, Departure, JobMount, JobMountRequest, JobOptions, JobSignals};
use crate::fuse;
use crate::store::{SetAccess, refuse_if_unexpanded};
use crate::volume::SPECIAL_DIRECTORY;

/// As `env` and `timeout` report a failure of their own.
const OWN_FAILURE: u8 = 125;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  spillfs run --store /nvme0/spill --store /nvme1/spill --deepspeed -- \
                        torchrun --nproc-per-node 8 train.py")]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,

    /// The command, which finds the volume's path in $SPILLFS_DIR
    #[arg(required = true, trailing_var_arg = true, help_heading = "Arguments")]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Flags {
    /// Where the volume appears; tasks that name the same one share it [default: a new temporary directory]
    #[arg(long, value_name = "DIR")]
    mountpoint: Option<PathBuf>,

    /// Switch DeepSpeed to spillfs.aio in the job's Python processes, and expand $SPILLFS_DIR in nvme_path
    #[arg(long)]
    deepspeed: bool,

    /// Make it an error for the Python package to take a slower route, or a path that is not on a mount
    #[arg(long)]
    strict: bool,

    #[command(flatten)]
    mount: MountFlags,
}

#[derive(clap::Args)]
pub struct DaemonArguments {
    chosen_mountpoint: PathBuf,

    #[command(flatten)]
    flags: Flags,
}

impl Flags {
    fn identity(&self) -> JobIdentity {
        let id = std::env::var("SLURM_JOB_ID").ok().and_then(|id| id.trim().parse::<u64>().ok());
        let flags = format!("{:016x}", stable_hash(format!("{:?}", self.mount)));
        JobIdentity { id: id.map_or("none".into(), |id| id.to_string()), flags }
    }

    fn choose_mountpoint(&self) -> Result<PathBuf> {
        if let Some(given) = &self.mountpoint {
            refuse_if_unexpanded(given).context(|| format!("mountpoint {}", quoted(given)))?;
        }
        let temporary = || Ok::<_, Error>(std::env::temp_dir().join(format!("spillfs-{}", random_name()?)));
        resolved(&self.mountpoint.clone().map_or_else(temporary, Ok)?)
    }

    /// `typed` are these flags as they were given.
    fn enter(&self, mountpoint: &Path, typed: &[OsString]) -> Result<Option<JobMount>> {
        let stores = self.mount.options(mountpoint, SetAccess::Scratch)?.set.paths;
        fuse::check_device()?;
        let mut daemon = own_subcommand("job-daemon");
        daemon.arg(mountpoint).args(typed);
        let (is_shared, identity) = (self.mountpoint.is_some(), self.identity());
        JobMount::enter(JobMountRequest { mountpoint: mountpoint.into(), is_shared, identity, stores, daemon })
    }

    fn variables(&self, mountpoint: &Path) -> Result<Vec<(&'static str, OsString)>> {
        let mut variables = vec![("SPILLFS_DIR", mountpoint.into())];
        variables.extend(self.strict.then(|| ("SPILLFS_STRICT", "1".into())));
        if self.deepspeed {
            let before = std::env::var_os("PYTHONPATH").filter(|paths| !paths.is_empty());
            let paths =
                [mountpoint.join(SPECIAL_DIRECTORY)].into_iter().chain(before.iter().flat_map(std::env::split_paths));
            let refusal =
                |_| Error::invalid(format!("--deepspeed: PYTHONPATH cannot hold the colon in {}", quoted(mountpoint)));
            variables.push(("PYTHONPATH", std::env::join_paths(paths).map_err(refusal)?));
        }
        Ok(variables)
    }
}

pub fn run(arguments: &Arguments) -> ExitCode {
    let status = run_job(arguments).inspect_err(|error| complain(error));
    status.ok().flatten().unwrap_or(OWN_FAILURE.into())
}

pub fn supervise(signal_pipe: i32, session: i32, command: &[OsString]) -> ExitCode {
    daemon::supervise(signal_pipe, session, command).inspect_err(|error| complain(error)).unwrap_or(OWN_FAILURE.into())
}

fn run_job(Arguments { flags, command }: &Arguments) -> Result<Option<ExitCode>> {
    let (signals, mountpoint) = (JobSignals::catch()?, flags.choose_mountpoint()?);
    let variables = flags.variables(&mountpoint)?;
    // The daemon's command line leaves the command out, so that `pkill -f COMMAND` spares the daemon.
    let typed: Vec<OsString> = std::env::args_os().skip(2).collect();
    let Some(mount) = flags.enter(&mountpoint, &typed[..typed.len() - command.len()])? else { return Ok(None) };
    let status = daemon::run_command(signals, &mount.session, command, &variables);
    match mount.leave() {
        Departure::OthersRemain => {}
        Departure::Last(stats) => job_summary(&stats).into_iter().for_each(complain),
        Departure::DaemonWasGone => complain("the daemon ended before the job did; --log FILE keeps its log"),
    }
    status.map(Some)
}

/// For a Python process's scratch mount: a task whose job is over when its standard input has a byte, or ends.
pub fn hold(flags: &Flags) -> Result<ExitCode> {
    daemon::outlive_job_signals()?;
    let typed: Vec<OsString> = std::env::args_os().skip(2).collect();
    let Some(mount) = flags.enter(&flags.choose_mountpoint()?, &typed)? else { return Ok(ExitCode::FAILURE) };
    rustix::stdio::dup2_stderr(std::fs::File::options().write(true).open("/dev/null")?)?;
    say("ready");
    _ = std::io::stdin().read(&mut [0]);
    mount.leave();
    Ok(ExitCode::SUCCESS)
}

pub fn serve(DaemonArguments { chosen_mountpoint, flags }: &DaemonArguments) -> Result<ExitCode> {
    daemon::outlive_job_signals()?;
    let mut options = flags.mount.options(chosen_mountpoint, SetAccess::Scratch)?;
    options.job = Some(JobOptions { identity: flags.identity(), has_temporary_mountpoint: flags.mountpoint.is_none() });
    daemon::serve(&options).map(|()| ExitCode::SUCCESS)
}
