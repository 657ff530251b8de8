//! Transfers between backing files and another process's GPU memory.
//!
//! The daemon never calls CUDA. Each device has a worker process that does, and that can be killed.

mod device;
mod gpus;
mod import;
mod options;
mod probe;
mod process;
mod protocol;
mod resource_pool;
mod route;
mod self_test;
mod staging;
mod supervisor;
mod survey;
mod transfer;
mod worker;

pub use gpus::{Gpus, Preference, WorkersInUse};
pub use import::Import;
pub use options::GpuOptions;
pub use probe::probe;
pub use route::{CopyDirection, GpuRoute};
pub use transfer::{FileRange, GpuTransfer};
pub use worker::{DELETED_FILE_CHECK, ExportedAllocation, run_worker};
