//! NVMe swap space for tensors, as a FUSE mountpoint.

mod base;
mod engine;
mod store;
