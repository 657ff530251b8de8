"""The default route: page-locked buffers of this process, which the daemon reads and writes like any others."""

from __future__ import annotations

import functools
import mmap
import os

from ..._base.operation import in_thread
from ..._control import fallbacks
from ..._control.connection import Connection
from ..._cuda import driver
from ..._cuda.streams import CudaEvent, Stream
from ..._memory.buffer import Buffer
from ..._memory.pool import BufferPool
from ..._memory.region import Memory, memory_of
from ..._memory.staging import StagingRing
from .. import files
from ..request import Request
from ..route import Place, note_unregistered, place_in
from .pipeline import CHUNK_SIZE, Chunk, Wait, take_buffer

_MOST_BUFFERS = 16
_pool = BufferPool()
_ring = StagingRing(lambda nbytes, _: _pool.allocate(nbytes), CHUNK_SIZE, _MOST_BUFFERS * CHUNK_SIZE)
os.register_at_fork(after_in_child=_ring.start_anew)


def _part_of(buffer: Buffer, chunk: Chunk) -> Memory:
    return memory_of(buffer.data[chunk.at : chunk.at + chunk.request.nbytes], writable=True)


class HostStages:
    def __init__(self, stream: Stream, connection: Connection | None, descriptor: int, *, is_on_mount: bool) -> None:
        self.ring, self._stream, self._connection = _ring, stream, connection
        self._descriptor, self._is_on_mount = descriptor, is_on_mount

    def start_copy(self, chunk: Chunk, buffer: Buffer) -> CudaEvent:
        if driver.address_on_device(buffer.address) is None:
            fallbacks.note("pageable", self._connection, chunk.request.name)
        staged, size = buffer.address + chunk.at, chunk.request.nbytes
        if chunk.request.is_write:
            return self._stream.copy("DtoH", staged, chunk.address, size)
        return self._stream.copy("HtoD", chunk.address, staged, size)

    def start_file_io(self, chunk: Chunk, buffer: Buffer) -> Wait:
        memory, request = _part_of(buffer, chunk), chunk.request
        if self._connection and (place := place_in(self._connection, memory)) is not None:
            if isinstance(place, Place):
                return request.start_on(self._connection, self._descriptor, *place)
            note_unregistered(self._connection, request, place)
        move = functools.partial(files.move, request, self._descriptor, memory, try_direct=not self._is_on_mount)
        return in_thread(move, "gpu-files").wait

    def become_writer(self, request: Request, address: int) -> None:
        """Writes the first page through the descriptor, which keeps the daemon from committing until that is closed.

        Otherwise a crash between two chunks would leave old and new bytes that read without an error.
        """
        first = Chunk(request._replace(nbytes=mmap.PAGESIZE - request.offset % mmap.PAGESIZE), address)
        buffer = take_buffer(self.ring, is_first=True)
        assert buffer is not None
        try:
            self.start_copy(first, buffer.block).wait()
            os.pwrite(self._descriptor, _part_of(buffer.block, first).view(), request.offset)
        finally:
            self.ring.give_back(buffer)
