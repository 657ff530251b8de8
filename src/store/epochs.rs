//! Tells which files a power loss may have harmed, with no sync for each overwrite.
//!
//! A changed file's record names the *epoch* of its change. A sync of the stores' filesystems makes the epochs before
//! it durable. If the machine stops, every file that names an epoch that was not durable is distrusted.
//!
//! Epochs are short, and each is synced some time after it has ended. So a file that is left alone becomes trusted,
//! while a file that is rewritten every few seconds keeps moving to a later epoch, and never costs a sync.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{self, XattrFlags};

use super::Store;
use super::boot::BootIdentity;
use super::manifest::{read_small_file, replace_small_file};
use super::member::{DATA, open_directory};
use super::record::Unsynced;
use super::records::Records;
use super::set::StoreSet;
use crate::base::error::{Context, Errno, Result};

const XATTR: &str = "user.spillfs.epochs";
const FILE: &str = "epochs";
pub const EPOCH_LENGTH: Duration = Duration::from_secs(5);
/// This many of the latest epochs are left unsynced.
pub const YOUNG_EPOCHS: u32 = 4;
/// No record names an epoch this far beyond the oldest that is not durable.
const MOST_OPEN_EPOCHS: u32 = 1 << 12;

#[derive(Clone, Default, PartialEq)]
struct SavedEpochs {
    /// Earlier epochs are durable.
    oldest_open: u32,
    /// Cut short by a power loss, and perhaps still named by some file.
    lost: Range<u32>,
    boot_identity: BootIdentity,
}

impl SavedEpochs {
    fn load(set: &StoreSet) -> Result<Self> {
        let mut bytes = [0; 20];
        match &set.records {
            Records::InXattrs => match fs::fgetxattr(data_directory(set)?, XATTR, &mut bytes) {
                Ok(_) | Err(Errno::NODATA) => {}
                Err(errno) => return Err(errno.into()),
            },
            Records::InFiles(directory) => {
                bytes = read_small_file(directory, FILE)?.and_then(|found| found.try_into().ok()).unwrap_or(bytes);
            }
        }
        let field = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        let boot_identity = BootIdentity { boot: field(3), filesystems: field(4) };
        Ok(Self { oldest_open: field(0), lost: field(1)..field(2), boot_identity })
    }

    fn save(&self, store: &Store) -> Result<()> {
        let fields =
            [self.oldest_open, self.lost.start, self.lost.end, self.boot_identity.boot, self.boot_identity.filesystems];
        let bytes = fields.map(u32::to_le_bytes).concat();
        match &store.set.records {
            Records::InFiles(directory) => replace_small_file(directory, FILE, &bytes),
            Records::InXattrs => {
                // The attribute fits inside the inode, so that a full drive still mounts.
                let data = data_directory(&store.set)?;
                fs::fsetxattr(&data, XATTR, &bytes, XattrFlags::empty())?;
                store.engine.backend().sync_now(&data)
            }
        }
    }
}

fn data_directory(set: &StoreSet) -> Result<OwnedFd> {
    open_directory(&set.members[0].directory, DATA)
}

pub(super) struct Epochs {
    current: AtomicU32,
    /// Earlier epochs are being synced, or have been.
    first_to_await_sync: AtomicU32,
    oldest_open: AtomicU32,
    /// The lost epochs, as this mount found them.
    lost: Range<u32>,
    /// For each open epoch, how many records were set to it during this mount and have not moved on. Deleted files stay
    /// counted.
    files: Mutex<BTreeMap<u32, u64>>,
    /// Held while the current epoch changes, and during a sync.
    saved: Mutex<SavedEpochs>,
}

impl Epochs {
    pub fn load(set: &StoreSet) -> Result<Self> {
        let mut saved = SavedEpochs::load(set).context(|| format!("{}: cannot read its epochs", set.describe(0)))?;
        let open = saved.oldest_open..saved.oldest_open.saturating_add(MOST_OPEN_EPOCHS);
        if set.was_unclean && set.boot_identity.was_cut_since(saved.boot_identity) {
            saved.lost = if saved.lost.is_empty() { open.clone() } else { saved.lost.start..open.end };
            saved.oldest_open = open.end;
        }
        saved.boot_identity = set.boot_identity;
        // A daemon that was killed may have got to any of the open epochs.
        let current = if set.was_unclean { saved.oldest_open.max(open.end - 1) } else { saved.oldest_open };
        Ok(Self {
            current: current.into(),
            first_to_await_sync: saved.oldest_open.into(),
            oldest_open: saved.oldest_open.into(),
            lost: saved.lost.clone(),
            files: Mutex::default(),
            saved: Mutex::new(saved),
        })
    }

    pub fn current(&self) -> u32 {
        self.current.load(SeqCst)
    }

    pub fn is_durable(&self, epoch: u32) -> bool {
        epoch < self.oldest_open.load(SeqCst)
    }

    /// True if the sync that will make `epoch` durable has not begun, and so will cover every change made so far.
    pub fn awaits_sync(&self, epoch: u32) -> bool {
        epoch >= self.first_to_await_sync.load(SeqCst)
    }

    /// Whether a power loss would lose the whole file, and no sync that would change that has begun.
    pub fn distrusts_whole(&self, unsynced: Option<Unsynced>) -> bool {
        unsynced.is_some_and(|since| since.synced_size == 0 && self.awaits_sync(since.epoch))
    }

