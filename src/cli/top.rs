//! `spillfs top`

use std::io::{IsTerminal, Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use serde_json::Value;

use super::keyboard::Keyboard;
use super::options::{parse_duration, up_to};
use super::stats::summary;
use crate::base::error::{Errno, Error, Result};
use crate::base::text::quoted;
use crate::client::{mountpoint, read_stats};

#[derive(clap::Args)]
pub struct Arguments {
    /// The mount to watch [default: $SPILLFS_DIR, or your only mount]
    mountpoint: Option<PathBuf>,

    /// Time between frames, as in 2, 0.5s or 200ms
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    interval: Duration,

    /// Stop after this many frames [default: run until q or Ctrl-C]
    #[arg(long, value_name = "N", value_parser = up_to(u32::MAX.into()))]
    count: Option<usize>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let mountpoint = mountpoint::served_or_default(arguments.mountpoint.as_deref())?;
    let gone = || Error::new(Errno::NOTCONN, format!("the daemon of {} is gone", quoted(&mountpoint)));
    let mut before = read_stats(&mountpoint)?;
    let keyboard = Keyboard::listen();
    for _ in 0..arguments.count.unwrap_or(usize::MAX) {
        match &keyboard {
            Some(keyboard) if keyboard.quits_within(arguments.interval) => break,
            Some(_) => {}
            None => std::thread::sleep(arguments.interval),
        }
        let now = read_stats(&mountpoint).map_err(|error| match error.errno {
            Errno::NOENT | Errno::NOTCONN | Errno::CONNABORTED => gone(),
            _ => error,
        })?;
        // A restarted daemon's counters start again from zero. In a container it may have the same pid, so check the
        // uptime too.
        let uptime = |stats: &Value| stats["uptime_seconds"].as_f64().unwrap_or(0.0);
        if now["pid"] != before["pid"] || uptime(&now) - uptime(&before) < arguments.interval.as_secs_f64() {
            return Err(gone());
        }
        let lines = summary(&now, &before);
        let frame = match stdout().is_terminal() {
            // Overwrites the last frame instead of clearing it, which would flicker.
            true => format!("\x1b[H{}\x1b[K\n\x1b[J", lines.join("\x1b[K\n")),
            false => format!("{}\n\n", lines.join("\n")),
        };
        if stdout().write_all(frame.as_bytes()).and_then(|()| stdout().flush()).is_err() {
            break;
        }
        before = now;
    }
    Ok(ExitCode::SUCCESS)
}
