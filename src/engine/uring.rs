//! The io_uring backend. Each ring has its own thread, and serves one drive.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode, squeue, types::Fd, types::Timespec};
use rustix::event::{EventfdFlags, eventfd};

use super::{Backend, Drives, EngineOptions, EngineStats, MEMLOCK_FIX, Operation, Piece, Pool, Queues, numa};
use crate::base::error::{Errno, Error, Result};
use crate::base::notices::Notices;
use crate::base::process::{kernel_release, version_of};
use crate::base::task;

/// The kernel's limit on one registered buffer.
const REGISTERED_CHUNK: usize = 1 << 30;
/// Waking another ring costs more than submitting fewer pieces than this.
const PIECES_WORTH_A_RING: usize = 4;
const DOORBELL_TAG: u64 = u64::MAX;
const TIMER_TAG: u64 = u64::MAX - 1;
const CANCEL_TAG: u64 = u64::MAX - 2;
const REGISTER_FILES_UPDATE: libc::c_uint = 6;
/// How often a ring with work in flight checks whether that work waits for a kernel worker that cannot be started.
static STALL_CHECK: Timespec = Timespec::new().sec(1);
const THREADS_NOTICE: &str = "io_uring cannot start its worker threads, so some I/O is done one block at a time; \
                              raise `ulimit -u`, or the container's limit on pids";

pub struct Rings {
    /// By drive.
    doorbells: Vec<Vec<Arc<Doorbell>>>,
    registered_bytes: usize,
    descriptors: Vec<OwnedFd>,
}

struct Doorbell {
    event: OwnedFd,
    /// The ring's thread is asleep, and has room for more pieces.
    is_wanted: AtomicBool,
    is_closed: AtomicBool,
}

impl Doorbell {
    /// False if the thread will look at its queue anyway.
    fn ring(&self) -> bool {
        self.is_wanted.swap(false, SeqCst) && rustix::io::write(&self.event, &1u64.to_ne_bytes()).is_ok()
    }
}

/// Makes a ring, and proves that it runs what we need.
fn new_ring(queue_depth: usize) -> Result<IoUring> {
    let entries = (queue_depth as u32 + 2).next_power_of_two();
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

/// Registering pins memory for good, so it is only for the core. The kernel compares each huge page with all that it has
/// registered before, which takes quadratic time. Before Linux 6.12 the comparison goes by 4 KiB pages.
fn worth_registering(pool: &Pool) -> usize {
    (pool.shape.core as usize).min(if version_of(&kernel_release()) < [6, 12] { 256 << 20 } else { 4 << 30 })
}

fn register_pool(ring: &IoUring, pool: &Pool, bytes: usize) -> std::io::Result<()> {
    let chunk = |at: usize| {
        let len = REGISTERED_CHUNK.min(bytes - at);
        libc::iovec { iov_base: pool.mapping().pointer(at, len).cast(), iov_len: len }
    };
    let chunks: Vec<_> = (0..bytes).step_by(REGISTERED_CHUNK).map(chunk).collect();
    // SAFETY: the kernel touches these pages only for pieces, and each piece keeps the pool alive.
    unsafe { ring.submitter().register_buffers(&chunks) }
}

impl Rings {
    pub fn start(
        options: EngineOptions,
        pool: &Pool,
        drives: &Drives,
        queues: &Arc<Queues>,
        stats: &Arc<EngineStats>,
        notices: &Arc<Notices>,
    ) -> Result<Self> {
        let shares = options.rings_by_drive(queues.drives()).enumerate();
        let places: Vec<_> = shares.flat_map(|(drive, rings)| std::iter::repeat_n((drive, rings), rings)).collect();
        let rings = places.iter().map(|_| new_ring(options.queue_depth)).collect::<Result<Vec<_>>>()?;
        let mut registered_bytes = worth_registering(pool);
        if let Err(error) = rings.iter().try_for_each(|ring| register_pool(ring, pool, registered_bytes)) {
            registered_bytes = 0;
            for ring in rings.iter() {
                _ = ring.submitter().unregister_buffers();
            }
            notices.add(format!("io_uring runs without registered buffers ({error}), which costs CPU; {MEMLOCK_FIX}"));
        }
        let mut all = Self { doorbells: vec![Vec::new(); queues.drives()], registered_bytes, descriptors: Vec::new() };
        // The first slot is for `keep_open`.
        let locks: Vec<_> = [-1].into_iter().chain(drives.locks.iter().map(AsRawFd::as_raw_fd)).collect();
        for (index, (ring, (drive, sharers))) in rings.into_iter().zip(places).enumerate() {
            ring.submitter().register_files(&locks)?;
            // SAFETY: the ring is open for as long as this borrow.
            all.descriptors.push(unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) }.try_clone_to_owned()?);
            let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let doorbell = Arc::new(Doorbell { event, is_wanted: false.into(), is_closed: false.into() });
            let ring_thread = RingThread {
                ring,
                options,
                registered_bytes,
                notices: notices.clone(),
                queues: queues.clone(),
                drive,
                sharers,
                doorbell: doorbell.clone(),
                stats: stats.clone(),
                slots: (0..options.queue_depth).map(|_| None).collect(),
                free_slots: (0..options.queue_depth).collect(),
                finished: Vec::new(),
                retries: VecDeque::new(),
                doorbell_armed: false,
                timer_armed: false,
                has_progressed: false,
                lacks_threads: false,
            };
            let node = drives.numa_nodes[drive];
            std::thread::Builder::new().name(format!("ring-{index}")).spawn(move || ring_thread.run(node))?;
            all.doorbells[drive].push(doorbell);
        }
        Ok(all)
    }
}

