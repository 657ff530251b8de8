//! Opens a set of stores, or makes one. Anything doubtful is refused by name.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, IFlags, Mode, XattrFlags};

use super::boot::BootIdentity;
use super::drive_notes;
use super::layout::Layout;
use super::lock::{self, LOCK_FILE};
use super::manifest::{DRAFT_SUFFIX, FORMAT_VERSION, MANIFEST, Manifest, RecordHome};
use super::member::{DATA, Member, open_area, open_directory};
use super::migration::lift_unlisted_settings;
use super::records::{RECORD_XATTR, Records};
use super::state::{StateFiles, has_state, refuse_if_heartbeat};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::mounts::shared_filesystem;
use crate::base::notices::Notices;
use crate::base::size::MIB;
use crate::base::text::{escaped, quoted};
use crate::engine::Drives;

const MOST_STORES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SetAccess {
    /// Makes the set if every directory is empty.
    Create,
    Existing,
    ReadOnly,
    /// Makes a set in new [scratch directories](super::ScratchDirectory), which nothing will open again.
    Scratch,
}

impl SetAccess {
    fn is_durable(self) -> bool {
        matches!(self, Self::Create | Self::Existing)
    }
}

#[derive(Clone, Debug)]
pub struct SetOptions {
    /// Absolute and free of links.
    pub paths: Vec<PathBuf>,
    pub access: SetAccess,
    /// Shown to whoever finds the set in use.
    pub purpose: String,
    /// For these two, `None` keeps what the set had. A new set has checksums, and no capacity.
    pub checksum: Option<bool>,
    pub capacity: Option<Option<u64>>,
    /// For a new set.
    pub stripe_size: u64,
    /// Where to remember which drives the stores are on.
    pub drive_notes: Option<PathBuf>,
    pub new_store: bool,
}

impl SetOptions {
    pub fn new(paths: Vec<PathBuf>, access: SetAccess, purpose: &str) -> Self {
        let purpose = purpose.into();
        Self {
            paths,
            access,
            purpose,
            checksum: None,
            capacity: None,
            stripe_size: MIB,
            drive_notes: None,
            new_store: false,
        }
    }
}

pub struct StoreSet {
    pub members: Vec<Member>,
    pub checksum: bool,
    pub capacity: Option<u64>,
    pub writable: bool,
    /// It is writable and outlives this process, so a crash must find it in order.
    pub is_durable: bool,
    /// This very open made the set.
    pub is_new: bool,
    pub was_unclean: bool,
    pub boot_identity: BootIdentity,
    pub(super) layout: Layout,
    pub(super) manifest: Manifest,
    pub(super) files: Arc<OwnedFd>,
    pub(super) unlinked: OwnedFd,
    pub(super) sums: Arc<OwnedFd>,
    pub(super) records: Records,
    /// Only a durable set has them.
    state_files: Option<Arc<StateFiles>>,
    lock_files: Vec<OwnedFd>,
}

struct FoundStore<'a> {
    path: &'a Path,
    directory: OwnedFd,
    lock_file: Option<OwnedFd>,
    manifest: Option<Manifest>,
}

impl FoundStore<'_> {
    fn lock_and_load(&mut self, access: SetAccess) -> Result<()> {
        self.lock_file = lock::lock_file(&self.directory, access.is_durable())?;
        self.manifest = Manifest::load(&self.directory)?;
        Ok(())
    }
}

fn about(path: &Path) -> String {
    format!("store {}", quoted(path))
}

fn refusal(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{}: {why}", about(path)))
}

impl StoreSet {
    pub fn open(options: &SetOptions, notices: &Notices) -> Result<Self> {
        let writable = options.access != SetAccess::ReadOnly;
        let mut candidates = gather(options)?;
        let exists = candidates.iter().any(|found| found.manifest.as_ref().is_some_and(|manifest| manifest.complete));
        if !exists {
            create(&mut candidates, options)?;
        }
        let mut manifests = put_in_order(&mut candidates)?;
        let (mut members, mut lock_files) = (Vec::new(), Vec::new());
        for (FoundStore { path, directory, lock_file, .. }, manifest) in candidates.into_iter().zip(&mut manifests) {
            if !std::mem::replace(&mut manifest.complete, true) && options.access.is_durable() {
                manifest.save(&directory).context(|| about(path))?;
            }
            lock_files.extend(lock_file);
            members.push(Member::open(path, directory, writable, notices).context(|| about(path))?);
            if let Some(notes) = &options.drive_notes {
                drive_notes::note_drive(notes, path);
            }
        }
        let first = members[0].path.clone();
        let set = Self::assemble(members, manifests, options);
        Ok(Self { is_new: !exists, lock_files, ..set.context(|| about(&first))? })
    }

