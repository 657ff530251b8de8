"""The transfers under way, by file, so that later work can wait for them."""

from __future__ import annotations

import bisect
import contextlib
import operator
import os
from collections.abc import Container, Iterable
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
    """Transfers of one direction and about one length."""

    def __init__(self, longest: int) -> None:
        self.transfers: list[Started] = []
        self._longest = longest

    def _near(self, start: int, end: int) -> slice:
        first = bisect.bisect_left(self.transfers, start - self._longest, key=_start_of)
        return slice(first, bisect.bisect_left(self.transfers, end, key=_start_of))

    def overlapping(self, start: int, end: int) -> list[Started]:
        return [one for one in self.transfers[self._near(start, end)] if one.end > start]

    def drop_near(self, start: int, end: int, replaced: Container[Operation[Result]]) -> None:
        """Drops what has ended, and those of `replaced` that lie wholly in the range."""
        near = self._near(start, end)
        self.transfers[near] = [
            one
            for one in self.transfers[near]
            if one.operation.outcome is None and not (one.operation in replaced and start <= one.start < one.end <= end)
        ]

    def sweep(self) -> int:
        self.transfers = [one for one in self.transfers if one.operation.outcome is None]
        return len(self.transfers)


class _Table:
    """Each step of its methods leaves it true, so that Ctrl-C loses no earlier transfer."""

    def __init__(self) -> None:
        #: Each file's transfers, by whether they write and by the bits of their length.
        self._by_file: dict[object, dict[tuple[bool, int], _ByStart]] = {}
        self._until_sweep = 0

    def preceding(self, identity: object, is_write: bool, start: int, end: int) -> list[Started]:
        earlier = []
        for (are_writes, _), some in self._by_file.get(identity, {}).items():
            if are_writes or is_write:
                earlier += some.overlapping(start, end)
            if are_writes and not is_write:
                # A write further on may be what makes the file long enough.
                earlier += [one for one in some.transfers[-1:] if one.start >= end]
        return earlier

    def all(self) -> list[Started]:
        return [one for on_file in self._by_file.values() for some in on_file.values() for one in some.transfers]

    def add(self, started: Started, awaited: Container[Operation[Result]]) -> None:
        for (are_writes, _), some in self._insert(started).items():
            if are_writes or started.is_write:
                # A write replaces the transfers that it covers and waits for, since later ones will wait for it.
                some.drop_near(started.start, started.end, awaited if started.is_write else ())
        # Sweeping only when the transfers have doubled keeps the cost constant.
        self._until_sweep -= 1
        if self._until_sweep < 0:
            self._until_sweep = 64 + self._sweep()

    def _insert(self, started: Started) -> dict[tuple[bool, int], _ByStart]:
        on_file = self._by_file.setdefault(started.location.lasting_identity, {})
        bits = (started.end - started.start).bit_length()
        alike = on_file.setdefault((started.is_write, bits), _ByStart(1 << bits))
        bisect.insort(alike.transfers, started, key=_start_of)
        return on_file

    def _sweep(self) -> int:
        left = {identity: sum(some.sweep() for some in on_file.values()) for identity, on_file in self._by_file.items()}
        self._by_file = {identity: on_file for identity, on_file in self._by_file.items() if left[identity]}
        return sum(left.values())


def _start_afresh() -> None:
    global _table
    _table = _Table()


_table = _Table()
guard = ForkSafeLock()
os.register_at_fork(after_in_child=_start_afresh)


def preceding(location: Location, is_write: bool, start: int, end: int) -> list[Operation[Result]]:
    """What a transfer must wait for. The caller holds the guard until it has added that transfer."""
    earlier = _table.preceding(location.lasting_identity, is_write, start, end)
    return [one.operation for one in earlier if one.operation.outcome is None]


def add(started: Started, awaited: Iterable[Operation[Result]]) -> None:
    """`awaited` is what `preceding` gave for it."""
    _table.add(started, set(awaited))


def wait_for(operations: Iterable[Operation[Result]]) -> None:
    """Ignores their failures, which are reported to the callers that started them."""
    for operation in operations:
        if operation.outcome is None:
            with contextlib.suppress(OSError, ValueError, MemoryError):
                operation.wait()


def wait_below(path: bytes) -> None:
    """Waits for the transfers on a file, or on all files below a directory."""
    with guard.lock:
        everything = _table.all()
    prefix = path.rstrip(b"/") + b"/"
    wait_for(started.operation for started in everything if (started.location.path + b"/").startswith(prefix))
