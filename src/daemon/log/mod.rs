//! Where log lines go. Logging never fails: a line that a full drive or a closed pipe refuses is dropped.

mod file;
mod rate_limit;

use std::io::{Write, stderr};
use std::path::Path;
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::base::error::{Context, Result};
use crate::base::text::quoted;
use file::LogFile;
use rate_limit::{Admission, CallSite, RateLimit};

/// The target of the lines that count omissions, which are never omitted themselves.
const OMISSIONS: &str = "omissions";
const OMISSIONS_INTERVAL: Duration = Duration::from_secs(2);

enum LogSink {
    Stderr,
    /// With the lines that the file is to get once it is open.
    StderrAndBacklog(Vec<u8>),
    StderrAndFile(LogFile),
    File(LogFile),
}

static SINK: Mutex<LogSink> = Mutex::new(LogSink::Stderr);
static RATE_LIMIT: LazyLock<Mutex<RateLimit>> = LazyLock::new(Mutex::default);
/// Lines of a lower level go only to a file.
static STDERR_LEVEL: OnceLock<LevelFilter> = OnceLock::new();

pub fn start(usual_stderr_level: LevelFilter) {
    let chosen = std::env::var("SPILLFS_LOG").ok().and_then(|level| level.trim().parse().ok());
    let level = chosen.unwrap_or(LevelFilter::INFO);
    STDERR_LEVEL.get_or_init(|| chosen.unwrap_or(usual_stderr_level));
    let of_fuser = if level == LevelFilter::TRACE { level } else { level.min(LevelFilter::ERROR) };
    let targets = Targets::new().with_default(level).with_target("fuser", of_fuser);
    let format = tracing_subscriber::fmt().with_writer(LineWriters).with_target(false).log_internal_errors(false);
    _ = format.with_max_level(level).finish().with(targets).try_init();
}

/// Keeps lines for [`open_file`], since the store that holds the file may not exist yet.
pub fn keep_backlog() {
    *SINK.lock() = LogSink::StderrAndBacklog(Vec::new());
}

/// Writes the backlog to a file, and from now on every line.
pub fn open_file(path: &Path) -> Result<()> {
    let mut file = LogFile::open(path).context(|| format!("cannot open the log {}", quoted(path)))?;
    let mut sink = SINK.lock();
    if let LogSink::StderrAndBacklog(backlog) = &*sink {
        _ = file.append(backlog);
    }
    *sink = LogSink::StderrAndFile(file);
    Ok(())
}

/// Points standard error at the log file, so that a panic lands there too, or else at `nothing`.
pub fn replace_stderr(nothing: &std::fs::File) -> Result<()> {
    let mut sink = SINK.lock();
    match std::mem::replace(&mut *sink, LogSink::Stderr) {
        LogSink::StderrAndFile(mut file) => {
            file.become_stderr()?;
            *sink = LogSink::File(file);
        }
        _ => rustix::stdio::dup2_stderr(nothing)?,
    }
    Ok(())
}

/// Says how many lines each statement has had left out since the last call.
pub fn report_omissions() {
    // Keeps the process from exiting between another thread's taking the counts and its writing them.
    static REPORTING: Mutex<()> = Mutex::new(());
    let _reporting = REPORTING.lock();
    let omissions = RATE_LIMIT.lock().take_omissions();
    for (CallSite { place, level }, count) in omissions {
        let text = format!("left out {count} lines from {place}, which logs too often");
        // The report must pass any filter that the omitted lines passed.
        match level {
            Level::ERROR => tracing::error!(target: OMISSIONS, "{text}"),
            _ => tracing::warn!(target: OMISSIONS, "{text}"),
        }
    }
}

fn admits(site: CallSite, length: usize) -> bool {
    let admission = RATE_LIMIT.lock().judge(site, length, Instant::now());
    if admission == Admission::OmitAndScheduleReport {
        let reporter = std::thread::Builder::new().spawn(|| {
            std::thread::sleep(OMISSIONS_INTERVAL);
            report_omissions();
        });
        if reporter.is_err() {
            RATE_LIMIT.lock().report_was_not_scheduled();
        }
    }
    admission == Admission::Write
}

struct LineWriters;

/// Gets one whole line in one call. Without a call site it has no limit.
struct LineWriter(Option<CallSite>);

impl MakeWriter<'_> for LineWriters {
    type Writer = LineWriter;

    fn make_writer(&self) -> LineWriter {
        LineWriter(None)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> LineWriter {
        LineWriter((event.target() != OMISSIONS).then(|| CallSite::of(event)))
    }
}

impl Write for LineWriter {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let is_for_stderr = self.0.as_ref().zip(STDERR_LEVEL.get()).is_none_or(|(site, least)| site.level <= *least);
        if self.0.take().is_none_or(|site| admits(site, line.len())) {
            let mut sink = SINK.lock();
            if is_for_stderr && !matches!(*sink, LogSink::File(_)) {
                _ = stderr().write_all(line);
            }
            match &mut *sink {
                LogSink::Stderr => {}
                LogSink::StderrAndBacklog(backlog) => backlog.extend(line),
                LogSink::StderrAndFile(file) | LogSink::File(file) => _ = file.append(line),
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
