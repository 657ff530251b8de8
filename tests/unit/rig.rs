//! A volume on scratch stores, with blocking calls.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tempfile::TempDir;

use super::drive::{Behaviour, Drive, State};
use crate::base::error::{Errno, Result};
use crate::base::notices::Notices;
use crate::base::task::{block_on, scope};
use crate::engine::{Engine, EngineOptions, EngineStats, Pool};
use crate::store::{Access, Owner, SetOptions, StoreSet, Template};
use crate::volume::{FlushMode, Handle, OpenMode, Volume, VolumeOptions};

#[derive(Clone, Copy)]
pub struct Shape {
    pub stores: usize,
    pub stripe_size: u64,
    pub block_size: u64,
    pub cache_size: u64,
    pub flush: FlushMode,
    pub checksum: bool,
    pub learns: bool,
    /// `None` for the real engine on a real disk.
    pub drive: Option<Behaviour>,
    pub seed: u64,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            stores: 1,
            stripe_size: 16 << 10,
            block_size: 16 << 10,
            cache_size: 1 << 20,
            flush: FlushMode::Close,
            checksum: false,
            learns: true,
            drive: Some(Behaviour::default()),
            seed: 0,
        }
    }
}

pub struct Rig {
    pub volume: Arc<Volume>,
    pub drive: Arc<Drive>,
    pub shape: Shape,
    home: TempDir,
}

fn scratch(shape: &Shape) -> TempDir {
    if shape.drive.is_some() { tempfile::tempdir_in("/dev/shm") } else { tempfile::tempdir() }.unwrap()
}

impl Rig {
    pub fn new(shape: Shape) -> Self {
        Self::open(shape, scratch(&shape))
    }

    fn open(shape: Shape, home: TempDir) -> Self {
        let paths = (0..shape.stores).map(|index| home.path().join(format!("store{index}"))).collect();
        let (checksum, stripe_size) = (Some(shape.checksum), shape.stripe_size);
        let notices = Arc::new(Notices::default());
        let set = SetOptions { checksum, stripe_size, ..SetOptions::new(paths, Access::Create, "under test") };
        let set = StoreSet::open(&set, &notices).unwrap();
        let pool = Pool::new(shape.cache_size, shape.block_size, &notices).unwrap();
        let options = EngineOptions { block_size: shape.block_size, queue_depth: 4, ..EngineOptions::default() };
        let (drive, connector) = Drive::start(shape.drive.unwrap_or_default(), shape.seed);
        let engine = match shape.drive {
            Some(_) => Engine::on(Box::new(connector), options, 512, EngineStats::new(shape.stores)),
            None => Engine::start(options, &pool, &set.drives(), &notices).unwrap(),
        };
        let options = VolumeOptions {
            cache_size: shape.cache_size,
            flush: shape.flush,
            learns: shape.learns,
            read_only: false,
            clock: |_| Duration::ZERO,
        };
        let volume = Volume::on(set, engine, pool, options, notices).unwrap();
        volume.root.recover(false, |_| ()).unwrap();
        Self { volume, drive, shape, home }
    }

    /// What the next mount would find if the daemon, or with `loses_power` the machine, died now.
    pub fn crashed(&self, loses_power: bool) -> Self {
        let (home, mut frozen) = (scratch(&self.shape), self.drive.freeze());
        copy_tree(self.home.path(), home.path(), &mut loses_power.then_some(&mut *frozen));
        drop(frozen);
        Self::open(Shape { drive: self.shape.drive.map(|_| Behaviour::default()), ..self.shape }, home)
    }

    pub fn store(&self, index: usize) -> PathBuf {
        self.home.path().join(format!("store{index}"))
    }

    pub fn open_as(&self, name: &str, mode: OpenMode) -> Result<Opened> {
        let root = &self.volume.root;
        let entry = match root.lookup(name.as_ref()) {
            Err(error) if error.errno == Errno::NOENT && mode.writes => {
                let owner = Owner { mode: 0o644, ..root.owner()? };
                self.volume.make(root, name.as_ref(), Template::File, owner)
            }
            other => other,
        };
        Ok(Opened(Some(self.volume.open_file(&entry?, mode)?)))
    }

    /// Makes the file if it is missing. The handle can read too, even after a loss.
    pub fn writer(&self, name: &str) -> Opened {
        self.open_as(name, OpenMode { writes: true, ..OpenMode::default() }).unwrap()
    }

    pub fn contents(&self, name: &str) -> Result<Vec<u8>> {
        let file = self.open_as(name, OpenMode { reads: true, ..OpenMode::default() })?;
        file.read(0, file.handle().size())
    }

    pub fn put(&self, name: &str, bytes: &[u8]) {
        let file = self.writer(name);
        file.write(0, bytes).and_then(|()| file.close()).unwrap();
    }

    pub fn remove(&self, name: &str) {
        block_on(self.volume.remove(&self.volume.root, name.as_ref(), rustix::fs::AtFlags::empty())).unwrap();
    }

    pub fn drive_bytes(&self, of: impl Fn(&crate::engine::DriveStats) -> u64) -> u64 {
        self.volume.store.engine.stats.drives.iter().map(of).sum()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            _ = self.volume.shut_down(false);
        }
    }
}

pub struct Opened(Option<Arc<Handle>>);

impl Opened {
    pub fn handle(&self) -> &Arc<Handle> {
        self.0.as_ref().unwrap()
    }

    pub fn read(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        block_on(self.handle().read(offset, len, |parts| parts.iter().for_each(|part| bytes.extend_from_slice(part))))?;
        Ok(bytes)
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        block_on(self.handle().write(self.handle().queue_write(offset, bytes.len() as u64)?, bytes, || ()))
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
        scope(|| self.0 = None);
    }
}

/// Records are copied before the data they speak of, so a commit that runs meanwhile does no harm.
fn copy_tree(from: &Path, to: &Path, power: &mut Option<&mut State>) {
    let mut record = [0; 1024];
    let record_len = rustix::fs::getxattr(from, "user.spillfs", &mut record).ok();
    if let Ok(listing) = fs::read_dir(from) {
        fs::create_dir_all(to).unwrap();
        let mut names: Vec<_> = listing.map(|item| item.unwrap().file_name()).collect();
        names.sort();
        names.iter().for_each(|name| copy_tree(&from.join(name), &to.join(name), power));
    } else if let (Ok(status), Ok(bytes)) = (fs::metadata(from), fs::read(from)) {
        fs::write(to, bytes).unwrap();
        let copy = File::options().write(true).open(to).unwrap();
        power.iter_mut().for_each(|drive| drive.lose_power(status.ino(), &copy));
    }
    if let Some(len) = record_len.filter(|_| to.exists()) {
        rustix::fs::setxattr(to, "user.spillfs", &record[..len], rustix::fs::XattrFlags::empty()).unwrap();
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
