//! Writes to the control file. A write checks and queues its commands; it never waits for I/O.

use std::sync::Arc;

use super::command::Command;
use super::reply::{self, Fields, Started};
use super::session::{Batch, Input, TicketShares};
use super::words::significant;
use super::{Session, caller, command};
use crate::base::credentials::Credentials;
use crate::base::error::{Errno, Error, Result};
use crate::base::process::Caller;
use crate::base::task;

const MOST_UNREAD: usize = 1 << 20;
/// Once all sessions together have this much unread, each may have only `ASSURED_UNREAD`.
const MOST_UNREAD_IN_ALL: u64 = 8 << 20;
const ASSURED_UNREAD: usize = 8 << 10;
/// Under that limit, a pending ticket counts as a reply of this many bytes.
const USUAL_REPLY: usize = 128;

impl Session {
    /// Takes one of the pieces that the kernel cuts a write into, which starts `offset` bytes into that write.
    /// Gives how many bytes it took. Every command that is taken is answered.
    ///
    /// The kernel drops the pieces after one that fails, and has the client repeat one that fails after others
    /// succeeded. So a refusal fails only a piece that is the whole write.
    pub fn write(self: &Arc<Self>, caller: &Caller, offset: u64, piece: &[u8]) -> Result<usize> {
        // A privileged program could otherwise be tricked into writing to an inherited descriptor.
        if caller.uid != self.uid {
            return Err(Error::new(Errno::PERM, "the session belongs to another user"));
        }
        if self.is_backed_up(MOST_UNREAD) {
            return Err(Errno::OVERFLOW.into());
        }
        let (input, credentials) = (&mut *self.input.lock(), Credentials::of(*caller));
        let (mut rest, mut refusal) = (piece, None);
        while !rest.is_empty() {
            let (ticket, command) =
                match input.lines.feed(&mut rest).as_ref().map(|line| line.as_deref().map(significant)) {
                    None | Some(Ok(None)) => continue,
                    Some(Ok(Some(line))) => command::parse(line),
                    Some(Err(error)) => (None, Err(error.clone())),
                };
            let accepted = self.take_line(input, &credentials, ticket, command);
            refusal = refusal.or(accepted.err());
            // One write of short, bad lines could otherwise fill memory with their refusals.
            if input.batch.is_none() && self.is_backed_up(4 * MOST_UNREAD) {
                break;
            }
        }
        match refusal {
            Some(error) if offset == 0 && rest.is_empty() && caller::is_whole_write(caller, piece.len() as u64) => {
                return Err(error);
            }
            Some(error) if self.replies.is_none() => _ = input.unreported.get_or_insert(error),
            _ => {}
        }
        Ok(piece.len() - rest.len())
    }

    fn is_backed_up(&self, most_unread: usize) -> bool {
        let Some(unread) = self.replies.as_ref().map(|replies| replies.unread_bytes()) else { return false };
        let is_scarce = self.control.unread_bytes.get() > MOST_UNREAD_IN_ALL;
        unread > most_unread || (is_scarce && unread + self.tickets.used() as usize * USUAL_REPLY > ASSURED_UNREAD)
    }

    /// Runs at `close`, and ends the last line, since a shell's `printf` may leave out the newline.
    pub fn flush(self: &Arc<Self>, caller: &Caller) -> Result<()> {
        if self.replies.is_some() || caller.uid != self.uid {
            return Ok(());
        }
        let last_line = self.write(caller, 0, b"\n").map(drop);
        self.input.lock().unreported.take().map_or(last_line, Err)
    }

    /// A batch is one command, however many lines it has.
    fn take_line(
        self: &Arc<Self>,
        input: &mut Input,
        caller: &Credentials,
        ticket: Option<u64>,
        command: Result<Command>,
    ) -> Result<()> {
        if let Some(batch) = input.batch.take_if(|_| matches!(command, Ok(Command::End))) {
            let ticket = batch.ticket;
            return batch
                .start(self, caller)
                .map_or(Ok(()), |started| self.follow(ticket, started.map(|it| (it, None))));
        }
        if let Some(batch) = &mut input.batch {
            return batch.add(self, command).or_else(|error| self.answer(batch.ticket, Err(error)));
        }
        input.commands += 1;
        self.control.commands.add(1);
        let ticket = ticket.unwrap_or(input.commands);
        if matches!(command, Ok(Command::Batch)) {
            input.batch = Some(Batch::new(ticket));
            return Ok(());
        }
        let started = command.and_then(|command| {
            let shares = self.take_ticket()?;
            Ok((self.start(caller, command)?, Some(shares)))
        });
        self.follow(ticket, started)
    }

    /// Answers now, or when the command ends.
    fn follow(self: &Arc<Self>, ticket: u64, started: Result<(Started, Option<TicketShares>)>) -> Result<()> {
        match started {
            Ok((Started::Done(fields), _)) => self.answer(ticket, Ok(fields)),
            Ok((Started::Running(work), shares)) => {
                let session = self.clone();
                task::spawn(async move {
                    let outcome = work.await;
                    drop(shares);
                    if let Err(error) = session.answer(ticket, outcome)
                        && session.replies.is_none()
                    {
                        tracing::warn!("a control command from process {} failed: {error}", session.client);
                    }
                });
                Ok(())
            }
            Err(error) => self.answer(ticket, Err(error)),
        }
    }

    fn answer(&self, ticket: u64, outcome: Result<Fields>) -> Result<()> {
        self.control.failures.add(u64::from(outcome.is_err()));
        if let Some(replies) = &self.replies {
            replies.push(&reply::line(ticket, &outcome));
        }
        outcome.map(drop)
    }
}
