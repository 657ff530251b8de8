//! `spillfs tune`

mod search;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use super::bench::{Rig, Route, Workload, engine_flags, parse_file_size};
use super::options::up_to;
use super::output::say;
use super::top::parse_duration;
use crate::base::error::{Error, Result};
use crate::base::size::parse_size;
use crate::engine::EngineOptions;
use search::{Findings, Trials, Verdict};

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
    route: Route,

    /// Cache of the daemons that it starts
    #[arg(long, value_name = "SIZE", default_value = "128M", value_parser = parse_size)]
    cache: u64,
}

struct TimedTrials {
    rig: Rig,
    route: Route,
    limit: Duration,
    started: Instant,
    runs: u32,
}

fn describe(options: EngineOptions) -> String {
    Some(engine_flags(options).join(" ")).filter(|flags| !flags.is_empty()).unwrap_or_else(|| "the defaults".into())
}

impl Trials for TimedTrials {
    fn speed(&mut self, options: EngineOptions) -> Result<f64> {
        let title =
            format!("{} of {} s, {}", self.started.elapsed().as_secs(), self.limit.as_secs(), describe(options));
        let (mut both, read) = self.rig.round(self.route, options, &title)?;
        both.add(&read);
        self.runs += 1;
        Ok(both.gb_per_second())
    }

    fn runs_left(&self) -> usize {
        let elapsed = self.started.elapsed();
        (self.limit.saturating_sub(elapsed).div_duration_f64(elapsed) * f64::from(self.runs)) as usize
    }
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
    if route == Route::Gpu {
        return Err(Error::invalid("tune takes the engine, mount or zero-copy route"));
    }
    let rig =
        Rig::set_up(&arguments.directories, Workload { size, processes, gpus: Vec::new(), overwrite: false, cache })?;
    if rig.live_mount().is_some() {
        return Err(Error::invalid("a running mount keeps its engine options; give a directory on the drive itself"));
    }
    let mut trials = TimedTrials { rig, route, limit: time_limit, started: Instant::now(), runs: 0 };
    let findings = search::search(&mut trials, EngineOptions::default(), cache)?;
    let notices = trials.rig.notices.clone();
    drop(trials);
    notices.iter().for_each(|notice| say(format_args!("notice: {notice}")));
    report(&findings);
    Ok(ExitCode::SUCCESS)
}