    pub fn is_lost(&self, epoch: u32) -> bool {
        self.lost.contains(&epoch)
    }

    pub fn follows_power_loss(&self) -> bool {
        !self.lost.is_empty()
    }

    /// Updates the counts after a file's record has changed.
    pub fn count_move(&self, from: Option<Unsynced>, to: Option<Unsynced>) {
        let (from, to) = (from.map(|since| since.epoch), to.map(|since| since.epoch));
        if from != to {
            let files = &mut *self.files.lock();
            from.and_then(|epoch| files.get_mut(&epoch)).into_iter().for_each(|count| *count = count.saturating_sub(1));
            to.into_iter().for_each(|epoch| *files.entry(epoch).or_default() += 1);
        }
    }

    fn has_files_before(&self, end: u32) -> bool {
        self.files.lock().range(..end).any(|(_, &count)| count > 0)
    }
}

/// Records as lost all that is unsynced. It is called when a sync fails, since the drive may have dropped any of that.
pub type LoseUnsynced<'a> = &'a dyn Fn() -> Result<()>;

impl Store {
    /// Must come before any change, so that the next mount can tell a power loss from a crash.
    pub(super) fn record_boot_identity(&self) -> Result<()> {
        let saved = self.epochs.saved.lock();
        if SavedEpochs::load(&self.set)? == *saved { Ok(()) } else { saved.save(self) }
    }

    /// Makes everything that has been committed durable, and trusted after a power loss.
    pub fn sync(&self, lose_unsynced: LoseUnsynced) -> Result<()> {
        if !self.set.is_durable {
            return Ok(());
        }
        let saved = &mut *self.epochs.saved.lock();
        // After a crash the current epoch is the last that may be open, so earlier ones must be made durable before the
        // next can begin.
        if self.epochs.current() + 1 >= saved.oldest_open + MOST_OPEN_EPOCHS {
            self.sync_epochs_before(self.epochs.current(), saved, lose_unsynced)?;
        }
        self.sync_epochs_before(self.epochs.current.fetch_add(1, SeqCst) + 1, saved, lose_unsynced)
    }

    /// To be called once in each [`EPOCH_LENGTH`]. It syncs only if some file has been left alone since it changed.
    pub fn end_epoch(&self, lose_unsynced: LoseUnsynced) -> Result<()> {
        let (epochs, saved) = (&self.epochs, &mut *self.epochs.saved.lock());
        self.settle_failed_sync(saved, lose_unsynced)?;
        if !epochs.has_files_before(u32::MAX) {
            return Ok(());
        }
        let has_next = epochs.current() + 1 < saved.oldest_open + MOST_OPEN_EPOCHS;
        let first_young = (epochs.current.fetch_add(has_next.into(), SeqCst) + 1).saturating_sub(YOUNG_EPOCHS);
        match has_next && !epochs.has_files_before(first_young) {
            true => Ok(()),
            false => self.sync_epochs_before(first_young, saved, lose_unsynced),
        }
    }

    fn sync_epochs_before(&self, end: u32, saved: &mut SavedEpochs, lose_unsynced: LoseUnsynced) -> Result<()> {
        let (epochs, end) = (&self.epochs, end.max(saved.oldest_open));
        self.settle_failed_sync(saved, lose_unsynced)?;
        epochs.first_to_await_sync.fetch_max(end, SeqCst);
        self.sync_each_filesystem(saved).inspect_err(|_| _ = self.settle_failed_sync(saved, lose_unsynced))?;
        let next = SavedEpochs { oldest_open: end, ..saved.clone() };
        next.save(self).context(|| format!("{}: cannot record the sync", self.set.describe(0)))?;
        epochs.oldest_open.store(end, SeqCst);
        epochs.files.lock().retain(|&epoch, _| epoch >= end);
        *saved = next;
        Ok(())
    }

    /// Syncs the stores' filesystems without ending an epoch.
    pub(super) fn sync_filesystems(&self) -> Result<()> {
        self.sync_each_filesystem(&mut self.epochs.saved.lock())
    }

    /// A filesystem reports a failure only once, so the next sync would trust what this one may have dropped. Until
    /// those bytes are on record as lost, the saved boot identity is made wrong on purpose, so that a mount after a
    /// crash recovers as from a power loss.
    fn sync_each_filesystem(&self, saved: &mut SavedEpochs) -> Result<()> {
        let synced = self.set.members.iter().enumerate().try_for_each(|(index, member)| {
            self.engine.backend().sync_filesystem(&member.directory).context(|| self.set.describe(index))
        });
        if let Err(failure) = &synced {
            tracing::error!("cannot sync {failure}");
            saved.boot_identity = self.set.boot_identity.of_another_boot();
            _ = saved.save(self);
        }
        synced
    }

    fn settle_failed_sync(&self, saved: &mut SavedEpochs, lose_unsynced: LoseUnsynced) -> Result<()> {
        if saved.boot_identity == self.set.boot_identity {
            return Ok(());
        }
        lose_unsynced().context(|| "cannot record what a failed sync has lost")?;
        saved.boot_identity = self.set.boot_identity;
        saved.save(self)
    }

    /// Call this after a scan that has put every distrusted file on record as lost.
    pub(super) fn forget_lost_epochs(&self) -> Result<()> {
        self.sync_filesystems()?;
        let mut saved = self.epochs.saved.lock();
        saved.lost = 0..0;
        saved.save(self)
    }
}
