//! One open of the control file. A write checks and queues its commands; it never waits for I/O.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Control;
use super::buffers::Buffers;
use super::command;
use super::execute::Started;
use super::lines::Lines;
use super::quota::{Quota, Share};
use super::reply::{self, Fields};
use super::words::significant;
use crate::base::error::{Errno, Error, Result};
use crate::base::feed::Feed;
use crate::base::process::Caller;
use crate::base::task;

pub const MOST_TICKETS: u64 = 4096;
const MOST_UNREAD: usize = 1 << 20;

pub struct Session {
    pub(super) control: Arc<Control>,
    pub(super) buffers: Mutex<Buffers>,
    pub(super) client: u32,
    /// `None` if it was opened only for writing.
    pub replies: Option<Arc<Feed>>,
    uid: u32,
    /// The lines being put together, and how many commands there have been.
    input: Mutex<(Lines, u64)>,
    tickets: Arc<Quota>,
    _share: Share,
}

impl Session {
    pub fn open(control: &Arc<Control>, caller: &Caller, is_readable: bool) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            _share: control.sessions.take(1)?,
            control: control.clone(),
            buffers: Mutex::default(),
            client: caller.process(),
            replies: is_readable.then(Arc::default),
            uid: caller.uid,
            input: Mutex::default(),
            tickets: Quota::new(MOST_TICKETS, "tickets may be pending in a session; wait for some", Errno::AGAIN),
        }))
    }

    /// Every line is answered. Fails with the first refusal, if there was one.
    pub fn write(self: &Arc<Self>, caller: &Caller, bytes: &[u8]) -> Result<()> {
        // A privileged program could otherwise be tricked into writing to an inherited descriptor.
        if caller.uid != self.uid {
            return Err(Error::new(Errno::PERM, "the session belongs to another user"));
        }
        let is_backed_up = |limit| self.replies.as_ref().is_some_and(|replies| replies.unread_bytes() > limit);
        if is_backed_up(MOST_UNREAD) {
            return Err(Errno::OVERFLOW.into());
        }
        let (lines, count) = &mut *self.input.lock();
        let mut outcome = Ok(());
        lines.feed(bytes, |line| {
            let (ticket, command) = match line.map(significant) {
                Ok(None) => return,
                Ok(Some(line)) => command::parse(line),
                Err(error) => (None, Err(error)),
            };
            *count += 1;
            // One write of short, bad lines could otherwise fill memory with their refusals.
            let accepted = match is_backed_up(4 * MOST_UNREAD) {
                true => Err(Errno::OVERFLOW.into()),
                false => self.accept(caller, ticket.unwrap_or(*count), command),
            };
            outcome = std::mem::replace(&mut outcome, Ok(())).and(accepted);
        });
        outcome
    }

    /// At close: a shell's `printf` may leave its last line open.
    pub fn flush(self: &Arc<Self>, caller: &Caller) -> Result<()> {
        if self.replies.is_none() && caller.uid == self.uid { self.write(caller, b"\n") } else { Ok(()) }
    }

    fn accept(self: &Arc<Self>, caller: &Caller, ticket: u64, command: Result<command::Command>) -> Result<()> {
        self.control.commands.add(1);
        let started = command.and_then(|command| {
            let shares = (self.tickets.take(1)?, self.control.tickets.take(1)?);
            Ok((self.start(caller, command)?, shares))
        });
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
        self.replies.iter().for_each(|replies| replies.push(&reply::line(ticket, &outcome)));
        outcome.map(drop)
    }
}
