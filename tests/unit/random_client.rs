//! A client that does random things to a few files, and checks each answer against the model.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use rustix::fs::{FallocateFlags, RenameFlags};

use super::model::{File, Outcome};
use super::test_volume::{Opened, TestVolume};
use crate::base::error::{Errno, Result};
use crate::base::ranges::{EVERYTHING, Span, length};
use crate::base::task::{block_on, scope};
use crate::engine::SharedMemory;
use crate::store::YOUNG_EPOCHS;
use crate::volume::{AccessMode, Changes, Chunking, Direction, Handle, Hint, OpenMode};

pub const LARGEST: u64 = 100_000;
const MOST_HANDLES: usize = 4;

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

/// Reads and writes by either route.
pub struct Mover {
    pub rng: Rng,
    memory: Arc<SharedMemory>,
    may_fail: bool,
}

impl Mover {
    pub fn new(fixture: &TestVolume, seed: u64) -> Self {
        let memory = Arc::new(SharedMemory::create(2 * LARGEST as usize).unwrap().0);
        Self { rng: Rng::with_seed(seed), memory, may_fail: fixture.setup.drive.is_some_and(|drive| drive.errors > 0) }
    }

    /// Only a failing drive may make anything fail, and then only with EIO.
    pub fn went_well<T>(&self, result: &Result<T>) -> bool {
        if let Err(error) = result {
            assert!(self.may_fail && error.errno == Errno::IO, "{error}");
        }
        result.is_ok()
    }

    pub fn transfer(&mut self, file: &Opened, span: &Span, data: Option<&[u8]>) -> Result<Vec<u8>> {
        let at = (span.start % 4096 + if self.rng.u8(..5) == 0 { 7 } else { 0 }) as usize;
        let chunking =
            Chunking { block: 4096 << self.rng.u8(..5), depth: self.rng.usize(1..5), in_batches: self.rng.bool() };
        self.memory.copy_in(at, data.unwrap_or(&vec![99; length(span) as usize]));
        block_on(async {
            let lease = file
                .handle()
                .lease(
                    span.start,
                    length(span),
                    if data.is_some() { Direction::Write } else { Direction::Read },
                    Arc::default(),
                )
                .await?;
            let mut bytes = vec![0; length(&lease.span) as usize];
            let moved = lease.move_host(&self.memory, at, &lease.span, chunking).await;
            lease.finish(moved).await?;
            self.memory.copy_out(at, &mut bytes);
            Ok(bytes)
        })
    }

    pub fn read(&mut self, file: &Opened, span: &Span) -> Result<Vec<u8>> {
        if self.rng.u8(..3) == 0 { self.transfer(file, span, None) } else { file.read(span.start, length(span)) }
    }

    /// Also says whether it was a transfer.
    pub fn write(&mut self, file: &Opened, offset: u64, bytes: &[u8]) -> (Result<()>, bool) {
        match self.rng.u8(..3) {
            0 => (self.transfer(file, &(offset..offset + bytes.len() as u64), Some(bytes)).map(drop), true),
            _ => (file.write(offset, bytes), false),
        }
    }
}

struct OpenFile {
    /// Among the client's handles, and among its files.
    number: usize,
    file: usize,
    opened: Opened,
}

/// For each name, every outcome that is allowed. `None` is no such file.
pub type Allowed = BTreeMap<String, Vec<Option<Outcome>>>;

/// The file that each name has had since the directory was last known to be synced, the present one last.
pub type Names = BTreeMap<String, Vec<Option<usize>>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Crash,
    PowerLoss,
    PowerLossInLastStep,
}

pub struct RandomClient {
    pub mover: Mover,
    pub files: Vec<File>,
    pub names: Names,
    /// What it has done, for the report of a failure.
    pub log: Vec<String>,
    handles: Vec<OpenFile>,
    next_handle: usize,
    /// No other client's model would be upset by a sync of the whole volume.
    is_alone: bool,
}

impl RandomClient {
    pub fn new(fixture: &TestVolume, index: u64, clients: u64) -> Self {
        let is_alone = clients == 1;
        let names = ["file", "draft"].map(|name| (format!("{name}{index}"), vec![None])).into();
        let (mover, files, log, handles) =
            (Mover::new(fixture, fixture.setup.seed * 7 + index), vec![], vec![], vec![]);
        Self { mover, files, names, log, handles, next_handle: 0, is_alone }
    }

    pub fn allowed(&self, ending: Ending) -> Allowed {
        self.allowed_under(&self.names, ending)
    }

    pub fn allowed_under(&self, names: &Names, ending: Ending) -> Allowed {
        let loses_power = ending != Ending::Crash;
        let outcomes = |file: &Option<usize>| match file.map(|file| &self.files[file]) {
            None => vec![None],
            Some(file) if ending == Ending::PowerLossInLastStep => {
                file.after_power_loss().into_iter().chain(file.in_mid_fsync.iter().cloned()).map(Some).collect()
            }
            Some(file) if loses_power => file.after_power_loss().into_iter().map(Some).collect(),
            Some(file) => file.after_crash().into_iter().map(Some).collect(),
        };
        let of_name =
            |had: &Vec<_>| had[if loses_power { 0 } else { had.len() - 1 }..].iter().flat_map(outcomes).collect();
        names.iter().map(|(name, had)| (name.clone(), of_name(had))).collect()
    }

