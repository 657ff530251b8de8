"""The transfers under way, by file, so that later work can wait for them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import NamedTuple

from .._base.operation import ForkSafeLock, Operation, Result
from .location import Identity, Location


class Started(NamedTuple):
    location: Location
    is_write: bool
    start: int
    end: int
    operation: Operation[Result]

    def precedes(self, is_write: bool, start: int, end: int) -> bool:
        # A write further on may be what makes the file long enough for a read.
        lengthens = self.is_write and not is_write and self.start >= start
        return lengthens or (self.start < end and start < self.end and (self.is_write or is_write))


_started: dict[Identity, list[Started]] = {}
_sweep_at = 64
guard = ForkSafeLock()
os.register_at_fork(after_in_child=_started.clear)


def unfinished_on(location: Location) -> list[Started]:
    """The caller holds the guard, and adds its own transfer to the list."""
    # Sweeping all files only when their number has doubled keeps the cost constant.
    global _sweep_at
    if len(_started) >= _sweep_at:
        for known in [known for known, on_file in _started.items() if all(one.operation.outcome for one in on_file)]:
            del _started[known]
        _sweep_at = 2 * len(_started) + 64
    unfinished = [started for started in _started.get(location.identity, ()) if started.operation.outcome is None]
    _started[location.identity] = unfinished
    return unfinished


def wait_for(operations: Iterable[Operation[Result]]) -> None:
    """Their failures are for those who started them."""
    for operation in operations:
        if operation.outcome is None:
            with contextlib.suppress(OSError, ValueError, MemoryError):
                operation.wait()


def wait_below(path: bytes) -> None:
    """Waits for the transfers on a file, or on all files below a directory."""
    with guard.lock:
        everything = [started for on_file in _started.values() for started in on_file]
    prefix = path.rstrip(b"/") + b"/"
    wait_for(started.operation for started in everything if (started.location.path + b"/").startswith(prefix))
