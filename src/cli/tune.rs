//! `spillfs tune`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::options::{parse_duration, parse_file_size, up_to};
use crate::base::error::Result;
use crate::base::size::parse_size;
use crate::base::terminal::say;
use crate::bench::{BenchRoute, Findings, Verdict, Workload, describe, tune};

#[derive(clap::Args)]
pub struct Arguments {
    /// A directory on the drive; give one on each drive of a striped set
    #[arg(value_name = "DIR", required = true)]
    directories: Vec<PathBuf>,

    /// No run starts that is expected to end after this long, as in 90, 90s or 5m
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    time_limit: Duration,

    /// What each process writes and reads in one run
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = parse_file_size)]
    size: u64,

    /// Client processes
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(256))]
    processes: usize,

    /// The route to tune for: engine, mount or zero-copy
    #[arg(long, value_name = "ROUTE", default_value = "mount", ignore_case = true, hide_possible_values = true)]
    route: BenchRoute,

    /// Cache of the daemons that it starts
    #[arg(long, value_name = "SIZE", default_value = "128M", value_parser = parse_size)]
    cache: u64,
}

fn report(findings: &Findings) {
    let percent = |ratio: f64| format!("{:+.1}%", (ratio - 1.0) * 100.0);
    if let Some(noise) = findings.noise {
        say(format_args!("noise: {:.1}%, from pairing the defaults with themselves", (noise - 1.0) * 100.0));
    }
    for (options, gain) in &findings.tried {
        say(format_args!("{:>8}  {}", percent(*gain), describe(*options)));
    }
    if findings.untried > 0 {
        say(format_args!("{} settings were not tried in time; raise --time-limit or lower --size", findings.untried));
    }
    match findings.verdict {
        Verdict::OutOfTime => say("Keep the defaults: there was no time to tell a gain from the noise."),
        Verdict::InsideNoise => say("Keep the defaults: nothing beat them by more than the noise."),
        Verdict::Unconfirmed(options) => {
            say(format_args!("Keep the defaults: the lead of {} did not hold in re-runs.", describe(options)));
        }
        Verdict::Confirmed(options, gain) => {
            say(format_args!("Confirmed in re-runs: {} against the defaults.", percent(gain)));
            say(format_args!("Mount with: {}", describe(options)));
        }
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let Arguments { size, processes, cache, route, time_limit, .. } = *arguments;
    let workload = Workload { size, processes, gpus: Vec::new(), overwrite: false, cache };
    let (findings, notices) = tune(&arguments.directories, workload, route, time_limit)?;
    notices.iter().for_each(|notice| say(format_args!("notice: {notice}")));
    report(&findings);
    Ok(ExitCode::SUCCESS)
}
