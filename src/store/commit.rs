//! Putting the intent to change a file on record, and taking it off again.

use std::sync::atomic::Ordering::Relaxed;

use super::file::{Backing, StoredFile};
use super::record::{Intent, Record, Unsynced};
use super::write_state::Writer;
use crate::base::error::{Error, Result};
use crate::base::ranges::{EVERYTHING, Ranges, Span, round_up};
use crate::engine::PAGE;

impl StoredFile {
    pub fn has_intent(&self) -> bool {
        self.backing.lock().write_state.intent().is_some()
    }

    pub fn has_unfinished_writers(&self) -> bool {
        self.backing.lock().write_state.has_unfinished_writers()
    }

    pub fn has_unfinished_overwriters(&self) -> bool {
        self.backing.lock().write_state.has_unfinished_overwriters()
    }

    pub fn is_unfinished(&self, writer: u64) -> bool {
        self.backing.lock().write_state.is_unfinished(writer)
    }

    /// Saves the record with `next` for its intent, and with what a power loss would leave of the file.
    fn save_record(&self, backing: &Backing, next: Option<Intent>) -> Result<()> {
        let (store, lost) = (self.store(), self.lost());
        let (unwritten, sums) = {
            let state = self.state.lock();
            (state.unwritten.within(&(0..state.size)).collect::<Ranges>(), state.small_sums.clone())
        };
        let needs_identity = self.layout().is_striped() || store.set.checksum;
        let identify = |record: &mut Record| {
            if needs_identity && record.identity.is_none() {
                record.identity = Some(store.next_identity.fetch_add(1, Relaxed));
            }
            (record.lost, record.unwritten, record.sums) = (lost.clone(), unwritten.clone(), sums.clone());
        };
        if !store.set.is_durable {
            return self.entry.update_record(identify);
        }
        let so_far = backing.write_state.intent_so_far(self.size());
        // A sync may have covered bytes past `keep`. Rolling back to `keep` would drop them silently, so in that case a
        // power loss must lose the whole file.
        let trusted_size = if so_far.size == so_far.keep { so_far.keep } else { 0 };
        loop {
            let (epoch, before) = (store.epochs.current(), self.entry.record.lock().unsynced);
            let still_open = before.filter(|before| !store.epochs.is_durable(before.epoch));
            let synced_size = still_open.map_or(trusted_size, |before| before.synced_size);
            let spares_synced_bytes = next.is_none_or(|intent| intent.keep >= synced_size);
            let unsynced = Unsynced { epoch, synced_size: if spares_synced_bytes { synced_size } else { 0 } };
            let stays_as_synced = still_open.is_none() && next.is_none() && so_far.size == 0 && self.size() == 0;
            let unsynced = (!stays_as_synced).then_some(unsynced);
            self.entry.update_record(|record| {
                identify(record);
                (record.intent, record.unsynced) = (next.filter(|_| !self.entry.is_draft()), unsynced);
            })?;
            // An empty file has no bytes to protect, and its size cannot become durable ahead of its record.
            let is_new = still_open.is_none() && backing.length == 0 && backing.write_state.intent().is_none();
            // The record that a crash left already recovers to the same file, unless stripes have gone missing since.
            let is_recovery = backing.write_state.is_interrupted() && !lost.touches(&(0..so_far.keep));
            // The sync that would end the earlier epoch makes this record durable first.
            let only_changes_epoch = before.zip(unsynced).is_some_and(|(before, now)| {
                before.synced_size == now.synced_size && store.epochs.awaits_sync(before.epoch)
            });
            if unsynced != before && !only_changes_epoch && !is_new && !is_recovery {
                self.sync_record().inspect_err(|_| self.entry.record.lock().unsynced = before)?;
            }
            // A sync of the volume that began meanwhile may have missed this record.
            if store.epochs.awaits_sync(epoch) {
                return Ok(());
            }
        }
    }

    /// Whether a power loss now could leave any of the file to be read, given that it is not yet committed again.
    pub(super) fn may_outlast_power_loss(&self, backing: &Backing) -> bool {
        let (store, unsynced) = (self.store(), self.entry.record.lock().unsynced);
        store.set.is_durable
            && backing.write_state.intent_so_far(self.size()).keep > 0
            && !store.epochs.distrusts_whole(unsynced)
    }

    /// Call this before an append puts zeros in the place of the lost bytes in its first page. A power loss could
    /// otherwise bring back the record from before the loss, which takes those zeros for synced data.
    pub fn make_losses_durable(&self) -> Result<()> {
        let backing = self.backing.lock();
        if !self.may_outlast_power_loss(&backing) {
            return Ok(());
        }
        let lost = self.lost();
        self.entry.update_record(|record| record.lost.extend(lost.iter()))?;
        self.sync_record()
    }

    fn sync_record(&self) -> Result<()> {
        let store = self.store();
        let synced = self.entry.descriptor().and_then(|head| store.engine.backend().sync_now(&head));
        synced
            .map_err(|error| Error::io(format!("{}: cannot record the change durably: {error}", store.set.describe(0))))
    }