    fn assemble(members: Vec<Member>, mut manifests: Vec<Manifest>, options: &SetOptions) -> Result<Self> {
        let first = &members[0].directory;
        let records = match manifests[0].records {
            RecordHome::Files => Records::InFiles(open_area(first, "records")?),
            RecordHome::Xattr if fs::fgetxattr(open_directory(first, DATA)?, RECORD_XATTR, &mut [0; 8]).is_ok() => {
                Records::InXattrs
            }
            RecordHome::Xattr => {
                return Err(Error::invalid(
                    "its extended attributes are gone; copy stores with `cp -a`, `rsync -aHX` or `tar --xattrs`",
                ));
            }
        };
        let state_files = claim(&members, &mut manifests, &records, options)?;
        let manifest = manifests.swap_remove(0);
        let set = Self {
            checksum: options.checksum.unwrap_or(manifest.checksum),
            capacity: options.capacity.unwrap_or(manifest.capacity),
            writable: options.access != SetAccess::ReadOnly,
            is_durable: options.access.is_durable(),
            is_new: false,
            was_unclean: state_files.as_ref().map_or_else(|| has_state(first), |files| Ok(files.were_there))?,
            boot_identity: BootIdentity::now(&members),
            layout: Layout { stores: members.len() as u64, stripe_size: manifest.stripe_size },
            files: open_area(first, "files")?.into(),
            unlinked: open_area(first, "unlinked")?,
            sums: open_area(first, "sums")?.into(),
            records,
            state_files,
            lock_files: Vec::new(),
            manifest,
            members,
        };
        // When checksums are turned off, the manifest must say so before the first write. When they are turned on, it
        // says so only after the scan has computed them all.
        set.save_settings(set.checksum && set.manifest.checksum)?;
        Ok(set)
    }

    pub(super) fn save_settings(&self, checksum: bool) -> Result<()> {
        let wanted = Manifest { checksum, capacity: self.capacity, ..self.manifest.clone() };
        if self.is_durable && wanted != self.manifest { wanted.save(&self.members[0].directory) } else { Ok(()) }
    }

    /// Tells other processes that the set is being closed, so that they wait for its lock.
    pub fn announce_closing(&self) -> Result<()> {
        self.state_files.as_ref().map_or(Ok(()), |files| files.announce_closing())
    }

    pub(super) fn close(&self, is_clean: bool) -> Result<()> {
        let Some(state_files) = self.state_files.as_ref().filter(|_| is_clean) else { return Ok(()) };
        state_files.remove()?;
        // Unlock explicitly, since the rings would hold the directories' locks until the kernel has torn them down.
        let mut locks = self.lock_files.iter().chain(self.members.iter().map(|member| &member.directory));
        Ok(locks.try_for_each(|lock| fs::flock(lock, fs::FlockOperation::Unlock))?)
    }

    /// What offsets, lengths and addresses of a direct transfer must be multiples of.
    pub fn alignment(&self) -> u64 {
        self.members.iter().filter_map(|member| member.direct).map(|direct| direct.alignment).max().unwrap_or(1)
    }

    pub fn drives(&self) -> Drives<'_> {
        let locks = self.members.iter().map(|member| member.directory.as_fd()).collect();
        let numa_nodes = self.members.iter().map(|member| crate::engine::node_of_device(member.device)).collect();
        Drives { locks, numa_nodes, sector: self.alignment() as usize }
    }

    pub fn is_scratch(&self) -> bool {
        self.writable && !self.is_durable
    }

    /// The same at every mount of these stores, and for no others.
    pub fn id(&self) -> &str {
        &self.manifest.set
    }

    pub fn stripe_size(&self) -> u64 {
        self.layout.stripe_size
    }

    /// The directories that hold the first `lanes` lanes of a file.
    pub(super) fn stripe_areas(&self, identity: u64, lanes: u64) -> impl Iterator<Item = &Arc<OwnedFd>> {
        (0..lanes).map(move |lane| &self.members[self.layout.store_of(identity, lane)].stripes)
    }

    pub fn describe(&self, index: usize) -> String {
        about(&self.members[index].path)
    }
}

