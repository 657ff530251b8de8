//! What to keep and what to fetch next. Pure logic: no I/O, no clock of its own.

mod eviction;
mod history;
mod idle_timer;
mod pause;
mod period;
mod plan;
mod predictor;
mod read_ahead;

pub use eviction::{EvictionOrder, NextUse, Priority};
pub use plan::{MOST_PLANNED_BLOCKS, PlannedAccess};
pub use predictor::{Access, Prediction, Predictor, PredictorLimits, PredictorStats};
pub use read_ahead::ReadAhead;
