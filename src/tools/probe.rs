//! Looks at a mount or a store from a child process, with a time limit.
//!
//! A thread would not do: one that is stuck on a frozen drive keeps its whole process from exiting.

use std::path::Path;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::store_probe;
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::process::own_subcommand;
use crate::base::terminal::say;
use crate::base::text::escaped;
use crate::client::{mountpoint, read_stats};

const TIME_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, ValueEnum)]
pub enum Subject {
    /// Answered with a [`MountReport`].
    Mount,
    /// A store that a mount uses. Answered, like `GivenStore`, with a [`store_probe::StoreReport`].
    MountedStore,
    /// A store, or a path meant to be one.
    GivenStore,
}

#[derive(Serialize, Deserialize)]
pub struct MountReport {
    /// Escaped.
    pub mountpoint: String,
    pub stats: Value,
    /// The user who mounted it.
    pub owner: u32,
}

pub struct Probe {
    output: mpsc::Receiver<std::io::Result<std::process::Output>>,
    deadline: Instant,
}

impl Probe {
    pub fn start(subject: Subject, path: &Path) -> Result<Self> {
        let mut command = own_subcommand("probe");
        command.args(subject.to_possible_value().map(|value| value.get_name().to_owned()));
        // A child that hangs must not hold our own output open.
        command.arg("--").arg(path).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let (sender, output) = mpsc::channel();
        std::thread::Builder::new().spawn(move || sender.send(command.output())).context(|| "cannot start a probe")?;
        Ok(Self { output, deadline: Instant::now() + TIME_LIMIT })
    }

    /// A child that is late is left running, so that it removes its scratch file when the drive answers again.
    pub fn finish<T: DeserializeOwned>(self) -> Result<T> {
        let late = |_| Error::new(Errno::TIMEDOUT, format!("it timed out, with no answer in {TIME_LIMIT:?}"));
        let output = self.output.recv_timeout(self.deadline.saturating_duration_since(Instant::now())).map_err(late)?;
        let output = output.context(|| "cannot start a probe")?;
        serde_json::from_slice(&output.stdout)
            .map_err(|_| Error::io(format!("the probe gave no answer ({})", output.status)))?
    }
}

fn examine_mount(path: &Path) -> Result<MountReport> {
    let mountpoint = mountpoint::served(path)?;
    let stats = read_stats(&mountpoint)?;
    let owner = rustix::fs::stat(mountpoint.join(crate::volume::SPECIAL_DIRECTORY))?.st_uid;
    Ok(MountReport { mountpoint: escaped(mountpoint), stats, owner })
}

/// The child's side.
pub fn answer(subject: Subject, path: &Path) {
    let answer = match subject {
        Subject::Mount => examine_mount(path).map(|report| json!(report)),
        Subject::MountedStore => Ok(json!(store_probe::examine_mounted(path))),
        Subject::GivenStore => store_probe::examine_given(path).map(|report| json!(report)),
    };
    say(json!(answer));
}
