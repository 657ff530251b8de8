//! The worker process: the only place where CUDA and cuFile run.

mod cuda;
mod cufile;
mod cufile_error;
mod cufile_properties;
mod exported;
mod library;
mod pipeline;
mod state;

#[cfg(test)]
#[path = "../../../tests/cuda_double/real_cufile.rs"]
mod real_cufile;

use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::{Value, json};

use super::probe::GpuSupport;
use super::protocol::{self, DAEMON_PID_VARIABLE, Reply, Request};
use crate::base::error::{Error, Result};
pub use exported::ExportedAllocation;
use state::WorkerState;

/// Answers the daemon on the socket that is standard input, until it closes.
pub fn run_worker() -> ExitCode {
    match die_with_daemon().and_then(|()| serve()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("spillfs gpu-worker: {error}");
            ExitCode::FAILURE
        }
    }
}

/// A worker stuck in a CUDA call would never notice its socket closing.
fn die_with_daemon() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // The daemon may have died before the signal was armed.
    if std::env::var(DAEMON_PID_VARIABLE) != Ok(std::os::unix::process::parent_id().to_string()) {
        return Err(Error::invalid("only a running spillfs daemon starts this command"));
    }
    Ok(())
}

fn serve() -> Result<()> {
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut state = None;
    loop {
        let (request, files) = match protocol::receive(&socket) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            received => received?,
        };
        let mut notices = Vec::new();
        let outcome = answer(&mut state, request, files, &mut notices);
        let reply = Reply {
            broken: outcome.is_err() && state.as_ref().is_some_and(|state| state.drain().is_err()),
            outcome,
            imports: state.as_ref().map_or(0, WorkerState::imports),
            notices,
        };
        protocol::send(&socket, &reply, &[])?;
    }
}

fn answer(
    state: &mut Option<WorkerState>,
    request: Request,
    files: Vec<OwnedFd>,
    notices: &mut Vec<String>,
) -> Result<Value> {
    Ok(match (request, state.as_mut(), files.as_slice()) {
        (Request::Probe, ..) => {
            let [cuda, cufile] = [cuda::probe(), cufile::probe()].map(|found| found.map_err(|why| why.to_string()));
            json!(GpuSupport::new(cuda, cufile))
        }
        (Request::Start { device }, None, [staging, connection @ ..]) => {
            // Closed only by this process's end, after which it moves no more bytes.
            std::mem::forget(connection.first().map(OwnedFd::try_clone).transpose()?);
            *state = Some(WorkerState::start(device, staging, notices)?);
            Value::Null
        }
        (Request::OpenCufile(options), Some(state), _) => json!(state.open_cufile(&options, notices)?),
        (Request::Import { import, handle }, Some(state), _) => json!(state.import(import, &handle, notices)?),
        (Request::Close { import }, Some(state), _) => {
            state.close(import);
            Value::Null
        }
        (Request::Copy { import, direction, staging_offset, gpu_offset, len }, Some(state), _) => {
            state.copy(import, direction, staging_offset as u64, gpu_offset, len as u64)?;
            Value::Null
        }
        (Request::Transfer { import, direction, extents }, Some(state), files) => {
            json!(state.transfer(import, direction, files, &extents, notices)?)
        }
        _ => return Err(Error::io("the GPU worker got a request out of turn")),
    })
}
