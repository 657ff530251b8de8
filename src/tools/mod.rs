//! The work behind `check`, `export`, `doctor` and `timeline`.

pub mod export;
pub mod offline;
pub mod probe;
pub mod store_probe;
pub mod timeline;
