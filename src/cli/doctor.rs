//! `spillfs doctor`

use std::path::PathBuf;
use std::process::ExitCode;

use crate::base::terminal::say;
use crate::tools::doctor;

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if something would stop a mount, or a store has failed.")]
pub struct Arguments {
    /// A running mount to check too, with its stores
    mountpoint: Option<PathBuf>,

    /// A store, or a directory meant to be one
    #[arg(long = "store", value_name = "DIR")]
    stores: Vec<PathBuf>,
}

pub fn run(arguments: &Arguments) -> ExitCode {
    let has_passed = doctor::examine(arguments.mountpoint.as_deref(), &arguments.stores);
    if arguments.mountpoint.is_none() {
        say("Give a MOUNTPOINT to check its read-ahead and stores too, or --store to check a directory.");
    }
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
