//! A plain model of a file, and a caller that checks random operations against it.

use std::sync::Arc;

use fastrand::Rng;
use rustix::fs::FallocateFlags;

use super::rig::{Opened, Rig};
use crate::base::error::{Errno, Result};
use crate::base::ranges::{EVERYTHING, Span};
use crate::base::task::block_on;
use crate::engine::SharedMemory;
use crate::volume::{Changes, FlushMode, Hint, Pacing};

pub const LARGEST: u64 = 100_000;
const ZERO: u32 = 1;

/// For each byte, a bit for every value it may have. After a failed write it may have two.
#[derive(Clone, Default)]
pub struct Contents(pub Vec<u32>);

impl Contents {
    pub fn allows(&self, offset: u64, bytes: &[u8]) -> bool {
        let possible = self.0.get(offset as usize..).unwrap_or_default();
        possible.len() >= bytes.len()
            && bytes.iter().zip(possible).all(|(&byte, values)| byte < 32 && values >> byte & 1 == 1)
    }

    pub fn is(&self, bytes: &[u8]) -> bool {
        self.0.len() == bytes.len() && self.allows(0, bytes)
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8], is_certain: bool) {
        self.0.resize(self.0.len().max(offset as usize + bytes.len()), ZERO);
        for (values, byte) in self.0[offset as usize..].iter_mut().zip(bytes) {
            *values = 1 << byte | if is_certain { 0 } else { *values };
        }
    }
}

/// Never zero, and different for each offset and write.
pub fn pattern(rng: &mut Rng, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    rng.fill(&mut bytes);
    bytes.iter_mut().for_each(|byte| *byte = 1 + *byte % 31);
    bytes
}

pub fn some_span(rng: &mut Rng, within: &Span) -> Span {
    let unit = [1, 1, 512, 4096][rng.usize(..4)];
    let start = (rng.u64(within.clone()) / unit * unit).max(within.start);
    let longest = [100, 9000, 60_000][rng.usize(..3)];
    start..(start + rng.u64(1..longest).next_multiple_of(unit)).min(within.end)
}

pub struct Caller {
    pub name: String,
    pub contents: Contents,
    /// Every state since the last one that a crash must keep, that one first.
    pub since_settled: Vec<Contents>,
    pub is_synced: bool,
    pub file: Opened,
    pub rng: Rng,
    memory: Arc<SharedMemory>,
    may_fail: bool,
}

impl Caller {
    pub fn new(rig: &Rig, name: String, seed: u64) -> Self {
        Self {
            file: rig.writer(&name),
            name,
            contents: Contents::default(),
            since_settled: vec![Contents::default()],
            is_synced: false,
            rng: Rng::with_seed(seed),
            memory: Arc::new(SharedMemory::create(2 * LARGEST as usize).unwrap().0),
            may_fail: rig.shape.drive.is_some_and(|drive| drive.errors > 0),
        }
    }

    /// Only a failing drive may make anything fail, and then only with EIO.
    pub fn went_well<T>(&self, result: &Result<T>) -> bool {
        if let Err(error) = result {
            assert!(self.may_fail && error.errno == Errno::IO, "{}: {error}", self.name);
        }
        result.is_ok()
    }

    /// Reads or writes by a zero-copy transfer.
    pub fn transfer(&mut self, span: &Span, data: Option<&[u8]>) -> Result<Vec<u8>> {
        let at = (span.start % 4096 + if self.rng.u8(..5) == 0 { 7 } else { 0 }) as usize;
        let pacing =
            Pacing { block: 4096 << self.rng.u8(..5), depth: self.rng.usize(1..5), in_batches: self.rng.bool() };
        self.memory.copy_in(at, data.unwrap_or(&vec![99; span.clone().count()]));
        block_on(async {
            let loan = self.file.handle().lend(span.start, span.end - span.start, data.is_some()).await?;
            let mut bytes = vec![0; loan.span.clone().count()];
            let moved = loan.move_host(&self.memory, at, &loan.span, pacing).await;
            loan.finish(moved).await?;
            self.memory.copy_out(at, &mut bytes);
            Ok(bytes)
        })
    }

