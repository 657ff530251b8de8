//! A buddy allocator, which lets small files take small buffers. It deals only in offsets.

use std::collections::BTreeSet;
use std::ops::Range;

/// The smallest buffer, and the unit of caching and checksums.
pub const PAGE: u64 = 4096;

pub(super) struct Buddy {
    /// Offsets of the free buffers of `PAGE << index` bytes. The last class is that of whole blocks.
    free: Vec<BTreeSet<usize>>,
}

fn class_of(len: usize) -> usize {
    len.div_ceil(PAGE as usize).next_power_of_two().ilog2() as usize
}

fn size_of_class(class: usize) -> usize {
    (PAGE as usize) << class
}

impl Buddy {
    /// `block_size` is a power of two, and at least a page.
    pub fn new(block_size: usize) -> Self {
        Self { free: vec![BTreeSet::new(); class_of(block_size) + 1] }
    }

    fn top_class(&self) -> usize {
        self.free.len() - 1
    }

    pub fn add_blocks(&mut self, blocks: Range<usize>) {
        let top = self.top_class();
        self.free[top].extend(blocks.step_by(size_of_class(top)));
    }

    /// Takes the blocks out of use, if all of them are free.
    pub fn remove_blocks(&mut self, blocks: Range<usize>) -> bool {
        let top = self.top_class();
        let (free, offsets) = (&mut self.free[top], blocks.step_by(size_of_class(top)));
        offsets.clone().all(|offset| free.contains(&offset)) && offsets.into_iter().all(|offset| free.remove(&offset))
    }

    /// The offset of the last free block that starts before `end`.
    pub fn free_block_before(&self, end: usize) -> Option<usize> {
        self.free[self.top_class()].range(..end).next_back().copied()
    }

    /// At least `len` bytes, as low as can be.
    pub fn allocate(&mut self, len: usize) -> Option<Range<usize>> {
        let (free, wanted) = (&mut self.free, class_of(len));
        let (found, offset) = (wanted..free.len()).find_map(|class| Some((class, free[class].pop_first()?)))?;
        (wanted..found).for_each(|class| _ = free[class].insert(offset + size_of_class(class)));
        Some(offset..offset + size_of_class(wanted))
    }

    pub fn release(&mut self, buffer: Range<usize>) {
        let (mut offset, mut class) = (buffer.start, class_of(buffer.len()));
        while class < self.top_class() && self.free[class].remove(&(offset ^ size_of_class(class))) {
            offset &= !size_of_class(class);
            class += 1;
        }
        self.free[class].insert(offset);
    }
}
