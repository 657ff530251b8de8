//! A volume on scratch stores, with blocking calls.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::drive::{Behaviour, Drive};
use super::media::{Media, copy_tree};
use crate::base::blocking_limit::BlockingLimit;
use crate::base::error::{Errno, Result};
use crate::base::notices::Notices;
use crate::base::quota::Users;
use crate::base::task::{block_on, scope};
use crate::cache::CacheSize;
use crate::engine::{Clock, Engine, EngineOptions, EngineStats, Pool, PoolShape};
use crate::store::{NewEntry, Owner, Scan, SetAccess, SetOptions, StoreSet};
use crate::volume::{
    AccessMode, Clients, Destination, FlushMode, Handle, OpenMode, Source, Volume, VolumeOptions, WriteRequest,
};

#[derive(Clone, Copy)]
pub struct Setup {
    pub stores: usize,
    pub stripe_size: u64,
    pub block_size: u64,
    pub cache_size: u64,
    /// All but four blocks of the cache can be given back, and be taken by the kernel.
    pub is_elastic: bool,
    pub flush: FlushMode,
    pub checksum: bool,
    pub learns: bool,
    /// `None` for the real engine on a real disk.
    pub drive: Option<Behaviour>,
    pub seed: u64,
    /// Which start of the machine this is.
    pub boot: u32,
    /// Without one, clients never seem to pause.
    pub clock: Option<Clock>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            stores: 1,
            stripe_size: 16 << 10,
            block_size: 16 << 10,
            cache_size: 1 << 20,
            is_elastic: false,
            flush: FlushMode::Close,
            checksum: false,
            learns: true,
            drive: Some(Behaviour::default()),
            seed: 0,
            boot: 1,
            clock: None,
        }
    }
}

pub struct TestVolume {
    pub volume: Arc<Volume>,
    pub drive: Arc<Drive>,
    pub setup: Setup,
    home: TempDir,
}

fn scratch(setup: &Setup) -> TempDir {
    if setup.drive.is_some() { tempfile::tempdir_in("/dev/shm") } else { tempfile::tempdir() }.unwrap()
}

impl TestVolume {
    pub fn new(setup: Setup) -> Self {
        Self::open(setup, scratch(&setup))
    }

    pub fn that_may_lose_power(setup: Setup) -> Self {
        let fixture = Self::new(setup);
        fixture.drive.freeze().media = Some(Media::of(fixture.home.path()));
        fixture
    }

    fn open(setup: Setup, home: TempDir) -> Self {
        let paths = (0..setup.stores).map(|index| home.path().join(format!("store{index}"))).collect();
        let (checksum, stripe_size) = (Some(setup.checksum), setup.stripe_size);
        let notices = Arc::new(Notices::default());
        let set = SetOptions { checksum, stripe_size, ..SetOptions::new(paths, SetAccess::Create, "under test") };
        let mut set = StoreSet::open(&set, &notices).unwrap();
        set.boot_identity.boot = setup.boot;
        let mut shape = PoolShape::only_core(setup.cache_size, setup.block_size);
        if setup.is_elastic {
            (shape.core, shape.frame_size, shape.offers_frames) = (4 * setup.block_size, 2 * setup.block_size, true);
        }
        let pool = Pool::new(shape, &notices).unwrap();
        let options = EngineOptions { block_size: setup.block_size, queue_depth: 4, ..EngineOptions::default() };
        let queues = options.queues(setup.stores, setup.clock.unwrap_or(Instant::elapsed));
        let (drive, connector) = Drive::start(setup.drive.unwrap_or_default(), setup.seed, queues.clone());
        let engine = match setup.drive {
            Some(_) => Engine::with_backend(Box::new(connector), queues, options, 512, EngineStats::new(setup.stores)),
            None => Engine::start(options, &pool, &set.drives(), &notices).unwrap(),
        };
        let options = VolumeOptions {
            cache_size: CacheSize::Fixed(setup.cache_size),
            flush: setup.flush,
            learns: setup.learns,
            read_only: false,
            users: Users::One,
            clock: setup.clock.unwrap_or(|_| Duration::ZERO),
        };
        let volume = Volume::from_parts(set, engine, pool, options, notices).unwrap();
        volume.durability.recover(Scan::IfNeeded, |_| ()).unwrap();
        Self { volume, drive, setup, home }
    }

    /// What the next mount would find if the daemon died now.
    pub fn crashed(&self) -> Self {
        let (home, frozen) = (scratch(&self.setup), self.drive.freeze());
        copy_tree(self.home.path(), home.path());
        drop(frozen);
        self.successor(home, self.setup.boot)
    }

