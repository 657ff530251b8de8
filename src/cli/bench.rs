//! `spillfs bench`

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::builder::{OsStringValueParser, TypedValueParser};

use super::options::{EngineArguments, parse_file_size, up_to};
use crate::base::error::Result;
use crate::base::size::{format_size, parse_size};
use crate::base::terminal::say;
use crate::bench::{BenchRoute, LatencySpread, Report, Row, Workload, bench};

#[derive(clap::Args)]
#[command(after_help = "With --validate, every byte read is also compared with what was written.\n\
                        Files go in a new directory under each DIR, which is removed afterwards.")]
pub struct Arguments {
    /// A directory, and after a colon the number of a GPU; several directories are striped as one set.
    /// A directory on a spillfs mount is measured through that mount
    #[arg(value_name = "DIR[:GPU]", required = true, value_parser = OsStringValueParser::new().map(BenchDirectory::parse))]
    targets: Vec<BenchDirectory>,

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
    routes: Vec<BenchRoute>,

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

#[derive(Clone)]
struct BenchDirectory {
    directory: PathBuf,
    gpu: Option<usize>,
}

impl BenchDirectory {
    /// A directory whose own name ends like a GPU's number is taken whole.
    fn parse(text: OsString) -> Self {
        let split = || {
            let bytes = text.as_bytes();
            let colon = bytes.iter().rposition(|&byte| byte == b':')?;
            let gpu = str::from_utf8(&bytes[colon + 1..]).ok()?.parse().ok()?;
            Some(Self { directory: OsStr::from_bytes(&bytes[..colon]).into(), gpu: Some(gpu) })
        };
        split().filter(|_| !Path::new(&text).is_dir()).unwrap_or(Self { directory: text.into(), gpu: None })
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let workload = Workload {
        size: arguments.size,
        processes: arguments.processes,
        gpus: arguments.targets.iter().filter_map(|target| target.gpu).collect(),
        overwrite: arguments.overwrite,
        cache: arguments.cache,
    };
    let directories: Vec<_> = arguments.targets.iter().map(|target| target.directory.clone()).collect();
    let report = bench(&directories, workload, (&arguments.engine).into(), &arguments.routes, arguments.loops)?;
    say(if arguments.json { format!("{:#}", serde_json::json!(report)) } else { table(&report) });
    Ok(ExitCode::SUCCESS)
}

fn line(row: &Row) -> String {
    let spread =
        |of: LatencySpread| [of.min_us, of.mean_us, of.p99_us, of.max_us].map(|us| format!("{us:>8.0}")).concat();
    format!(
        "{:<10}{:<6}{:>7.2}{:>9.3}{:>8.3} {} {}",
        row.route.name(),
        row.operation,
        row.gb_per_second,
        row.client_cpu_seconds_per_gb,
        row.daemon_cpu_seconds_per_gb,
        spread(row.total.latencies.submit_latency),
        spread(row.total.latencies.completion_latency),
    )
}

fn table(report: &Report) -> String {
    let (size, processes) = (format_size(report.workload.size), report.workload.processes);
    let files = if report.workload.overwrite { "overwrites" } else { "new files" };
    let spread = ["min", "mean", "p99", "max"].map(|name| format!("{name:>8}")).concat();
    let mut lines = vec![
        format!("{}: {size} x {processes} processes x {} loops, {files}", report.directories.join(", "), report.loops),
        format!("{:>40} {:>32} {:>32}", "CPU s/GB", "submit latency, us", "completion latency, us"),
        format!("{:<16}{:>7}{:>9}{:>8} {spread} {spread}", "route", "GB/s", "clients", "daemon"),
    ];
    lines.extend(report.results.iter().map(line));
    for row in report.results.iter().filter(|row| row.route == BenchRoute::Gpu) {
        let ways = row.total.route_bytes.iter().map(|(way, bytes)| format!("{way} {}", format_size(*bytes)));
        lines.push(format!("GPU {}s went by: {}", row.operation, ways.collect::<Vec<_>>().join(", ")));
    }
    if let checked @ 1.. = report.results.iter().map(|row| row.total.checked_bytes).sum() {
        lines.push(format!("All {} read matched what was written; checking is in the figures.", format_size(checked)));
    }
    if report.latencies_are_cumulative {
        lines.push("This mount was running already, so its latencies are cumulative since it started.".into());
    }
    lines.extend(report.notices.iter().map(|notice| format!("notice: {notice}")));
    lines.join("\n")
}
