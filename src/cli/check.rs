//! `spillfs check`

use std::path::PathBuf;
use std::process::ExitCode;

use crate::base::error::Result;
use crate::base::size::format_size;
use crate::base::terminal::say;
use crate::store::SetAccess;
use crate::tools::check::{CheckSummary, check};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if every file is whole, and with 1 if one has lost data or the set cannot be opened."
)]
pub struct Arguments {
    /// Stores, as an alternative to --store
    #[arg(value_name = "STORE", required_unless_present = "stores")]
    directories: Vec<PathBuf>,

    /// A store; give every one of the set
    #[arg(long = "store", value_name = "DIR")]
    stores: Vec<PathBuf>,

    /// Report, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let access = if arguments.dry_run { SetAccess::ReadOnly } else { SetAccess::Existing };
    let (stores, mut damaged) = ([&arguments.directories[..], &arguments.stores].concat(), 0);
    let CheckSummary { files, bytes, has_checksums, recovery } = check(&stores, access, |damage| {
        say(format_args!("damaged: {damage}"));
        damaged += 1;
    })?;
    let against = if has_checksums { "against their checksums" } else { "without checksums" };
    let fate = if arguments.dry_run { "to repair" } else { "repaired" };
    say(format_args!("{files} files, {}, read {against}; {damaged} damaged", format_size(bytes)));
    say(format_args!("{fate}: {} interrupted files, {} orphans", recovery.interrupted, recovery.orphans));
    if damaged > 0 {
        say(
            "Rewrite or remove the damaged files on the mount. `spillfs export --salvage` copies out what is left of them.",
        );
    }
    Ok(if damaged == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
