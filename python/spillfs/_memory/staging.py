"""The bounded memory that transfers pass through."""

from __future__ import annotations

import bisect
import dataclasses
import mmap
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Block = TypeVar("Block")


@dataclasses.dataclass(eq=False)
class _Allocation(Generic[Block]):
    block: Block
    nbytes: int
    place: object
    #: The start and the end of each part that is lent, in order.
    taken: list[tuple[int, int]] = dataclasses.field(default_factory=list)

    def first_gap(self, nbytes: int) -> int | None:
        position = 0
        for start, end in [*self.taken, (self.nbytes, self.nbytes)]:
            if start - position >= nbytes:
                return position
            position = end
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class Part(Generic[Block]):
    _allocation: _Allocation[Block]
    start: int
    end: int

    @property
    def block(self) -> Block:
        return self._allocation.block


def whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE


class StagingRing(Generic[Block]):
    """Lends page-aligned parts of a few blocks, which it allocates when they are first needed, and then reuses."""

    def __init__(self, allocate: Callable[[int, Any], Block], block_size: int, limit: float) -> None:
        """`allocate` gets a size, and the `place` that was given to `take`."""
        self._allocate, self.block_size, self.limit = allocate, block_size, limit
        self._allocations: list[_Allocation[Block]] = []
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return sum(allocation.nbytes for allocation in self._allocations)

    @property
    def blocks(self) -> list[Block]:
        return [allocation.block for allocation in self._allocations]

    def take(self, nbytes: int, place: object = None, *, past_limit: bool = False) -> Part[Block] | None:
        """None if a part must be given back first. If no part is lent, the call succeeds whatever the limit."""
        nbytes = whole_pages(nbytes)
        with self._lock:
            gaps = ((each, each.first_gap(nbytes)) for each in self._allocations if each.place == place)
            allocation, start = next((gap for gap in gaps if gap[1] is not None), (None, 0))
            if allocation is None:
                size = max(nbytes, whole_pages(self.block_size))
                in_use = sum(each.nbytes for each in self._allocations if each.taken)
                if in_use and in_use + size > self.limit and not past_limit:
                    return None
                self.free_idle_blocks(down_to=self.limit - size)
                allocation = _Allocation(self._allocate(size, place), size, place)
                self._allocations.append(allocation)
            assert start is not None
            bisect.insort(allocation.taken, (start, start + nbytes))
            return Part(allocation, start, start + nbytes)

    def give_back(self, part: Part[Block]) -> None:
        with self._lock:
            part._allocation.taken.remove((part.start, part.end))

    def free_idle_blocks(self, down_to: float) -> None:
        """The smallest go first."""
        with self._lock:
            for allocation in sorted(self._allocations, key=lambda each: each.nbytes):
                if self.nbytes > down_to and not allocation.taken:
                    self._allocations.remove(allocation)

    def start_anew(self) -> None:
        """Forgets the parts that are lent. Their memory is not used again."""
        self._allocations, self._lock = [], threading.RLock()
