//! Small pieces that every layer uses.

pub mod allocator;
pub mod blocking_limit;
pub mod credentials;
pub mod error;
pub mod global_lock;
pub mod inherited;
pub mod line_queue;
pub mod measure;
pub mod memory;
pub mod mounts;
pub mod notices;
pub mod process;
pub mod quota;
pub mod range_lock;
pub mod ranges;
pub mod size;
pub mod spare_threads;
pub mod task;
pub mod terminal;
pub mod text;
