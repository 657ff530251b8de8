//! What to keep and what to fetch next. Pure logic: no I/O, no clock of its own.

mod advisor;
mod history;
mod keeper;
mod pace;
mod pause;
mod plan;
mod rhythm;
mod streams;

pub use advisor::{Access, Advice, Advisor, AdvisorStats, Limits};
pub use keeper::{Keeper, Outlook, Priority};
pub use plan::{MOST_PLANNED_BLOCKS, PlannedAccess};
pub use streams::Streams;
