//! Threads for work that may block. More start as needed, and a few always stay, since a process at its limit
//! of threads cannot start one when it needs it.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

const FEWEST: usize = 4;
const MOST: usize = 500;
const LONGEST_IDLE: Duration = Duration::from_secs(1);

type Work = Box<dyn FnOnce() + Send>;

struct ThreadPool {
    queue: VecDeque<Work>,
    threads: usize,
    idle: usize,
}

static POOL: Mutex<ThreadPool> = Mutex::new(ThreadPool { queue: VecDeque::new(), threads: 0, idle: 0 });
static WORK_QUEUED: Condvar = Condvar::new();

pub fn reserve() -> std::io::Result<()> {
    let pool = &mut *POOL.lock();
    (pool.threads..FEWEST).try_for_each(|_| start_thread(pool))
}

pub fn run(work: Work) {
    let pool = &mut *POOL.lock();
    pool.queue.push_back(work);
    WORK_QUEUED.notify_one();
    if pool.queue.len() > pool.idle && pool.threads < MOST {
        // If no thread can be started, the work waits for a thread to come free.
        _ = start_thread(pool);
    }
}

fn start_thread(pool: &mut ThreadPool) -> std::io::Result<()> {
    std::thread::Builder::new().name("spare".into()).spawn(serve)?;
    pool.threads += 1;
    pool.idle += 1;
    Ok(())
}

fn serve() {
    let mut pool = POOL.lock();
    loop {
        if let Some(work) = pool.queue.pop_front() {
            pool.idle -= 1;
            MutexGuard::unlocked(&mut pool, work);
            pool.idle += 1;
        } else if pool.threads <= FEWEST {
            WORK_QUEUED.wait(&mut pool);
        } else if WORK_QUEUED.wait_for(&mut pool, LONGEST_IDLE).timed_out()
            && pool.queue.is_empty()
            && pool.threads > FEWEST
        {
            pool.threads -= 1;
            pool.idle -= 1;
            return;
        }
    }
}
