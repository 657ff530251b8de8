//! `spillfs mount`

use std::path::PathBuf;
use std::process::ExitCode;

use super::mount_flags::MountFlags;
use crate::base::error::Result;
use crate::base::terminal::say;
use crate::client::mountpoint::{self, MountState};
use crate::store::SetAccess;
use crate::{daemon, fuse};

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the volume appears; made if missing
    mountpoint: PathBuf,

    /// Make a new volume inside each --store, which goes with its daemon
    #[arg(long, conflicts_with_all = ["read_only", "new_store"])]
    scratch: bool,

    /// Refuse every change
    #[arg(long, conflicts_with = "expendable")]
    read_only: bool,

    /// Make a new store even where one used to be on a drive that is not mounted now
    #[arg(long)]
    new_store: bool,

    /// Stay in the foreground, and log to standard error
    #[arg(long, conflicts_with = "log")]
    foreground: bool,

    /// For Python's `attach=True`: if spillfs is mounted there already, print "attached" and do nothing
    #[arg(long, hide = true)]
    attach: bool,

    #[command(flatten)]
    flags: MountFlags,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let may_attach = arguments.attach && !daemon::is_detached();
    let _one_at_a_time = may_attach.then(|| daemon::lock_parent(&arguments.mountpoint));
    if may_attach && mountpoint::state(&arguments.mountpoint) == MountState::Served {
        say("attached");
        return Ok(ExitCode::SUCCESS);
    }
    let access = if arguments.scratch { SetAccess::Scratch } else { SetAccess::Create };
    let mut options = arguments.flags.options(&arguments.mountpoint, access)?;
    (options.volume.read_only, options.set.new_store) = (arguments.read_only, arguments.new_store);
    fuse::check_device()?;
    if !arguments.foreground && !daemon::is_detached() {
        return daemon::detach();
    }
    daemon::serve(&options).map(|()| ExitCode::SUCCESS)
}

/// Like `run`, for the bench's daemon, which unmounts if the bench is killed.
pub fn run_as_child(arguments: &Arguments) -> Result<ExitCode> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
    run(arguments)
}
