//! A limit on something that clients can use up.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::error::{Errno, Error, Result};

/// Who may use the mount.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Users {
    #[default]
    One,
    /// Each user may take only part of what the others leave, so that some is left for the next user.
    Many,
}

impl Users {
    /// The most that a user may hold while the others hold `others`.
    pub fn allowance(self, limit: u64, others: u64) -> u64 {
        let left = limit.saturating_sub(others);
        if self == Self::One { left } else { left - left / 4 }
    }
}

pub struct Quota {
    pub limit: u64,
    users: Users,
    /// The total, and the amount of each user id.
    used: Mutex<(u64, HashMap<u32, u64>)>,
    /// Completes "at most N ...".
    what: &'static str,
    errno: Errno,
}

/// An amount taken from a quota, and given back on drop.
pub struct Share {
    quota: Arc<Quota>,
    user: u32,
    amount: u64,
}

impl Quota {
    pub fn new(limit: u64, users: Users, what: &'static str, errno: Errno) -> Arc<Self> {
        Arc::new(Self { limit, users, used: Mutex::default(), what, errno })
    }

    fn room(&self, (total, by_user): &(u64, HashMap<u32, u64>), user: u32) -> u64 {
        let own = by_user.get(&user).copied().unwrap_or(0);
        self.users.allowance(self.limit, total - own).saturating_sub(own)
    }

    pub fn room_for(&self, user: u32) -> u64 {
        self.room(&self.used.lock(), user)
    }

    pub fn take(self: &Arc<Self>, user: u32, amount: u64) -> Result<Share> {
        let used = &mut *self.used.lock();
        if amount > self.room(used, user) {
            let fairness = if self.users == Users::One { "" } else { " (one user: 3/4 of what the others leave)" };
            return Err(Error::new(self.errno, format!("at most {} {}{fairness}", self.limit, self.what)));
        }
        used.0 += amount;
        *used.1.entry(user).or_default() += amount;
        Ok(Share { quota: self.clone(), user, amount })
    }

    pub fn used(&self) -> u64 {
        self.used.lock().0
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let (total, by_user) = &mut *self.quota.used.lock();
        *total -= self.amount;
        if let Some(own) = by_user.remove(&self.user).filter(|&own| own > self.amount) {
            by_user.insert(self.user, own - self.amount);
        }
    }
}
