//! Where a file stands between a client's change and its commit. Every transition is here, and none does I/O.

use std::collections::BTreeSet;

use super::record::Intent;
use crate::base::ranges::Span;
use crate::base::size::MIB;

/// An open file that has changed bytes, and is unfinished until its own close or fsync.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Writer {
    pub id: u64,
    /// Each `O_APPEND` write is whole, so such a writer does not hold up another's commit.
    pub only_appends: bool,
}

#[derive(Debug, Default)]
pub enum WriteState {
    /// The drive has everything, and the record has no intent.
    #[default]
    Committed,
    /// Committed, but some stripes are missing. The next change makes them anew.
    Incomplete,
    /// A crash left this intent, and it has not been carried out yet.
    Interrupted(Intent),
    Changing(Change),
}

#[derive(Debug)]
pub struct Change {
    intent: Intent,
    /// The unfinished writers, as (only appends, id).
    unfinished: BTreeSet<(bool, u64)>,
    /// The size when a writer last finished, or the change began.
    finished_size: u64,
    /// If the unfinished writers stopped now, old bytes or holes would stand in for some of theirs.
    leaves_a_mix: bool,
    /// The backing files may not have the lengths that were last asked for.
    needs_resize: bool,
}

impl WriteState {
    pub fn found(intent: Option<Intent>) -> Self {
        intent.map_or(Self::Committed, Self::Interrupted)
    }

    pub fn intent(&self) -> Option<Intent> {
        match self {
            Self::Committed | Self::Incomplete => None,
            Self::Interrupted(intent) | Self::Changing(Change { intent, .. }) => Some(*intent),
        }
    }

    pub fn is_interrupted(&self) -> bool {
        matches!(self, Self::Interrupted(_))
    }

    pub fn needs_resize(&self) -> bool {
        match self {
            Self::Committed => false,
            Self::Incomplete | Self::Interrupted(_) => true,
            Self::Changing(change) => change.needs_resize,
        }
    }

    /// While this holds, the intent must stay on record.
    pub fn has_unfinished_writers(&self) -> bool {
        matches!(self, Self::Changing(change) if !change.unfinished.is_empty())
    }

    /// Whether any unfinished writer does more than append.
    pub fn has_unfinished_overwriters(&self) -> bool {
        matches!(self, Self::Changing(change) if change.unfinished.first().is_some_and(|(only_appends, _)| !only_appends))
    }

    pub fn is_unfinished(&self, writer: u64) -> bool {
        matches!(self, Self::Changing(change) if [false, true].iter().any(|&kind| change.unfinished.contains(&(kind, writer))))
    }

    /// The intent under which a crash undoes any growth from now on, and harms nothing else.
    pub fn intent_so_far(&self, size: u64) -> Intent {
        self.intent().unwrap_or(Intent { keep: size, size })
    }

    pub fn intent_to_write(&self, size: u64, span: &Span) -> Intent {
        let so_far = self.intent_so_far(size);
        if so_far.keep > 0 && span.start >= so_far.keep {
            return so_far;
        }
        // The recorded size only has to be one that the client has asked for, so it may lag.
        let end = size.max(span.end);
        let is_current = so_far.keep == 0 && so_far.size > 0 && end < so_far.size + MIB;
        Intent { keep: 0, size: if is_current { so_far.size } else { end } }
    }

    /// A crash completes the truncation.
    pub fn intent_to_truncate(&self, size: u64, new_size: u64) -> Intent {
        let so_far = self.intent_so_far(size);
        match so_far.keep {
            // An overwrite that is under way must not turn into an empty file that reads cleanly.
            0 if so_far.size > 0 => Intent { keep: 0, size: so_far.size.min(new_size).max(1) },
            keep => Intent { keep: keep.min(new_size), size: so_far.size.min(new_size) },
        }
    }

    /// After a close that did not commit, a crash must show as an error and not as a shorter file.
    pub fn intent_after_close(&self, size: u64) -> Option<Intent> {
        self.intent().map(|intent| Intent { size: size.max(intent.keep), ..intent })
    }

    pub fn stripes_found_missing(&mut self) {
        if let Self::Committed = self {
            *self = Self::Incomplete;
        }
    }

    /// `intent` is now on record, for a file of `size` bytes.
    pub fn intent_recorded(&mut self, intent: Intent, size: u64) {
        match self {
            Self::Changing(change) => change.intent = intent,
            Self::Interrupted(known) => *known = intent,
            Self::Committed | Self::Incomplete => {
                let (unfinished, needs_resize) = (BTreeSet::new(), self.needs_resize());
                *self = Self::Changing(Change {
                    intent,
                    unfinished,
                    finished_size: size,
                    leaves_a_mix: false,
                    needs_resize,
                });
            }
        }
    }

    /// `writer` may now change bytes from `start` on, in a file of `size` bytes.
    pub fn write_accepted(&mut self, writer: Writer, start: u64, size: u64) {
        let Self::Changing(change) = self else { return };
        change.leaves_a_mix |= start < change.finished_size || start > size;
        let only_appends = writer.only_appends && !change.unfinished.contains(&(false, writer.id));
        change.unfinished.remove(&(true, writer.id));
        change.unfinished.insert((only_appends, writer.id));
    }

    /// The size grew with no write, so the file has a hole that an unfinished writer may mean to fill.
    pub fn hole_added(&mut self, size: u64) {
        match self {
            Self::Changing(change) if change.unfinished.is_empty() => change.finished_size = size,
            Self::Changing(change) => change.leaves_a_mix = true,
            _ => {}
        }
    }

    /// A writer closed or synced the file, or without an id, a transfer ended.
    pub fn writer_finished(&mut self, writer: Option<u64>, size: u64) {
        let Self::Changing(change) = self else { return };
        change.unfinished.split_off(&(true, 0));
        if let Some(id) = writer {
            change.unfinished.remove(&(false, id));
        }
        change.leaves_a_mix &= !change.unfinished.is_empty();
        change.finished_size = size;
    }

    /// The unfinished writers will never finish. True if what they leave is a mix of old and new.
    pub fn writers_cut_off(&mut self) -> bool {
        let Self::Changing(change) = self else { return false };
        change.unfinished.clear();
        std::mem::take(&mut change.leaves_a_mix)
    }

    pub fn resize_begun(&mut self) {
        if let Self::Changing(change) = self {
            change.needs_resize = true;
        }
    }

    pub fn resize_done(&mut self) {
        if let Self::Changing(change) = self {
            change.needs_resize = false;
        }
    }

    /// The intent is off the record, or the file is about to be deleted.
    pub fn committed(&mut self) {
        *self = Self::Committed;
    }
}
