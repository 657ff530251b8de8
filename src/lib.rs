//! NVMe swap space for tensors, as a FUSE mountpoint.

mod base;
mod cache;
mod engine;
mod policy;
mod store;
mod volume;
