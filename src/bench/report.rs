//! A whole bench, and its results.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::ValueEnum;
use serde::Serialize;

use super::job::BenchRoute;
use super::measurement::Measurement;
use super::runner::{Runner, Workload};
use crate::base::error::{Context, Error, Result};
use crate::base::text::escaped;
use crate::engine::EngineOptions;

#[derive(Serialize)]
pub struct Row {
    pub route: BenchRoute,
    pub operation: &'static str,
    pub gb_per_second: f64,
    pub gb_per_second_by_loop: Vec<f64>,
    pub client_cpu_seconds_per_gb: f64,
    pub daemon_cpu_seconds_per_gb: f64,
    #[serde(flatten)]
    pub total: Measurement,
}

impl Row {
    fn of(route: BenchRoute, operation: &'static str, loops: &[Measurement]) -> Self {
        let mut total = Measurement::default();
        loops.iter().for_each(|measured| total.add(measured));
        let gigabytes = total.bytes as f64 / 1e9;
        Self {
            route,
            operation,
            gb_per_second: total.gb_per_second(),
            gb_per_second_by_loop: loops.iter().map(Measurement::gb_per_second).collect(),
            client_cpu_seconds_per_gb: total.client_cpu_seconds / gigabytes,
            daemon_cpu_seconds_per_gb: total.daemon_cpu_seconds / gigabytes,
            total,
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    pub directories: Vec<String>,
    #[serde(flatten)]
    pub workload: Workload,
    pub loops: usize,
    /// Absent on a running mount, which has its own.
    pub engine: Option<EngineOptions>,
    pub latencies_are_cumulative: bool,
    pub results: Vec<Row>,
    pub notices: BTreeSet<String>,
}

/// With no `routes`, measures all that apply.
pub fn bench(
    directories: &[PathBuf],
    workload: Workload,
    engine: EngineOptions,
    routes: &[BenchRoute],
    loops: usize,
) -> Result<Report> {
    let mut runner = Runner::set_up(directories, workload)?;
    let is_live = runner.live_mount().is_some();
    if is_live && engine != (EngineOptions { validate: engine.validate, ..Default::default() }) {
        return Err(Error::invalid("a running mount keeps its own engine options; give them to `spillfs mount`"));
    }
    if let Some(why) = routes.iter().find_map(|route| runner.why_unavailable(*route)) {
        return Err(Error::invalid(why));
    }
    let mut results = Vec::new();
    for &route in BenchRoute::value_variants() {
        if runner.why_unavailable(route).is_some() || !(routes.is_empty() || routes.contains(&route)) {
            continue;
        }
        let round = |number| runner.round(route, engine, &format!("{}, loop {number} of {loops}", route.name()));
        let rounds: Result<(Vec<_>, Vec<_>)> = (1..=loops).map(round).collect();
        let (writes, reads) = rounds.context(|| format!("{} route", route.name()))?;
        results.extend([Row::of(route, "write", &writes), Row::of(route, "read", &reads)]);
    }
    Ok(Report {
        directories: directories.iter().map(escaped).collect(),
        workload: runner.workload.clone(),
        loops,
        engine: (!is_live).then_some(engine),
        latencies_are_cumulative: is_live,
        results,
        notices: runner.notices.clone(),
    })
}
