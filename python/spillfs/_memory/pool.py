"""Shared, pinned buffers, which move to and from the drive with no copy."""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import gc
import math
import mmap
import os
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._base.operation import ForkSafeLock
from .._base.size import Size, parse_size
from .._cuda import driver
from .._cuda.streams import CudaEvent, handle_of
from .buffer import Buffer
from .region import address_of
from .segment import HUGE_PAGE, OnFork, Segment

if TYPE_CHECKING:
    import numpy.typing
    import torch

_SMALLEST_SEGMENT, _LARGEST_SPARE = 8 << 20, 1 << 30
_STREAM_PATIENCE = 10.0
_guard = ForkSafeLock()
_orphans: collections.deque[BufferPool] = collections.deque()


@dataclasses.dataclass(frozen=True)
class PoolStats:
    """All in bytes."""

    allocated: int
    peak_allocated: int
    #: Taken from the system, whether allocated or waiting for reuse.
    reserved: int
    peak_reserved: int
    locked: int
    cuda_locked: int
    limit: int


@dataclasses.dataclass(eq=False)
class _Block:
    segment: Segment
    offset: int
    length: int
    #: The (context, stream) pairs that may use it.
    streams: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    events: list[CudaEvent] = dataclasses.field(default_factory=list)


class BufferPool:
    """Best-fit allocation from a few large segments. `limit` bounds the reserved bytes, and defaults to all memory."""

    def __init__(self, limit: Size | None = None) -> None:
        self.limit = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE if limit is None else parse_size(limit, "limit")
        self._start_empty()

    def _start_empty(self) -> None:
        self._process = os.getpid()
        self._segments: list[Segment] = []
        self._blocks: dict[int, _Block] = {}
        # The collector may add to this in the middle of anything, so it needs no lock.
        self._dropped: collections.deque[_Block] = collections.deque()
        self._awaiting_streams: list[_Block] = []
        self._allocated = self._peak_allocated = self._peak_reserved = 0

    @property
    def _reserved(self) -> int:
        return sum(segment.size for segment in self._segments)

    def allocate(self, nbytes: Size) -> Buffer:
        """Its contents are whatever was there. Raises MemoryError at the limit."""
        return self._allocate(parse_size(nbytes, "nbytes"), OnFork.SHARE)

    def _allocate(self, nbytes: int, on_fork: OnFork) -> Buffer:
        length = max(1, -(-nbytes // mmap.PAGESIZE)) * mmap.PAGESIZE
        block = self._try_allocate(length, on_fork) or self._allocate_patiently(length, on_fork)
        memory = (ctypes.c_ubyte * length).from_address(block.segment.address + block.offset)
        # Each view keeps the pool alive too, and with it the mapping.
        weakref.finalize(memory, _drop, self._dropped, block, self).atexit = False
        return Buffer(memory, nbytes)

    def _allocate_patiently(self, length: int, on_fork: OnFork) -> _Block:
        if length <= self.limit:
            gc.collect()
        deadline = time.monotonic() + _STREAM_PATIENCE
        while (block := self._try_allocate(length, on_fork)) is None:
            if length > self.limit or not self._awaiting_streams or time.monotonic() > deadline:
                raise MemoryError(
                    f"cannot allocate {length} bytes: {self._allocated} of the pool's limit of {self.limit} are in use"
                )
            time.sleep(0.001)
        return block

    def _try_allocate(self, length: int, on_fork: OnFork) -> _Block | None:
        with _guard.lock:
            self._collect()
            fits = [
                (available, segment.serial, index, segment)
                for segment in self._segments
                if segment.on_fork is on_fork
                for index, (_, available) in enumerate(segment.free)
                if available >= length
            ]
            index, segment = min(fits)[2:] if fits else (0, self._grow(length, on_fork))
            if segment is None:
                return None
            # Its user takes it for ordinary memory, which may be dropped right after a `non_blocking` copy.
            if on_fork is not OnFork.COPY:
                segment.lock_for_cuda()
            block = _Block(segment, segment.take(index, length), length)
            self._blocks[segment.address + block.offset] = block
            self._allocated += length
            self._peak_allocated = max(self._peak_allocated, self._allocated)
            return block

    def _grow(self, length: int, on_fork: OnFork) -> Segment | None:
        # The unused segments are all too small, or of another kind. Keeping them is how a pool grows without end.
        self.empty()
        reserved = self._reserved
        wanted = max(length, _SMALLEST_SEGMENT, min(reserved // 8, _LARGEST_SPARE))
        size = min(-(-wanted // HUGE_PAGE) * HUGE_PAGE, (self.limit - reserved) // mmap.PAGESIZE * mmap.PAGESIZE)
        if size < length:
            return None
        self._segments.append(Segment(size, on_fork))
        self._peak_reserved = max(self._peak_reserved, reserved + size)
        return self._segments[-1]

    def _collect(self) -> None:
        if self._process != os.getpid():
            # What was allocated before a fork is shared with the parent, which goes on managing it.
            self._start_empty()
        while _orphans:
            _orphans.popleft().empty()
        while self._dropped:
            block = self._dropped.popleft()
            del self._blocks[block.segment.address + block.offset]
            block.events = [CudaEvent(context, stream) for context, stream in block.streams]
            self._awaiting_streams.append(block)
        waiting, self._awaiting_streams = self._awaiting_streams, []
        for block in waiting:
            if all(event.has_passed() for event in block.events):
                block.segment.give_back(block.offset, block.length)
                self._allocated -= block.length
            else:
                self._awaiting_streams.append(block)

    def array(self, shape: int | Sequence[int], dtype: numpy.typing.DTypeLike = "uint8") -> numpy.typing.NDArray[Any]:
        import numpy

        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        buffer = self.allocate(math.prod(shape) * numpy.dtype(dtype).itemsize)
        return numpy.frombuffer(buffer.data, dtype).reshape(shape)

    def tensor(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        import torch

        shape, dtype = (shape,) if isinstance(shape, int) else tuple(shape), dtype or torch.get_default_dtype()
        count = math.prod(shape)
        # `frombuffer` refuses an empty buffer.
        whole = torch.frombuffer(self.allocate(max(count, 1) * dtype.itemsize).data, dtype=dtype)
        return whole[:count].view(shape)

    def record_stream(self, buffer: object, stream: object) -> None:
        """Once a buffer is dropped, keeps it from reuse until a CUDA stream (or raw handle) has caught up."""
        address = address_of(buffer)
        context = driver.context_in_use()
        if context is None:
            raise RuntimeError("this thread has no CUDA context")
        with _guard.lock:
            self._collect()
            block = next((block for start, block in self._blocks.items() if 0 <= address - start < block.length), None)
            if block is None:
                raise ValueError("the buffer is not from this pool")
            block.streams.add((context, handle_of(stream)))

    def stats(self) -> PoolStats:
        with _guard.lock:
            self._collect()
            return PoolStats(
                allocated=self._allocated,
                peak_allocated=self._peak_allocated,
                reserved=self._reserved,
                peak_reserved=self._peak_reserved,
                locked=sum(segment.size for segment in self._segments if segment.is_locked),
                cuda_locked=sum(segment.size for segment in self._segments if segment.cuda_context),
                limit=self.limit,
            )

    def reset_peak(self) -> None:
        with _guard.lock:
            self._collect()
            self._peak_allocated, self._peak_reserved = self._allocated, self._reserved

    def empty(self) -> None:
        """Gives the system back every segment that has no buffer in use."""
        with _guard.lock:
            self._collect()
            for segment in [segment for segment in self._segments if segment.is_unused]:
                self._segments.remove(segment)
                segment.close()

    def _prepare_for_fork(self) -> None:
        # Without the lock in the usual case, where there is nothing to do.
        if any(segment.on_fork is OnFork.COPY for segment in self._segments):
            with _guard.lock:
                self._collect()
                for segment in self._segments:
                    if segment.on_fork is OnFork.COPY and not segment.is_unused:
                        segment.make_private()

    def __del__(self, orphans: collections.deque[BufferPool] = _orphans) -> None:
        # The collector can run inside any lock, so the next pool to be used gives the memory back.
        if getattr(self, "_segments", None):
            orphans.append(self)


class GrowingPool(BufferPool):
    """It never gives memory back, which synchronises the GPUs. Sizes that double bound what it wastes."""

    def _grow(self, length: int, on_fork: OnFork) -> Segment | None:
        return super()._grow(1 << (length - 1).bit_length(), on_fork) or super()._grow(length, on_fork)

    def empty(self) -> None:
        pass


def _drop(dropped: collections.deque[_Block], block: _Block, _pool: BufferPool) -> None:
    dropped.append(block)


_default = BufferPool()
os.register_at_fork(before=_default._prepare_for_fork)


def default_pool() -> BufferPool:
    """The pool that `spillfs.aio` allocates from."""
    return _default
