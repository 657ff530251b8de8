"""Passes a transfer through staging buffers in chunks, so that copies on a stream overlap with file I/O."""

from __future__ import annotations

import collections
import contextlib
import mmap
import threading
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

from ..._base.operation import Result
from ..._cuda.streams import CudaEvent
from ..request import Request

CHUNK_SIZE = 8 << 20
_MOST_IN_FLIGHT = 8

Buffer = TypeVar("Buffer")
Wait = Callable[[], Result]


class StagingBuffers(Generic[Buffer]):
    """They are never freed, which would synchronise the device."""

    def __init__(self, allocate: Callable[[], Buffer], most: int) -> None:
        self._allocate, self._most = allocate, most
        self._free: list[Buffer] = []
        self._in_use, self._lock = 0, threading.Lock()

    def take(self, *, is_first: bool) -> Buffer | None:
        """A transfer's first is given whatever others hold, since they may be waiting for a busy stream."""
        with self._lock:
            if self._in_use >= self._most and not is_first:
                return None
            self._in_use += 1
            if self._free:
                return self._free.pop()
        try:
            return self._allocate()
        except BaseException as error:
            with self._lock:
                self._in_use -= 1
            if is_first or not isinstance(error, OSError | MemoryError):
                raise
            return None

    def give_back(self, buffer: Buffer) -> None:
        with self._lock:
            self._in_use -= 1
            self._free.append(buffer)


class Chunk(NamedTuple):
    request: Request
    #: Of its bytes in the caller's memory.
    address: int

    @property
    def at(self) -> int:
        """In a staging buffer: as far into a page as in the file, so that whole pages need no further copy."""
        return self.request.offset % mmap.PAGESIZE


class Stages(Protocol[Buffer]):
    buffers: StagingBuffers[Buffer]

    def start_copy(self, chunk: Chunk, buffer: Buffer) -> CudaEvent: ...

    def start_file_io(self, chunk: Chunk, buffer: Buffer) -> Wait: ...


def chunks_of(request: Request, address: int) -> Iterator[Chunk]:
    start, end = request.offset, request.offset + request.nbytes
    while start < end:
        size = min(end - start, CHUNK_SIZE - start % CHUNK_SIZE)
        yield Chunk(request._replace(offset=start, nbytes=size), address + start - request.offset)
        start += size


def run(request: Request, address: int, stages: Stages[Buffer]) -> str:
    """Gives the route of most bytes. However it ends, nothing of it is still under way."""
    waiting, routes = collections.deque(chunks_of(request, address)), collections.Counter[str]()
    copies: collections.deque[tuple[Chunk, Buffer, Callable[[], None]]] = collections.deque()
    file_ios: collections.deque[tuple[Chunk, Buffer, Wait]] = collections.deque()
    held: list[Buffer] = []

    def copy(chunk: Chunk, buffer: Buffer) -> None:
        copies.append((chunk, buffer, stages.start_copy(chunk, buffer).wait))

    def file_io(chunk: Chunk, buffer: Buffer) -> None:
        file_ios.append((chunk, buffer, stages.start_file_io(chunk, buffer)))

    def finish(_: Chunk, buffer: Buffer) -> None:
        held.remove(buffer)
        stages.buffers.give_back(buffer)

    begin, after_copy, after_file_io = (copy, file_io, finish) if request.is_write else (file_io, finish, copy)
    try:
        while waiting or held:
            has_room = waiting and len(held) < _MOST_IN_FLIGHT
            if has_room and (spare := stages.buffers.take(is_first=not held)) is not None:
                held.append(spare)
                begin(waiting.popleft(), spare)
            # Copies are the quicker stage, so most buffers stay with the drives.
            elif copies:
                chunk, buffer, wait_for_copy = copies.popleft()
                wait_for_copy()
                after_copy(chunk, buffer)
            else:
                chunk, buffer, wait = file_ios.popleft()
                routes[wait().route] += chunk.request.nbytes
                after_file_io(chunk, buffer)
    finally:
        for wait_for_rest in [stage[2] for stage in (*copies, *file_ios)]:
            with contextlib.suppress(OSError):
                wait_for_rest()
        for buffer in held:
            stages.buffers.give_back(buffer)
    return routes.most_common(1)[0][0]
