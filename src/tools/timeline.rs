//! Turns a trace into the JSON that Perfetto opens.

use std::collections::BTreeMap;
use std::io::{BufRead, Read, Write};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::base::error::{Error, Result};
use crate::base::terminal::complain;

const STEP_TRACK: usize = 1;
const STAGE_TRACK: usize = 2;
const FIRST_ACCESS_TRACK: usize = 3;
const LONGEST_LINE: u64 = 1 << 20;

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "lowercase")]
enum Line {
    Read(TraceEvent),
    Write(TraceEvent),
    Mark(TraceEvent),
    Dropped { lines: u64 },
}

#[derive(Deserialize)]
struct TraceEvent {
    time: f64,
    pid: u32,
    step: Option<u64>,
    stage: Option<String>,
    #[serde(default)]
    wait_us: u32,
    #[serde(flatten)]
    details: serde_json::Map<String, Value>,
}

impl TraceEvent {
    /// In whole microseconds, so that rounding cannot make neighbours overlap.
    fn start(&self) -> u64 {
        (self.time * 1e6).round() as u64
    }

    fn end(&self) -> u64 {
        self.start().saturating_add(self.wait_us.into())
    }
}

/// A record with its operation, which a mark lacks.
type Operation = (Option<&'static str>, TraceEvent);

#[derive(Default)]
pub struct Timeline {
    processes: BTreeMap<u32, Vec<Operation>>,
    /// Lines that the daemon left out.
    pub dropped: u64,
}

impl Timeline {
    pub fn read(mut input: impl BufRead) -> Result<Self> {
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

    pub fn write(&self, mut output: impl Write) -> std::io::Result<()> {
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
fn stretches<L: PartialEq>(events: &[Operation], label: impl Fn(&TraceEvent) -> L) -> Vec<(L, u64, u64)> {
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

fn tracks(pid: u32, events: &[Operation]) -> Vec<Value> {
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

    let mut row_ends: Vec<u64> = Vec::new();
    for (operation, record) in events {
        let Some(operation) = operation else { continue };
        let row = row_ends.iter().position(|end| *end <= record.start()).unwrap_or(row_ends.len());
        row_ends.resize(row_ends.len().max(row + 1), 0);
        row_ends[row] = record.end();
        let path = record.details.get("path").and_then(Value::as_str).unwrap_or_default();
        let mut access = slice(FIRST_ACCESS_TRACK + row, &format!("{operation} {path}"), record.start(), record.end());
        access["cat"] = json!(operation);
        access["args"] = json!(record.details);
        access["args"]["step"] = json!(record.step);
        access["args"]["stage"] = json!(record.stage);
        slices.push(access);
    }

    let name = |kind, track, name| json!({"ph": "M", "pid": pid, "tid": track, "name": kind, "args": {"name": name}});
    let rows = (0..row_ends.len()).map(|row| (FIRST_ACCESS_TRACK + row, format!("accesses {}", row + 1)));
    let titles = [(STEP_TRACK, "steps".into()), (STAGE_TRACK, "stages".into())].into_iter().chain(rows);
    slices.extend(titles.map(|(track, title)| name("thread_name", track, title)));
    slices.push(name("process_name", STEP_TRACK, format!("process {pid}")));
    slices
}
