"""Writes memory that the daemon cannot reach, by copying it through pool buffers."""

from __future__ import annotations

import collections
import ctypes
import math
import mmap
import sys
from collections.abc import Callable
from typing import Any

from .._base.operation import Operation, Result, let_end
from .._control.location import File
from .._memory.buffer import Buffer
from .._memory.region import Memory
from .._memory.shared import shared_range_holding
from .._memory.staging import Part, StagingRing
from .request import Direction
from .submit import submit

_BUFFER_SIZE = 4 << 20


class StagedWriter:
    def __init__(self, file: File, size: int, buffers: int | None, allocate: Callable[[int], Buffer]) -> None:
        """With no limit on the buffers it never waits for the drive, and has copied all that it was given."""
        self._file, self._may_wait = file, buffers is not None
        self._buffer_size = min(size, _BUFFER_SIZE)
        limit = math.inf if buffers is None else buffers * _BUFFER_SIZE
        self._ring = StagingRing(lambda nbytes, _: allocate(nbytes), self._buffer_size, limit)
        self._writes: collections.deque[tuple[Operation[Result], Part[Buffer] | None]] = collections.deque()
        self._part: Part[Buffer] | None = None
        self._written = self._filled = 0

    def append(self, memory: Memory) -> None:
        done = 0
        is_aligned = (memory.address | (self._written + self._filled)) % mmap.PAGESIZE == 0
        is_large = memory.nbytes >= _BUFFER_SIZE
        if self._may_wait and is_aligned and is_large and shared_range_holding(memory.address, memory.nbytes):
            self.start_last_write()
            done = memory.nbytes - memory.nbytes % mmap.PAGESIZE
            self._start_write(_bytes_of(memory)[:done], None)
        while done < memory.nbytes:
            self._part = self._part or self._free_part()
            buffer, count = self._part.block, min(memory.nbytes - done, self._buffer_size - self._filled)
            if memory.stream is None:
                ctypes.memmove(buffer.address + self._filled, memory.address + done, count)
            else:
                staging = sys.modules["torch"].frombuffer(buffer.data, dtype=sys.modules["torch"].uint8)
                staging[self._filled : self._filled + count].copy_(_bytes_of(memory)[done : done + count])
            done, self._filled = done + count, self._filled + count
            if self._filled == self._buffer_size:
                self.start_last_write()

    def _free_part(self) -> Part[Buffer]:
        while self._writes and self._writes[0][0].outcome:
            self._end_oldest_write()
        while (part := self._ring.take(self._buffer_size)) is None:
            self._end_oldest_write()
        return part

    def _end_oldest_write(self) -> None:
        self._writes[0][0].wait()
        if (part := self._writes.popleft()[1]) is not None:
            self._ring.give_back(part)

    def start_last_write(self) -> None:
        if self._part is not None:
            self._start_write(self._part.block.data[: self._filled], self._part)
            self._part, self._filled = None, 0

    def _start_write(self, data: Any, part: Part[Buffer] | None) -> None:
        write = submit(Direction.WRITE, self._file, data, self._written)
        self._writes.append((write, part))
        self._written += data.nbytes
        if not self._may_wait:
            # So that another thread notes its end, and its buffer can serve again.
            write.future()

    def finish(self) -> None:
        self.start_last_write()
        while self._writes:
            self._end_oldest_write()
        self._ring.start_anew()

    def give_up(self) -> None:
        let_end(write for write, _ in self._writes)


def _bytes_of(memory: Memory) -> Any:
    """A flat view that keeps the memory alive."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(memory.owner, torch.Tensor):
        # A dimension of one element may have any stride, which `view` refuses.
        return memory.owner.as_strided([memory.owner.numel()], [1]).view(torch.uint8)
    return memory.owner.reshape(-1).view("uint8")