    /// Records the intent that `plan` gives for the file as it is, after any recovery that is still due.
    pub(super) fn record_intent(
        &self,
        backing: &mut Backing,
        plan: impl FnOnce(&Backing, u64) -> Intent,
    ) -> Result<()> {
        // Measure the file's space first, since what the change frees or takes is counted from that.
        self.entry.held_bytes()?;
        if backing.write_state.is_interrupted() {
            self.commit_shape(backing)?;
        }
        let size = self.size();
        let (intent, so_far) = (plan(backing, size), backing.write_state.intent_so_far(size));
        if backing.write_state.intent() == Some(intent) {
            return Ok(());
        }
        match self.save_record(backing, Some(intent)) {
            Ok(()) => {
                backing.write_state.intent_recorded(intent, size);
                Ok(())
            }
            Err(error) => {
                // The intent may have been saved despite the error. Undo it, or the next open would take it for a
                // crash's.
                if self.entry.record.lock().intent == Some(intent) {
                    backing.write_state.intent_recorded(so_far, size);
                    _ = self.entry.update_record(|record| record.intent = Some(so_far));
                }
                Err(error)
            }
        }
    }

    /// Records the intent and reserves space, so that a write to `span` may be acknowledged. A transfer that
    /// lengthens the file has no `writer`, since it holds its range until it is whole.
    pub fn prepare_write(&self, span: &Span, writer: Option<Writer>) -> Result<()> {
        let (mut backing, size) = (self.backing.lock(), self.size());
        let mut so_far = Intent { keep: size, size };
        self.record_intent(&mut backing, |backing, size| {
            so_far = backing.write_state.intent_so_far(size);
            backing.write_state.intent_to_write(size, span)
        })?;
        // A refused write must not show in what a crash leaves.
        let reserved =
            if writer.is_some() { self.reserve_ahead(&mut backing, span) } else { self.reserve(&mut backing, span) };
        reserved.inspect_err(|_| _ = self.record_intent(&mut backing, |_, _| so_far))?;
        if let Some(writer) = writer {
            backing.write_state.write_accepted(writer, span.start, size);
        }
        self.state.lock().touch();
        Ok(())
    }

    /// Like `prepare_write`, except that zeros need no space.
    pub fn prepare_zeroing(&self, span: &Span, writer: Writer) -> Result<()> {
        let mut backing = self.backing.lock();
        self.record_intent(&mut backing, |backing, size| backing.write_state.intent_to_write(size, span))?;
        backing.write_state.write_accepted(writer, span.start, self.size());
        self.state.lock().unwritten.remove(span);
        Ok(())
    }

    pub fn prepare_truncate(&self, new_size: u64) -> Result<()> {
        self.record_intent(&mut self.backing.lock(), |backing, size| {
            backing.write_state.intent_to_truncate(size, new_size)
        })
    }

    /// For `O_TRUNC`: a crash before the first write is a crash in an overwrite too.
    pub fn prepare_rewrite(&self, writer: Writer) -> Result<()> {
        let mut backing = self.backing.lock();
        self.record_intent(&mut backing, |backing, size| match size {
            0 => backing.write_state.intent_so_far(0),
            _ => Intent { keep: 0, size: 1 },
        })?;
        backing.write_state.write_accepted(writer, 0, 0);
        Ok(())
    }

    /// `None` stands for a transfer.
    pub fn finish_writer(&self, writer: Option<u64>) {
        self.backing.lock().write_state.writer_finished(writer, self.size());
    }

    /// Call this after a close that cannot commit yet.
    pub fn record_closed_size(&self) -> Result<()> {
        let mut backing = self.backing.lock();
        match backing.write_state.intent_after_close(self.size()) {
            Some(intent) if !backing.write_state.is_interrupted() => self.record_intent(&mut backing, |_, _| intent),
            _ => Ok(()),
        }
    }

    /// For a daemon that stops. A file that its writers leave half overwritten is lost.
    pub fn cut_off_writers(&self) {
        if self.backing.lock().write_state.writers_cut_off() {
            let mut state = self.state.lock();
            state.size = state.size.max(1);
            drop(state);
            self.lose(&EVERYTHING.into(), &Error::io("the daemon was stopped in the middle of an overwrite"));
        }
    }

    /// Trims the backing files and takes the intent off, unless a writer is unfinished. Everything accepted
    /// must have been written.
    pub fn commit(&self) -> Result<()> {
        self.commit_shape(&mut self.backing.lock())
    }

    fn commit_shape(&self, backing: &mut Backing) -> Result<()> {
        let Some(intent) = backing.write_state.intent().filter(|_| !backing.write_state.has_unfinished_writers())
        else {
            return Ok(());
        };
        if backing.write_state.is_interrupted() {
            // Stripes found missing must be on record before they are made anew as holes.
            self.save_record(backing, Some(intent))?;
            // Bytes of an append may lie past the end, in the last page. Cutting the file there zeroes them.
            self.grow(round_up(self.size(), PAGE))?;
        }
        let keeps_shape = backing.exact_size == Some(self.size()) && !backing.write_state.needs_resize();
        if !keeps_shape {
            self.resize(backing, self.size())?;
        }
        self.recompute_cut_page()?;
        // No client has seen a draft's times, so they need not be restored.
        let times = self.state.lock().times.filter(|_| !self.entry.is_draft());
        if let Some((modified, _)) = times {
            self.entry.set_times(None, Some(modified))?;
        }
        self.save_record(backing, None)?;
        backing.write_state.committed();
        (backing.reserved_end, backing.exact_size) = (self.size(), Some(self.size()));
        self.state.lock().times = None;
        if keeps_shape { Ok(()) } else { self.entry.recount_charge() }
    }

    /// Call this after all the file's data has been synced. Later writes of an unfinished writer are covered by the
    /// intent alone.
    pub(super) fn record_synced(&self) -> Result<()> {
        let _no_commit = self.backing.lock();
        self.entry.update_record(|record| record.unsynced = None)
    }

    /// For an unlinked file about to be purged: there is nothing left to commit.
    pub fn abandon(&self) {
        self.backing.lock().write_state.committed();
        self.state.lock().lost.insert(EVERYTHING);
    }
}
