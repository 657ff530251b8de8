//! A model of one file: what it holds, and exactly what a crash or a power loss may leave of it.
//!
//! It follows docs/semantics.md. There is more than one outcome only where that leaves a choice: a lazy close
//! may have been written out, and an operation that failed may have taken effect.

use std::collections::BTreeSet;

use crate::base::ranges::Ranges;
use crate::volume::FlushMode;

const ZERO: u32 = 1;

/// For each byte, a bit for every value it may have. After a failed write it may have two.
#[derive(Clone, Default, PartialEq)]
pub struct Contents(Vec<u32>);

impl Contents {
    pub fn zeros(len: usize) -> Self {
        Self(vec![ZERO; len])
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn allows(&self, offset: u64, bytes: &[u8]) -> bool {
        let possible = self.0.get(offset as usize..).unwrap_or_default();
        possible.len() >= bytes.len()
            && bytes.iter().zip(possible).all(|(&byte, values)| byte < 32 && values >> byte & 1 == 1)
    }

    pub fn is(&self, bytes: &[u8]) -> bool {
        self.len() == bytes.len() && self.allows(0, bytes)
    }

    pub fn differences(&self, bytes: &[u8]) -> Ranges {
        (0..bytes.len() as u64).filter(|&at| !self.allows(at, &[bytes[at as usize]])).map(|at| at..at + 1).collect()
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8], is_certain: bool) {
        self.resize(self.len().max(offset as usize + bytes.len()));
        for (values, byte) in self.0[offset as usize..].iter_mut().zip(bytes) {
            *values = 1 << byte | if is_certain { 0 } else { *values };
        }
    }

    pub fn resize(&mut self, len: usize) {
        self.0.resize(len, ZERO);
    }

    fn cut_to(&self, len: usize) -> Self {
        Self(self.0[..len.min(self.len())].into())
    }
}

#[derive(Clone, PartialEq)]
enum AfterCrash {
    Current,
    /// It is being appended to.
    RolledBack(Contents),
    /// It was appended to and closed, but not committed: EIO, unless the append is truncated away.
    LostAfter(Contents),
    Lost,
}

/// `None` is EIO.
pub type Outcome = Option<Contents>;

#[derive(Clone)]
pub struct File {
    pub contents: Contents,
    /// The drive has failed it, so EIO is allowed.
    pub has_failed: bool,
    flush: FlushMode,
    unfinished: BTreeSet<usize>,
    after_crash: Vec<AfterCrash>,
    after_power_loss: Vec<Outcome>,
    /// An fsync commits as a close does, and only then syncs. This is what a power loss between the two may leave.
    pub in_mid_fsync: Vec<Outcome>,
}

fn add<T: PartialEq>(set: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if !set.contains(&item) {
            set.push(item);
        }
    }
}

fn replace_each<T: PartialEq, I: IntoIterator<Item = T>>(set: &mut Vec<T>, change: impl FnMut(T) -> I) {
    let changed: Vec<T> = std::mem::take(set).into_iter().flat_map(change).collect();
    add(set, changed);
}

impl File {
    pub fn new(flush: FlushMode) -> Self {
        let (contents, unfinished) = Default::default();
        let (after_crash, after_power_loss) = (vec![AfterCrash::Current], vec![Some(Contents::default())]);
        Self { contents, has_failed: false, flush, unfinished, after_crash, after_power_loss, in_mid_fsync: Vec::new() }
    }

    pub fn after_crash(&self) -> Vec<Outcome> {
        let outcome = |state: &AfterCrash| match state {
            AfterCrash::Current => Some(self.contents.clone()),
            AfterCrash::RolledBack(kept) => Some(kept.clone()),
            AfterCrash::LostAfter(_) | AfterCrash::Lost => None,
        };
        self.after_crash.iter().map(outcome).chain(self.has_failed.then_some(None)).collect()
    }

    pub fn after_power_loss(&self) -> Vec<Outcome> {
        self.after_power_loss.iter().cloned().chain(self.has_failed.then_some(None)).collect()
    }

    /// For an operation that may not have taken effect: the file may also be as `other` has it.
    pub fn or_as(&mut self, other: &Self) {
        add(&mut self.after_crash, other.after_crash.iter().cloned());
        add(&mut self.after_power_loss, other.after_power_loss.iter().cloned());
    }

