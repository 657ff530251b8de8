//! What to keep and what to fetch next. Pure logic: no I/O, no clock of its own.
//!
//! Time is counted in *ticks*: the bytes that all clients have read and written so far.

mod access;
mod client;
mod eviction;
mod history;
mod idle_timer;
mod learned;
mod lookahead;
mod pause;
mod period;
mod plan;
mod predictor;
mod read_ahead;
mod sizing;
mod use_order;
mod working_set;

pub use access::{Access, Prediction, PredictorLimits};
pub use eviction::{Class, EvictionOrder, Forecast, NextUse, Priority, idle_between};
pub use history::first_address;
pub use lookahead::Fetch;
pub use plan::PlannedAccess;
#[cfg(test)]
pub use predictor::PredictorStats;
pub use predictor::{Client, Predictor};
pub use read_ahead::ReadAhead;
pub use sizing::{Allowance, Situation};
pub use use_order::{CountedFile, MOST_READS, RelativePath, UseOrder};
