//! The work behind `check`, `export`, `doctor` and `timeline`.

pub mod check;
pub mod doctor;
pub mod export;
mod offline;
pub mod probe;
mod store_probe;
pub mod timeline;
