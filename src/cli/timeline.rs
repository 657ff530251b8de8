//! `spillfs timeline`

use std::io::{BufReader, BufWriter, IsTerminal, stdin, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use crate::base::error::{Context, Errno, Error, Result};
use crate::base::mounts;
use crate::base::terminal::complain;
use crate::base::text::quoted;
use crate::client::mountpoint;
use crate::tools::timeline::Timeline;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  timeout 10 cat /mnt/spill/.spillfs/trace | spillfs timeline > timeline.json")]
pub struct Arguments {
    /// Lines saved from .spillfs/trace [default: standard input]
    trace_file: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let trace = match arguments.trace_file.as_ref().filter(|path| path.as_os_str() != "-") {
        Some(path) => {
            let home = mountpoint::resolved(path)?;
            if home.ends_with(".spillfs/trace") && mounts::holding(&home).is_some_and(|mount| mount.is_spillfs()) {
                return Err(Error::invalid("the live trace never ends; save some first, with `timeout 10 cat`"));
            }
            let file = std::fs::File::open(path).map_err(Error::from);
            file.and_then(|file| Timeline::read(BufReader::new(file))).context(|| quoted(path))?
        }
        None if stdin().is_terminal() => return Err(Error::invalid("give a trace file, or pipe one in")),
        None => Timeline::read(stdin().lock())?,
    };
    if trace.dropped > 0 {
        complain(format_args!("the daemon dropped {} lines, because the trace was read too slowly", trace.dropped));
    }
    match trace.write(BufWriter::new(stdout().lock())).context(|| "cannot write the timeline") {
        Err(error) if error.errno != Errno::PIPE => Err(error),
        _ => Ok(ExitCode::SUCCESS),
    }
}
