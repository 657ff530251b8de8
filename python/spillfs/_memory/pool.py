"""Shared, pinned buffers, which move to and from the drive with no copy."""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import gc
import math
import mmap
import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from .._base.interrupts import ForkSafeLock, OnRelease
from .._base.signals import deferring_signals
from .._base.size import Size, parse_size
from .._cuda import driver
from .._cuda.streams import CudaEvent, handle_of
from .buffer import Buffer
from .free_space import FreeSpace
from .region import address_of
from .segment import HUGE_PAGE, Segment, Use
from .staging import whole_pages

if TYPE_CHECKING:
    import numpy.typing
    import torch

T = TypeVar("T")
_Memory = ctypes.Array[ctypes.c_ubyte]

_SMALLEST_SEGMENT, _LARGEST_SPARE = 8 << 20, 1 << 30
_STREAM_PATIENCE = 10.0
#: What `getrefcount` gives for an attribute that nothing else refers to.
_UNSHARED = 2
_guard = ForkSafeLock()
_pools: weakref.WeakSet[BufferPool] = weakref.WeakSet()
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
    address: int
    length: int
    #: The (context, stream) pairs that may use it.
    streams: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    #: Its memory holds this too. The collector releases memory in a cycle while a finalizer there may still use it.
    token: object = dataclasses.field(default_factory=object)
    _events: list[CudaEvent] | None = None

    def may_be_reused(self) -> bool:
        """Once its memory has gone, and the streams have caught up with that moment."""
        if sys.getrefcount(self.token) > _UNSHARED:
            return False
        if self._events is None:
            self._events = [CudaEvent(context, stream) for context, stream in self.streams]
        return all(event.has_passed() for event in self._events)