impl Backend for Rings {
    fn wake(&self, drive: usize, pieces: usize) {
        self.doorbells[drive]
            .iter()
            .filter(|doorbell| doorbell.ring())
            .take(pieces.div_ceil(PIECES_WORTH_A_RING))
            .for_each(drop);
    }

    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn allows_blocking_calls(&self) -> bool {
        true
    }

    fn has_registered_buffers(&self) -> bool {
        self.registered_bytes > 0
    }

    /// A ring lets go of its registered files only after its last request.
    fn keep_open(&self, file: Option<BorrowedFd>) -> Result<()> {
        let number = file.map_or(-1, |file| file.as_raw_fd());
        // `struct io_uring_files_update`: the slot, and the address of the descriptors to put there.
        let update = [0, (&raw const number).expose_provenance() as u64];
        for ring in &self.descriptors {
            // SAFETY: the update and the one descriptor that it points to outlive the call.
            if unsafe {
                libc::syscall(libc::SYS_io_uring_register, ring.as_raw_fd(), REGISTER_FILES_UPDATE, &update, 1)
            } < 0
            {
                return Err(std::io::Error::last_os_error().into());
            }
        }
        Ok(())
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        for doorbell in self.doorbells.iter().flatten() {
            doorbell.is_closed.store(true, SeqCst);
            doorbell.ring();
        }
    }
}

struct RingThread {
    ring: IoUring,
    options: EngineOptions,
    registered_bytes: usize,
    notices: Arc<Notices>,
    queues: Arc<Queues>,
    drive: usize,
    /// How many rings serve that drive.
    sharers: usize,
    doorbell: Arc<Doorbell>,
    stats: Arc<EngineStats>,
    /// Pieces the kernel holds, by tag.
    slots: Vec<Option<Piece>>,
    free_slots: Vec<usize>,
    finished: Vec<(Piece, Result<usize, Errno>)>,
    retries: VecDeque<Piece>,
    doorbell_armed: bool,
    timer_armed: bool,
    /// A piece has completed since the timer was armed.
    has_progressed: bool,
    /// The kernel had no worker thread for a piece, so this thread makes the calls itself.
    lacks_threads: bool,
}

impl RingThread {
    fn run(mut self, numa_node: Option<usize>) {
        task::this_thread_drives_io();
        if let Some(node) = numa_node {
            numa::run_on(node);
        }
        // The kernel's default follows the cores, and a drive needs as many workers as it has requests that block.
        _ = self.ring.submitter().register_iowq_max_workers(&mut [self.options.queue_depth as u32, 0]);
        loop {
            // Submit new work before running the tasks that the completions woke, so that the drive stays busy.
            task::scope(|| {
                self.reap();
                let has_one_result = self.finished.len() == 1;
                self.report_finished();
                self.submit_waiting();
                task::note_io_under_way(!has_one_result || self.in_flight() > 0);
            });
            if self.finished.is_empty() && !self.sleep() {
                return;
            }
        }
    }

