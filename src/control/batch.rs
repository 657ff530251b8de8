//! Many small transfers under one ticket: the lines from `batch` to `end`.

use std::sync::Arc;

use futures::{StreamExt, future, stream};
use parking_lot::Mutex;

use super::Session;
use super::checked_transfer::CheckedTransfer;
use super::command::{Command, Target};
use super::reply::{Fields, Started, later};
use super::session::{Batch, TicketShares};
use crate::base::credentials::Credentials;
use crate::base::error::{Errno, Error, Result};
use crate::base::task;

pub const LONGEST_BATCH: usize = 1024;
/// Opening and publishing take a core each, so a batch runs as several tasks, with this many files open in each.
const FILES_A_TASK: usize = 16;
const MOST_TASKS: usize = 8;

impl Batch {
    pub fn new(ticket: u64) -> Self {
        Self { ticket, transfers: Some(Vec::new()) }
    }

    /// The first bad line refuses the batch. The rest are passed over.
    pub fn add(&mut self, session: &Session, command: Result<Command>) -> Result<()> {
        let Some(mut transfers) = self.transfers.take() else { return Ok(()) };
        let checked = command.and_then(|command| match command {
            _ if transfers.len() == LONGEST_BATCH => {
                Err(Error::new(Errno::TOOBIG, format!("a batch has at most {LONGEST_BATCH} lines")))
            }
            Command::Transfer(transfer) if transfer.fits_a_batch() => {
                Ok((CheckedTransfer::new(transfer, &session.buffers)?, session.take_ticket()?))
            }
            _ => Err(Error::invalid("only `read PATH` and `publish PATH` may stand between `batch` and `end`")),
        });
        transfers
            .push(checked.map_err(|error| error.while_doing(format!("line {} of the batch", transfers.len() + 1)))?);
        self.transfers = Some(transfers);
        Ok(())
    }

    /// `None` if the batch was refused, and so has already been answered.
    pub fn start(self, session: &Arc<Session>, caller: &Credentials) -> Option<Result<Started>> {
        let transfers = self.transfers?;
        let is_absolute = |target: &Target| matches!(target, Target::Path(given) if given.path.is_absolute());
        if transfers.iter().any(|(checked, _)| is_absolute(&checked.transfer.target)) {
            session.view.mounts(&session.control, &caller.caller);
        }
        let tasks = transfers.len().div_ceil(2).min(task::cores()).min(MOST_TASKS);
        let waiting = Arc::new(Mutex::new(transfers.into_iter().enumerate()));
        let (session, caller) = (session.clone(), Arc::new(caller.captured()));
        Some(later(async move {
            let share = |_| {
                let (session, caller, waiting) = (session.clone(), caller.clone(), waiting.clone());
                task::in_parallel(async move {
                    let (session, caller) = (&session, &*caller);
                    let run = |(index, (checked, shares))| async move {
                        let _until_it_ends: TicketShares = shares;
                        (index, run(session, caller, checked).await)
                    };
                    let lines = stream::iter(std::iter::from_fn(move || waiting.lock().next()));
                    lines.map(run).buffer_unordered(FILES_A_TASK).collect::<Vec<_>>().await
                })
            };
            let mut outcomes = future::join_all((0..tasks).map(share)).await.concat();
            outcomes.sort_unstable_by_key(|(index, _)| *index);
            Ok(summary(outcomes.into_iter().map(|(_, outcome)| outcome).collect()))
        }))
    }
}

/// Gives the bytes moved. A reply has no room for the length of each read, so one that is cut short fails.
async fn run(session: &Arc<Session>, caller: &Credentials, checked: CheckedTransfer) -> Result<u64> {
    let wanted = checked.span();
    task::leave_io_thread().await;
    match session.open_transfer(caller, checked)?.await?.bytes {
        bytes if wanted.start + bytes == wanted.end => Ok(bytes),
        _ => Err(Error::new(Errno::NODATA, format!("the file ends before byte {}", wanted.end))),
    }
}

fn summary(outcomes: Vec<Result<u64>>) -> Fields {
    let errno = |outcome: &Result<u64>| outcome.as_ref().map_or_else(|error| error.errno.raw_os_error(), |_| 0);
    let errnos: Vec<String> = outcomes.iter().map(|outcome| errno(outcome).to_string()).collect();
    let fields =
        Fields::default().with("bytes", outcomes.iter().flatten().sum::<u64>()).with("errnos", errnos.join(","));
    let mut errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    match errors.find(|error| !matches!(error.errno, Errno::NOENT | Errno::EXIST)) {
        Some(error) => fields.with_message(error),
        None => fields,
    }
}
