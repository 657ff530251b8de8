//! io_uring: one ring a thread.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode, squeue, types::Fd};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use super::{Backend, EngineOptions, EngineStats, MEMLOCK_FIX, Operation, Piece, Pool};
use crate::base::error::{Errno, Error, Result};
use crate::base::notices::Notices;
use crate::base::task;

/// The kernel's limit on one registered buffer.
const REGISTERED_CHUNK: usize = 1 << 30;
const DOORBELL_TAG: u64 = u64::MAX;

pub struct Rings {
    inboxes: Vec<Arc<Inbox>>,
    next: AtomicUsize,
    registered: bool,
}

struct Inbox {
    mail: Mutex<Mail>,
    doorbell: OwnedFd,
}

#[derive(Default)]
struct Mail {
    pieces: VecDeque<Piece>,
    /// The thread sleeps, and has room for more.
    wants_doorbell: bool,
    closed: bool,
}

impl Inbox {
    fn deliver(&self, change: impl FnOnce(&mut Mail)) {
        let mut mail = self.mail.lock();
        change(&mut mail);
        if std::mem::take(&mut mail.wants_doorbell) {
            drop(mail);
            _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
        }
    }
}

/// Makes a ring, and proves that it runs what we need.
fn new_ring(queue_depth: usize) -> Result<IoUring> {
    let entries = (queue_depth as u32 + 1).next_power_of_two();
    let ring = IoUring::builder().setup_coop_taskrun().build(entries).or_else(|_| IoUring::new(entries))?;
    let mut supported = io_uring::Probe::new();
    ring.submitter().register_probe(&mut supported)?;
    if !supported.is_supported(opcode::Read::CODE) {
        return Err(Error::new(Errno::NOSYS, "the kernel is older than Linux 5.6"));
    }
    ring.submit()?;
    Ok(ring)
}

pub fn probe() -> Result<()> {
    new_ring(1).map(drop)
}

fn register_pool(ring: &IoUring, pool: &Pool) -> std::io::Result<()> {
    let chunk = |at: usize| {
        let len = REGISTERED_CHUNK.min(pool.mapping.len() - at);
        libc::iovec { iov_base: pool.mapping.pointer(at, len).cast(), iov_len: len }
    };
    let chunks: Vec<_> = (0..pool.mapping.len()).step_by(REGISTERED_CHUNK).map(chunk).collect();
    // SAFETY: the kernel touches these pages only for pieces, and each piece keeps the pool alive.
    unsafe { ring.submitter().register_buffers(&chunks) }
}

impl Rings {
    pub fn start(
        options: EngineOptions,
        pool: &Pool,
        locks: &[BorrowedFd],
        stats: &Arc<EngineStats>,
        notices: &Notices,
    ) -> Result<Self> {
        let rings = (0..options.io_threads).map(|_| new_ring(options.queue_depth)).collect::<Result<Vec<_>>>()?;
        let registration = rings.iter().try_for_each(|ring| register_pool(ring, pool));
        if let Err(error) = &registration {
            rings.iter().for_each(|ring| _ = ring.submitter().unregister_buffers());
            notices.add(format!("io_uring runs without registered buffers ({error}), which costs CPU; {MEMLOCK_FIX}"));
        }
        let mut all = Self { inboxes: Vec::new(), next: AtomicUsize::new(0), registered: registration.is_ok() };
        let locks: Vec<_> = locks.iter().map(AsRawFd::as_raw_fd).collect();
        for (index, ring) in rings.into_iter().enumerate() {
            ring.submitter().register_files(&locks)?;
            let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let inbox = Arc::new(Inbox { mail: Mutex::default(), doorbell });
            let driver = Driver {
                ring,
                options,
                registered: all.registered,
                inbox: inbox.clone(),
                stats: stats.clone(),
                slots: (0..options.queue_depth).map(|_| None).collect(),
                free_slots: (0..options.queue_depth).collect(),
                finished: VecDeque::new(),
                doorbell_armed: false,
            };
            std::thread::Builder::new().name(format!("ring-{index}")).spawn(move || driver.run())?;
            all.inboxes.push(inbox);
        }
        Ok(all)
    }
}

impl Backend for Rings {
    fn submit(&self, mut pieces: Vec<Piece>) {
        let share = pieces.len().div_ceil(self.inboxes.len());
        while !pieces.is_empty() {
            let inbox = &self.inboxes[self.next.fetch_add(1, Relaxed) % self.inboxes.len()];
            inbox.deliver(|mail| mail.pieces.extend(pieces.drain(..share.min(pieces.len()))));
        }
    }

    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn has_registered_buffers(&self) -> bool {
        self.registered
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        self.inboxes.iter().for_each(|inbox| inbox.deliver(|mail| mail.closed = true));
    }
}