    pub fn read(&mut self, span: &Span) -> Result<Vec<u8>> {
        if self.rng.u8(..3) == 0 {
            self.transfer(span, None)
        } else {
            self.file.read(span.start, span.end - span.start)
        }
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        match self.rng.u8(..3) {
            0 => self.transfer(&(offset..offset + bytes.len() as u64), Some(bytes)).map(drop),
            _ => self.file.write(offset, bytes),
        }
    }

    fn changed(&mut self, went_well: bool, old_size: usize) {
        let size = self.file.handle().size() as usize;
        let (least, most) = (old_size.min(self.contents.0.len()), old_size.max(self.contents.0.len()));
        assert!(if went_well { size == self.contents.0.len() } else { (least..=most).contains(&size) });
        self.contents.0.resize(size, ZERO);
        self.since_settled.push(self.contents.clone());
        self.is_synced = false;
    }

    pub fn step(&mut self, rig: &Rig) {
        let (mut span, size) = (some_span(&mut self.rng, &(0..LARGEST)), self.contents.0.len());
        let handle = self.file.handle().clone();
        match self.rng.u8(..20) {
            choice @ 0..8 => {
                if choice < 3 && (size as u64) < LARGEST {
                    span = size as u64..(size as u64 + span.end - span.start).min(LARGEST);
                }
                let bytes = pattern(&mut self.rng, span.end - span.start);
                let result = self.write(span.start, &bytes);
                self.contents.write(span.start, &bytes, result.is_ok());
                self.changed(self.went_well(&result), size);
            }
            8..13 => {
                let result = self.read(&span);
                if let (true, Ok(bytes)) = (self.went_well(&result), result) {
                    assert_eq!(bytes.len() as u64, span.end.min(size as u64).saturating_sub(span.start));
                    assert!(self.contents.allows(span.start, &bytes), "{}: wrong bytes in {span:?}", self.name);
                }
            }
            13 => {
                let new_size = if self.rng.u8(..4) == 0 { 0 } else { span.start };
                let result =
                    block_on(rig.volume.change(handle.entry(), Changes { size: Some(new_size), ..Changes::default() }));
                if result.is_ok() {
                    self.contents.0.resize(new_size as usize, ZERO);
                }
                self.changed(self.went_well(&result), size);
            }
            14 => {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let result = block_on(handle.allocate(span.start, span.end - span.start, punch));
                let len = span.end.min(size as u64).saturating_sub(span.start);
                if len > 0 {
                    self.contents.write(span.start, &vec![0; len as usize], result.is_ok());
                }
                self.changed(self.went_well(&result), size);
            }
            15 => {
                let hint = [Hint::Prefetch, Hint::Evict, Hint::Flush, Hint::Pin, Hint::Unpin][self.rng.usize(..5)];
                let result = block_on(handle.hint(hint, if self.rng.bool() { &span } else { &EVERYTHING }));
                if !result.as_ref().is_err_and(|error| error.errno == Errno::NOMEM) {
                    self.went_well(&result);
                }
            }
            choice @ 16..19 => {
                let syncs = choice == 16;
                let result = if syncs { self.file.sync() } else { self.file.close() };
                if self.went_well(&result) && (syncs || rig.shape.flush == FlushMode::Close) {
                    self.since_settled = vec![self.contents.clone()];
                    self.is_synced |= syncs;
                }
                self.file = rig.writer(&self.name);
            }
            _ => {
                let (root, name) = (&rig.volume.root, format!("{}+", self.name));
                block_on(rig.volume.rename(
                    (root, self.name.as_ref()),
                    (root, name.as_ref()),
                    rustix::fs::RenameFlags::empty(),
                ))
                .unwrap();
                self.name = name;
            }
        }
    }
}
