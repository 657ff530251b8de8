//! Waiting for the write-backs of mapped pages that the kernel has queued for us.
//!
//! Before Linux 6.16 no notification waits for those write-backs. So this module waits at each stage that one passes
//! through: the kernel's queues, the FUSE thread that reads it, and its entry into the file's range lock.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::base::error::{Context, Errno, Error, Result};
use crate::base::process::{kernel_release, status_of, version_of};

/// While the kernel waits for this many answers, it holds further write-backs in a queue that we cannot see.
pub const MOST_BACKGROUND_REQUESTS: u16 = 128;
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub struct WriteBacks {
    are_awaited_by_kernel: bool,
    /// Write-backs that have been read from the kernel, and are not yet in their file's queue.
    arriving: AtomicU32,
    /// Reads and writes of any kind that have not been answered.
    unanswered: AtomicU32,
    /// How often `unanswered` has reached the kernel's limit.
    times_at_limit: AtomicU32,
}

/// Counts a read or write until it is dropped.
pub struct Unanswered(Option<Arc<WriteBacks>>);

impl Drop for Unanswered {
    fn drop(&mut self) {
        self.0.as_ref().map(|counts| counts.unanswered.fetch_sub(1, SeqCst));
    }
}

impl WriteBacks {
    pub fn new() -> Arc<Self> {
        let (are_awaited_by_kernel, (arriving, unanswered, times_at_limit)) =
            (version_of(&kernel_release()) >= [6, 16], Default::default());
        Arc::new(Self { are_awaited_by_kernel, arriving, unanswered, times_at_limit })
    }

    pub fn while_queueing<T>(&self, queue: impl FnOnce() -> T) -> T {
        self.arriving.fetch_add(1, SeqCst);
        let queued = queue();
        self.arriving.fetch_sub(1, SeqCst);
        queued
    }

    pub fn count_request(self: &Arc<Self>) -> Unanswered {
        if self.are_awaited_by_kernel {
            return Unanswered(None);
        }
        if self.unanswered.fetch_add(1, SeqCst) + 1 == u32::from(MOST_BACKGROUND_REQUESTS) {
            self.times_at_limit.fetch_add(1, SeqCst);
        }
        Unanswered(Some(self.clone()))
    }

    /// Blocks until every write-back that the kernel had queued has taken its range.
    pub fn await_all(&self, connection: &OwnedFd) -> Result<()> {
        if self.are_awaited_by_kernel {
            return Ok(());
        }
        let deadline = Instant::now() + LONGEST_WAIT;
        let wait_while = |condition: &dyn Fn() -> bool| {
            while condition() {
                if Instant::now() > deadline {
                    let cause = "the mount is too busy to be sure that it has all that was stored through mappings";
                    return Err(Error::new(Errno::TIMEDOUT, cause));
                }
                std::thread::sleep(Duration::from_micros(20));
            }
            Ok(())
        };
        loop {
            let times_at_limit = self.times_at_limit.load(SeqCst);
            wait_while(&|| self.unanswered.load(SeqCst) >= MOST_BACKGROUND_REQUESTS.into())?;
            wait_while(&|| has_requests(connection))?;
            for thread in std::fs::read_dir("/proc/self/task").context(|| "cannot wait for mapped writes")? {
                let thread = Path::new("self/task").join(thread?.file_name());
                let before = sleeps_if_running(&thread);
                wait_while(&|| before.is_some() && sleeps_if_running(&thread) == before)?;
            }
            wait_while(&|| self.arriving.load(SeqCst) > 0)?;
            if self.times_at_limit.load(SeqCst) == times_at_limit {
                return Ok(());
            }
        }
    }
}

fn has_requests(connection: &OwnedFd) -> bool {
    let mut queue = [PollFd::new(connection, PollFlags::IN)];
    poll(&mut queue, Some(&Timespec::default())).is_err() || queue[0].revents() == PollFlags::IN
}

/// The count of voluntary context switches of a running FUSE thread; `None` for any other thread. A FUSE thread that
/// has gone to sleep has handed on the request that it had read.
fn sleeps_if_running(thread: &Path) -> Option<u64> {
    let status =
        status_of(thread.display()).filter(|it| it.name.starts_with("fuser-") && !it.state.starts_with('S'))?;
    Some(status.voluntary_ctxt_switches.unwrap_or(0))
}
