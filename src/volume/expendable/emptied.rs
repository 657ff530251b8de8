//! Removing the directories that eviction has emptied.
//!
//! A client may have just seen such a directory, or may have it open or bound into a container. So the kernel is not
//! told that it has gone, and a call that makes something in it makes the directory again.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Expendables;
use crate::base::error::{Errno, Result};
use crate::store::{Entry, NewEntry};

const TIME_TO_BE_REFILLED: Duration = Duration::from_secs(2);
/// The kernel looks a directory up for each `mkdir`, so this is how long a writer has after `mkdir -p`.
const TIME_AFTER_LOOKUP: Duration = Duration::from_secs(15);
/// This long after a directory's removal, the kernel is asked to forget it, which it does unless the directory is in
/// use.
const TIME_IN_KERNEL: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct EmptiedDirectories {
    /// Directories that may be empty, by id, with the time at which to try to remove each.
    candidates: Mutex<HashMap<u64, (Arc<Entry>, Instant)>>,
    /// Directories that a client has lately made or looked up, by id, with the time until which each stays.
    seen: Mutex<HashMap<u64, Instant>>,
    removed: Mutex<VecDeque<(u64, Instant)>>,
}

impl EmptiedDirectories {
    pub fn add(&self, directory: &Arc<Entry>) {
        if directory.expendable().is_none() {
            self.candidates.lock().insert(directory.id, (directory.clone(), Instant::now() + TIME_TO_BE_REFILLED));
        }
    }

    pub fn note_seen(&self, directory: &Entry) {
        self.seen.lock().insert(directory.id, Instant::now() + TIME_AFTER_LOOKUP);
    }

    fn take_due(&self, by: Instant) -> Vec<Arc<Entry>> {
        let (mut seen, mut candidates) = (self.seen.lock(), self.candidates.lock());
        seen.retain(|_, until| *until > by);
        let due = candidates.extract_if(|id, (_, due)| *due <= by && !seen.contains_key(id));
        due.map(|(_, (directory, _))| directory).collect()
    }
}

fn is_gone<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| matches!(error.errno, Errno::NOENT | Errno::STALE))
}

/// Runs `action` on the directory, or, if the daemon has removed that, on the directory that has taken its path. ENOENT
/// if none has.
pub(in crate::volume) fn in_present<T>(
    directory: &Arc<Entry>,
    mut action: impl FnMut(&Arc<Entry>) -> Result<T>,
) -> Result<T> {
    let mut here = directory.clone();
    loop {
        let outcome = action(&here);
        let Some((parent, name)) = is_gone(&outcome).then(|| here.former_name()).flatten() else { return outcome };
        here =
            in_present(&parent, &mut (|parent: &Arc<Entry>| parent.lookup(&name)) as &mut dyn FnMut(&Arc<Entry>) -> _)?;
    }
}

impl Expendables {
    /// Runs `action` on the directory, which is made again if the daemon has removed it.
    pub(in crate::volume) fn in_remade<T>(
        &self,
        directory: &Arc<Entry>,
        action: impl Fn(&Arc<Entry>) -> Result<T>,
    ) -> Result<T> {
        let mut here = directory.clone();
        loop {
            let outcome = action(&here);
            let Some((parent, name)) = is_gone(&outcome).then(|| here.former_name()).flatten() else { return outcome };
            let owner = here.owner();
            let remake = |parent: &Arc<Entry>| loop {
                match parent.make(&name, NewEntry::Directory, owner) {
                    Err(error) if error.errno == Errno::EXIST => match parent.lookup(&name) {
                        Err(error) if error.errno == Errno::NOENT => {}
                        found => return found,
                    },
                    made => return made.inspect(|made| self.emptied.add(made)),
                }
            };
            here = self.in_remade(&parent, &remake as &dyn Fn(&Arc<Entry>) -> _)?;
        }
    }

    pub(super) fn remove_emptied_directories(&self) {
        let (emptied, now) = (&self.emptied, Instant::now());
        emptied.take_due(now).iter().for_each(|directory| self.remove_if_empty(directory));
        let mut removed = emptied.removed.lock();
        let due = removed.partition_point(|(_, due)| *due <= now);
        removed.drain(..due).for_each(|(id, _)| self.nodes.prune(id));
    }

    /// Runs at unmount, since the next mount cannot tell emptied directories from directories that a client has made.
    pub(super) fn remove_all_emptied_directories(&self) {
        while let due @ [_, ..] = &self.emptied.take_due(Instant::now() + TIME_AFTER_LOOKUP)[..] {
            due.iter().for_each(|directory| self.remove_if_empty(directory));
        }
    }

    fn remove_if_empty(&self, directory: &Arc<Entry>) {
        let _stays_below_the_setting = self.tree.read();
        let is_expendable = directory.expendable().is_none() && self.covers(directory);
        if let Some(parent) = directory.parent().filter(|_| is_expendable && directory.remove_if_empty().is_ok()) {
            self.emptied.removed.lock().push_back((directory.id, Instant::now() + TIME_IN_KERNEL));
            self.emptied.add(&parent);
            self.nodes.drop_known_attributes(&parent);
        }
    }
}