    pub fn file_named(&self, name: &str) -> Option<usize> {
        *self.names[name].last().unwrap()
    }

    fn rename_in_model(&mut self, name: &str, file: Option<usize>) {
        self.names.get_mut(name).unwrap().push(file);
    }

    pub fn step(&mut self, fixture: &TestVolume) {
        self.files.iter_mut().for_each(|file| file.in_mid_fsync.clear());
        let rng = &mut self.mover.rng;
        if fixture.setup.is_elastic && rng.bool() {
            let (cache, size) = (fixture.volume.cache(), fixture.setup.cache_size);
            let [most_held, most_kept] = [(); 2].map(|()| rng.u64(..size) * rng.u64(..2));
            scope(|| cache.resize(rng.u64(..2 * size), most_held, most_kept));
            let start = rng.u64(cache.pool.shape.core..=size) / 4096 * 4096;
            cache.pool.page_out(start as usize..size.min(start + 4096 * rng.u64(1..20)) as usize);
        }
        let (choice, mut names) = (rng.u8(..29), self.names.keys().cloned().collect::<Vec<_>>());
        rng.shuffle(&mut names);
        match choice {
            _ if self.handles.is_empty() => self.open(fixture, &names[0]),
            0..3 if self.handles.len() < MOST_HANDLES => self.open(fixture, &names[0]),
            3 => self.replace_or_unlink(fixture, &names[0], None),
            4 if self.file_named(&names[1]).is_some() => self.replace_or_unlink(fixture, &names[0], Some(&names[1])),
            6 | 7 => self.sync_and_let_go(&names[0]),
            5 if self.is_alone => {
                self.log.push("sync the volume".into());
                let before = self.files.clone();
                let went_well = self.mover.went_well(&block_on(fixture.volume.durability.sync_all()));
                for file in self.names.values().filter_map(|had| *had.last().unwrap()) {
                    self.files[file].sync(None);
                    self.files[file].has_failed |= !went_well;
                    if !went_well {
                        self.files[file].or_as(&before[file]);
                    }
                }
                self.names.values_mut().for_each(|had| _ = had.drain(..had.len() - 1));
            }
            26.. if self.is_alone => self.let_epochs_end(fixture),
            _ => {
                let handle = self.handles.swap_remove(self.mover.rng.usize(..self.handles.len()));
                let stays_open = self.use_handle(fixture, &handle);
                self.handles.extend(stays_open.then_some(handle));
            }
        }
    }

    /// Any file may come to be trusted as a crash would leave it.
    fn let_epochs_end(&mut self, fixture: &TestVolume) {
        let count = self.mover.rng.u32(1..=YOUNG_EPOCHS + 1);
        self.log.push(format!("{count} epochs end"));
        (0..count).for_each(|_| fixture.volume.durability.end_epoch().unwrap());
        self.files.iter_mut().for_each(|file| file.leave_alone());
    }

    fn open(&mut self, fixture: &TestVolume, name: &str) {
        let file = self.file_named(name).unwrap_or_else(|| {
            self.files.push(File::new(fixture.setup.flush));
            self.rename_in_model(name, Some(self.files.len() - 1));
            self.files.len() - 1
        });
        let (mut opened, number) = (fixture.writer(name), self.next_handle);
        self.next_handle += 1;
        self.log.push(format!("open {name} as handle {number} of file {file}"));
        if self.mover.rng.u8(..5) == 0 {
            self.log.push("with O_TRUNC".into());
            let mode = OpenMode::of(AccessMode::Write);
            opened =
                Opened::of(block_on(Handle::open_emptied(&fixture.volume, opened.handle().entry(), mode)).unwrap());
            self.files[file].empty_for(number);
        }
        self.handles.push(OpenFile { number, file, opened });
    }

    /// As a checkpoint is left. Nothing then keeps its data once it loses its name.
    fn sync_and_let_go(&mut self, name: &str) {
        let Some(index) = self.file_named(name) else { return };
        for OpenFile { number, opened, .. } in self.handles.extract_if(.., |handle| handle.file == index) {
            self.log.push(format!("handle {number}: fsync and close"));
            let before = self.files[index].clone();
            let file = &mut self.files[index];
            file.sync(Some(number));
            if self.mover.went_well(&opened.sync()) {
                self.names.values_mut().for_each(|had| _ = had.drain(..had.len() - 1));
            } else {
                file.or_as(&before);
                file.has_failed = true;
            }
        }
    }

