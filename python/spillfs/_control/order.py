"""The transfers under way, by file, so that later work can wait for them."""

from __future__ import annotations

import bisect
import contextlib
import operator
import os
from collections.abc import Iterable
from typing import NamedTuple

from .._base.interrupts import ForkSafeLock
from .._base.operation import Operation, Result
from .location import Location


class Started(NamedTuple):
    location: Location
    is_write: bool
    start: int
    end: int
    operation: Operation[Result]


_start_of = operator.attrgetter("start")


class _ByStart:
    """Transfers of one direction and about one length. Those that have ended are dropped as they are met."""

    def __init__(self, longest: int) -> None:
        self.transfers: list[Started] = []
        self._longest = longest

    def overlapping(self, start: int, end: int, *, drop_covered: bool) -> list[Started]:
        first = bisect.bisect_left(self.transfers, start - self._longest, key=_start_of)
        last = bisect.bisect_left(self.transfers, end, key=_start_of)
        near = [one for one in self.transfers[first:last] if one.operation.outcome is None]
        self.transfers[first:last] = [one for one in near if not (drop_covered and start <= one.start < one.end <= end)]
        return [one for one in near if one.end > start]

    def sweep(self) -> int:
        self.transfers = [one for one in self.transfers if one.operation.outcome is None]
        return len(self.transfers)


#: Each file's transfers, by whether they write and by the bits of their length. The guard does not keep a signal's
#: handler from adding one, so loops go over copies.
_started: dict[object, dict[tuple[bool, int], _ByStart]] = {}
_until_sweep = 0
guard = ForkSafeLock()
os.register_at_fork(after_in_child=_started.clear)


def preceding(location: Location, is_write: bool, start: int, end: int) -> list[Operation[Result]]:
    """What a transfer must wait for. The caller holds the guard until it has added that transfer."""
    earlier = []
    for (are_writes, _), some in _started.get(location.lasting_identity, {}).copy().items():
        if are_writes or is_write:
            earlier += some.overlapping(start, end, drop_covered=False)
        if are_writes and not is_write:
            # A write further on may be what makes the file long enough.
            earlier += [one for one in some.transfers[-1:] if one.start >= end and one.operation.outcome is None]
    return [one.operation for one in earlier]


def add(started: Started) -> None:
    # Sweeping only when the transfers have doubled keeps the cost constant.
    global _until_sweep
    _until_sweep -= 1
    if _until_sweep < 0:
        # Set first, so that a signal's handler which makes a transfer meanwhile does not sweep too.
        _until_sweep = 64
        for identity, on_file in _started.copy().items():
            if left := sum(some.sweep() for some in on_file.copy().values()):
                _until_sweep += left
            else:
                _started.pop(identity, None)
    on_file = _started.setdefault(started.location.lasting_identity, {})
    for earlier in on_file.copy().values() if started.is_write else ():
        # Forget the transfers that this write covers. It waits for them, so later ones need only wait for it.
        earlier.overlapping(started.start, started.end, drop_covered=True)
    bits = (started.end - started.start).bit_length()
    alike = on_file.setdefault((started.is_write, bits), _ByStart(1 << bits))
    bisect.insort(alike.transfers, started, key=_start_of)


def wait_for(operations: Iterable[Operation[Result]]) -> None:
    """Ignores their failures, which are reported to the callers that started them."""
    for operation in operations:
        if operation.outcome is None:
            with contextlib.suppress(OSError, ValueError, MemoryError):
                operation.wait()


def wait_below(path: bytes) -> None:
    """Waits for the transfers on a file, or on all files below a directory."""
    with guard.lock:
        lists = [some.transfers for on_file in _started.copy().values() for some in on_file.copy().values()]
        everything = [started for transfers in lists for started in transfers]
    prefix = path.rstrip(b"/") + b"/"
    wait_for(started.operation for started in everything if (started.location.path + b"/").startswith(prefix))
