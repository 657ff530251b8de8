//! What a power loss leaves of a directory tree.
//!
//! Each inode keeps any of the states that it was seen in since it was last synced, whatever the others keep.
//! So does each sector of a file's data, whatever its inode keeps. That is worse than any journal does.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::fs::XattrFlags;

use crate::engine::descriptor_path;

const SECTOR: usize = 512;

#[derive(Clone, Default, PartialEq)]
struct Metadata {
    size: usize,
    xattrs: Vec<(OsString, Vec<u8>)>,
    names: Vec<(OsString, u64)>,
}

struct Inode {
    /// Keeps its data, and its number from being reused.
    file: File,
    is_directory: bool,
    /// The durable state first.
    metadata: Vec<Metadata>,
    data: Vec<Vec<u8>>,
}

pub struct Media {
    root: u64,
    inodes: HashMap<u64, Inode>,
}

fn xattrs_of(file: &File) -> Vec<(OsString, Vec<u8>)> {
    let mut list = [0; 256];
    let len = rustix::fs::flistxattr(file, &mut list).unwrap();
    let read = |name: &[u8]| {
        let mut value = [0; 4096];
        let len = rustix::fs::fgetxattr(file, name, &mut value).ok()?;
        Some((OsString::from_vec(name.into()), value[..len].into()))
    };
    list[..len].split(|&byte| byte == 0).filter(|name| name.starts_with(b"user.")).filter_map(read).collect()
}

fn push_if_new<T: PartialEq>(states: &mut Vec<T>, state: T) {
    if states.last() != Some(&state) {
        states.push(state);
    }
}

impl Media {
    /// Everything that is there now counts as durable.
    pub fn of(top: &Path) -> Self {
        let mut media = Self { root: 0, inodes: HashMap::new() };
        media.root = media.observe(File::open(top).unwrap());
        media.sync_below(File::open(top).unwrap());
        media
    }

    /// Notes the present state of a file, or of a directory and all below it. Gives its inode number.
    pub fn observe(&mut self, file: impl AsFd) -> u64 {
        let file = File::open(descriptor_path(&file)).unwrap();
        let status = file.metadata().unwrap();
        let path = descriptor_path(&file);
        let children = fs::read_dir(&path).into_iter().flatten().flatten();
        let names = children.filter_map(|item| Some((item.file_name(), self.observe(File::open(item.path()).ok()?))));
        let names = names.collect();
        // Other threads go on changing it, and the size must be one that went with these attributes.
        let (xattrs, data) = loop {
            let (xattrs, data) = (xattrs_of(&file), fs::read(&path).unwrap_or_default());
            if xattrs == xattrs_of(&file) {
                break (xattrs, data);
            }
        };
        let inode = self.inodes.entry(status.ino()).or_insert_with(|| Inode {
            file,
            is_directory: status.is_dir(),
            metadata: vec![Metadata::default()],
            data: vec![Vec::new()],
        });
        push_if_new(&mut inode.metadata, Metadata { size: data.len(), xattrs, names });
        push_if_new(&mut inode.data, data);
        status.ino()
    }

    pub fn observe_all(&mut self) {
        self.observe(self.inodes[&self.root].file.try_clone().unwrap());
    }

    pub fn sync(&mut self, file: impl AsFd) {
        let number = self.observe(file);
        self.inodes.get_mut(&number).unwrap().keep_latest();
    }

    /// Each store counts as a filesystem.
    pub fn sync_below(&mut self, directory: impl AsFd) {
        let mut pending = vec![self.observe(directory)];
        while let Some(inode) = pending.pop().and_then(|number| self.inodes.get_mut(&number)) {
            inode.keep_latest();
            pending.extend(inode.metadata[0].names.iter().map(|(_, child)| child));
        }
    }

    /// Fills the empty directory `to` with one of the trees that a power loss could leave now.
    pub fn lose_power(&mut self, to: &Path, rng: &mut Rng) {
        self.observe_all();
        self.restore(self.root, to, rng, &mut HashMap::new());
    }

    fn restore(&self, number: u64, to: &Path, rng: &mut Rng, made: &mut HashMap<u64, PathBuf>) {
        if let Some(first) = made.insert(number, to.into()) {
            return fs::hard_link(first, to).unwrap();
        }
        let inode = &self.inodes[&number];
        // The ends of a history are the likeliest, and do the most harm when they meet.
        let count = inode.metadata.len();
        let metadata = &inode.metadata[[0, count - 1, rng.usize(..count)][rng.usize(..3)]];
        if inode.is_directory {
            fs::create_dir_all(to).unwrap();
            metadata.names.iter().for_each(|(name, child)| self.restore(*child, &to.join(name), rng, made));
        } else {
            let mut bytes = vec![0; metadata.size];
            for (index, sector) in bytes.chunks_mut(SECTOR).enumerate() {
                let kept = inode.data[rng.usize(..inode.data.len())].get(index * SECTOR..).unwrap_or_default();
                let len = sector.len().min(kept.len());
                sector[..len].copy_from_slice(&kept[..len]);
            }
            fs::write(to, bytes).unwrap();
        }
        for (name, value) in &metadata.xattrs {
            rustix::fs::setxattr(to, name, value, XattrFlags::empty()).unwrap();
        }
    }
}

impl Inode {
    fn keep_latest(&mut self) {
        self.metadata.drain(..self.metadata.len() - 1);
        self.data.drain(..self.data.len() - 1);
    }
}

/// What a killed daemon leaves. Records are copied before the data they speak of, so that a commit that runs
/// meanwhile does no harm.
pub fn copy_tree(from: &Path, to: &Path) {
    let Ok(file) = File::open(from) else { return };
    let xattrs = xattrs_of(&file);
    if let Ok(listing) = fs::read_dir(from) {
        fs::create_dir_all(to).unwrap();
        let mut names: Vec<_> = listing.map(|item| item.unwrap().file_name()).collect();
        names.sort();
        names.iter().for_each(|name| copy_tree(&from.join(name), &to.join(name)));
    } else {
        fs::write(to, fs::read(descriptor_path(&file)).unwrap()).unwrap();
    }
    xattrs.iter().for_each(|(name, value)| rustix::fs::setxattr(to, name, value, XattrFlags::empty()).unwrap());
}