    pub fn after_power_loss(&self) -> Self {
        let home = self.drive.freeze().lose_power();
        self.successor(home, self.setup.boot + 1)
    }

    /// `None` if the drive did not get as far as the cut. Either way, no cut is planned afterwards.
    pub fn after_planned_power_cut(&self) -> Option<Self> {
        let mut drive = self.drive.freeze();
        drive.cut_power_after(None);
        drive.media.iter_mut().for_each(Media::observe_all);
        let home = drive.after_power_cut.take()?;
        drop(drive);
        Some(self.successor(home, self.setup.boot + 1))
    }

    fn successor(&self, home: TempDir, boot: u32) -> Self {
        Self::open(Setup { drive: self.setup.drive.map(|_| Behaviour::default()), boot, ..self.setup }, home)
    }

    pub fn store(&self, index: usize) -> PathBuf {
        self.home.path().join(format!("store{index}"))
    }

    pub fn open_as(&self, name: &str, mode: OpenMode) -> Result<Opened> {
        let root = &self.volume.root;
        let entry = match root.lookup(name.as_ref()) {
            Err(error) if error.errno == Errno::NOENT && mode.writes() => {
                let owner = Owner { mode: 0o644, ..root.owner() };
                self.volume.names.make(root, name.as_ref(), NewEntry::File, owner)
            }
            other => other,
        };
        Ok(Opened::of(Handle::open(&self.volume, &entry?, mode)?))
    }

    /// Makes the file if it is missing. The handle can read too, even after a loss.
    pub fn writer(&self, name: &str) -> Opened {
        self.open_as(name, OpenMode::of(AccessMode::Write)).unwrap()
    }

    pub fn contents(&self, name: &str) -> Result<Vec<u8>> {
        let file = self.open_as(name, OpenMode::of(AccessMode::Read))?;
        file.read(0, file.handle().size())
    }

    pub fn put(&self, name: &str, bytes: &[u8]) {
        let file = self.writer(name);
        file.write(0, bytes).and_then(|()| file.close()).unwrap();
    }

    pub fn remove(&self, name: &str) {
        block_on(self.volume.names.remove(&self.volume.root, name.as_ref(), rustix::fs::AtFlags::empty())).unwrap();
    }

    pub fn drive_bytes(&self, of: impl Fn(&crate::engine::DriveStats) -> u64) -> u64 {
        self.volume.store.engine.stats.drives.iter().map(of).sum()
    }
}

impl Drop for TestVolume {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            _ = self.volume.shut_down(Clients::Gone);
        }
    }
}

pub struct Opened(Option<Arc<Handle>>);

impl Opened {
    pub fn of(handle: Arc<Handle>) -> Self {
        Self(Some(handle))
    }

    pub fn handle(&self) -> &Arc<Handle> {
        self.0.as_ref().unwrap()
    }

    pub fn read(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        self.read_for(Destination::Client, offset, len)
    }

    pub fn read_for(&self, destination: Destination, offset: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let take = |parts: &[std::io::IoSlice]| parts.iter().for_each(|part| bytes.extend_from_slice(part));
        block_on(self.handle().read(offset..offset + len, destination, take))?;
        Ok(bytes)
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write_from(Source::Client, offset, bytes)
    }

    pub fn write_from(&self, source: Source, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write_on(&BlockingLimit::new(1), source, offset, bytes)
    }

    pub fn write_on(&self, threads: &BlockingLimit, source: Source, offset: u64, bytes: &[u8]) -> Result<()> {
        let (reply, replied) = mpsc::channel();
        let queued = self.handle().queue_write(WriteRequest { offset, source, syncs: false }, bytes.len() as u64)?;
        queued.run(bytes, threads, move |result| reply.send(result).unwrap());
        replied.recv().unwrap()
    }

    pub fn close(&self) -> Result<()> {
        block_on(self.handle().flush(0))
    }

    pub fn sync(&self) -> Result<()> {
        block_on(self.handle().sync())
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.handle().release();
        scope(|| self.0 = None);
    }
}

/// Fails the test, rather than hang it, if `test` does not finish.
pub fn within(seconds: u64, what: String, test: impl FnOnce() + Send + 'static) {
    let (done, finished) = mpsc::channel();
    std::thread::spawn(move || {
        test();
        done.send(())
    });
    if let Err(why) = finished.recv_timeout(Duration::from_secs(seconds)) {
        panic!("{what} {}", if why == mpsc::RecvTimeoutError::Timeout { "hangs" } else { "failed" });
    }
}
