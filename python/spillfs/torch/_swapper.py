"""Moves saved storages between memory and files, and counts the memory. It decides nothing about when."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal

import torch

from .._base.errors import about
from .._base.operation import Result, in_thread
from .._cuda import driver
from .._cuda.streams import handle_of
from .._memory.buffer import Buffer
from .._memory.pool import BufferPool, default_pool
from .._memory.region import memory_of
from .._memory.segment import Use
from .._memory.shared import shared_range_holding
from .._transfer.staged_writer import StagedWriter
from .._transfer.submit import read, write
from ._bandwidth import BandwidthMeter
from ._directory import SwapDirectory
from ._heap import HeapTrimmer
from ._out_of_memory import is_out_of_memory
from ._report import Event, EventKind, Report
from ._swap_log import Cause, Swap, begin_swap
from ._tensors import as_bytes, identity, is_sole_owner


@dataclasses.dataclass(eq=False)
class SavedStorage:
    """One saved storage. Its bytes are always in `storage`, or in `file`, or both."""

    nbytes: int
    device: torch.device
    module: str
    #: On a GPU: every stream that has saved it, and so may still be using it.
    streams: list[Any] = dataclasses.field(default_factory=list)
    storage: torch.UntypedStorage | None = None
    file: str | None = None
    #: Saved views that autograd still holds.
    views: int = 0
    #: The user has said never to swap it.
    is_kept: bool = False
    #: Keep the memory when the write under way ends.
    is_wanted: bool = False
    #: The write under way may miss a change.
    is_stale: bool = False
    write_failed: bool = False
    read_failed: bool = False

    @property
    def may_leave(self) -> bool:
        return not (self.is_kept or self.write_failed)

    def note_stream(self, stream: Any) -> None:
        if stream is not None and stream not in self.streams:
            self.streams.append(stream)


def _start(move: Callable[[str, Any], Result], record: SavedStorage, data: torch.Tensor) -> Future[Result]:
    """Even to submit a transfer is to wait for the daemon, which the thread that computes should not do."""
    assert record.file is not None
    path, streams = record.file, [handle_of(stream) for stream in record.streams]
    # Here, since to enter one of torch's streams in another thread is to make a context on GPU 0.
    try:
        handover = [memory_of(data, writable=True).after_work_on(streams) if streams else data]
    except OSError as error:
        raise about(path, error) from None
    # Popped, so that the thread has let go of the storage by the time the future is done.
    return in_thread(lambda: move(path, handover.pop()), "activations").future()


def _allocate(record: SavedStorage) -> torch.Tensor:
    with contextlib.ExitStack() as stack:
        if record.device.type == "cuda":
            stack.enter_context(torch.cuda.device(record.device))
            stack.enter_context(torch.cuda.stream(record.streams[0]))
        return torch.empty(record.nbytes, dtype=torch.uint8, device=record.device)


def _write_in_pieces(pool: BufferPool, path: str, data: torch.Tensor) -> Result:
    """For ordinary memory, when the budget has no room for a whole copy in the pool."""

    def allocate(nbytes: int) -> Buffer:
        try:
            return pool._allocate_at_once(Use.ORDINARY, nbytes)
        except MemoryError:
            return default_pool().allocate(nbytes)

    writer = StagedWriter(path, data.nbytes, buffers=1, allocate=allocate)
    try:
        writer.append(memory_of(data, writable=False))
    except MemoryError:
        return write(path, data)
    writer.finish()
    return Result(data.nbytes, "zero-copy")


def _once_filled(move: Callable[[str, torch.Tensor], Result], path: str, pinned: torch.Tensor) -> Result:
    """A `non_blocking` copy on any stream may still be filling it."""
    driver.await_all_devices()
    return move(path, pinned)


class Swapper:
    def __init__(self, directory: SwapDirectory, pool: BufferPool, budget: int, heap: HeapTrimmer | None) -> None:
        self.directory, self.pool, self.budget = directory, pool, budget
        self.heap = heap
        self.write_meter, self.read_meter = BandwidthMeter(), BandwidthMeter()
        self.report, self.tick = Report(), 0
        self.resident_bytes = 0
        #: By the identity of the storage, which cannot be reused while it is held here.
        self.resident: dict[int, SavedStorage] = {}
        self.writing: dict[SavedStorage, Future[Result]] = {}
        self.reading: dict[SavedStorage, Future[Result]] = {}

    def note(self, kind: EventKind, nbytes: int, detail: str) -> None:
        self.report.events.append(Event(kind, self.tick, nbytes, detail))

    def _log(self, direction: Literal["out", "in"], record: SavedStorage, cause: Cause) -> Swap:
        swap = begin_swap(direction, "activation", record.module, record.nbytes, cause, self.resident_bytes)
        self.report.swaps.append(swap)
        return swap

    def adopt_after_fork(self) -> None:
        """A child gets a directory of its own. What its parent had swapped out stays the parent's."""
        if self.directory.is_inherited:
            for record in (*self.reading, *self.writing):
                self._release(record)
            self.reading, self.writing = {}, {}
            self.directory.start_anew()

    def _has_file(self, record: SavedStorage) -> bool:
        if record.file is not None and os.path.dirname(record.file) != self.directory.path:
            record.file = None
        return record.file is not None

    def has_room(self, nbytes: int) -> bool:
        return self.resident_bytes + nbytes <= self.budget

    def hold(self, record: SavedStorage, storage: torch.UntypedStorage) -> None:
        record.storage = storage
        self.resident[identity(storage)] = record
        self.resident_bytes += record.nbytes
        self.report.peak_bytes = max(self.report.peak_bytes, self.resident_bytes)

    def _release(self, record: SavedStorage) -> None:
        if record.storage is not None:
            del self.resident[identity(record.storage)]
            self.resident_bytes -= record.nbytes
            record.storage = None
            if self.heap and record.device.type == "cpu" and self.report.written_bytes:
                self.heap.note_freed(record.nbytes)

    def is_in_transit(self, record: SavedStorage) -> bool:
        return record in self.writing or record in self.reading

    def can_swap_out(self, record: SavedStorage) -> bool:
        storage = record.storage
        if storage is None or not record.may_leave or self.is_in_transit(record):
            return False
        return is_sole_owner(storage) and storage.nbytes() == record.nbytes

    def outdate_file(self, record: SavedStorage) -> None:
        if record in self.writing:
            record.is_stale = True
        elif self._has_file(record) and record.file:
            self.directory.give_back(record.file, record.nbytes)
            record.file = None

    def forget(self, record: SavedStorage) -> None:
        """A transfer cannot be called back, so a record in transit is forgotten when that ends."""
        if not self.is_in_transit(record):
            self._release(record)
            self.outdate_file(record)

    def _pool_bytes(self, record: SavedStorage) -> torch.Tensor | None:
        """Not page-locked, since backward may queue a `non_blocking` copy of it, and then drop it."""
        if record.device.type == "cpu":
            with contextlib.suppress(MemoryError, OSError):
                buffer = self.pool._allocate_at_once(Use.ORDINARY, record.nbytes)
                return torch.frombuffer(buffer.data, dtype=torch.uint8)
        return None

    def swap_out(self, record: SavedStorage, cause: Cause) -> None:
        """Only for a record that `can_swap_out`."""
        assert record.storage is not None
        swap = self._log("out", record, cause)
        if self._has_file(record):
            self._release(record)
            return
        data = as_bytes(record.storage)
        move: Callable[[str, torch.Tensor], Result] = write
        is_pinned = data.is_cpu and driver.is_page_locked(data.data_ptr())
        may_copy = cause == "ahead" and not is_pinned and self.has_room(record.nbytes)
        # One copy into the pool costs less than passing through the kernel and the daemon's cache.
        if may_copy and (copy := self._pool_bytes(record)) is not None:
            self.report.peak_bytes = max(self.report.peak_bytes, self.resident_bytes + record.nbytes)
            data = copy.copy_(data)
            self._release(record)
            self.hold(record, data.untyped_storage())
        elif data.is_cpu and self.directory.is_on_mount and not shared_range_holding(data.data_ptr(), data.nbytes):
            move = functools.partial(_write_in_pieces, self.pool)
        if is_pinned:
            move = functools.partial(_once_filled, move)
        record.file, record.is_wanted, record.is_stale = self.directory.take(record.nbytes), False, False
        started = time.perf_counter()
        try:
            future = self.writing[record] = _start(move, record, data)
        except BaseException:
            record.file = None
            raise
        swap.end_with(future)
        self.write_meter.watch(future, started, record.nbytes)

    def _keep_after_failure(self, record: SavedStorage, path: str, error: BaseException) -> None:
        self.directory.delete(path)
        # Memory may be there at the next try.
        record.file, record.write_failed = None, not is_out_of_memory(error)
        is_first = all(event.kind != "write-failed" for event in self.report.events)
        self.note("write-failed", record.nbytes, str(error))
        if is_first:
            warnings.warn(f"activations stay in memory, since a write failed: {error}", RuntimeWarning, stacklevel=1)

    def swap_in(self, record: SavedStorage, cause: Cause) -> None:
        assert record.storage is None
        if not self._has_file(record):
            raise RuntimeError("backward needs a tensor that was swapped out before a fork, and belongs to the parent")
        if (data := self._pool_bytes(record)) is None:
            data = _allocate(record)
        swap = self._log("in", record, cause)
        future = self.reading[record] = _start(read, record, data)
        self.hold(record, data.untyped_storage())
        swap.end_with(future)
        self.read_meter.watch(future, swap.started, record.nbytes)

    def finish(self, record: SavedStorage) -> BaseException | None:
        """Waits for its transfer, and gives the error if that failed."""
        future = self.writing.get(record) or self.reading[record]
        if not future.done():
            started = time.perf_counter()
            future.exception()
            self.report.stall_seconds += time.perf_counter() - started
        error = future.exception()
        if self.writing.pop(record, None):
            self._end_write(record, error)
        else:
            self._end_read(record, error)
        if not record.views:
            self.forget(record)
        return error

    def _end_write(self, record: SavedStorage, error: BaseException | None) -> None:
        assert record.file is not None
        if error is not None:
            self._keep_after_failure(record, record.file, error)
            return
        self.report.written_bytes += record.nbytes
        if record.is_stale:
            self.outdate_file(record)
        elif not record.is_wanted:
            self._release(record)

    def _end_read(self, record: SavedStorage, error: BaseException | None) -> None:
        if error is None:
            self.report.read_bytes += record.nbytes
        else:
            self._release(record)
            record.read_failed = True
            self.note("read-failed", record.nbytes, str(error))
        del self.reading[record]

    def finish_transfers(self, *, wait: bool) -> None:
        for record, future in [*self.writing.items(), *self.reading.items()]:
            if wait or future.done():
                self.finish(record)
