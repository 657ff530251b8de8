//! Small pieces that every layer uses.

pub mod error;
pub mod feed;
pub mod measure;
pub mod mounts;
pub mod notices;
pub mod process;
pub mod ranges;
pub mod size;
pub mod task;
pub mod text;
