"""The ranges of this process's memory that a daemon can map too."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Callable

from .._base.interrupts import ForkSafeLock

_serials = itertools.count()


class SharedRange:
    """`size` bytes at `address`, which are those of the file `descriptor` from `offset` on."""

    def __init__(self, address: int, size: int, descriptor: int, offset: int = 0) -> None:
        self.serial = next(_serials)
        self.address, self.size, self.descriptor, self.offset = address, size, descriptor, offset
        self.on_close: list[Callable[[SharedRange], None]] = []

    def is_still_mapped(self) -> bool:
        return True

    def publish(self) -> None:
        global _live
        with _guard.lock:
            _live = sorted([*_live, self], key=_address)

    def hide(self) -> None:
        """Hides the range from transfers that have not started yet."""
        global _live
        with _guard.lock:
            _live = [other for other in _live if other is not self]

    def withdraw(self) -> None:
        self.hide()
        while self.on_close:
            self.on_close.pop()(self)


_address = operator.attrgetter("address")
_guard = ForkSafeLock()
#: By address. Replaced whole, so that a reader needs no lock.
_live: list[SharedRange] = []


def shared_range_holding(address: int, size: int) -> SharedRange | None:
    ranges = _live
    # The nearest range is the right one, unless registered ranges lie inside each other.
    for index in range(bisect.bisect(ranges, address, key=_address) - 1, -1, -1):
        shared = ranges[index]
        if address + max(size, 1) <= shared.address + shared.size and shared.is_still_mapped():
            return shared
    return None
