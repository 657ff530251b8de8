//! `spillfs unmount`

use std::path::PathBuf;
use std::process::ExitCode;

use crate::base::error::Result;
use crate::client;
use crate::client::mountpoint::{self, IfBusy};

#[derive(clap::Args)]
pub struct Arguments {
    mountpoint: PathBuf,

    /// Stop the daemon even if processes use the mount; they get errors, and a half overwritten file is lost
    #[arg(long, short)]
    force: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let if_busy = if arguments.force { IfBusy::Detach } else { IfBusy::Refuse };
    client::unmount(&mountpoint::resolved(&arguments.mountpoint)?, if_busy).map(|()| ExitCode::SUCCESS)
}
