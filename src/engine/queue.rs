//! A queue for each drive. Clients get equal shares of the drive's bandwidth, and background work gets the rest.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::base::global_lock::{GlobalLock, Subject};
use crate::base::size::{KIB, MIB};

/// A submitted request cannot be overtaken by a more urgent one, so a drive gets only enough to keep it busy.
const BYTES_IN_FLIGHT: u64 = 32 * MIB;
pub const BACKGROUND_BYTES_IN_FLIGHT: u64 = 8 * MIB;
/// Background work that waits gets one turn in this many, so that it cannot starve: a client may come to depend on it.
const BACKGROUND_TURN: u32 = 32;
/// A piece up to this size costs a drive as much as any smaller one.
const SMALL_PIECE: u64 = 64 * KIB;
const GUESSED_BYTES_PER_SECOND: f64 = 2e9;
const GUESS_WORTH_SECONDS: f64 = 1e-3;

/// For whom I/O is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Requester {
    /// A process that waits for it, or soon will.
    Client(u32),
    Background,
}

impl Requester {
    /// For foreground work that is too rare to be worth charging to a particular client.
    pub const DAEMON: Self = Self::Client(0);
}

/// Pieces that keep their order. A client's reads do not queue behind its writes, nor small pieces behind large.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Flow {
    requester: Requester,
    is_read: bool,
    is_small: bool,
}

/// What the queues must know of a piece.
pub trait Request {
    fn bytes(&self) -> u64;
    fn is_read(&self) -> bool;
}

/// Start-time fair queueing: time is counted in bytes served, and the flow that is furthest behind goes next.
struct DriveQueue<T> {
    flows: HashMap<Flow, VecDeque<T>>,
    /// By start time and arrival.
    turns: BTreeMap<(u64, u64), Flow>,
    now: u64,
    arrivals: u64,
    background: VecDeque<T>,
    turns_since_background: u32,
    pieces_in_flight: usize,
    bytes_in_flight: u64,
    busy_since: Duration,
    /// Exponentially decaying sums, from which the bandwidth is estimated.
    recent_bytes: f64,
    recent_seconds: f64,
}

struct Drive<T> {
    queue: GlobalLock<DriveQueue<T>>,
    most_pieces: usize,
    bytes_per_second: AtomicU64,
}

pub struct DriveQueues<T> {
    drives: Vec<Drive<T>>,
    most_bytes: u64,
    queued_in_background: AtomicUsize,
    clock: Clock,
    started: Instant,
}

/// [`Instant::elapsed`], unless time is simulated.
pub type Clock = fn(&Instant) -> Duration;

impl<T: Request> DriveQueue<T> {
    fn new() -> Self {
        Self {
            flows: HashMap::new(),
            turns: BTreeMap::new(),
            now: 0,
            arrivals: 0,
            background: VecDeque::new(),
            turns_since_background: 0,
            pieces_in_flight: 0,
            bytes_in_flight: 0,
            busy_since: Duration::ZERO,
            recent_bytes: GUESSED_BYTES_PER_SECOND * GUESS_WORTH_SECONDS,
            recent_seconds: GUESS_WORTH_SECONDS,
        }
    }

    fn push(&mut self, requester: Requester, piece: T) {
        let flow = Flow { requester, is_read: piece.is_read(), is_small: piece.bytes() <= SMALL_PIECE };
        let pieces = self.flows.entry(flow).or_default();
        pieces.push_back(piece);
        if pieces.len() == 1 {
            self.give_turn(flow, self.now);
        }
    }

    fn give_turn(&mut self, flow: Flow, start: u64) {
        self.arrivals += 1;
        self.turns.insert((start, self.arrivals), flow);
    }

    fn pop_demand(&mut self) -> Option<T> {
        let ((start, _), flow) = self.turns.pop_first()?;
        let pieces = self.flows.get_mut(&flow)?;
        let piece = pieces.pop_front()?;
        self.now = start;
        if pieces.is_empty() {
            self.flows.remove(&flow);
        } else {
            self.give_turn(flow, start + piece.bytes().max(SMALL_PIECE));
        }
        Some(piece)
    }

    fn is_backgrounds_turn(&self) -> bool {
        let has_time = self.turns.is_empty() && self.bytes_in_flight < BACKGROUND_BYTES_IN_FLIGHT;
        !self.background.is_empty() && (has_time || self.turns_since_background >= BACKGROUND_TURN)
    }
}

impl<T: Request> DriveQueues<T> {
    /// `depths` are the most pieces that each drive may have in flight. The limit on a drive's bytes in flight is at
    /// least `least_bytes`.
    pub fn new(depths: impl Iterator<Item = usize>, least_bytes: u64, clock: Clock) -> Self {
        let drive = |most_pieces| Drive {
            queue: GlobalLock::new(Subject::Queue, DriveQueue::new()),
            most_pieces,
            bytes_per_second: AtomicU64::new(GUESSED_BYTES_PER_SECOND as u64),
        };
        Self {
            drives: depths.map(drive).collect(),
            most_bytes: least_bytes.max(BYTES_IN_FLIGHT),
            queued_in_background: AtomicUsize::new(0),
            clock,
            started: Instant::now(),
        }
    }

    pub fn drives(&self) -> usize {
        self.drives.len()
    }

