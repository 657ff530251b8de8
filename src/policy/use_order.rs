//! Which file of an expendable directory goes next: a segmented LRU, so that one long scan does not evict the files in
//! regular use.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

/// Reads of a file are counted up to this.
pub const MOST_READS: u8 = 2;
/// Files that were read at least `n` times are evicted after the others, but only while together they hold at most
/// `SPARED_QUARTERS[n]` quarters of the directory's bytes. The bound leaves room for new files.
const SPARED_QUARTERS: [u64; MOST_READS as usize + 1] = [0, 3, 2];

/// A path relative to the expendable directory.
pub type RelativePath = Arc<[u8]>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CountedFile {
    pub inode: u64,
    pub bytes: u64,
    pub used_at: u64,
    pub reads: u8,
    /// When the caller last saved the file's use, in seconds. `UseOrder` does not read it.
    pub saved_at: u32,
}

/// Uses B-trees, since a hash table of this size would stop every client while it grows.
#[derive(Default)]
pub struct UseOrder {
    files: BTreeMap<RelativePath, CountedFile>,
    /// `by_use` and `bytes` are indexed by the number of reads.
    by_use: [BTreeSet<(u64, RelativePath)>; MOST_READS as usize + 1],
    bytes: [u64; MOST_READS as usize + 1],
}

impl UseOrder {
    pub fn files(&self) -> u64 {
        self.files.len() as u64
    }

    pub fn bytes(&self) -> u64 {
        self.bytes_read_at_least(0)
    }

    fn bytes_read_at_least(&self, reads: usize) -> u64 {
        self.bytes[reads..].iter().fold(0, |sum, bytes| sum.wrapping_add(*bytes))
    }

    pub fn get(&self, path: &[u8]) -> Option<CountedFile> {
        self.files.get(path).copied()
    }

    pub fn put(&mut self, path: &RelativePath, file: CountedFile) {
        self.remove(path);
        let reads = usize::from(file.reads);
        self.files.insert(path.clone(), file);
        self.by_use[reads].insert((file.used_at, path.clone()));
        self.bytes[reads] = self.bytes[reads].wrapping_add(file.bytes);
    }

    pub fn remove(&mut self, path: &[u8]) -> Option<CountedFile> {
        let (path, file) = self.files.remove_entry(path)?;
        let reads = usize::from(file.reads);
        self.by_use[reads].remove(&(file.used_at, path));
        self.bytes[reads] = self.bytes[reads].wrapping_sub(file.bytes);
        Some(file)
    }

    /// False once no path begins with `prefix`.
    pub fn remove_one_below(&mut self, prefix: &[u8]) -> bool {
        let first = self.files.range::<[u8], _>((Bound::Included(prefix), Bound::Unbounded)).next();
        let below = first.map(|(path, _)| path.clone()).filter(|path| path.starts_with(prefix));
        below.and_then(|path| self.remove(&path)).is_some()
    }

    /// Of the files last used before `time`: the time of last use and the path of the one to evict first.
    pub fn next_before(&self, time: u64) -> Option<(u64, RelativePath)> {
        let is_spared = |reads: usize| self.bytes_read_at_least(reads) <= self.bytes() / 4 * SPARED_QUARTERS[reads];
        let oldest = self.by_use.iter().enumerate().filter_map(|(reads, files)| {
            let (used_at, path) = files.first().filter(|(used_at, _)| *used_at < time)?;
            Some((if is_spared(reads) { reads } else { 0 }, *used_at, path))
        });
        oldest.min().map(|(_, used_at, path)| (used_at, path.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Holds 100 files.
    #[derive(Default)]
    struct Directory {
        order: UseOrder,
        now: u64,
    }

    impl Directory {
        fn touch(&mut self, names: impl IntoIterator<Item = u32>, reads: u8) {
            for name in names {
                let path: RelativePath = name.to_string().into_bytes().into();
                let reads = self.order.get(&path).map_or(0, |file| MOST_READS.min(file.reads + reads));
                if self.order.get(&path).is_none() && self.order.files() == 100 {
                    self.order.remove(&self.order.next_before(u64::MAX).unwrap().1);
                }
                self.now += 1;
                self.order.put(&path, CountedFile { inode: 0, bytes: 4096, used_at: self.now, reads, saved_at: 0 });
            }
        }

        fn kept(&self, names: std::ops::Range<u32>) -> Vec<u32> {
            names.filter(|name| self.order.get(name.to_string().as_bytes()).is_some()).collect()
        }
    }

    #[test]
    fn the_least_recently_used_goes_first() {
        let mut directory = Directory::default();
        directory.touch(0..100, 0);
        directory.touch((0..100).rev(), 1);
        directory.touch(100..110, 0);
        assert_eq!(directory.kept(0..110), (0..90).chain(100..110).collect::<Vec<_>>());
    }

    #[test]
    fn a_scan_that_writes_and_reads_spares_what_was_read_twice() {
        let mut directory = Directory::default();
        directory.touch((0..3).flat_map(|_| 0..50), 1);
        directory.touch((100..5000).flat_map(|name| [name, name]), 1);
        assert_eq!(directory.kept(0..50).len(), 50);
    }

    #[test]
    fn new_files_are_sure_of_a_quarter() {
        let mut directory = Directory::default();
        directory.touch((0..2).flat_map(|_| 0..100), 1);
        directory.touch(100..5000, 0);
        assert_eq!((directory.kept(0..100), directory.kept(4975..5000).len()), ((25..100).collect(), 25));
    }
}
