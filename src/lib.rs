//! NVMe swap space for tensors, as a FUSE mountpoint.
//!
//! The interfaces that stay stable are the command line, the mount, its control file and the Python
//! package. This library only runs the command line.

mod base;
mod bench;
mod cache;
mod cli;
mod client;
mod control;
mod daemon;
mod engine;
mod fuse;
mod gpu;
mod policy;
mod store;
mod tools;
mod volume;

pub use cli::run;

// These tests work on the volume with no mount, which is not public.
#[cfg(test)]
#[path = "../tests/unit/mod.rs"]
mod tests;
