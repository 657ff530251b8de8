//! `spillfs export`

use std::path::PathBuf;
use std::process::ExitCode;

use crate::base::error::Result;
use crate::base::size::format_size;
use crate::base::terminal::say;
use crate::tools::export::{ExportSummary, export};
use crate::volume::LostRanges;

#[derive(clap::Args)]
#[command(after_help = "Nothing in the stores is changed, and nothing in DESTINATION is overwritten.\n\
                        Exits with 1 if any file could not be copied whole.")]
pub struct Arguments {
    /// A store; give every one of the set
    #[arg(long = "store", value_name = "DIR", required = true)]
    stores: Vec<PathBuf>,

    /// The directory to copy into; made if missing
    destination: PathBuf,

    /// Files and directories in the volume [default: all of it]
    paths: Vec<PathBuf>,

    /// Also copy files that lost data, as NAME.salvaged, with whatever the drive holds in the lost ranges
    #[arg(long)]
    salvage: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let lost = if arguments.salvage { LostRanges::Salvage } else { LostRanges::Skip };
    let ExportSummary { files, bytes, failures } =
        export(&arguments.stores, &arguments.paths, &arguments.destination, lost)?;
    say(format_args!("{files} files, {}; {failures} not copied whole", format_size(bytes)));
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
