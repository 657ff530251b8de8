//! `spillfs unmount`

use std::path::PathBuf;
use std::process::ExitCode;

use crate::base::error::Result;
use crate::client::{self, mountpoint};

#[derive(clap::Args)]
pub struct Arguments {
    mountpoint: PathBuf,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    client::unmount(&mountpoint::resolved(&arguments.mountpoint)?).map(|()| ExitCode::SUCCESS)
}
