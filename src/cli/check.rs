//! `spillfs check`

use std::path::PathBuf;
use std::process::ExitCode;

use rustix::fs::FileType;

use crate::base::error::Result;
use crate::base::size::format_size;
use crate::base::terminal::{Progress, say};
use crate::store::{Scan, SetAccess};
use crate::tools::offline::{self, FileProgress};
use crate::volume::{Clients, LostRanges};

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
    let volume = offline::open(&[&arguments.directories[..], &arguments.stores].concat(), access, "being checked")?;
    let mut scanning = Progress::new();
    let recovery =
        volume.root.recover(Scan::Always, |so_far| scanning.show(|| format!("scanning: {} files", so_far.files)))?;
    drop(scanning);

    let mut tally = FileProgress::of("reading", &volume, std::slice::from_ref(&volume.root));
    let mut damaged = 0;
    let unreachable = volume.root.walk(|entry| {
        if entry.kind == FileType::RegularFile {
            let checked = volume.read_out(entry, LostRanges::Skip, |_, bytes| {
                tally.advance(0, bytes.len() as u64);
                Ok(())
            });
            let complaint = match checked {
                Ok(bad) => bad
                    .iter()
                    .next()
                    .map(|first| format!("{} lost, first at byte {}", format_size(bad.total()), first.start)),
                Err(error) => Some(error.to_string()),
            };
            if let Some(complaint) = complaint {
                tally.progress.clear();
                say(format_args!("damaged: {}: {complaint}", entry.describe()));
                damaged += 1;
            }
            tally.advance(1, 0);
        }
        Ok(())
    });
    damaged += unreachable.len();
    unreachable.iter().for_each(|error| say(format_args!("damaged: {error}")));
    volume.shut_down(Clients::Gone)?;

    tally.progress.clear();
    let against = if volume.store.set.checksum { "against their checksums" } else { "without checksums" };
    let fate = if arguments.dry_run { "to repair" } else { "repaired" };
    say(format_args!("{} files, {}, read {against}; {damaged} damaged", tally.files, format_size(tally.bytes)));
    say(format_args!("{fate}: {} interrupted files, {} orphans", recovery.interrupted, recovery.orphans));
    if damaged > 0 {
        say(
            "Rewrite or remove the damaged files on the mount. `spillfs export --salvage` copies out what is left of them.",
        );
    }
    Ok(if damaged == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
