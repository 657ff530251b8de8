//! The bench's results, as a table or as JSON.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::Serialize;

use super::job::Route;
use super::measurement::{Measurement, Spread};
use super::rig::{Rig, Workload};
use crate::base::size::format_size;
use crate::base::text::escaped;
use crate::engine::EngineOptions;

#[derive(Serialize)]
pub struct Row {
    route: Route,
    operation: &'static str,
    gb_per_second: f64,
    gb_per_second_by_loop: Vec<f64>,
    client_cpu_seconds_per_gb: f64,
    daemon_cpu_seconds_per_gb: f64,
    #[serde(flatten)]
    total: Measurement,
}

impl Row {
    pub fn of(route: Route, operation: &'static str, loops: &[Measurement]) -> Self {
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

    fn line(&self) -> String {
        let spread = |of: Spread| [of.min_us, of.mean_us, of.p99_us, of.max_us].map(|us| format!("{us:>8.0}")).concat();
        format!(
            "{:<10}{:<6}{:>7.2}{:>9.3}{:>8.3} {} {}",
            self.route.name(),
            self.operation,
            self.gb_per_second,
            self.client_cpu_seconds_per_gb,
            self.daemon_cpu_seconds_per_gb,
            spread(self.total.latencies.submit_latency),
            spread(self.total.latencies.completion_latency),
        )
    }
}

#[derive(Serialize)]
pub struct Report {
    directories: Vec<String>,
    #[serde(flatten)]
    workload: Workload,
    loops: usize,
    /// Absent on a running mount, which has its own.
    engine: Option<EngineOptions>,
    latencies_are_cumulative: bool,
    results: Vec<Row>,
    notices: BTreeSet<String>,
}

impl Report {
    pub fn new(rig: &Rig, directories: &[PathBuf], engine: EngineOptions, loops: usize, results: Vec<Row>) -> Self {
        Self {
            directories: directories.iter().map(escaped).collect(),
            workload: rig.workload.clone(),
            loops,
            engine: rig.live_mount().is_none().then_some(engine),
            latencies_are_cumulative: rig.live_mount().is_some(),
            results,
            notices: rig.notices.clone(),
        }
    }

    pub fn table(&self) -> String {
        let (size, processes) = (format_size(self.workload.size), self.workload.processes);
        let files = if self.workload.overwrite { "overwrites" } else { "new files" };
        let spread = ["min", "mean", "p99", "max"].map(|name| format!("{name:>8}")).concat();
        let mut lines = vec![
            format!("{}: {size} x {processes} processes x {} loops, {files}", self.directories.join(", "), self.loops),
            format!("{:>40} {:>32} {:>32}", "CPU s/GB", "submit latency, us", "completion latency, us"),
            format!("{:<16}{:>7}{:>9}{:>8} {spread} {spread}", "route", "GB/s", "clients", "daemon"),
        ];
        lines.extend(self.results.iter().map(Row::line));
        for row in self.results.iter().filter(|row| row.route == Route::Gpu) {
            let ways = row.total.route_bytes.iter().map(|(way, bytes)| format!("{way} {}", format_size(*bytes)));
            lines.push(format!("GPU {}s went by: {}", row.operation, ways.collect::<Vec<_>>().join(", ")));
        }
        if let checked @ 1.. = self.results.iter().map(|row| row.total.checked_bytes).sum() {
            lines.push(format!(
                "All {} read matched what was written; checking is in the figures.",
                format_size(checked)
            ));
        }
        if self.latencies_are_cumulative {
            lines.push("This mount was running already, so its latencies are cumulative since it started.".into());
        }
        lines.extend(self.notices.iter().map(|notice| format!("notice: {notice}")));
        lines.join("\n")
    }
}