    fn report_finished(&mut self) {
        for (mut piece, mut result) in std::mem::take(&mut self.finished) {
            if result == Err(Errno::CANCELED) {
                self.fall_back();
                result = piece.attempt_blocking(usize::MAX);
            }
            self.retries.extend(piece.attempted(result));
        }
    }

    fn in_flight(&self) -> usize {
        self.slots.len() - self.free_slots.len()
    }

    fn room(&self) -> usize {
        if self.options.sequential && self.in_flight() > 0 { 0 } else { self.free_slots.len() }
    }

    fn fall_back(&mut self) {
        if !std::mem::replace(&mut self.lacks_threads, true) {
            self.notices.add(THREADS_NOTICE.into());
        }
    }

    /// If no worker thread can be started, Linux 6.1 cancels a request that needs one. Later kernels leave the request
    /// waiting, so this function cancels it.
    fn check_for_stall(&mut self) {
        let is_stalled = !std::mem::take(&mut self.has_progressed) && self.in_flight() > 0;
        if !is_stalled && !self.lacks_threads {
            return;
        }
        self.lacks_threads = false;
        if std::thread::Builder::new().spawn(|| ()).is_err() {
            self.fall_back();
            for slot in 0..self.slots.len() {
                if self.slots[slot].is_some() {
                    self.push(&opcode::AsyncCancel::new(slot as u64).build().user_data(CANCEL_TAG));
                }
            }
            self.enter(0);
        }
    }

    fn submit_waiting(&mut self) {
        // Submitting takes time, so a ring leaves some of a long queue to the others.
        let most = if self.sharers > 1 && !self.options.sequential {
            self.room().min(PIECES_WORTH_A_RING)
        } else {
            self.room()
        };
        let batch: Vec<Piece> = std::iter::from_fn(|| self.retries.pop_front().or_else(|| self.queues.pop(self.drive)))
            .take(most)
            .collect();
        if self.lacks_threads {
            return self.finished.extend(batch.into_iter().map(|piece| (piece, Err(Errno::CANCELED))));
        }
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
        let chunk =
            piece.pool_offset().filter(|&at| at < self.registered_bytes).map(|at| (at / REGISTERED_CHUNK) as u16);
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
        // SAFETY: an entry's piece, with its file and memory, stays in `slots` until it completes, and the
        // timer's period is static.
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
        let mut has_timed_out = false;
        for completion in self.ring.completion() {
            match completion.user_data() {
                DOORBELL_TAG => {
                    self.doorbell_armed = false;
                    _ = rustix::io::read(&self.doorbell.event, &mut [0; 8]);
                }
                TIMER_TAG => (self.timer_armed, has_timed_out) = (false, true),
                CANCEL_TAG => {}
                slot => {
                    let code = completion.result();
                    let result = usize::try_from(code).map_err(|_| Errno::from_raw_os_error(-code));
                    self.finished.extend(self.slots[slot as usize].take().map(|piece| (piece, result)));
                    self.free_slots.push(slot as usize);
                    self.has_progressed = true;
                }
            }
        }
        if has_timed_out {
            self.check_for_stall();
        }
    }

    /// Waits for a completion or for more pieces. False once there will be neither.
    fn sleep(&mut self) -> bool {
        // Set before the queue is checked, so that a piece which arrives in between still rings the doorbell.
        self.doorbell.is_wanted.store(self.room() > 0, SeqCst);
        if self.room() > 0 && (!self.retries.is_empty() || self.queues.is_ready(self.drive)) {
            self.doorbell.is_wanted.store(false, SeqCst);
            return true;
        }
        if self.doorbell.is_closed.load(SeqCst) && self.in_flight() == 0 {
            return false;
        }
        if !std::mem::replace(&mut self.doorbell_armed, true) {
            let doorbell = Fd(self.doorbell.event.as_raw_fd());
            self.push(&opcode::PollAdd::new(doorbell, libc::POLLIN as u32).build().user_data(DOORBELL_TAG));
        }
        if (self.in_flight() > 0 || self.lacks_threads) && !std::mem::replace(&mut self.timer_armed, true) {
            self.push(&opcode::Timeout::new(&STALL_CHECK).build().user_data(TIMER_TAG));
        }
        self.enter(1);
        self.doorbell.is_wanted.store(false, SeqCst);
        true
    }
}