/// Refuses a set that another machine uses. If it is to be changed, marks it as in use, and brings it to the current
/// format.
fn claim(
    members: &[Member],
    manifests: &mut [Manifest],
    records: &Records,
    options: &SetOptions,
) -> Result<Option<Arc<StateFiles>>> {
    let (first, is_shared) = (&members[0].directory, shared_filesystem(&members[0].path).is_some());
    if !options.access.is_durable() {
        return if is_shared { refuse_if_heartbeat(first).map(|()| None) } else { Ok(None) };
    }
    if manifests[0].format < FORMAT_VERSION && !has_state(first)? {
        lift_unlisted_settings(first, records)?;
    }
    let stores = members.iter().map(|member| member.directory.try_clone()).collect::<Result<_, _>>()?;
    let state_files = StateFiles::create(stores, &options.purpose, is_shared)?;
    // Raise the version before any record is written, so that a release which cannot read the new records refuses the
    // set.
    for (member, manifest) in members.iter().zip(manifests).filter(|(_, manifest)| manifest.format < FORMAT_VERSION) {
        manifest.upgrade(&member.directory).context(|| format!("cannot upgrade {}", about(&member.path)))?;
    }
    Ok(Some(state_files))
}

/// Opens and locks each directory. Missing ones are made only where the whole set is new.
fn gather(options: &SetOptions) -> Result<Vec<FoundStore<'_>>> {
    let paths = &options.paths;
    if !(1..=MOST_STORES).contains(&paths.len()) {
        return Err(Error::invalid(format!("a set has 1 to {MOST_STORES} stores, not {}", paths.len())));
    }
    let is_new = options.access == SetAccess::Create && !paths.iter().any(|path| path.join(MANIFEST).exists());
    for (index, path) in paths.iter().enumerate() {
        if let Some(other) = paths[..index].iter().find(|other| other.starts_with(path) || path.starts_with(other)) {
            let why = if other == path { "it is given twice".into() } else { format!("it overlaps {}", about(other)) };
            return Err(refusal(path, why));
        }
        if let Some(drive_notes) = options.drive_notes.as_ref().filter(|_| is_new && !options.new_store) {
            drive_notes::refuse_if_drive_is_absent(drive_notes, path).context(|| about(path))?;
        }
    }
    let mut seen = Vec::new();
    let open = |path| {
        if is_new && !Path::exists(path) {
            std::fs::create_dir_all(path)?;
        }
        let directory = open_directory(fs::CWD, path)?;
        let status = fs::fstat(&directory)?;
        if seen.contains(&(status.st_dev, status.st_ino)) {
            return Err(Error::invalid("it is given twice, under two names"));
        }
        seen.push((status.st_dev, status.st_ino));
        lock::lock_directory(&directory)?;
        let mut found = FoundStore { path, directory, lock_file: None, manifest: None };
        // Nothing may be left in a directory that turns out not to be a store.
        if Manifest::load(&found.directory)?.is_some() {
            found.lock_and_load(options.access)?;
        }
        Ok(found)
    };
    let mut open = open;
    paths.iter().map(|path| open(path.as_path()).context(|| about(path))).collect()
}

/// Lays out a new set. Its manifests say "incomplete", so a crash here leaves nothing in the way.
fn create(candidates: &mut [FoundStore], options: &SetOptions) -> Result<()> {
    if let (SetAccess::Existing | SetAccess::ReadOnly, [first, ..]) = (options.access, &candidates) {
        return Err(refusal(first.path, format!("it is not a spillfs store: it has no finished {MANIFEST}")));
    }
    let is_durable = options.access.is_durable();
    for found in candidates.iter().filter(|found| found.manifest.is_none() && is_durable) {
        for item in std::fs::read_dir(found.path).context(|| about(found.path))? {
            let name = item?.file_name();
            if !["lost+found", LOCK_FILE, &format!("{MANIFEST}{DRAFT_SUFFIX}")].iter().any(|own| name == *own) {
                let why = format!("it is not a spillfs store, and holds {}; give an empty directory", quoted(name));
                return Err(refusal(found.path, why));
            }
        }
    }
    for found in candidates.iter_mut().filter(|found| found.manifest.is_none() && is_durable) {
        found.lock_and_load(options.access).context(|| about(found.path))?;
        if found.manifest.is_some() {
            return Err(refusal(found.path, "another machine has just made it a store"));
        }
    }
    let (set, checksum) = (format!("{:032x}", fastrand::u128(..)), options.checksum.unwrap_or(true));
    let stores: Vec<String> = candidates.iter().map(|found| escaped(found.path)).collect();
    for (index, found) in candidates.iter_mut().enumerate() {
        let mut manifest = Manifest {
            format: FORMAT_VERSION,
            set: set.clone(),
            index,
            stores: stores.clone(),
            stripe_size: options.stripe_size,
            complete: false,
            records: RecordHome::Xattr,
            checksum,
            capacity: None,
        };
        if is_durable {
            manifest.save(&found.directory).context(|| about(found.path))?;
        }
        manifest.records = make_areas(&found.directory, &manifest, options.access).context(|| about(found.path))?;
        found.manifest = Some(manifest);
    }
    Ok(())
}

