"""Locks, waits, futures and finalizers that Ctrl-C cannot leave broken.

`KeyboardInterrupt` can be raised between any two steps of the main thread. The standard library's conditions, events,
semaphores, futures and thread pools take their locks in Python code, so an interrupt can leave one of those locks held
for good. This module takes a lock only in a `with` on a type that is written in C, and waits on a queue that is used
once.
"""

from __future__ import annotations

import _thread
import concurrent.futures
import contextlib
import dis
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from .signals import deferring_signals, may_run_handlers

T = TypeVar("T")
#: What looks `__exit__` up in Python 3.10, in 3.11 to 3.13, and since 3.14.
_INSTRUCTIONS_OF_WITH = "SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL"


def to_the_end(steps: Callable[[], object]) -> None:
    """If Ctrl-C cuts `steps` short, runs them once more before it is passed on. Repeating them must do no harm."""
    try:
        steps()
    except BaseException:
        steps()
        raise


class OnRelease(functools.partial[object]):
    """Makes its call when nothing refers to it any more. Keep it as an attribute of the object to be watched.

    Ctrl-C can skip a `__del__` or a `weakref.finalize`, since those run Python code. Give this a function that is
    written in C, such as a deque's `append`, and no Python code runs.
    """

    __del__ = functools.partial.__call__


def finalizer_passing_ctrl_c(finish: Callable[[], object]) -> Generator[None, None, None]:
    """Calls `finish` when nothing refers to the result any more. Repeating `finish` must do no harm.

    A `__del__` loses a Ctrl-C that is pending when it begins. A generator resumes inside its `try`, and can pass it on.
    """

    def wait() -> Generator[None, None, None]:
        try:
            try:
                yield
            finally:
                finish()
        except KeyboardInterrupt:
            finish()
            _on_return = OnRelease(_thread.interrupt_main)

    next(waiting := wait())
    return waiting


class CertainExit:
    """Stands in for an `__exit__`, which Ctrl-C skips if it comes as that begins.

    A `with` statement holds what it gets from here until its block has been left in any way. Then the callable that
    `ending_of` has given for the context manager is called, if there is one. Other code may let go of what it gets at
    any time, so it gets the plain method.
    """

    def __init__(self, method: Callable[..., None], ending_of: Callable[[Any], Callable[[], object] | None]) -> None:
        self._method, self._ending_of = method, ending_of

    def __get__(self, manager: object, kind: type) -> Callable[..., None]:
        caller = sys._getframe(1)
        is_for_with = dis.opname[caller.f_code.co_code[caller.f_lasti]] in _INSTRUCTIONS_OF_WITH
        bound: Callable[..., None] = self._method.__get__(manager, kind)
        if is_for_with and (end := self._ending_of(manager)):
            bound = functools.partial(bound)
            vars(bound)["finalizer"] = finalizer_passing_ctrl_c(end)
        return bound


class Wakeup:
    """Lets threads sleep until something may have changed."""

    def __init__(self) -> None:
        self._sleepers: set[queue.SimpleQueue[None]] = set()

    def wait(self, unless: Callable[[], bool], timeout: float | None = None) -> None:
        inbox: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sleepers.add(inbox)
        try:
            if not unless():
                with contextlib.suppress(queue.Empty):
                    inbox.get(timeout=timeout)
        finally:
            self._sleepers.discard(inbox)

    def notify_all(self) -> None:
        for inbox in list(self._sleepers):
            inbox.put(None)


class _FutureLock(_thread.RLock):  # type: ignore[misc]
    """All that `Future` needs of a condition, once it does not wait on it."""

    def __init__(self) -> None:
        self.wakeup = Wakeup()
        self.notify_all = self.wakeup.notify_all


class RunningFuture(concurrent.futures.Future[T]):
    """A future that is already running, and so refuses `cancel`: a transfer cannot be stopped."""

    def __init__(self) -> None:
        super().__init__()
        lock = vars(self)["_condition"] = _FutureLock()
        self._end = lock.wakeup
        self.set_running_or_notify_cancel()

    def settle(self, outcome: tuple[T] | BaseException) -> None:
        if isinstance(outcome, BaseException):
            self.set_exception(outcome)
        else:
            self.set_result(outcome[0])

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            self._end.wait(self.done, None if timeout is None else max(timeout, 0))
        if not self.done():
            raise concurrent.futures.TimeoutError()
        return super().exception()

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        try:
            return super().result()
        finally:
            # Breaks the reference cycle between the future, its exception and this frame.
            del self


class ForkSafeLock:
    """A lock that a child process finds unlocked, whichever thread held it at the fork.

    No signal's handler runs under it, since the handler could change what the lock guards, or wait for a thread that
    needs the lock.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.bare_lock = threading.RLock()

    @property
    def lock(self) -> contextlib.AbstractContextManager[object]:
        return self._without_signals() if may_run_handlers() else self.bare_lock

    @contextlib.contextmanager
    def _without_signals(self) -> Iterator[None]:
        with deferring_signals(), self.bare_lock:
            yield
