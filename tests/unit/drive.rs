//! A simulated drive behind the engine. Data goes to real files; failures, order and timing are made up.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tempfile::TempDir;

use super::media::Media;
use crate::base::error::{Errno, Result};
use crate::base::task;
use crate::engine::{Backend, Operation, Piece, Queues};

/// Chances are in thousandths.
#[derive(Clone, Copy, Default)]
pub struct Behaviour {
    pub errors: u32,
    /// Short transfers, and errors that pass.
    pub hiccups: u32,
    pub delays: u32,
    /// Pieces complete on another thread, in any order. Otherwise they complete as they are submitted.
    pub reorders: bool,
    /// Of each drive.
    pub bytes_per_second: Option<f64>,
    pub fails_only: Option<(usize, Operation)>,
    /// This many reads give other bytes than the drive holds.
    pub garbled_reads: u32,
    /// This many syncs of a whole filesystem fail.
    pub failed_filesystem_syncs: u32,
    /// The test takes the pieces from the queues itself.
    pub is_driven_by_test: bool,
}

pub struct State {
    pub behaviour: Behaviour,
    rng: fastrand::Rng,
    queue: Vec<(Instant, Piece)>,
    busy_until: HashMap<usize, Instant>,
    /// Only where the power may be cut, since it is slow.
    pub media: Option<Media>,
    /// The power is cut after this many more writes and syncs.
    power_cut_after: Option<u32>,
    /// What that left. The volume goes on as if nothing had happened.
    pub after_power_cut: Option<TempDir>,
    /// How many files, directories and filesystems have been synced.
    pub syncs: u64,
    is_closed: bool,
}

pub struct Drive {
    state: Mutex<State>,
    work: Condvar,
    queues: Arc<Queues>,
}

pub struct Connector(Arc<Drive>);

impl Drive {
    pub fn start(behaviour: Behaviour, seed: u64, queues: Arc<Queues>) -> (Arc<Self>, Connector) {
        let state = State {
            behaviour,
            rng: fastrand::Rng::with_seed(seed),
            queue: Vec::new(),
            busy_until: HashMap::new(),
            media: None,
            power_cut_after: None,
            after_power_cut: None,
            syncs: 0,
            is_closed: false,
        };
        let drive = Arc::new(Self { state: Mutex::new(state), work: Condvar::new(), queues });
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
            for drive in 0..self.queues.drives() {
                while state.behaviour.reorders
                    && let Some(piece) = self.queues.pop(drive)
                {
                    state.enqueue(piece);
                }
            }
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
        let (_, len) = piece.remaining();
        let may_fail = self.behaviour.fails_only.is_none_or(|only| only == (piece.segment().drive, piece.operation()));
        let fails = may_fail && self.happens(self.behaviour.errors);
        let hiccups = self.happens(self.behaviour.hiccups);
        if (fails || hiccups) && (self.rng.bool() || len == 0) {
            return Err(if fails {
                Errno::IO
            } else {
                [Errno::INTR, Errno::AGAIN, Errno::CANCELED][self.rng.usize(..3)]
            });
        }
        let file = piece.segment().file.clone();
        match piece.operation() {
            Operation::Sync => self.sync(|media| media.sync(&file)),
            Operation::Write => self.observe_write(&file),
            Operation::Read if self.behaviour.garbled_reads > 0 => {
                // The buffer keeps whatever it held.
                self.behaviour.garbled_reads -= 1;
                return Ok(len);
            }
            Operation::Read => {}
        }
        // A failing transfer may have moved part of its bytes.
        let moved = piece.attempt_blocking(if fails || hiccups {
            self.rng.usize(1..=len).next_multiple_of(512)
        } else {
            len
        })?;
        if fails { Err(Errno::IO) } else { Ok(moved) }
    }

    fn observe_write(&mut self, file: &OwnedFd) {
        self.count_down();
        if let Some(media) = &mut self.media {
            media.observe(file);
        }
    }

    fn sync(&mut self, make_durable: impl FnOnce(&mut Media)) {
        self.count_down();
        self.syncs += 1;
        if let Some(media) = &mut self.media {
            media.observe_all();
            make_durable(media);
        }
    }

    pub fn cut_power_after(&mut self, events: Option<u32>) {
        self.power_cut_after = events;
    }

    fn count_down(&mut self) {
        if self.power_cut_after == Some(0) {
            self.after_power_cut = Some(self.lose_power());
        }
        self.power_cut_after = self.power_cut_after.and_then(|events| events.checked_sub(1));
    }

    pub fn lose_power(&mut self) -> TempDir {
        let home = tempfile::tempdir_in("/dev/shm").unwrap();
        self.media.as_mut().expect("this drive was set up to lose power").lose_power(home.path(), &mut self.rng);
        home
    }
}

impl Backend for Connector {
    fn wake(&self, drive: usize, _: usize) {
        let mut state = self.0.state.lock();
        while !(state.behaviour.reorders || state.behaviour.is_driven_by_test)
            && let Some(piece) = self.0.queues.pop(drive)
        {
            let mut unfinished = Some(piece);
            while let Some(mut piece) = unfinished {
                let result = state.attempt(&mut piece);
                unfinished = piece.attempted(result);
            }
        }
        self.0.work.notify_one();
    }

    fn name(&self) -> &'static str {
        "simulated"
    }

    fn sync_now(&self, file: &OwnedFd) -> Result<()> {
        task::assert_may_block();
        self.0.state.lock().sync(|media| media.sync(file));
        Ok(())
    }

    fn sync_filesystem(&self, directory: &OwnedFd) -> Result<()> {
        let state = &mut *self.0.state.lock();
        if state.behaviour.failed_filesystem_syncs > 0 {
            state.behaviour.failed_filesystem_syncs -= 1;
            return Err(Errno::IO.into());
        }
        state.sync(|media| media.sync_below(directory));
        Ok(())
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
