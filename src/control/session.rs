//! One open of the control file.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Control;
use super::buffers::Buffers;
use super::checked_transfer::CheckedTransfer;
use super::fallbacks::NO_SESSION;
use super::job::Membership;
use super::lines::Lines;
use super::view::View;
use crate::base::error::{Errno, Error, Result};
use crate::base::line_queue::LineQueue;
use crate::base::process::Caller;
use crate::base::quota::{Quota, Share, Users};
use crate::base::range_lock::{Claim, LockMode, RangeLock};
use crate::base::ranges::EVERYTHING;
use crate::gpu::WorkersInUse;
use crate::store::Entry;
use crate::volume::AssuredTurns;

pub const MOST_TICKETS: u64 = 4096;

/// A ticket's share of the session's quota, and of the mount's.
pub type TicketShares = (Share, Share);

pub struct Session {
    pub(super) control: Arc<Control>,
    pub(super) buffers: Mutex<Buffers>,
    pub(super) gpu_workers: WorkersInUse,
    pub(super) client: u32,
    pub(super) view: View,
    /// `None` if it was opened only for writing.
    pub replies: Option<Arc<LineQueue>>,
    pub(super) uid: u32,
    pub(super) input: Mutex<Input>,
    pub(super) tickets: Arc<Quota>,
    pub(super) turns: Arc<AssuredTurns>,
    /// A command on a directory claims all of this exclusively, and those on files share it.
    order: RangeLock,
    pub(super) membership: Mutex<Option<Membership>>,
    _share: Share,
}

#[derive(Default)]
pub(super) struct Input {
    pub lines: Lines,
    pub commands: u64,
    pub batch: Option<Batch>,
    /// The first refusal that neither a write nor a reply could report.
    pub unreported: Option<Error>,
}

/// A batch whose `end` has not come yet.
pub(super) struct Batch {
    pub ticket: u64,
    /// `None` once it has been refused.
    pub transfers: Option<Vec<(CheckedTransfer, TicketShares)>>,
}

/// An id for a client whose pid the daemon cannot see. No process has that number, and with it the learner and the
/// drives' queues still tell clients apart.
fn unseen_client() -> u32 {
    const FIRST: u32 = 1_000_000_000;
    static COUNT: AtomicU32 = AtomicU32::new(0);
    FIRST + COUNT.fetch_add(1, Relaxed) % FIRST
}

impl Session {
    /// Its paths start at `root`.
    pub fn open(control: &Arc<Control>, caller: &Caller, root: Arc<Entry>, is_readable: bool) -> Result<Arc<Self>> {
        let share = control.sessions.take(caller.uid, 1);
        Ok(Arc::new(Self {
            _share: share.inspect_err(|_| control.fallbacks.note(NO_SESSION, &control.volume.notices))?,
            view: View::new(root),
            control: control.clone(),
            buffers: Mutex::default(),
            gpu_workers: WorkersInUse::default(),
            client: if caller.thread == 0 { unseen_client() } else { caller.process() },
            replies: is_readable.then(|| Arc::new(LineQueue::counted_in(control.unread_bytes.clone()))),
            uid: caller.uid,
            input: Mutex::default(),
            turns: Arc::default(),
            order: RangeLock::default(),
            membership: Mutex::default(),
            tickets: Quota::new(
                MOST_TICKETS,
                Users::One,
                "tickets may be pending in a session; wait for some",
                Errno::AGAIN,
            ),
        }))
    }

    /// Granted once the earlier commands on directories have ended. Later ones wait for it, granted or not.
    pub(super) fn queue_file_command(&self) -> Claim {
        self.order.claim(EVERYTHING, LockMode::Shared)
    }

    /// Granted once all earlier commands on files and directories have ended.
    pub(super) fn queue_directory_command(&self) -> Claim {
        self.order.claim(EVERYTHING, LockMode::Exclusive)
    }

    pub(super) fn take_ticket(&self) -> Result<TicketShares> {
        Ok((self.tickets.take(self.uid, 1)?, self.control.tickets.take(self.uid, 1)?))
    }
}
