//! Runs rounds of writing and reading, for `bench` and for `tune`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;

use super::client_group::{ClientGroup, Interruption};
use super::job::{BenchRoute, ClientJob};
use super::measurement::Measurement;
use super::scratch::Scratch;
use super::server::Server;
use crate::base::error::{Context, Error, Result};
use crate::base::mounts;
use crate::base::process::stat_of;
use crate::base::size::format_size;
use crate::base::terminal::Progress;
use crate::base::text::{escaped, quoted};
use crate::client::mountpoint::{resolved, served};
use crate::client::{ControlClient, daemon_process, items, notices, read_stats};
use crate::engine::EngineOptions;

#[derive(Clone, Serialize)]
pub struct Workload {
    /// For each process.
    pub size: u64,
    pub processes: usize,
    /// Processes take them in turn.
    pub gpus: Vec<usize>,
    pub overwrite: bool,
    #[serde(skip)]
    pub cache: u64,
}

pub struct Runner {
    pub workload: Workload,
    /// Fallbacks that clients and daemons reported.
    pub notices: BTreeSet<String>,
    live_mount: Option<PathBuf>,
    scratch: Scratch,
    interruption: Interruption,
    progress: Progress,
}

#[derive(Clone, Copy)]
struct Phase {
    route: BenchRoute,
    engine: EngineOptions,
    is_write: bool,
    seed: u64,
}

impl Runner {
    pub fn set_up(directories: &[PathBuf], workload: Workload) -> Result<Self> {
        let directories = directories.iter().map(|directory| resolved(directory)).collect::<Result<Vec<_>>>()?;
        let on_spillfs = directories.iter().find(|path| mounts::holding(path).is_some_and(|mount| mount.is_spillfs()));
        if let Some(path) = on_spillfs.filter(|_| directories.len() > 1) {
            return Err(Error::invalid(format!("{} is on a spillfs mount, so it must be given alone", quoted(path))));
        }
        let (live_mount, interruption) = (on_spillfs.map(|path| served(path)).transpose()?, Interruption::catch()?);
        let scratch = Scratch::make(&directories, workload.size.saturating_mul(workload.processes as u64))?;
        Ok(Self { workload, notices: BTreeSet::new(), live_mount, scratch, interruption, progress: Progress::new() })
    }

    pub fn live_mount(&self) -> Option<&Path> {
        self.live_mount.as_deref()
    }