class BufferPool:
    """Best-fit allocation from a few large segments. `limit` bounds the reserved bytes, and defaults to all memory."""

    def __init__(self, limit: Size | None = None) -> None:
        self.limit = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE if limit is None else parse_size(limit, "limit")
        self._start_empty()
        with _guard.lock:
            _pools.add(self)

    def _start_empty(self) -> None:
        self._segments: list[Segment] = []
        self._free = {use: FreeSpace() for use in Use}
        #: By address. After Ctrl-C, the free space and the count of allocated bytes are rebuilt from these.
        self._blocks: dict[int, _Block] = {}
        self._is_changing = self._was_interrupted = False
        # The garbage collector may append at any point, even under a lock. So this is a deque, which needs none.
        self._dropped: collections.deque[_Block] = collections.deque()
        self._allocated = self._peak_allocated = self._peak_reserved = 0

    @property
    def _reserved(self) -> int:
        return sum(segment.size for segment in self._segments)

    def allocate(self, nbytes: Size) -> Buffer:
        """Its contents are whatever was there. Raises MemoryError at the limit."""
        return self._allocate_for(Use.BUFFER, parse_size(nbytes, "nbytes"))

    def _allocate_for(self, use: Use, nbytes: int) -> Buffer:
        length = whole_pages(max(nbytes, 1))
        return Buffer(self._try_allocate(length, use) or self._allocate_patiently(length, use), nbytes)

    def _allocate_at_once(self, use: Use, nbytes: int) -> Buffer:
        """For a caller that can do without, and should not pay for a garbage collection each time."""
        if (memory := self._try_allocate(whole_pages(max(nbytes, 1)), use)) is None:
            raise MemoryError("the pool is full")
        return Buffer(memory, nbytes)

    def _allocate_patiently(self, length: int, use: Use) -> _Memory:
        if length <= self.limit:
            gc.collect()
        deadline = time.monotonic() + _STREAM_PATIENCE
        while (memory := self._try_allocate(length, use)) is None:
            if length > self.limit or not self._dropped or time.monotonic() > deadline:
                raise MemoryError(
                    f"cannot allocate {length} bytes: {self._allocated} of the pool's limit of {self.limit} are in use"
                )
            time.sleep(0.001)
        return memory

    def _change(self, steps: Callable[[], T], instead: Callable[[], T | None] = lambda: None) -> T | None:
        """Takes back what was dropped, and runs `steps`. A finalizer that has cut into a change runs `instead`."""
        with _guard.lock:
            if self._is_changing:
                return instead()
            try:
                self._is_changing = True
                self._collect()
                return steps()
            except BaseException:
                self._was_interrupted = True
                raise
            finally:
                self._is_changing = False

    def _catch_up(self) -> None:
        self._change(lambda: None)

    def _try_allocate(self, length: int, use: Use) -> _Memory | None:
        def take() -> _Memory | None:
            return self._take(length, use) or (self._take(length, use) if self._grow(length, use) else None)

        return self._change(take, instead=lambda: ExactPool()._try_allocate(length, use))

    def _take(self, length: int, use: Use) -> _Memory | None:
        if (found := self._free[use].take(length)) is None:
            return None
        block = _Block(*found, length)
        memory = (ctypes.c_ubyte * length).from_address(block.address)
        # Each view keeps the pool alive too, and with it the mapping.
        vars(memory).update(token=block.token, on_release=OnRelease(self._dropped.append, block), pool=self)
        self._blocks[block.address] = block
        if use is Use.BUFFER:
            block.segment.lock_for_cuda()
        self._allocated += length
        self._peak_allocated = max(self._peak_allocated, self._allocated)
        return memory

    def _grow(self, length: int, use: Use) -> bool:
        # The unused segments are all too small, or of another kind. If they were kept, the pool could grow without
        # bound.
        self._close_unused_segments()
        reserved = self._reserved
        size = min(self._segment_size(length, use), (self.limit - reserved) // mmap.PAGESIZE * mmap.PAGESIZE)
        if size < length:
            return False
        with deferring_signals():
            self._segments.append(segment := Segment(size, use))
            self._free[use].add(segment, segment.address, size)
        self._peak_reserved = max(self._peak_reserved, reserved + size)
        return True

    def _segment_size(self, length: int, use: Use) -> int:
        shared = sum(segment.size for segment in self._segments if segment.use is use and not segment.is_private)
        # A fork wastes the free part of an ordinary segment, so a process that forks starts again from small ones.
        has_forked = use is Use.ORDINARY and any(segment.is_private for segment in self._segments)
        smallest = min(shared, _SMALLEST_SEGMENT) if has_forked else _SMALLEST_SEGMENT
        wanted = max(length, smallest, min(shared // 8, _LARGEST_SPARE))
        unit = HUGE_PAGE if wanted >= HUGE_PAGE else mmap.PAGESIZE
        return -(-wanted // unit) * unit

    def _collect(self) -> None:
        while _orphans:
            _orphans.popleft().empty()
        if self._was_interrupted:
            self._rebuild_free_space()
        for block in filter(_Block.may_be_reused, list(self._dropped)):
            # Ctrl-C may have come before it was listed, or after it was given back.
            if self._blocks.get(block.address) is block:
                del self._blocks[block.address]
                self._free[block.segment.use].add(block.segment, block.address, block.length)
                self._allocated -= block.length
            self._dropped.remove(block)

    def _rebuild_free_space(self) -> None:
        self._free = {use: FreeSpace() for use in Use}
        ends = {segment: segment.address for segment in self._segments}
        for address, block in sorted(self._blocks.items()):
            self._free[block.segment.use].add(block.segment, ends[block.segment], address - ends[block.segment])
            ends[block.segment] = address + block.length
        for segment, end in ends.items():
            self._free[segment.use].add(segment, end, segment.address + segment.size - end)
        self._allocated, self._was_interrupted = sum(block.length for block in self._blocks.values()), False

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
            self._catch_up()
            block = next((block for start, block in self._blocks.items() if 0 <= address - start < block.length), None)
            if block is None:
                raise ValueError("the buffer is not from this pool")
            block.streams.add((context, handle_of(stream)))

    def stats(self) -> PoolStats:
        with _guard.lock:
            self._catch_up()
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
            self._catch_up()
            self._peak_allocated, self._peak_reserved = self._allocated, self._reserved

    def empty(self) -> None:
        """Gives the system back every segment that has no buffer in use."""
        self._change(self._close_unused_segments)

    def _close_unused_segments(self) -> None:
        for segment in list(filter(self._is_unused, self._segments)):
            with deferring_signals():
                self._free[segment.use].forget(segment)
                self._segments.remove(segment)
                segment.close()

    def _is_unused(self, segment: Segment) -> bool:
        return self._free[segment.use].holds_all_of(segment)

    def _stop_sharing_ordinary_memory(self) -> None:
        if any(segment.use is Use.ORDINARY and not segment.is_private for segment in self._segments):
            self._catch_up()
            for segment in self._segments:
                if segment.use is Use.ORDINARY and not self._is_unused(segment):
                    segment.make_private()
            self._free[Use.ORDINARY].withhold_private()

    def _leave_to_parent(self) -> None:
        """What was allocated before a fork stays readable, but the parent goes on managing it."""
        for segment in self._segments:
            segment.make_private()
        self._start_empty()

    def __del__(self, orphans: collections.deque[BufferPool] = _orphans) -> None:
        # The garbage collector can run while any lock is held, so the next pool to be used gives the memory back.
        if getattr(self, "_segments", None):
            orphans.append(self)


class ExactPool(BufferPool):
    """It reserves no memory beyond its buffers."""

    def _segment_size(self, length: int, use: Use) -> int:
        return length


class GrowingPool(BufferPool):
    """Never frees memory, since that would synchronise the GPUs. Sizes are powers of two, which bounds the waste."""

    def _grow(self, length: int, use: Use) -> bool:
        return super()._grow(1 << (length - 1).bit_length(), use) or super()._grow(length, use)

    def _close_unused_segments(self) -> None:
        pass


def _before_fork() -> None:
    """Holds the lock until the fork is over, so that the child finds no segment half made."""
    _guard.bare_lock.acquire()
    for pool in list(_pools):
        pool._stop_sharing_ordinary_memory()


def _after_fork_in_child() -> None:
    for pool in [*_pools, *_orphans]:
        pool._leave_to_parent()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _guard.bare_lock.release(), after_in_child=_after_fork_in_child
)
_default = BufferPool()


def default_pool() -> BufferPool:
    """The pool that `spillfs.aio` allocates from."""
    return _default
