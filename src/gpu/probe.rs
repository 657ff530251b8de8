//! What this machine offers for GPU transfers, for `spillfs doctor`.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::process::Process;
use super::protocol::{Request, decode_outcome, exchange};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
pub struct GpuSupport {
    /// Whether `libcuda.so.1` loads with every function needed, or why not.
    pub cuda: Result<(), String>,
    /// Whether `libcufile.so.0` loads, and its driver is safe to open.
    pub cufile: Result<(), String>,
    /// Whether the kernel module behind GPUDirect Storage is loaded.
    pub nvidia_fs: bool,
}

impl GpuSupport {
    pub(super) fn new(cuda: Result<(), String>, cufile: Result<(), String>) -> Self {
        Self { cuda, cufile, nvidia_fs: Path::new("/proc/driver/nvidia-fs").exists() }
    }
}

/// This call blocks. Merely loading a library runs its code, so even this happens in a worker.
pub fn probe() -> GpuSupport {
    Process::spawn(TIMEOUT)
        .and_then(|(mut process, socket)| {
            decode_outcome(exchange(&socket, &Request::Probe, &[]).map_err(|error| process.give_up(&error))?.outcome)
        })
        .unwrap_or_else(|error| GpuSupport::new(Err(error.to_string()), Err(error.to_string())))
}