    /// Meanwhile the kernel is about to open the file that loses its name, and must get it.
    fn replace_or_unlink(&mut self, fixture: &TestVolume, name: &str, replacement: Option<&str>) {
        self.log.push(format!("replace {name} with {replacement:?}"));
        let (volume, root) = (&fixture.volume, &fixture.volume.root);
        let victim = self.file_named(name).map(|file| (file, root.lookup(name.as_ref()).unwrap()));
        victim.iter().for_each(|(_, entry)| _ = volume.nodes.add_lookup(entry).unwrap());
        self.rename_in_model(name, replacement.and_then(|other| self.file_named(other)));
        if let Some(other) = replacement {
            self.rename_in_model(other, None);
            block_on(volume.names.rename((root, other.as_ref()), (root, name.as_ref()), RenameFlags::empty())).unwrap();
        } else if victim.is_some() {
            fixture.remove(name);
        }
        if let Some((file, entry)) = victim {
            let opened = Handle::open(volume, &entry, OpenMode::of(AccessMode::Read)).map(Opened::of);
            let bytes = opened.and_then(|opened| opened.read(0, LARGEST));
            assert!(
                !self.mover.went_well(&bytes) || self.files[file].contents.is(&bytes.unwrap()),
                "{name}: not the old file"
            );
            scope(|| volume.nodes.forget(entry.id, 1));
        }
    }

    /// False if it was closed for good.
    fn use_handle(&mut self, fixture: &TestVolume, OpenFile { number, file: index, opened }: &OpenFile) -> bool {
        let (mover, file, handle) = (&mut self.mover, &mut self.files[*index], opened.handle());
        let (mut span, size, before) = (some_span(&mut mover.rng, &(0..LARGEST)), file.contents.len(), file.clone());
        let (choice, is_named) = (mover.rng.u8(..22), !handle.entry().is_unlinked());
        if choice < 4 && (size as u64) < LARGEST {
            span = size as u64..(size as u64 + length(&span)).min(LARGEST);
        }
        let mut tell = |what: &str| self.log.push(format!("handle {number}, size {size}: {what} {span:?}"));
        let (mut stays_open, start) = (true, span.start as usize);
        let result = match choice {
            0..8 => {
                let bytes = pattern(&mut mover.rng, length(&span));
                let (result, is_transfer) = mover.write(opened, span.start, &bytes);
                tell(if is_transfer { "transfer" } else { "write" });
                file.begin_write((!is_transfer).then_some(*number), start);
                file.contents.write(span.start, &bytes, result.is_ok());
                let unclosed = file.clone();
                if is_transfer {
                    file.close(None);
                }
                if result.is_err() || !is_named {
                    file.or_as(&unclosed);
                }
                result
            }
            8..12 => mover.read(opened, &span).map(|bytes| {
                assert_eq!(bytes.len() as u64, span.end.min(size as u64).saturating_sub(span.start));
                assert!(file.contents.allows(span.start, &bytes), "wrong bytes in {span:?}");
            }),
            12 => {
                let new_size = if mover.rng.u8(..4) == 0 { 0 } else { span.start };
                tell(&format!("truncate to {new_size}"));
                let changes = Changes { size: Some(new_size), ..Changes::default() };
                let result = block_on(fixture.volume.attributes.change(handle.entry(), changes));
                file.truncate(new_size as usize);
                if result.is_err() && handle.size() != new_size {
                    file.contents = before.contents.clone();
                }
                result
            }
            13 => {
                tell("punch");
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let result = block_on(handle.allocate(span.start, length(&span), punch));
                if start < size {
                    file.begin_write(Some(*number), start);
                    file.contents.write(span.start, &vec![0; size.min(span.end as usize) - start], result.is_ok());
                }
                result
            }
            14 | 15 => {
                let hint = [Hint::Prefetch, Hint::Evict, Hint::Flush, Hint::Pin, Hint::Unpin][mover.rng.usize(..5)];
                let is_whole = mover.rng.bool();
                tell(&format!("{hint:?}, all of it: {is_whole}"));
                if hint == Hint::Flush && is_whole {
                    file.write_out();
                }
                block_on(handle.hint(hint, if is_whole { &EVERYTHING } else { &span }))
                    .map(drop)
                    .or_else(|error| if error.errno == Errno::NOMEM { Ok(()) } else { Err(error) })
            }
            16..19 => {
                tell("fsync");
                file.sync(Some(*number));
                let result = opened.sync();
                if is_named && result.is_ok() {
                    self.names.values_mut().for_each(|had| _ = had.drain(..had.len() - 1));
                }
                result
            }
            _ => {
                stays_open = mover.rng.bool();
                tell("close");
                file.close(Some(*number));
                opened.close()
            }
        };
        if !mover.went_well(&result) {
            let (least, most) = (size.min(file.contents.len()), size.max(file.contents.len()));
            assert!((least..=most).contains(&(handle.size() as usize)));
            file.contents.resize(handle.size() as usize);
            file.or_as(&before);
            file.has_failed = true;
        }
        if !is_named {
            // Closing an unlinked file commits nothing.
            file.or_as(&before);
        }
        assert_eq!(handle.size() as usize, file.contents.len());
        stays_open
    }
}