    /// Why `route` cannot be measured here.
    pub fn why_unavailable(&self, route: BenchRoute) -> Option<&'static str> {
        match route {
            BenchRoute::Engine if self.live_mount.is_some() => {
                Some("the engine route needs a directory outside spillfs")
            }
            BenchRoute::Gpu if self.workload.gpus.is_empty() => Some("the gpu route needs a device, as in DIR:0"),
            _ => None,
        }
    }

    /// Writes each process's file, reads it back cold, and removes it.
    pub fn round(
        &mut self,
        route: BenchRoute,
        engine: EngineOptions,
        title: &str,
    ) -> Result<(Measurement, Measurement)> {
        let write = Phase { route, engine, is_write: true, seed: fastrand::u64(..) };
        if self.workload.overwrite {
            self.measure(Phase { seed: fastrand::u64(..), ..write }, &format!("{title}: preparing"))?;
        }
        let written = self.measure(write, &format!("{title}: writing"))?;
        let read = self.measure(Phase { is_write: false, ..write }, &format!("{title}: reading"))?;
        self.scratch.empty().context(|| "cannot remove the bench's files")?;
        Ok((written, read))
    }

    fn measure(&mut self, phase: Phase, title: &str) -> Result<Measurement> {
        self.progress.show(|| title.into());
        let homes = self.scratch.homes.clone();
        if phase.route == BenchRoute::Engine {
            return self.run_clients(phase, &homes, None, title);
        }
        if let Some(mountpoint) = self.live_mount.clone() {
            for home in homes.iter().filter(|_| !phase.is_write) {
                ControlClient::open(&mountpoint)?.call(format!("evict {}", quoted(home)).as_bytes())?;
            }
            return self.run_clients(phase, &homes, Some(&mountpoint), title);
        }
        let server = Server::start(&homes, self.workload.cache, phase.engine, &self.interruption)?;
        let measured =
            self.run_clients(phase, std::slice::from_ref(&server.mountpoint), Some(&server.mountpoint), title)?;
        server.stop().map(|()| measured)
    }

    fn job(&self, phase: Phase, process: usize, directories: &[PathBuf], mountpoint: Option<&Path>) -> ClientJob {
        ClientJob {
            route: phase.route,
            is_write: phase.is_write,
            files: directories.iter().map(|directory| escaped(directory.join(format!("file-{process}")))).collect(),
            mountpoint: mountpoint.map(escaped),
            gpu: self.workload.gpus.iter().cycle().nth(process).copied().filter(|_| phase.route == BenchRoute::Gpu),
            size: self.workload.size,
            seed: phase.seed.wrapping_add((process as u64) << 48),
            engine: phase.engine,
        }
    }

    fn run_clients(
        &mut self,
        phase: Phase,
        directories: &[PathBuf],
        mountpoint: Option<&Path>,
        title: &str,
    ) -> Result<Measurement> {
        let jobs: Vec<ClientJob> =
            (0..self.workload.processes).map(|process| self.job(phase, process, directories, mountpoint)).collect();
        let bytes = jobs.iter().map(|job| job.size).sum();
        let group = ClientGroup::start(&jobs, &self.interruption)?;
        let before = mountpoint.map(DaemonReading::take).transpose()?;
        let (elapsed, outcomes) = group
            .run(|moved| self.progress.show(|| format!("{title}, {} of {}", format_size(moved), format_size(bytes))))?;
        let after = mountpoint.map(DaemonReading::take).transpose()?;

        let mut measured =
            Measurement { bytes, seconds: elapsed.as_secs_f64(), drive_bytes: bytes, ..Default::default() };
        for outcome in outcomes {
            measured.client_cpu_seconds += outcome.cpu_seconds;
            measured.checked_bytes += outcome.checked_bytes;
            measured.latencies = measured.latencies.merged(outcome.latencies);
            self.notices.extend(outcome.notices);
        }
        if let Some((before, after)) = before.zip(after) {
            after.account(&before, phase.is_write, &mut measured)?;
            measured.latencies_are_cumulative = self.live_mount.is_some();
            self.notices.extend(notices(&after.stats).map(Into::into));
        }
        Ok(measured)
    }
}

struct DaemonReading {
    stats: Value,
    /// Includes the CPU time of its GPU workers.
    cpu_seconds: f64,
}

impl DaemonReading {
    fn take(mountpoint: &Path) -> Result<Self> {
        let stats = read_stats(mountpoint)?;
        // The numbers in the stats are those of the daemon's pid namespace, and so name other processes outside it.
        let daemon = daemon_process(&stats).map(u64::from);
        let workers = items(&stats["gpu"]["workers"]).iter().filter(|_| daemon == stats["pid"].as_u64());
        let processes = workers.filter_map(|worker| worker["pid"].as_u64()).chain(daemon);
        let ticks: u64 = processes.filter_map(stat_of).map(|stat| stat.utime + stat.stime).sum();
        Ok(Self { cpu_seconds: ticks as f64 / rustix::param::clock_ticks_per_second() as f64, stats })
    }

    fn account(&self, before: &Self, is_write: bool, measured: &mut Measurement) -> Result<()> {
        let growth = |now: &Value, then: &Value| now.as_u64().unwrap_or(0).saturating_sub(then.as_u64().unwrap_or(0));
        let direction = if is_write { "written_bytes" } else { "read_bytes" };
        let stores = items(&self.stats["stores"]).iter().zip(items(&before.stats["stores"]));
        measured.drive_bytes = stores.map(|(now, then)| growth(&now[direction], &then[direction])).sum();
        let routes = self.stats["route_bytes"].as_object().into_iter().flatten();
        let routes = routes.map(|(route, now)| (route.clone(), growth(now, &before.stats["route_bytes"][route])));
        measured.route_bytes = routes.filter(|(_, bytes)| *bytes > 0).collect();
        measured.daemon_cpu_seconds = (self.cpu_seconds - before.cpu_seconds).max(0.0);
        measured.latencies = serde_json::from_value(self.stats["engine"].clone()).map_err(std::io::Error::from)?;
        Ok(())
    }
}
