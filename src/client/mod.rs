//! A mount from the outside: finding it, asking it, and taking it down.

pub mod mountpoint;
mod processes;
mod session;
mod stats;
mod stuck_daemon;
mod unmount;

pub use processes::daemon_process;
pub use session::{ControlClient, field};
pub use stats::{items, notices, read_stats};
pub use stuck_daemon::{end_stuck_daemons, watch_for_stuck_daemons};
pub use unmount::{STOP_JOB_DAEMON, unmount};