    /// The pieces are all for `drive`.
    pub fn push(&self, drive: usize, requester: Requester, pieces: impl Iterator<Item = T>) {
        let mut queue = self.drives[drive].queue.lock();
        for piece in pieces {
            if requester == Requester::Background {
                self.queued_in_background.fetch_add(1, Relaxed);
                queue.background.push_back(piece);
            } else {
                queue.push(requester, piece);
            }
        }
    }

    /// Gives the background work that is queued a share like a client's. False if there was none.
    pub fn promote_background(&self) -> bool {
        let has_any = self.queued_in_background.load(Relaxed) > 0;
        for drive in self.drives.iter().filter(|_| has_any) {
            let mut queue = drive.queue.lock();
            while let Some(piece) = queue.background.pop_front() {
                self.queued_in_background.fetch_sub(1, Relaxed);
                queue.push(Requester::Background, piece);
            }
        }
        has_any
    }

    fn has_room(&self, drive: usize, queue: &DriveQueue<T>) -> bool {
        queue.pieces_in_flight < self.drives[drive].most_pieces && queue.bytes_in_flight < self.most_bytes
    }

    /// Whether `pop` would give a piece.
    pub fn is_ready(&self, drive: usize) -> bool {
        let queue = self.drives[drive].queue.lock();
        self.has_room(drive, &queue) && (!queue.turns.is_empty() || queue.is_backgrounds_turn())
    }

    /// The next piece that the drive may have. It counts as in flight until `finish` is called for it.
    pub fn pop(&self, drive: usize) -> Option<T> {
        let mut queue = self.drives[drive].queue.lock();
        if !self.has_room(drive, &queue) {
            return None;
        }
        let piece = if queue.is_backgrounds_turn() {
            self.queued_in_background.fetch_sub(1, Relaxed);
            queue.turns_since_background = 0;
            queue.background.pop_front()?
        } else {
            let piece = queue.pop_demand()?;
            queue.turns_since_background += u32::from(!queue.background.is_empty());
            piece
        };
        self.count_in_flight(&mut queue, piece.bytes());
        Some(piece)
    }

    /// Counts a piece as in flight without queueing it, if it would have gone to the drive at once anyway.
    pub fn start_at_once(&self, drive: usize, bytes: u64) -> bool {
        let mut queue = self.drives[drive].queue.lock();
        let may_start = self.has_room(drive, &queue) && queue.turns.is_empty();
        if may_start {
            self.count_in_flight(&mut queue, bytes);
        }
        may_start
    }

    fn count_in_flight(&self, queue: &mut DriveQueue<T>, bytes: u64) {
        if queue.bytes_in_flight == 0 {
            queue.busy_since = (self.clock)(&self.started);
        }
        queue.pieces_in_flight += 1;
        queue.bytes_in_flight += bytes;
    }

    pub fn finish(&self, drive: usize, bytes: u64) {
        const FADE: f64 = 0.995;
        let mut queue = self.drives[drive].queue.lock();
        queue.pieces_in_flight -= 1;
        queue.bytes_in_flight -= bytes;
        if bytes > 0 {
            let now = (self.clock)(&self.started);
            let busy = now.saturating_sub(std::mem::replace(&mut queue.busy_since, now));
            queue.recent_seconds = queue.recent_seconds * FADE + busy.as_secs_f64();
            queue.recent_bytes = queue.recent_bytes * FADE + bytes as f64;
            self.drives[drive].bytes_per_second.store((queue.recent_bytes / queue.recent_seconds) as u64, Relaxed);
        }
    }

    /// How fast all the drives together move bytes while they have work.
    pub fn bytes_per_second(&self) -> u64 {
        self.drives.iter().map(|drive| drive.bytes_per_second.load(Relaxed)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Request for (char, u64) {
        fn bytes(&self) -> u64 {
            self.1
        }

        fn is_read(&self) -> bool {
            true
        }
    }

    fn queued(work: &[(Requester, char, u64, usize)]) -> DriveQueues<(char, u64)> {
        let queues = DriveQueues::new([64].into_iter(), 0, Instant::elapsed);
        for &(requester, name, bytes, count) in work {
            queues.push(0, requester, std::iter::repeat_n((name, bytes), count));
        }
        queues
    }

    fn served(queues: &DriveQueues<(char, u64)>) -> String {
        std::iter::from_fn(|| queues.pop(0)).inspect(|piece| queues.finish(0, piece.1)).map(|piece| piece.0).collect()
    }

    #[test]
    fn clients_get_equal_bytes_and_background_work_the_rest() {
        let [a, b] = [1, 2].map(Requester::Client);
        let queues = queued(&[(Requester::Background, '.', MIB, 2), (a, 'a', MIB, 4), (b, 'b', MIB / 2, 4)]);
        assert_eq!(served(&queues), "abbabbaa..");
    }

    #[test]
    fn background_work_is_not_starved_and_can_be_promoted() {
        let work = [(Requester::Background, '.', MIB, 2), (Requester::Client(1), 'a', MIB, 100)];
        assert_eq!(served(&queued(&work)).rfind('.'), Some(65));
        let queues = queued(&work);
        assert!(queues.promote_background() && served(&queues).starts_with("a.a.aa"));
    }

    #[test]
    fn a_drive_is_given_only_what_keeps_it_busy() {
        let in_flight = |requester| {
            let queues = queued(&[(requester, 'a', MIB, 100)]);
            std::iter::from_fn(|| queues.pop(0)).count()
        };
        assert_eq!([Requester::Client(1), Requester::Background].map(in_flight), [32, 8]);
    }
}
