//! Transfers between backing files and another process's GPU memory.
//!
//! The daemon never calls CUDA. Each device has a worker process that does, and that can be killed.

mod gpus;
mod import;
mod options;
mod probe;
mod process;
mod protocol;
mod route;
mod staging;
mod supervisor;
mod transfer;
mod worker;

pub use gpus::Gpus;
pub use import::Import;
pub use options::GpuOptions;
pub use probe::probe;
pub use route::{CopyDirection, GpuRoute};
pub use transfer::{FileRange, GpuTransfer};
pub use worker::{ExportedAllocation, run_worker};
