//! Searches for engine options on a real drive, within a time limit.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::job::BenchRoute;
use super::runner::{Runner, Workload};
use super::search::{Findings, Trials, search};
use super::server::engine_flags;
use crate::base::error::{Error, Result};
use crate::engine::EngineOptions;

struct TimedTrials {
    runner: Runner,
    route: BenchRoute,
    limit: Duration,
    started: Instant,
    runs: u32,
}

pub fn describe(options: EngineOptions) -> String {
    Some(engine_flags(options).join(" ")).filter(|flags| !flags.is_empty()).unwrap_or_else(|| "the defaults".into())
}

impl Trials for TimedTrials {
    fn speed(&mut self, options: EngineOptions) -> Result<f64> {
        let title =
            format!("{} of {} s, {}", self.started.elapsed().as_secs(), self.limit.as_secs(), describe(options));
        let (mut both, read) = self.runner.round(self.route, options, &title)?;
        both.add(&read);
        self.runs += 1;
        Ok(both.gb_per_second())
    }

    fn runs_left(&self) -> usize {
        let elapsed = self.started.elapsed();
        (self.limit.saturating_sub(elapsed).div_duration_f64(elapsed) * f64::from(self.runs)) as usize
    }
}

/// Also gives the fallbacks that were reported.
pub fn tune(
    directories: &[PathBuf],
    workload: Workload,
    route: BenchRoute,
    limit: Duration,
) -> Result<(Findings, BTreeSet<String>)> {
    if route == BenchRoute::Gpu {
        return Err(Error::invalid("tune takes the engine, mount or zero-copy route"));
    }
    let (cache, runner) = (workload.cache, Runner::set_up(directories, workload)?);
    if runner.live_mount().is_some() {
        return Err(Error::invalid("a running mount keeps its engine options; give a directory on the drive itself"));
    }
    let mut trials = TimedTrials { runner, route, limit, started: Instant::now(), runs: 0 };
    Ok((search(&mut trials, EngineOptions::default(), cache)?, trials.runner.notices))
}
