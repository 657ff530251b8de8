"""Work under way."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar

from .interrupts import RunningFuture
from .workers import run_on, try_to_run_on

T = TypeVar("T")

#: Long enough for any transfer on a healthy drive, and short enough for someone who has pressed Ctrl-C.
_SECONDS_AFTER_INTERRUPT = 1.0


class Result(NamedTuple):
    nbytes: int
    #: "zero-copy", "cache", "file", or one of the GPU routes.
    route: str


class Operation(Generic[T]):
    """Unlike a future, it may be driven by the thread that waits for it, which saves two thread switches."""

    def __init__(self) -> None:
        self.outcome: tuple[T] | BaseException | None = None
        self.process = os.getpid()

    def start(self) -> None:
        """Safe to call again after an interrupt: it does not repeat what the first call did."""
        raise NotImplementedError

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


def let_end(operations: Iterable[Operation[Any]]) -> None:
    """Waits briefly for operations whose caller was interrupted, since that caller may go on to reuse their memory."""
    with contextlib.suppress(concurrent.futures.TimeoutError):
        for operation in operations:
            if operation.outcome is None:
                operation.future().exception(_SECONDS_AFTER_INTERRUPT)


class InThread(Operation[T]):
    def __init__(self, work: Callable[[], T], purpose: str) -> None:
        super().__init__()
        self._future: RunningFuture[T] = RunningFuture()
        self._work: Callable[[], T] | None = work
        self._purpose = purpose
        #: Set once, atomically, by `setdefault`: to a token of the thread that runs the work, or to None by `call_off`.
        self._claim: dict[None, object] = {}

    def start(self) -> None:
        run_on(self._purpose, self.run)

    def call_off(self) -> bool:
        """Cancels the work. False if a thread has already begun it."""
        if self._claim.setdefault(None, None) is not None:
            return False
        self._work = None
        return True

    def run(self) -> None:
        if self._claim.setdefault(None, mine := object()) is not mine:
            return
        try:
            assert self._work is not None
            outcome: tuple[T] | BaseException = (self._work(),)
        except BaseException as error:
            outcome = error
        # Drop the work first, so that the memory which it refers to is free before any waiter wakes.
        self._work, self.outcome = None, outcome
        del outcome
        self._future.settle(self.outcome)

    def drive(self) -> None:
        self._future.exception()

    def future(self) -> Future[T]:
        return self._future


def in_thread(work: Callable[[], T], purpose: str = "operations") -> InThread[T]:
    operation = InThread(work, purpose)
    operation.start()
    return operation


class WatchedFuture(RunningFuture[T]):
    """For work whose caller may never ask how it went."""

    def __init__(self, source: Future[T]) -> None:
        super().__init__()
        #: Its failure, until someone has asked for it.
        self.unseen: list[BaseException] = []
        source.add_done_callback(self._follow)

    def _follow(self, source: Future[T]) -> None:
        if error := source.exception():
            self.unseen.append(error)
        self.settle(error or (source.result(),))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.unseen.clear()
        return error


def in_parallel(work: Callable[[], None], threads: int, purpose: str) -> None:
    """Calls `work` on this thread and on helpers, and waits for all. The calls must share the tasks out themselves."""
    helpers = [InThread(work, purpose) for _ in range(threads - 1)]

    def await_helpers() -> None:
        for helper in helpers:
            if not helper.call_off():
                helper.drive()

    try:
        for helper in helpers:
            try_to_run_on(purpose, helper.run)
        work()
        await_helpers()
    except BaseException:
        await_helpers()
        raise
    for helper in helpers:
        if helper.outcome is not None:
            helper.wait()
