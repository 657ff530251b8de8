//! The worker process: the only place where CUDA and cuFile run.

mod cuda;
mod cufile;
mod cufile_error;
mod cufile_properties;
mod cufile_stream;
mod exported;
mod handles;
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
use std::sync::OnceLock;

use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::{Value, json};

use super::probe::GpuSupport;
use super::protocol::{self, DAEMON_PID_VARIABLE, Reply, Request, SOCKETS};
use crate::base::error::{Error, Result};
pub use exported::ExportedAllocation;
pub use handles::DELETED_FILE_CHECK;
use state::WorkerState;

static STATE: OnceLock<WorkerState> = OnceLock::new();

/// Answers the daemon on the socket that is standard input, until it closes.
pub fn run_worker() -> ExitCode {
    match die_with_daemon().and_then(|()| serve(std::io::stdin().as_fd().try_clone_to_owned()?)) {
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

fn serve(socket: OwnedFd) -> Result<()> {
    let socket = UnixStream::from(socket);
    loop {
        let (request, files) = match protocol::receive(&socket) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            received => received?,
        };
        let mut notices = Vec::new();
        let outcome = answer(request, files, &mut notices);
        let broken = outcome.is_err() && STATE.get().is_some_and(WorkerState::is_broken);
        protocol::send(&socket, &Reply { outcome, notices, broken }, &[])?;
    }
}

/// A thread that fails closes its socket, whereupon the daemon ends the worker.
fn listen(files: Vec<OwnedFd>) -> Result<()> {
    let mut files = files.into_iter();
    for socket in files.by_ref().take(SOCKETS - 1) {
        std::thread::Builder::new().spawn(|| serve(socket))?;
    }
    // The rest is the FUSE connection. It must stay open until this process has ended, and can move no more bytes.
    files.for_each(std::mem::forget);
    Ok(())
}

fn answer(request: Request, files: Vec<OwnedFd>, notices: &mut Vec<String>) -> Result<Value> {
    let state = STATE.get().map(WorkerState::on_this_thread).transpose()?;
    Ok(match (request, state, files.as_slice()) {
        (Request::Probe, ..) => {
            let [cuda, cufile] = [cuda::probe(), cufile::probe()].map(|found| found.map_err(|why| why.to_string()));
            json!(GpuSupport::new(cuda, cufile))
        }
        (Request::Listen, ..) => listen(files).map(|()| Value::Null)?,
        (Request::ListDevices, ..) => json!(cuda::device_ids()?),
        (Request::CheckGpudirect, ..) => cufile::check_gpudirect().map(|()| Value::Null)?,
        (Request::Start { device }, None, [staging]) => {
            _ = STATE.set(WorkerState::start(device, staging, notices)?);
            Value::Null
        }
        (Request::OpenCufile { options, compat_mode }, Some(state), _) => {
            json!(state.open_cufile(&options, compat_mode, notices)?)
        }
        (Request::Import { import, source }, Some(state), _) => json!(state.import(import, source, notices)?),
        (Request::Close { import }, Some(state), _) => {
            state.close(import);
            Value::Null
        }
        (Request::Copy { import, direction, staging_offset, gpu_offset, len }, Some(state), _) => {
            state.copy(import, direction, staging_offset as u64, gpu_offset, len as u64)?;
            Value::Null
        }
        (Request::Transfer { import, direction, extents }, Some(state), files) => {
            json!(state.transfer(import, direction, files, &extents)?)
        }
        _ => return Err(Error::io("the GPU worker got a request out of turn")),
    })
}
