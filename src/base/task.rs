//! Tasks that run on whichever thread woke them.
//!
//! The thread that sees an I/O completion thus also sends the reply, with no switch to another thread. A wake-up only
//! queues the task, and the queue is drained when the enclosing [`scope`] ends, so waking under a lock is safe.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, LazyLock};
use std::task::Poll;

use async_lock::Semaphore;
use async_task::{Runnable, ScheduleInfo, WithInfo};
use futures::{Stream, StreamExt};

thread_local! {
    static WOKEN: RefCell<Option<VecDeque<Runnable>>> = const { RefCell::new(None) };
    static DRIVES_IO: Cell<bool> = const { Cell::new(false) };
    static HAS_IO_UNDER_WAY: Cell<bool> = const { Cell::new(true) };
    static MAY_DO_IO: Cell<bool> = const { Cell::new(false) };
    /// The task that is being polled has asked to continue on a spare thread.
    static IS_LEAVING: Cell<bool> = const { Cell::new(false) };
}

fn schedule(task: Runnable, info: ScheduleInfo) {
    let is_leaving = info.woken_while_running && IS_LEAVING.take();
    WOKEN.with_borrow_mut(|woken| match woken {
        Some(queue) if !is_leaving => queue.push_back(task),
        _ => in_background(move || _ = task.run()),
    });
}

/// Runs `work`, then every task it woke. The caller must hold no lock.
pub fn scope<T>(work: impl FnOnce() -> T) -> T {
    let outer = WOKEN.replace(Some(VecDeque::new()));
    let result = work();
    while let Some(task) = WOKEN.with_borrow_mut(|woken| woken.as_mut()?.pop_front()) {
        task.run();
    }
    WOKEN.set(outer);
    result
}

/// Runs `work` on a spare thread, where it may block.
pub fn in_background(work: impl FnOnce() + Send + 'static) {
    super::spare_threads::run(Box::new(|| scope(work)));
}

/// Queues a task, which is never cancelled.
pub fn spawn(future: impl Future<Output = ()> + Send + 'static) {
    let (runnable, task) = async_task::spawn(future, WithInfo(schedule));
    task.detach();
    runnable.schedule();
}

/// Runs a task here until it first waits.
pub fn start(future: impl Future<Output = ()> + Send + 'static) {
    scope(|| spawn(future));
}

/// Blocks this thread. Never call it from a task.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    futures::executor::block_on(poll_fn(|context| scope(|| future.as_mut().poll(context))))
}

/// Like [`scope`], for a thread that may wait for a drive. The first I/O that `work` asks for may then be made on this
/// thread, which saves waking two others.
pub fn scope_with_io<T>(work: impl FnOnce() -> T) -> T {
    MAY_DO_IO.set(true);
    let result = scope(work);
    MAY_DO_IO.set(false);
    result
}

/// True once in each [`scope_with_io`], so that requests which could run side by side are not made one by one.
pub fn may_do_this_io() -> bool {
    MAY_DO_IO.take()
}

/// Declares that I/O stalls while this thread is blocked.
pub fn this_thread_drives_io() {
    DRIVES_IO.set(true);
}

/// Records whether this I/O thread has requests in flight. Without any, it can copy data without delaying I/O.
pub fn note_io_under_way(is_any: bool) {
    HAS_IO_UNDER_WAY.set(is_any);
}

pub fn is_io_waiting_for_this_thread() -> bool {
    DRIVES_IO.get() && HAS_IO_UNDER_WAY.get()
}

/// Marks code that may wait for a drive. On an I/O thread that wait would stall every request on the same ring.
#[track_caller]
pub fn assert_may_block() {
    debug_assert!(!DRIVES_IO.get(), "a blocking call on an I/O thread");
}

/// Moves the task off an I/O thread, ahead of system calls that may wait for the drive.
pub async fn leave_io_thread() {
    poll_fn(|context| {
        if !DRIVES_IO.get() {
            return Poll::Ready(());
        }
        // The task wakes itself, and the flag makes `schedule` move it. A wake-up from a spare thread could come before
        // this poll has ended, and would then queue the task on this thread again.
        IS_LEAVING.set(true);
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Runs `work` on a spare thread and continues there.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, result) = futures::channel::oneshot::channel();
    in_background(|| _ = sender.send(work()));
    result.await.expect("background work is never cancelled")
}

/// Runs a task on a spare thread, in parallel with its caller.
pub async fn in_parallel<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, result) = futures::channel::oneshot::channel();
    in_background(|| spawn(async { _ = sender.send(future.await) }));
    result.await.expect("tasks are never cancelled")
}

/// Bounds how many spare threads a kind of task keeps busy. A task stops counting when it first waits.
pub struct Workers(Arc<Semaphore>);

impl Workers {
    pub fn new(most: usize) -> Self {
        Self(Arc::new(Semaphore::new(most)))
    }

    /// As [`in_parallel`].
    pub async fn run<T: Send + 'static>(&self, future: impl Future<Output = T> + Send + 'static) -> T {
        let mut permit = Some(self.0.acquire_arc().await);
        in_parallel(async move {
            let mut future = std::pin::pin!(future);
            poll_fn(|context| {
                let _until_it_first_waits = permit.take();
                future.as_mut().poll(context)
            })
            .await
        })
        .await
    }
}

/// Also says whether `future` had to wait.
pub async fn noting_waits<T>(future: impl Future<Output = T>) -> (T, bool) {
    let (mut future, mut polls) = (std::pin::pin!(future), 0);
    let output = poll_fn(|context| {
        polls += 1;
        future.as_mut().poll(context)
    });
    (output.await, polls > 1)
}

/// Gives the first failure only once every part has ended, since dropping a part could leave its I/O in flight.
pub async fn run_all<E>(parts: impl Stream<Item = Result<(), E>>) -> Result<(), E> {
    parts.fold(Ok(()), |so_far, part| std::future::ready(so_far.and(part))).await
}

pub fn cores() -> usize {
    // Finding it out reads several files.
    static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(2, usize::from));
    *CORES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_leaves_the_io_thread_at_once_however_slow_that_thread_is() {
        let (polls, counted) = std::sync::mpsc::channel();
        this_thread_drives_io();
        start(async move {
            let (mut leaving, mut count) = (std::pin::pin!(leave_io_thread()), 0);
            poll_fn(|context| {
                let left = leaving.as_mut().poll(context);
                std::thread::sleep(std::time::Duration::from_millis(20));
                count += 1;
                if count == 5 { Poll::Ready(()) } else { left }
            })
            .await;
            polls.send((count, DRIVES_IO.get())).unwrap();
        });
        assert_eq!(counted.recv().unwrap(), (2, false));
    }
}
