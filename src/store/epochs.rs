//! Tells which files a power loss may have harmed, with no sync for each overwrite.
//!
//! An *epoch* ends whenever the whole volume is synced. A changed file's record names the epoch of its
//! change until the file is synced. If the machine stops in an epoch, every file that names it is distrusted.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use parking_lot::Mutex;
use rustix::fs::{self, XattrFlags};

use super::Store;
use super::boot::BootIdentity;
use super::manifest::{read_small_file, replace_small_file};
use super::member::{DATA, open_directory};
use super::record::Records;
use super::set::StoreSet;
use crate::base::error::{Context, Errno, Result};

const XATTR: &str = "user.spillfs.epochs";
const FILE: &str = "epochs";

#[derive(Clone, Default, PartialEq)]
struct SavedEpochs {
    /// Earlier epochs are durable. Records name no epoch beyond the one after this.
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
                // This fits inside the inode, so that a full drive still mounts.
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
    oldest_open: AtomicU32,
    /// As this mount found them.
    lost: Range<u32>,
    /// Held while an epoch ends.
    saved: Mutex<SavedEpochs>,
}

impl Epochs {
    pub fn load(set: &StoreSet) -> Result<Self> {
        let mut saved = SavedEpochs::load(set).context(|| format!("{}: cannot read its epochs", set.describe(0)))?;
        let open = saved.oldest_open..saved.oldest_open.wrapping_add(2);
        if set.was_unclean && set.boot_identity.was_cut_since(saved.boot_identity) {
            saved.lost = if saved.lost.is_empty() { open.clone() } else { saved.lost.start..open.end };
            saved.oldest_open = open.end;
        }
        saved.boot_identity = set.boot_identity;
        // A daemon that was killed may have begun the next epoch.
        let current = saved.oldest_open + u32::from(set.was_unclean && saved.oldest_open == open.start);
        Ok(Self {
            current: current.into(),
            oldest_open: saved.oldest_open.into(),
            lost: saved.lost.clone(),
            saved: Mutex::new(saved),
        })
    }

    pub fn current(&self) -> u32 {
        self.current.load(SeqCst)
    }

    pub fn is_open(&self, epoch: u32) -> bool {
        epoch >= self.oldest_open.load(SeqCst)
    }

    pub fn is_lost(&self, epoch: u32) -> bool {
        self.lost.contains(&epoch)
    }

    pub fn follows_power_loss(&self) -> bool {
        !self.lost.is_empty()
    }
}

impl Store {
    /// Must come before any change, so that the next mount can tell a power loss from a crash.
    pub(super) fn record_boot_identity(&self) -> Result<()> {
        let saved = self.epochs.saved.lock();
        if SavedEpochs::load(&self.set)? == *saved { Ok(()) } else { saved.save(self) }
    }

    /// Makes everything that has been committed durable, and trusted after a power loss.
    pub fn sync(&self) -> Result<()> {
        if !self.set.is_durable {
            return Ok(());
        }
        let (epochs, mut saved) = (&self.epochs, self.epochs.saved.lock());
        let last_to_end = epochs.current();
        while saved.oldest_open <= last_to_end {
            let next = SavedEpochs { oldest_open: saved.oldest_open + 1, ..saved.clone() };
            epochs.current.store(next.oldest_open, SeqCst);
            self.sync_filesystems()?;
            next.save(self).context(|| format!("{}: cannot record the sync", self.set.describe(0)))?;
            epochs.oldest_open.store(next.oldest_open, SeqCst);
            *saved = next;
        }
        Ok(())
    }

    pub(super) fn sync_filesystems(&self) -> Result<()> {
        let mut members = self.set.members.iter().enumerate();
        members.try_for_each(|(index, member)| {
            self.engine.backend().sync_filesystem(&member.directory).context(|| self.set.describe(index))
        })
    }

    /// Follows a scan that has put every distrusted file on record as lost.
    pub(super) fn forget_lost_epochs(&self) -> Result<()> {
        self.sync_filesystems()?;
        let mut saved = self.epochs.saved.lock();
        saved.lost = 0..0;
        saved.save(self)
    }
}