struct Driver {
    ring: IoUring,
    options: EngineOptions,
    registered: bool,
    inbox: Arc<Inbox>,
    stats: Arc<EngineStats>,
    /// Pieces the kernel holds, by tag.
    slots: Vec<Option<Piece>>,
    free_slots: Vec<usize>,
    finished: VecDeque<(Piece, Result<usize, Errno>)>,
    doorbell_armed: bool,
}

impl Driver {
    fn run(mut self) {
        task::this_thread_drives_io();
        loop {
            self.reap();
            // The drive gets new work before each completion's task runs, since that may copy a block.
            self.submit_waiting();
            if let Some((piece, result)) = self.finished.pop_front() {
                if let Some(again) = task::scope(|| piece.attempted(result)) {
                    self.inbox.mail.lock().pieces.push_back(again);
                }
            } else if !self.sleep() {
                return;
            }
        }
    }

    fn in_flight(&self) -> usize {
        self.slots.len() - self.free_slots.len()
    }

    fn room(&self) -> usize {
        if self.options.sequential && self.in_flight() > 0 { 0 } else { self.free_slots.len() }
    }

    fn submit_waiting(&mut self) {
        let batch: Vec<Piece> = {
            let mut mail = self.inbox.mail.lock();
            let count = self.room().min(mail.pieces.len());
            mail.pieces.drain(..count).collect()
        };
        if !batch.is_empty() && self.in_flight() > 0 {
            self.stats.overlapped_submits.add(1);
        }
        let mut batch = batch.into_iter();
        while let Some(mut piece) = batch.next()
            && let Some(slot) = self.free_slots.pop()
        {
            let entry = self.entry_for(&mut piece).user_data(slot as u64);
            self.slots[slot] = Some(piece);
            self.push(&entry);
            if self.options.single_submit || batch.len() == 0 {
                self.stats.peak_in_flight.fetch_max(self.in_flight(), Relaxed);
                let started = Instant::now();
                self.enter(0);
                self.stats.submit_latency.record(started.elapsed());
            }
        }
    }

    fn entry_for(&self, piece: &mut Piece) -> squeue::Entry {
        let file = Fd(piece.segment().file.as_raw_fd());
        let pointer = piece.begin_attempt();
        let (offset, len) = piece.remaining();
        let len = len as u32;
        let chunk = piece.pool_offset().filter(|_| self.registered).map(|at| (at / REGISTERED_CHUNK) as u16);
        match (piece.operation(), chunk) {
            (Operation::Read, Some(chunk)) => opcode::ReadFixed::new(file, pointer, len, chunk).offset(offset).build(),
            (Operation::Read, None) => opcode::Read::new(file, pointer, len).offset(offset).build(),
            (Operation::Write, Some(chunk)) => {
                opcode::WriteFixed::new(file, pointer, len, chunk).offset(offset).build()
            }
            (Operation::Write, None) => opcode::Write::new(file, pointer, len).offset(offset).build(),
            (Operation::Sync, _) => opcode::Fsync::new(file).build(),
        }
    }

    fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: an entry's piece, with its file and memory, stays in `slots` until it completes.
        while unsafe { self.ring.submission().push(entry) }.is_err() {
            self.enter(0);
        }
    }

    fn enter(&mut self, completions: usize) {
        // After a failure the entries stay queued, and the next call submits them.
        if let Err(error) = self.ring.submit_and_wait(completions)
            && error.kind() != std::io::ErrorKind::Interrupted
        {
            tracing::debug!("io_uring_enter: {error}");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn reap(&mut self) {
        for completion in self.ring.completion() {
            if completion.user_data() == DOORBELL_TAG {
                self.doorbell_armed = false;
                _ = rustix::io::read(&self.inbox.doorbell, &mut [0; 8]);
                continue;
            }
            let slot = completion.user_data() as usize;
            let code = completion.result();
            let result = usize::try_from(code).map_err(|_| Errno::from_raw_os_error(-code));
            self.finished.extend(self.slots[slot].take().map(|piece| (piece, result)));
            self.free_slots.push(slot);
        }
    }

    /// Waits for a completion or for mail. False once there will be neither.
    fn sleep(&mut self) -> bool {
        {
            let mut mail = self.inbox.mail.lock();
            if !mail.pieces.is_empty() && self.room() > 0 {
                return true;
            }
            if mail.closed && self.in_flight() == 0 {
                return false;
            }
            mail.wants_doorbell = self.room() > 0;
        }
        if !std::mem::replace(&mut self.doorbell_armed, true) {
            let doorbell = Fd(self.inbox.doorbell.as_raw_fd());
            self.push(&opcode::PollAdd::new(doorbell, libc::POLLIN as u32).build().user_data(DOORBELL_TAG));
        }
        self.enter(1);
        self.inbox.mail.lock().wants_doorbell = false;
        true
    }
}
