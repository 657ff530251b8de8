"""The extents that pass through the staging ring, and their transfers. It decides nothing about when."""

from __future__ import annotations

import ctypes
import mmap
import warnings
from collections.abc import Container
from typing import Any

import torch
from torch.utils import dlpack

from .._directory import SwapDirectory
from .._report import Traffic
from .._staging import TensorRing, bytes_of
from .._swap_log import Cause, begin_swap
from .._tensors import as_bytes, current_stream
from .files import CheckpointFile, FileRange, SwapFile, parts_of
from .record import Extent, Want


def _storage_over(data: torch.Tensor) -> torch.UntypedStorage:
    """One of its own, where a slice would share that of the whole block."""
    return dlpack.from_dlpack(torch._C._to_dlpack(data)).untyped_storage()


class Window:
    def __init__(self, directory: SwapDirectory, device: torch.device) -> None:
        self.directory, self.device = directory, device
        self.traffic = {"weight": Traffic(), "gradient": Traffic()}
        #: What the budget has free beside the ring, and the most that operators have needed beyond both.
        self.spare_bytes = self.overrun_bytes = 0
        self._ring, self._overflow = TensorRing(), TensorRing()
        #: The least recently used comes first.
        self._extents: dict[Extent, None] = {}
        #: They belong to no record, but a tensor or a transfer still uses their memory.
        self._leaving: list[Extent] = []
        self._stream: Any = None

    @property
    def size(self) -> int:
        return self._ring.block_size

    def resize(self, size: int) -> None:
        self._empty()
        self._ring.free_idle_blocks(down_to=0)
        self._ring.block_size = self._ring.limit = size

    def _empty(self) -> None:
        for extent in list(self._extents):
            self.finish_write(extent)
            self.drop(extent)
        for transfer in [transfer for extent in self._leaving for transfer in extent.transfers]:
            transfer.exception()
        self.collect()

    def follow_stream(self) -> None:
        """Transfers follow the current stream alone, so that must wait for the one that used the memory before."""
        stream = current_stream(self.device)
        if self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
        self._stream = stream

    def touch(self, extent: Extent) -> None:
        if extent in self._extents:
            self._extents[extent] = self._extents.pop(extent)

    def add(self, extent: Extent) -> None:
        extent.record.extents.append(extent)
        if extent.part is not None:
            self._extents[extent] = None

    def drop(self, extent: Extent) -> None:
        """Even if it is dirty."""
        if extent in extent.record.extents:
            extent.record.extents.remove(extent)
        self._extents.pop(extent, None)
        if extent.part is not None:
            self._leaving.append(extent)

    def collect(self) -> None:
        for extent in [extent for extent in self._leaving if extent.is_idle]:
            assert extent.ring is not None and extent.part is not None
            self._leaving.remove(extent)
            extent.ring.give_back(extent.part)
            if extent.ring is self._overflow:
                self._overflow.free_idle_blocks(down_to=0)

    def _lead_of(self, want: Want) -> int:
        """Bytes land as far into a page as they lie in their file, so that they need no copy."""
        parts = parts_of(want.record.ranges, want.span) if self.device.type == "cpu" else []
        return parts[0].offset % mmap.PAGESIZE if parts else 0

    def _take(self, ring: TensorRing, want: Want, lead: int) -> Extent | None:
        nbytes = lead + len(want.span)
        fits = ring is self._overflow or nbytes <= self.size
        if not fits or (part := ring.take(nbytes, self.device, past_limit=ring is self._overflow)) is None:
            return None
        return Extent(want.record, want.span, _storage_over(bytes_of(part)[lead:nbytes]), ring, part)

    def try_to_allocate(self, want: Want, lead: int, spared: Container[Extent]) -> Extent | None:
        """It drops only what is clean and idle, and never waits."""
        self.collect()
        for victim in [None, *self._extents]:
            if victim is not None:
                if victim in spared or not victim.is_idle or not self._is_clean(victim):
                    continue
                self.drop(victim)
                self.collect()
            if extent := self._take(self._ring, want, lead):
                return extent
        return None

    def _is_clean(self, extent: Extent) -> bool:
        """A write that has failed is tried again, and raises, when its room is needed."""
        if extent.write and extent.write[0].done():
            extent.is_dirty, extent.write = extent.write[0].exception() is not None, None
        return not extent.is_dirty

    def allocate(self, want: Want, read_ahead: list[Extent], lead: int = 0) -> Extent:
        """What has been read ahead goes last, beginning with what is needed latest."""
        spared = dict.fromkeys(read_ahead)
        while lead + len(want.span) <= self.size:
            if extent := self.try_to_allocate(want, lead, spared):
                return extent
            unused = [it for it in (*self._leaving, *self._extents) if not it.is_in_use and it not in spared]
            for dirty in [it for it in unused if it.is_dirty and it in self._extents]:
                self.start_write(dirty)
            if unused and unused[0] in self._extents:
                self.finish_write(unused[0])
            for transfer in unused[0].transfers if unused else ():
                self.traffic[want.record.kind].wait_for(transfer)
            if not unused and not spared:
                break
            if not unused:
                spared.popitem()
        extent = self._take(self._overflow, want, lead)
        assert extent is not None
        overrun = self._overflow.nbytes - self.spare_bytes
        if overrun > 0 and not self.overrun_bytes:
            message = f"the budget is exceeded: one operator needs {want.record.name} and more than the budget can hold"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        self.overrun_bytes = max(self.overrun_bytes, overrun)
        return extent

    def drop_overflow(self) -> None:
        for extent in [it for it in self._extents if it.ring is self._overflow] if self._overflow.nbytes else ():
            if not extent.is_in_use:
                self.finish_write(extent)
                self.drop(extent)
        self.collect()

    def read_now(self, want: Want, read_ahead: list[Extent]) -> Extent:
        for extent in want.unwritten():
            self.finish_write(extent)
        return self._start_read(self.allocate(want, read_ahead, self._lead_of(want)), "demand")

    def read_ahead(self, want: Want, spared: Container[Extent]) -> Extent | None:
        if not all(map(self._is_clean, want.unwritten())):
            return None
        extent = self.try_to_allocate(want, self._lead_of(want), spared)
        return extent and self._start_read(extent, "ahead")

    def _start_read(self, extent: Extent, cause: Cause) -> Extent:
        record, parts = extent.record, parts_of(extent.record.ranges, extent.span)
        assert extent.part is not None
        memory, position = bytes_of(extent.part), self._lead_of(extent.want)
        swap = begin_swap("in", record.kind, record.name, extent.nbytes, cause, self.size)
        try:
            for index, part in enumerate(parts):
                before = position if index == 0 else 0
                after = self._rest_of_page(part, len(memory) - position) if index == len(parts) - 1 else 0
                into = memory[position - before : position + part.nbytes + after]
                extent.reads.append((part.file.read(into, part.offset - before), part))
                position += part.nbytes
        except BaseException:
            self.drop(extent)
            raise
        swap.end_with(extent.reads[-1][0])
        self.traffic[record.kind].read_bytes += extent.nbytes
        self.add(extent)
        return extent

    def _rest_of_page(self, part: FileRange, room: int) -> int:
        end = part.offset + part.nbytes
        is_worth_it = isinstance(part.file, CheckpointFile) and self.device.type == "cpu"
        return min(-end % mmap.PAGESIZE, part.file.nbytes - end, room - part.nbytes) if is_worth_it else 0

    def finish_read(self, extent: Extent) -> None:
        """An extent whose read has failed is dropped."""
        try:
            for transfer, part in extent.reads:
                error = self.traffic[extent.record.kind].wait_for(transfer)
                part.file.check_unchanged()
                if error:
                    raise error
        except OSError:
            self.drop(extent)
            raise
        extent.reads = []

    def align(self, extent: Extent) -> None:
        """Moves bytes that came from a checkpoint to the start of their part, where their own file has them."""
        if extent.part is not None and not extent.is_in_use:
            aligned = bytes_of(extent.part)[: extent.nbytes]
            if aligned.data_ptr() != extent.storage.data_ptr():
                ctypes.memmove(aligned.data_ptr(), extent.storage.data_ptr(), extent.nbytes)
                extent.storage = _storage_over(aligned)

    def start_write(self, extent: Extent) -> None:
        record = extent.record
        if self._is_clean(extent) or extent.write is not None:
            return
        assert extent.part is not None
        if record.file is None:
            record.file = SwapFile(self.directory, record.nbytes)
            record.ranges = [FileRange(record.file, 0, record.nbytes)]
        # Not through its storage, since a thread may let go of the memory a moment after the transfer has ended.
        lead = as_bytes(extent.storage).data_ptr() - bytes_of(extent.part).data_ptr()
        swap = begin_swap("out", record.kind, record.name, extent.nbytes, "ahead", self.size)
        future = record.file.write(bytes_of(extent.part)[lead : lead + extent.nbytes], extent.span.start)
        extent.write = future, record.file
        swap.end_with(future)
        self.traffic[record.kind].written_bytes += extent.nbytes

    def write_behind(self, except_last: int = 0) -> None:
        dirty = [extent for extent in self._extents if extent.is_dirty and extent.write is None]
        for extent in dirty[: max(len(dirty) - except_last, 0)]:
            self.start_write(extent)

    def await_write(self, extent: Extent) -> BaseException | None:
        """Of one that is under way, after which the extent's bytes may change."""
        error = self.traffic[extent.record.kind].wait_for(extent.write[0]) if extent.write else None
        self._is_clean(extent)
        return error

    def finish_write(self, extent: Extent) -> None:
        """If it raises, the extent stays dirty, and nothing is lost."""
        self.start_write(extent)
        if error := self.await_write(extent):
            raise error
