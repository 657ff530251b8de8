"""Work under way, and the threads that carry it out."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Result(NamedTuple):
    nbytes: int
    #: "zero-copy", "cache", "file", or one of the GPU routes.
    route: str


class Operation(Generic[T]):
    """Unlike a future, it may be driven by the thread that waits for it, which saves two thread switches."""

    def __init__(self) -> None:
        self.outcome: tuple[T] | BaseException | None = None
        self.process = os.getpid()

    def drive(self) -> None:
        """Blocks until `outcome` is set."""
        raise NotImplementedError

    def wait(self) -> T:
        if self.outcome is None:
            if self.process != os.getpid():
                raise RuntimeError("the operation was started before a fork, and belongs to the parent")
            self.drive()
        if isinstance(self.outcome, BaseException):
            raise self.outcome
        assert self.outcome is not None
        return self.outcome[0]

    def future(self) -> Future[T]:
        raise NotImplementedError


class InThread(Operation[T]):
    def __init__(self, work: Callable[[], T], purpose: str = "operations") -> None:
        super().__init__()
        self._future: Future[T] = running_future()
        self._work: Callable[[], T] | None = work
        run_on(purpose, self._run)

    def _run(self) -> None:
        try:
            assert self._work is not None
            self.outcome = (self._work(),)
        except BaseException as error:
            self.outcome = error
        # Whatever memory it used is free by the time anyone hears of its end.
        self._work = None
        settle(self._future, self.outcome)

    def drive(self) -> None:
        self._future.exception()

    def future(self) -> Future[T]:
        return self._future


def running_future() -> Future[Any]:
    """A transfer cannot be called back, so its future cannot be cancelled."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class WatchedFuture(Future[T]):
    """For work whose caller may never ask how it went."""

    def __init__(self, source: Future[T]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        #: Its failure, until someone has asked for it.
        self.unseen: list[BaseException] = []
        source.add_done_callback(self._follow)

    def _follow(self, source: Future[T]) -> None:
        if error := source.exception():
            self.unseen.append(error)
        settle(self, error or (source.result(),))

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.unseen.clear()
        return error


def settle(future: Future[T], outcome: tuple[T] | BaseException) -> None:
    if isinstance(outcome, BaseException):
        future.set_exception(outcome)
    else:
        future.set_result(outcome[0])


_executors: dict[str, ThreadPoolExecutor] = {}
os.register_at_fork(after_in_child=_executors.clear)


def workers(purpose: str) -> ThreadPoolExecutor:
    """Work waits only for work that began earlier, or for a later purpose, so no pool can jam."""
    if purpose not in _executors:
        _executors.setdefault(purpose, ThreadPoolExecutor(16, f"spillfs-{purpose}"))
    return _executors[purpose]


def run_on(purpose: str, work: Callable[[], object]) -> None:
    try:
        workers(purpose).submit(work)
    except RuntimeError:
        # The main thread has returned, and pools take no more work.
        work()


def in_parallel(work: Callable[[], None], threads: int, purpose: str) -> None:
    """Runs it here and on other threads, and returns once all have ended."""
    helpers = []
    # Once the interpreter is shutting down no thread can be had, and the caller does it all.
    with contextlib.suppress(RuntimeError):
        for _ in range(threads - 1):
            helpers.append(workers(purpose).submit(work))
    try:
        work()
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()


class ForkSafeLock:
    """A lock that a child process finds open, whichever thread held it at the fork."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock = threading.RLock()
