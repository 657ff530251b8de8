"""Keeps the program's signal handlers from running in the middle of a change.

Python runs a handler on the main thread between any two steps, and one that saves a checkpoint calls this package.
"""

from __future__ import annotations

# Unlike `signal`, it makes no enum of each number, which would cost more than a small transfer.
import _signal  # type: ignore[import-not-found]
import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_NUMBERS = sorted(_signal.valid_signals())


class _Deferral:
    """Stands in for one handler, for as long as `block` is not empty."""

    def __init__(self, handler: Handler, block: list[None]) -> None:
        self.handler, self.block = handler, block
        self.calls: list[tuple[int, FrameType | None]] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = number == _signal.SIGINT and bool(self.calls)
        self.calls = [(number, frame)]
        if is_second_ctrl_c or not self.block:
            self.deliver()

    def deliver(self) -> None:
        if self.calls:
            self.handler(*self.calls.pop())


def _undeferred() -> dict[int, Handler]:
    if threading.get_ident() != threading.main_thread().ident:
        return {}
    handlers = list(map(_signal.getsignal, _NUMBERS))
    found = itertools.compress(zip(_NUMBERS, handlers, strict=True), map(callable, handlers))
    return {number: it for number, it in found if not (isinstance(it, _Deferral) and it.block)}


def may_run_handlers() -> bool:
    """Whether this thread may be suspended for a handler of the program's own. Python's only raises."""
    return any(handler is not _signal.default_int_handler for handler in _undeferred().values())


@contextlib.contextmanager
def deferring_signals() -> Iterator[None]:
    """Handlers run when the block ends. A second Ctrl-C takes effect at once, in case the work is stuck."""
    block = [None]
    deferrals = {number: _Deferral(handler, block) for number, handler in _undeferred().items()}

    def restore() -> None:
        block.clear()
        for number, deferral in deferrals.items():
            if _signal.getsignal(number) is deferral:
                _signal.signal(number, deferral.handler)

    try:
        for number, deferral in deferrals.items():
            # A handler that has run since the search may have changed another.
            if _signal.getsignal(number) is deferral.handler:
                _signal.signal(number, deferral)
        yield
    finally:
        # Not through `to_the_end`, since a second Ctrl-C could come as that begins, and leave every handler deferred.
        try:
            restore()
        except BaseException:
            restore()
            raise
        finally:
            _deliver([deferral for deferral in deferrals.values() if deferral.calls])


def _deliver(deferrals: list[_Deferral]) -> None:
    """Each handler runs, even if an earlier one raises."""
    if deferrals:
        try:
            deferrals[0].deliver()
        finally:
            _deliver(deferrals[1:])


def deferring_handlers() -> contextlib.AbstractContextManager[None]:
    """For work that is safe from Ctrl-C, which it defers only if the program has handlers of its own."""
    return deferring_signals() if may_run_handlers() else contextlib.nullcontext()


def _stop_deferring() -> None:
    """A child that another thread has forked never reaches the end of the main thread's block."""
    for handler in map(_signal.getsignal, _NUMBERS):
        if isinstance(handler, _Deferral):
            handler.block.clear()
            handler.calls.clear()


os.register_at_fork(after_in_child=_stop_deferring)