    /// Comes before the contents change from `start` on. A transfer is no `writer`.
    pub fn begin_write(&mut self, writer: Option<usize>, start: usize) {
        let appends_to = |kept: &Contents| kept.len() > 0 && start >= kept.len();
        replace_each(&mut self.after_crash, |state| {
            [match state {
                AfterCrash::Current if appends_to(&self.contents) => AfterCrash::RolledBack(self.contents.clone()),
                AfterCrash::RolledBack(ref kept) | AfterCrash::LostAfter(ref kept) if appends_to(kept) => state,
                _ => AfterCrash::Lost,
            }]
        });
        self.distrust_from(start);
        self.unfinished.extend(writer);
    }

    /// Synced bytes below `start` stay as they are.
    fn distrust_from(&mut self, start: usize) {
        let may_overwrite =
            self.after_crash.iter().any(|state| !matches!(state, AfterCrash::RolledBack(_) | AfterCrash::Current));
        replace_each(&mut self.after_power_loss, |outcome| match outcome {
            // The record of an empty file's first change is not synced.
            Some(synced) if synced.len() == 0 || (start >= synced.len() && may_overwrite) => vec![Some(synced), None],
            Some(synced) if start >= synced.len() => vec![Some(synced)],
            _ => vec![None],
        });
    }

    /// `O_TRUNC`.
    pub fn empty_for(&mut self, writer: usize) {
        if self.contents.len() > 0 {
            self.begin_write(Some(writer), 0);
        } else {
            let opened =
                |state| if state == AfterCrash::Current { AfterCrash::RolledBack(Contents::default()) } else { state };
            replace_each(&mut self.after_crash, |state| [opened(state)]);
            self.distrust_from(0);
            self.unfinished.insert(writer);
        }
        self.contents.resize(0);
    }

    pub fn truncate(&mut self, size: usize) {
        replace_each(&mut self.after_crash, |state| {
            [match state {
                AfterCrash::LostAfter(kept) if size > kept.len() && kept.len() > 0 => AfterCrash::LostAfter(kept),
                AfterCrash::LostAfter(kept) if kept.len() == 0 => AfterCrash::Lost,
                AfterCrash::RolledBack(kept) | AfterCrash::LostAfter(kept) => AfterCrash::RolledBack(kept.cut_to(size)),
                other => other,
            }]
        });
        self.distrust_from(size);
        self.contents.resize(size);
        self.pass_time();
    }

    /// What a close leaves when it cannot commit.
    fn closed(&self, state: AfterCrash) -> AfterCrash {
        match state {
            AfterCrash::RolledBack(kept) if self.contents.len() > kept.len() => AfterCrash::LostAfter(kept),
            AfterCrash::Lost | AfterCrash::LostAfter(_) if self.contents.len() == 0 => {
                AfterCrash::RolledBack(Contents::default())
            }
            other => other,
        }
    }

    /// A handle's own close or fsync, or the end of a transfer.
    fn finish(&mut self, writer: Option<usize>) {
        if writer.is_none_or(|writer| self.unfinished.remove(&writer)) {
            let closed: Vec<_> =
                std::mem::take(&mut self.after_crash).into_iter().map(|state| self.closed(state)).collect();
            add(&mut self.after_crash, closed);
            // If it was synced as empty while this writer was unfinished, this is its first change.
            if self.contents.len() > 0 && self.after_power_loss.contains(&Some(Contents::default())) {
                add(&mut self.after_power_loss, [None]);
            }
        }
    }

    pub fn close(&mut self, writer: Option<usize>) {
        self.finish(writer);
        if self.flush == FlushMode::Close { self.write_out() } else { self.pass_time() }
    }

    /// The `flush` command.
    pub fn write_out(&mut self) {
        if self.unfinished.is_empty() {
            self.after_crash = vec![AfterCrash::Current];
        }
    }

    /// Without a writer, this is the `sync` command.
    pub fn sync(&mut self, writer: Option<usize>) {
        if writer.is_some() {
            self.finish(writer);
            self.in_mid_fsync.extend(self.after_power_loss.iter().cloned());
        }
        self.write_out();
        self.after_power_loss = self.after_crash();
    }

    /// The daemon may sync the stores of its own accord.
    pub fn leave_alone(&mut self) {
        let outcomes = self.after_crash();
        add(&mut self.after_power_loss, outcomes);
    }

    /// With no writer unfinished, the daemon may commit whenever it likes.
    pub fn pass_time(&mut self) {
        if self.unfinished.is_empty() {
            let closed: Vec<_> = self.after_crash.iter().map(|state| self.closed(state.clone())).collect();
            add(&mut self.after_crash, closed.into_iter().chain([AfterCrash::Current]));
        }
    }
}
