//! `spillfs timeline`

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, BufWriter, IsTerminal, Read, Write, stdin, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use serde::Deserialize;
use serde_json::{Value, json};

use super::output::complain;
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::mounts;
use crate::base::text::quoted;

const STEP_TRACK: usize = 1;
const STAGE_TRACK: usize = 2;
const FIRST_LANE: usize = 3;
const LONGEST_LINE: u64 = 1 << 20;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  timeout 10 cat /mnt/spill/.spillfs/trace | spillfs timeline > timeline.json")]
pub struct Arguments {
    /// Lines saved from .spillfs/trace [default: standard input]
    trace_file: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "lowercase")]
enum Line {
    Read(Record),
    Write(Record),
    Mark(Record),
    Dropped { lines: u64 },
}

#[derive(Deserialize)]
struct Record {
    time: f64,
    pid: u32,
    step: Option<u64>,
    stage: Option<String>,
    #[serde(default)]
    wait_us: u32,
    #[serde(flatten)]
    details: serde_json::Map<String, Value>,
}

impl Record {
    /// In whole microseconds, so that rounding cannot make neighbours overlap.
    fn start(&self) -> u64 {
        (self.time * 1e6).round() as u64
    }

    fn end(&self) -> u64 {
        self.start().saturating_add(self.wait_us.into())
    }
}

/// A record with its operation, which a mark lacks.
type Event = (Option<&'static str>, Record);

#[derive(Default)]
struct Trace {
    processes: BTreeMap<u32, Vec<Event>>,
    dropped: u64,
}

impl Trace {
    fn read(mut input: impl BufRead) -> Result<Self> {
        let (mut trace, mut line) = (Self::default(), Vec::new());
        for number in 1u64.. {
            line.clear();
            if input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? == 0 {
                break;
            }
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            let (operation, record) = match serde_json::from_slice(text) {
                _ if text.is_empty() => continue,
                Ok(Line::Read(record)) => (Some("read"), record),
                Ok(Line::Write(record)) => (Some("write"), record),
                Ok(Line::Mark(record)) => (None, record),
                Ok(Line::Dropped { lines }) => {
                    trace.dropped = trace.dropped.saturating_add(lines);
                    continue;
                }
                Err(error) if error.is_eof() && input.fill_buf()?.is_empty() => {
                    complain(format_args!("line {number}, the last, is cut short and left out"));
                    break;
                }
                Err(error) => {
                    let why = error.to_string();
                    let why = why.split(" at line ").next().unwrap_or_default();
                    return Err(Error::invalid(format!("line {number} is not from a spillfs trace: {why}")));
                }
            };
            trace.processes.entry(record.pid).or_default().push((operation, record));
        }
        // An access is traced when it ends.
        trace.processes.values_mut().for_each(|events| events.sort_by_key(|(_, record)| record.start()));
        Ok(trace)
    }

    fn write(&self, mut output: impl Write) -> std::io::Result<()> {
        write!(output, r#"{{"displayTimeUnit":"ms","otherData":{{"dropped_lines":{}}},"traceEvents":["#, self.dropped)?;
        let events = self.processes.iter().flat_map(|(pid, events)| tracks(*pid, events));
        for (index, event) in events.enumerate() {
            write!(output, "{}\n{event}", if index == 0 { "" } else { "," })?;
        }
        writeln!(output, "\n]}}")?;
        output.flush()
    }
}

/// The stretches over which `label` stays the same. Each lasts until the next, and the last until the last event ends.
fn stretches<L: PartialEq>(events: &[Event], label: impl Fn(&Record) -> L) -> Vec<(L, u64, u64)> {
    let end = events.iter().map(|(_, record)| record.end()).max().unwrap_or(0);
    let mut stretches: Vec<(L, u64, u64)> = Vec::new();
    let mut has_marked = false;
    for (operation, record) in events {
        // An access carries the marks in force at its end, so it counts only until the process sets its own.
        has_marked |= operation.is_none();
        let label = label(record);
        if (has_marked && operation.is_some()) || stretches.last().is_some_and(|last| last.0 == label) {
            continue;
        }
        if let Some(last) = stretches.last_mut() {
            last.2 = record.start();
        }
        stretches.push((label, record.start(), end));
    }
    stretches
}

fn tracks(pid: u32, events: &[Event]) -> Vec<Value> {
    let slice = |track: usize, name: &str, start: u64, end: u64| {
        let duration = end - start;
        json!({"ph": "X", "pid": pid, "tid": track, "name": name, "ts": start, "dur": duration})
    };
    let mut slices = Vec::new();
    for (step, start, end) in stretches(events, |record| record.step) {
        slices.extend(step.map(|step| slice(STEP_TRACK, &format!("step {step}"), start, end)));
    }
    for ((_, stage), start, end) in stretches(events, |record| (record.step, record.stage.clone())) {
        slices.extend(stage.map(|stage| slice(STAGE_TRACK, &stage, start, end)));
    }

    let mut lane_ends: Vec<u64> = Vec::new();
    for (operation, record) in events {
        let Some(operation) = operation else { continue };
        let lane = lane_ends.iter().position(|end| *end <= record.start()).unwrap_or(lane_ends.len());
        lane_ends.resize(lane_ends.len().max(lane + 1), 0);
        lane_ends[lane] = record.end();
        let path = record.details.get("path").and_then(Value::as_str).unwrap_or_default();
        let mut access = slice(FIRST_LANE + lane, &format!("{operation} {path}"), record.start(), record.end());
        access["cat"] = json!(operation);
        access["args"] = json!(record.details);
        access["args"]["step"] = json!(record.step);
        access["args"]["stage"] = json!(record.stage);
        slices.push(access);
    }

    let name = |kind, track, name| json!({"ph": "M", "pid": pid, "tid": track, "name": kind, "args": {"name": name}});
    let lanes = (0..lane_ends.len()).map(|lane| (FIRST_LANE + lane, format!("accesses {}", lane + 1)));
    let titles = [(STEP_TRACK, "steps".into()), (STAGE_TRACK, "stages".into())].into_iter().chain(lanes);
    slices.extend(titles.map(|(track, title)| name("thread_name", track, title)));
    slices.push(name("process_name", STEP_TRACK, format!("process {pid}")));
    slices
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let trace = match arguments.trace_file.as_ref().filter(|path| path.as_os_str() != "-") {
        Some(path) => {
            let home = super::mountpoint::resolved(path)?;
            if home.ends_with(".spillfs/trace") && mounts::holding(&home).is_some_and(|mount| mount.is_spillfs()) {
                return Err(Error::invalid("the live trace never ends; save some first, with `timeout 10 cat`"));
            }
            let file = std::fs::File::open(path).map_err(Error::from);
            file.and_then(|file| Trace::read(BufReader::new(file))).context(|| quoted(path))?
        }
        None if stdin().is_terminal() => return Err(Error::invalid("give a trace file, or pipe one in")),
        None => Trace::read(stdin().lock())?,
    };
    if trace.dropped > 0 {
        complain(format_args!("the daemon dropped {} lines, because the trace was read too slowly", trace.dropped));
    }
    match trace.write(BufWriter::new(stdout().lock())).context(|| "cannot write the timeline") {
        Err(error) if error.errno != Errno::PIPE => Err(error),
        _ => Ok(ExitCode::SUCCESS),
    }
}
