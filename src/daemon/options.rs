//! What a daemon is started with.

use std::net::SocketAddr;
use std::path::PathBuf;

use crate::control::JobIdentity;
use crate::engine::EngineOptions;
use crate::fuse::MountOptions;
use crate::gpu::GpuOptions;
use crate::store::SetOptions;
use crate::volume::{Limit, VolumeOptions};

pub struct DaemonOptions {
    pub mountpoint: PathBuf,
    /// For a scratch volume, the paths are those that its directories are made in.
    pub set: SetOptions,
    pub engine: EngineOptions,
    pub volume: VolumeOptions,
    pub fuse: MountOptions,
    pub gpu: GpuOptions,
    /// Directories to make expendable, relative to the mountpoint.
    pub expendable: Vec<(PathBuf, Limit)>,
    pub log: Option<PathBuf>,
    pub metrics: Option<SocketAddr>,
    pub job: Option<JobOptions>,
}

/// For the daemon of `spillfs run`.
pub struct JobOptions {
    pub identity: JobIdentity,
    pub has_temporary_mountpoint: bool,
}
