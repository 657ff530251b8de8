//! The sockets that clients bind in `.spillfs` to send their memory. They are in no listing, and serve once.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::error::{Errno, Error, Result};
use crate::base::quota::{Quota, Share, Users};
use crate::base::text::quoted;

const PREFIX: &str = "socket-";
const MOST_SOCKETS: u64 = 256;
const LIFETIME: Duration = Duration::from_secs(30);

struct Socket {
    number: u64,
    user: u32,
    bound: Instant,
    is_claimed: bool,
    _share: Share,
}

pub struct Sockets {
    /// The sockets, and the last number that was given to one.
    by_name: Mutex<(HashMap<OsString, Socket>, u64)>,
    quota: Arc<Quota>,
}

impl Sockets {
    pub fn new(users: Users) -> Self {
        let quota = Quota::new(MOST_SOCKETS, users, "sockets may be bound in .spillfs", Errno::NOBUFS);
        Self { by_name: Mutex::default(), quota }
    }

    /// Gives a number that no other socket has had.
    pub fn bind(&self, name: &OsStr, user: u32) -> Result<u64> {
        let (sockets, last_number) = &mut *self.by_name.lock();
        sockets.retain(|_, socket| socket.is_claimed || socket.bound.elapsed() < LIFETIME);
        if !name.as_encoded_bytes().starts_with(PREFIX.as_bytes()) {
            return Err(Errno::PERM.into());
        }
        if sockets.contains_key(name) {
            return Err(Errno::EXIST.into());
        }
        let (_share, number) = (self.quota.take(user, 1)?, *last_number + 1);
        sockets.insert(name.into(), Socket { number, user, bound: Instant::now(), is_claimed: false, _share });
        *last_number = number;
        Ok(number)
    }

    pub fn number_of(&self, name: &OsStr) -> Option<u64> {
        Some(self.by_name.lock().0.get(name)?.number)
    }

    /// Takes the socket for its one use. It then does not expire, and stays until [`Self::remove`].
    pub(super) fn claim(&self, name: &OsStr, user: u32) -> Result<()> {
        let sockets = &mut self.by_name.lock().0;
        let socket = sockets.get_mut(name).filter(|socket| socket.user == user && !socket.is_claimed);
        let refusal =
            || Error::new(Errno::NOENT, format!("this user has no unused socket {} in .spillfs", quoted(name)));
        socket.ok_or_else(refusal)?.is_claimed = true;
        Ok(())
    }

    pub(super) fn remove(&self, name: &OsStr) {
        self.by_name.lock().0.remove(name);
    }
}
