//! `spillfs bench`

mod client;
mod crew;
mod file_lane;
mod job;
mod lane;
mod measurement;
mod pattern;
mod report;
mod rig;
mod scratch;
mod server;
mod target;
mod transfer_lane;

use std::process::ExitCode;

use clap::builder::{OsStringValueParser, TypedValueParser};

pub use client::run as run_client;
pub use job::Route;
pub use rig::{Rig, Workload};
pub use server::{engine_flags, run_daemon};

use super::options::{EngineArguments, up_to};
use super::output::say;
use crate::base::error::{Context, Error, Result};
use crate::base::size::parse_size;
use crate::engine::{EngineOptions, PAGE};
use report::{Report, Row};
use target::Target;

#[derive(clap::Args)]
#[command(after_help = "With --validate, every byte read is also compared with what was written.\n\
                        Files go in a new directory under each DIR, which is removed afterwards.")]
pub struct Arguments {
    /// A directory, and after a colon the number of a GPU; several directories are striped as one set.
    /// A directory on a spillfs mount is measured through that mount
    #[arg(value_name = "DIR[:GPU]", required = true, value_parser = OsStringValueParser::new().map(Target::parse))]
    targets: Vec<Target>,

    /// What each process writes and reads, rounded up to 4K
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = parse_file_size)]
    size: u64,

    /// Client processes, each with its own file
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(256))]
    processes: usize,

    /// How many times to write and read by each route
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(10_000))]
    loops: usize,

    /// A route to measure; repeat it or use commas [default: all that apply]
    #[arg(long = "route", value_name = "ROUTE", value_delimiter = ',', ignore_case = true)]
    routes: Vec<Route>,

    /// Time overwrites of the bench's own files, instead of writes to new ones
    #[arg(long)]
    overwrite: bool,

    /// Cache of the daemons that the bench starts
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = parse_size)]
    cache: u64,

    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    engine: EngineArguments,
}

pub fn parse_file_size(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        0 => Err("there must be something to write".into()),
        size => Ok(size.next_multiple_of(PAGE)),
    }
}

impl Arguments {
    fn routes(&self, rig: &Rig) -> Result<Vec<Route>> {
        if let Some(why) = self.routes.iter().find_map(|route| rig.obstacle(*route)) {
            return Err(Error::invalid(why));
        }
        let is_wanted = |route: &Route| self.routes.is_empty() || self.routes.contains(route);
        Ok(Route::ALL.into_iter().filter(is_wanted).filter(|route| rig.obstacle(*route).is_none()).collect())
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let engine = EngineOptions::from(&arguments.engine);
    let workload = Workload {
        size: arguments.size,
        processes: arguments.processes,
        gpus: arguments.targets.iter().filter_map(|target| target.gpu).collect(),
        overwrite: arguments.overwrite,
        cache: arguments.cache,
    };
    let directories: Vec<_> = arguments.targets.iter().map(|target| target.directory.clone()).collect();
    let mut rig = Rig::set_up(&directories, workload)?;
    if rig.live_mount().is_some() && engine != (EngineOptions { validate: engine.validate, ..Default::default() }) {
        return Err(Error::invalid("a running mount keeps its own engine options; give them to `spillfs mount`"));
    }
    let mut rows = Vec::new();
    for route in arguments.routes(&rig)? {
        let (mut writes, mut reads) = (Vec::new(), Vec::new());
        for turn in 1..=arguments.loops {
            let title = format!("{}, loop {turn} of {}", route.name(), arguments.loops);
            let (write, read) = rig.round(route, engine, &title).context(|| format!("{} route", route.name()))?;
            writes.push(write);
            reads.push(read);
        }
        rows.extend([Row::of(route, "write", &writes), Row::of(route, "read", &reads)]);
    }
    let report = Report::new(&rig, &directories, engine, arguments.loops, rows);
    drop(rig);
    say(if arguments.json { format!("{:#}", serde_json::json!(report)) } else { report.table() });
    Ok(ExitCode::SUCCESS)
}
