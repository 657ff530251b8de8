"""Pools of threads, one for each purpose.

A pool's size is bounded. So to avoid deadlock, work may wait only for work that began earlier, or for a pool whose work
never waits for this one. Handing work over is one call into C, and the threads keep their own count, so that Ctrl-C
cannot leave a pool inconsistent.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable

from .interrupts import RunningFuture

_MOST_THREADS = 16


class Workers:
    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.put = self._work.put
        self._threads, self._busy = 1, 0
        self._taking, self._counts = threading.Lock(), threading.Condition()
        _thread.start_new_thread(self._serve, ())

    def _serve(self) -> None:
        while True:
            with self._taking:
                work = self._work.get()
                with self._counts:
                    self._busy += 1
                    self._keep_one_free()
            try:
                work()
            except BaseException:
                sys.excepthook(*sys.exc_info())
            del work
            with self._counts:
                self._busy -= 1
                self._counts.notify_all()

    def _keep_one_free(self) -> None:
        if self._busy == self._threads < _MOST_THREADS:
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._serve, ())
                self._threads += 1

    def finish(self) -> None:
        """Waits for all the work that it has been given."""
        reached: RunningFuture[None] = RunningFuture()
        self.put(lambda: reached.set_result(None))
        reached.result()
        with self._counts:
            self._counts.wait_for(lambda: not self._busy)


_pools: dict[str, Workers] = {}
_is_exiting = False


def workers(purpose: str) -> Workers:
    return _pools.get(purpose) or _pools.setdefault(purpose, Workers())


def can_run_on(purpose: str) -> bool:
    """False if no thread can be had, or the main thread has returned, after which nothing would wait for the work."""
    with contextlib.suppress(RuntimeError):
        return not _is_exiting and bool(workers(purpose))
    return False


def try_to_run_on(purpose: str, work: Callable[[], object]) -> bool:
    if is_possible := can_run_on(purpose):
        workers(purpose).put(work)
    return is_possible


def run_on(purpose: str, work: Callable[[], object]) -> None:
    if not try_to_run_on(purpose, work):
        work()


def _finish_all() -> None:
    global _is_exiting
    _is_exiting = True
    for purpose in sorted(_pools, key=lambda purpose: purpose == "callbacks"):
        _pools[purpose].finish()


os.register_at_fork(after_in_child=_pools.clear)
# Unlike `atexit`, this also runs as a child of `multiprocessing` ends.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
