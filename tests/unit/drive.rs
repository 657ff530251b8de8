//! A simulated drive behind the engine. Data goes to real files; failures, order and timing are made up.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::base::error::Errno;
use crate::base::task;
use crate::engine::{Backend, Operation, Piece, descriptor_path};

/// Chances are in thousandths.
#[derive(Clone, Copy, Default)]
pub struct Behaviour {
    pub errors: u32,
    /// Short transfers, EINTR and EAGAIN.
    pub hiccups: u32,
    pub delays: u32,
    /// Pieces complete on another thread, in any order. Otherwise they complete as they are submitted.
    pub reorders: bool,
    /// Of each drive.
    pub bytes_per_second: Option<f64>,
    pub fails_only: Option<(usize, Operation)>,
}

/// What a write replaced.
struct Unsynced {
    offset: u64,
    bytes: Vec<u8>,
}

pub struct State {
    pub behaviour: Behaviour,
    rng: fastrand::Rng,
    queue: Vec<(Instant, Piece)>,
    busy_until: HashMap<usize, Instant>,
    /// By inode number. The file is kept open so that the number is not reused.
    unsynced: HashMap<u64, (File, Vec<Unsynced>)>,
    is_closed: bool,
}

pub struct Drive {
    state: Mutex<State>,
    work: Condvar,
}

pub struct Connector(Arc<Drive>);

impl Drive {
    pub fn start(behaviour: Behaviour, seed: u64) -> (Arc<Self>, Connector) {
        let (queue, busy_until, unsynced) = Default::default();
        let state =
            State { behaviour, rng: fastrand::Rng::with_seed(seed), queue, busy_until, unsynced, is_closed: false };
        let drive = Arc::new(Self { state: Mutex::new(state), work: Condvar::new() });
        let served = drive.clone();
        std::thread::spawn(move || served.serve());
        (drive.clone(), Connector(drive))
    }

    /// Nothing moves while this is held.
    pub fn freeze(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    fn serve(&self) {
        task::this_thread_drives_io();
        let mut state = self.state.lock();
        while !state.is_closed {
            let now = Instant::now();
            let ready: Vec<usize> = (0..state.queue.len()).filter(|&index| state.queue[index].0 <= now).collect();
            let Some(index) = state.rng.choice(ready) else {
                let next = state.queue.iter().map(|(due, _)| *due).min();
                self.work.wait_until(&mut state, next.unwrap_or(now + Duration::from_secs(1)));
                continue;
            };
            let (_, mut piece) = state.queue.swap_remove(index);
            let result = state.attempt(&mut piece);
            if let Some(again) = MutexGuard::unlocked(&mut state, || task::scope(|| piece.attempted(result))) {
                state.enqueue(again);
            }
        }
    }
}

impl State {
    fn happens(&mut self, chance: u32) -> bool {
        self.rng.u32(..1000) < chance
    }

    fn enqueue(&mut self, piece: Piece) {
        let mut due = Instant::now();
        if let Some(rate) = self.behaviour.bytes_per_second {
            let busy_until = self.busy_until.entry(piece.segment().drive).or_insert(due);
            *busy_until = due.max(*busy_until) + Duration::from_secs_f64(piece.remaining().1 as f64 / rate);
            due = *busy_until;
        }
        if self.happens(self.behaviour.delays) {
            due += Duration::from_micros(self.rng.u64(..500));
        }
        self.queue.push((due, piece));
    }

    fn attempt(&mut self, piece: &mut Piece) -> Result<usize, Errno> {
        let (offset, len) = piece.remaining();
        let may_fail = self.behaviour.fails_only.is_none_or(|only| only == (piece.segment().drive, piece.operation()));
        let fails = may_fail && self.happens(self.behaviour.errors);
        let hiccups = self.happens(self.behaviour.hiccups);
        if (fails || hiccups) && (self.rng.bool() || len == 0) {
            return Err(if fails { Errno::IO } else { [Errno::INTR, Errno::AGAIN][self.rng.usize(..2)] });
        }
        if self.behaviour.bytes_per_second.is_none() {
            self.remember(piece, offset, len);
        }
        // A failing transfer may have moved part of its bytes.
        let moved = piece.attempt_blocking(if fails || hiccups {
            self.rng.usize(1..=len).next_multiple_of(512)
        } else {
            len
        })?;
        if fails { Err(Errno::IO) } else { Ok(moved) }
    }

    fn remember(&mut self, piece: &Piece, offset: u64, len: usize) {
        if piece.operation() == Operation::Read {
            return;
        }
        let file = File::open(descriptor_path(&piece.segment().file)).unwrap();
        let inode = file.metadata().unwrap().ino();
        if piece.operation() == Operation::Sync {
            self.unsynced.remove(&inode);
            return;
        }
        let mut bytes = vec![0; len];
        _ = file.read_at(&mut bytes, offset).unwrap();
        self.unsynced.entry(inode).or_insert((file, Vec::new())).1.push(Unsynced { offset, bytes });
    }

    /// Takes back, in a copy of the file with this inode number, most writes that were never synced.
    pub fn lose_power(&mut self, inode: u64, copy: &File) {
        let size = copy.metadata().unwrap().len();
        for write in self.unsynced.get(&inode).into_iter().flat_map(|(_, writes)| writes.iter().rev()) {
            if self.rng.u8(..4) > 0 {
                let len = write.bytes.len().min(size.saturating_sub(write.offset) as usize);
                copy.write_all_at(&write.bytes[..len], write.offset).unwrap();
            }
        }
    }
}

impl Backend for Connector {
    fn submit(&self, pieces: Vec<Piece>) {
        let mut state = self.0.state.lock();
        for piece in pieces {
            let mut unfinished = Some(piece);
            while let Some(mut piece) = unfinished.take_if(|_| !state.behaviour.reorders) {
                let result = state.attempt(&mut piece);
                unfinished = piece.attempted(result);
            }
            unfinished.into_iter().for_each(|piece| state.enqueue(piece));
        }
        self.0.work.notify_one();
    }

    fn name(&self) -> &'static str {
        "simulated"
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        let drive = self.0.clone();
        // The drive's own thread may be the one that drops the engine.
        task::in_background(move || {
            drive.state.lock().is_closed = true;
            drive.work.notify_one();
        });
    }
}
