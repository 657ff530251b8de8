"""Passes a transfer through staging buffers in chunks, so that copies on a stream overlap with file I/O."""

from __future__ import annotations

import collections
import contextlib
import mmap
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

from ..._base.operation import Result
from ..._cuda.streams import CudaEvent
from ..._memory.staging import Part, StagingRing
from ..request import Request

CHUNK_SIZE = 8 << 20
_MOST_IN_FLIGHT = 8

Buffer = TypeVar("Buffer")
Wait = Callable[[], Result]


class Chunk(NamedTuple):
    request: Request
    #: Where the chunk's bytes are in the caller's memory.
    address: int

    @property
    def at(self) -> int:
        """The offset in a staging buffer. It matches the file's offset within a page, so whole pages need no copy."""
        return self.request.offset % mmap.PAGESIZE


class Stages(Protocol[Buffer]):
    #: It never frees a block, which would synchronise the device.
    ring: StagingRing[Buffer]

    def start_copy(self, chunk: Chunk, buffer: Buffer) -> CudaEvent: ...

    def start_file_io(self, chunk: Chunk, buffer: Buffer) -> Wait: ...


def chunks_of(request: Request, address: int) -> Iterator[Chunk]:
    start, end = request.offset, request.offset + request.nbytes
    while start < end:
        size = min(end - start, CHUNK_SIZE - start % CHUNK_SIZE)
        yield Chunk(request._replace(offset=start, nbytes=size), address + start - request.offset)
        start += size


def take_buffer(ring: StagingRing[Buffer], *, is_first: bool) -> Part[Buffer] | None:
    """A transfer's first buffer may exceed the ring's limit, since other transfers may wait behind a busy stream."""
    try:
        return ring.take(CHUNK_SIZE, past_limit=is_first)
    except (OSError, MemoryError):
        if is_first:
            raise
        return None


def run(request: Request, address: int, stages: Stages[Buffer]) -> str:
    """Gives the route of most bytes. Even if it raises, no copy or file I/O is left in flight."""
    waiting, routes = collections.deque(chunks_of(request, address)), collections.Counter[str]()
    copies: collections.deque[tuple[Chunk, Part[Buffer], Callable[[], None]]] = collections.deque()
    file_ios: collections.deque[tuple[Chunk, Part[Buffer], Wait]] = collections.deque()
    held: list[Part[Buffer]] = []

    def copy(chunk: Chunk, buffer: Part[Buffer]) -> None:
        copies.append((chunk, buffer, stages.start_copy(chunk, buffer.block).wait))

    def file_io(chunk: Chunk, buffer: Part[Buffer]) -> None:
        file_ios.append((chunk, buffer, stages.start_file_io(chunk, buffer.block)))

    def finish(_: Chunk, buffer: Part[Buffer]) -> None:
        held.remove(buffer)
        stages.ring.give_back(buffer)

    begin, after_copy, after_file_io = (copy, file_io, finish) if request.is_write else (file_io, finish, copy)
    try:
        while waiting or held:
            has_room = waiting and len(held) < _MOST_IN_FLIGHT
            if has_room and (spare := take_buffer(stages.ring, is_first=not held)) is not None:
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
            stages.ring.give_back(buffer)
    return routes.most_common(1)[0][0]