fn make_areas(store: &OwnedFd, manifest: &Manifest, access: SetAccess) -> Result<RecordHome> {
    let sync = |directory: OwnedFd| if access.is_durable() { fs::fsync(directory) } else { Ok(()) };
    let make = |parent: &OwnedFd, name: &str, mode: u32| {
        match fs::mkdirat(parent, name, Mode::from(mode)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(Error::from(errno)),
        }
        let made = open_directory(parent, name)?;
        // An inherited ACL or setgid bit would leak into every file below.
        _ = fs::fremovexattr(&made, "system.posix_acl_default");
        fs::fchmod(&made, Mode::from(mode))?;
        Ok(made)
    };
    let data = make(store, DATA, 0o700)?;
    if manifest.checksum {
        // On btrfs, files below then inherit overwriting in place, so that reserved space holds. The flag turns off
        // btrfs's own checksums, so it is set only if the volume has its own. Other filesystems refuse the flag.
        _ = fs::ioctl_getflags(&data).and_then(|flags| fs::ioctl_setflags(&data, flags | IFlags::NOCOW));
    }
    let areas = ["stripes", "files", "unlinked", "sums", "records"];
    for area in &areas[..if manifest.index == 0 { areas.len() } else { 1 }] {
        sync(make(&data, area, 0o755)?)?;
    }
    let home = match fs::fsetxattr(&data, RECORD_XATTR, &[0], XattrFlags::empty()) {
        Err(Errno::OPNOTSUPP) => RecordHome::Files,
        other => other.map(|()| RecordHome::Xattr)?,
    };
    sync(data)?;
    Ok(home)
}

/// Checks that the directories are exactly one set, and sorts them into its order.
fn put_in_order(candidates: &mut [FoundStore]) -> Result<Vec<Manifest>> {
    let known = || candidates.iter().filter_map(|found| Some((found.path, found.manifest.as_ref()?)));
    // Where sets are mixed, the one with most of its stores present is taken to be meant.
    let support = |set: &str| known().filter(|(_, manifest)| manifest.set == set).count();
    let Some((witness, meant)) = known().rev().max_by_key(|(_, manifest)| support(&manifest.set)) else {
        return Err(Error::invalid("no store was given"));
    };
    let count = meant.stores.len();
    let mut places: Vec<Option<&Path>> = vec![None; count];
    for found in candidates.iter() {
        let Some(manifest) = &found.manifest else {
            let why = format!(
                "it is not a spillfs store, but {} belongs to a set of {count}. Did its drive fail to mount? \
                 (A set cannot grow.)",
                quoted(witness)
            );
            return Err(refusal(found.path, why));
        };
        if manifest.set != meant.set || manifest.stores.len() != count {
            return Err(refusal(found.path, format!("it belongs to another set than {}", quoted(witness))));
        }
        if let Some(twin) = places[manifest.index].replace(found.path) {
            return Err(refusal(found.path, format!("it is a copy of {}", about(twin))));
        }
    }
    if let Some(index) = places.iter().position(Option::is_none) {
        let made_at = &meant.stores[index];
        return Err(Error::invalid(format!("store {} of {count}, made at \"{made_at}\", is missing", index + 1)));
    }
    candidates.sort_by_key(|found| found.manifest.as_ref().map(|manifest| manifest.index));
    Ok(candidates.iter().filter_map(|found| found.manifest.clone()).collect())
}
