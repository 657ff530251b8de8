//! Unmounting, and waiting until everything is written.

use std::path::Path;
use std::time::{Duration, Instant};

use super::mountpoint::{self, IfBusy, MountState};
use super::{ControlClient, read_stats};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::process::is_running;
use crate::base::text::quoted;

/// A process that has just closed a file may hold the mount a moment longer.
const BUSY_GRACE: Duration = Duration::from_secs(1);

pub fn unmount(mountpoint: &Path) -> Result<()> {
    let outcome = match mountpoint::state(mountpoint) {
        MountState::NotMounted => return Err(Error::invalid(format!("{} is not a spillfs mount", quoted(mountpoint)))),
        MountState::Dead => mountpoint::detach(mountpoint, IfBusy::Detach),
        MountState::Served => stop(mountpoint),
    };
    outcome.context(|| format!("unmounting {}", quoted(mountpoint)))
}

fn stop(mountpoint: &Path) -> Result<()> {
    // Root may unmount another user's private mount, but cannot look inside it.
    let pid = read_stats(mountpoint).ok().and_then(|stats| stats["pid"].as_u64());
    // The daemon writes everything out in any case. Asking first is the only way to hear how that went.
    let flushed = ControlClient::open(mountpoint).map_or(Ok(()), |mut client| client.call(b"sync").map(drop));
    let started = Instant::now();
    loop {
        match mountpoint::detach(mountpoint, IfBusy::Refuse) {
            Err(error) if error.errno == Errno::BUSY && started.elapsed() < BUSY_GRACE => {}
            other => break other?,
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    let mut patience = Some(Instant::now() + Duration::from_secs(5));
    while let Some(pid) = pid.filter(|&pid| is_running(pid as u32)) {
        if patience.take_if(|until| *until < Instant::now()).is_some() {
            tracing::info!("waiting for process {pid}: it is still writing, or the mount lives on elsewhere");
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    flushed.context(|| "it is unmounted, but not everything was written")
}
