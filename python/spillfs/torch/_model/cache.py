"""Has the bytes of weights and gradients in memory when they are used, by reading ahead and writing behind."""

from __future__ import annotations

import collections
import contextlib
import itertools
import mmap
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..._base.signals import deferring_signals
from .._directory import SwapDirectory
from .._heap import HeapTrimmer
from .._paging import Pager
from .._tensors import as_bytes, is_in_backward
from .order import Phase, UseOrder
from .record import Extent, Record, Want
from .residency import Residency
from .window import Window

_PIECES_A_RING, _LARGEST_PIECE = 8, 16 << 20
#: The rest of the ring is left to writes, when there are any.
_READ_AHEAD_SHARE_IN_TRAINING = 0.75
#: An optimizer changes a weight and its gradient in several operators, and each should be written only after the last.
_UNWRITTEN_EXTENTS = 2


class Cache:
    """Its methods are called inside `exclusively`."""

    def __init__(self, directory: SwapDirectory, device: torch.device, slack: int) -> None:
        self.directory, self.device = directory, device
        self.window, self.residency, self.order = Window(directory, device), Residency(), UseOrder()
        self.heap, self.pager = HeapTrimmer(slack), Pager(slack)
        self.is_training = self.is_in_optimizer = self.is_saving = False
        #: The last call that asked for a gradient's norm. Until there is one, that of `clip_grad_norm_`.
        self.norm_call: Any = (torch.ops.aten._foreach_norm.Scalar, 2.0)
        #: The collector may add to this in the middle of anything.
        self.dropped: collections.deque[Record] = collections.deque()
        #: Known to be needed before whatever is predicted.
        self._expected: dict[Want, None] = {}
        self._read_ahead: list[Extent] = []
        # Backward has a thread for each device.
        self._lock = threading.RLock()
        self._owner: int | None = None

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Signals wait for its end, as they do for one of torch's operators."""
        if self.directory.is_inherited:
            raise RuntimeError("a forked child cannot use offloaded weights, since its parent goes on changing them")
        is_nested = self._owner == threading.get_ident()
        with contextlib.nullcontext() if is_nested else deferring_signals(), self._lock:
            try:
                self._owner = threading.get_ident()
                self.window.follow_stream()
                self._collect()
                yield
            finally:
                self._owner = self._owner if is_nested else None

    def resize_window(self, size: int) -> None:
        if size != self.window.size:
            # Any extent of the old ring keeps all of its memory.
            self._read_ahead = []
            self.window.resize(size)

    def _collect(self) -> None:
        while self.dropped:
            record = self.dropped.popleft()
            self._drop_extents(record)
            record.ranges, record.file, record.mapping = [], None, None

    def _drop_extents(self, record: Record, but: Extent | None = None) -> None:
        for extent in [extent for extent in record.extents if extent is not but]:
            self._drop(extent)

    def _drop(self, extent: Extent) -> None:
        self.residency.remove(extent)
        self.window.drop(extent)

    @property
    def piece_size(self) -> int:
        return max(min(self.window.size // _PIECES_A_RING, _LARGEST_PIECE) // mmap.PAGESIZE, 1) * mmap.PAGESIZE

    def pieces_of(self, record: Record) -> list[range]:
        size = self.piece_size
        return [range(start, min(start + size, record.nbytes)) for start in range(0, record.nbytes, size)]

    def trim_heap_if_grown(self) -> None:
        """For the temporaries that a training step frees, of which we hear nothing."""
        if self.is_training and self.device.type == "cpu":
            self.heap.trim_if_grown()

    def note_use(self, want: Want) -> None:
        self.trim_heap_if_grown()
        if want.record.kind == "weight" and self.order.note((self._phase(), want)):
            self.residency.note_use(want)

    def _phase(self) -> Phase:
        if self.is_in_optimizer:
            return "optimizer"
        return "backward" if is_in_backward() else "forward" if torch.is_grad_enabled() else "evaluation"

    def expect(self, wants: Iterable[Want]) -> None:
        self._expected = dict.fromkeys(wants)

    def expect_first(self, wants: Iterable[Want]) -> None:
        self._expected = dict.fromkeys(wants) | self._expected

    def _predicted(self) -> Iterator[Want]:
        for phase, want in self.order.upcoming:
            record = want.record
            yield from record.update.needs() if record.update else [want]
            if record.gradient is not None and phase in ("backward", "optimizer"):
                yield record.gradient.whole

    def read_ahead(self) -> None:
        room = self.window.size * (_READ_AHEAD_SHARE_IN_TRAINING if self.is_training else 1)
        needed: dict[Extent, None] = {}
        # A read that fails is tried again when its bytes are needed.
        with contextlib.suppress(OSError):
            for want in itertools.chain(self._expected, self._predicted()):
                if (extent := want.extent()) is None and want.record.ranges:
                    is_too_far = needed and len(want.span) > room
                    if is_too_far or (extent := self.window.read_ahead(want, needed)) is None:
                        break
                if extent and extent.part and extent not in needed:
                    needed[extent], room = None, room - extent.nbytes
        self._read_ahead = list(needed)

    def _extent_for(self, want: Want) -> Extent:
        self._expected.pop(want, None)
        if want.record.is_blank:
            raise RuntimeError(f"{want.record.name} is used before it has been given a value")
        extent = want.extent()
        if extent and any(read.done() and read.exception() for read, _ in extent.reads):
            self._drop(extent)
            extent = None
        extent = extent or self.window.read_now(want, self._read_ahead)
        self.window.touch(extent)
        in_use = as_bytes(extent.storage)
        self.window.drop_overflow()
        self.read_ahead()
        self.window.finish_read(extent)
        for scale in want.record.scalings[extent.scalings_applied :]:
            self.window.finish_write(extent)
            scale(in_use.view(want.record.dtype))
            extent.scalings_applied += 1
        return self._kept_if_wanted(extent)

    def _kept_if_wanted(self, extent: Extent) -> Extent:
        if extent.part is None or (leaving := self.residency.room_for(extent.want)) is None:
            return extent
        data = as_bytes(extent.storage)
        self.evict(leaving)
        self.window.await_write(extent)
        kept = Extent(extent.record, extent.span, data.clone().untyped_storage(), is_dirty=extent.is_dirty)
        self._drop(extent)
        self._keep(kept)
        return kept

    def _keep(self, extent: Extent) -> None:
        self.window.add(extent)
        self.residency.add(extent)

    def evict(self, kept: list[Extent]) -> None:
        for extent in kept:
            self.write_out(extent)
            self._drop(extent)
            self.heap.note_freed(extent.nbytes)

    def write_out(self, extent: Extent) -> None:
        """Returns once its file has it."""
        if extent.part is not None:
            self.window.finish_write(extent)
        elif extent.is_dirty:
            data = as_bytes(extent.storage)
            try:
                self._write_in_pieces(extent.record, lambda span: data[span.start : span.stop])
                for piece in [it for it in extent.record.extents if it is not extent]:
                    self.window.finish_write(piece)
                extent.is_dirty = False
            finally:
                self._drop_extents(extent.record, but=extent)

    def read(self, want: Want) -> torch.Tensor:
        """Its bytes, which stay in memory for as long as any tensor lies in them."""
        self.window.write_behind(_UNWRITTEN_EXTENTS)
        extent = self._extent_for(want)
        start = want.span.start - extent.span.start
        return as_bytes(extent.storage)[start : start + len(want.span)]

    def detach_dependents(self, record: Record) -> None:
        for dependent in list(record.dependents):
            dependent.detach_from_source()
        record.dependents.clear()

    @contextlib.contextmanager
    def changing(self, record: Record, *, overwrites: bool = False) -> Iterator[torch.Tensor]:
        """Gives all its bytes. If the change `overwrites` them all, they need not be read."""
        self.window.write_behind(_UNWRITTEN_EXTENTS)
        is_fresh = overwrites and record.whole.extent() is None
        if not is_fresh:
            extent = self._extent_for(record.whole)
            self._forget_all_but(record, extent)
            self.window.align(extent)
        elif record.is_chosen:
            extent = Extent(record, range(record.nbytes), self._new_bytes(record).untyped_storage())
        else:
            extent = self.window.allocate(record.whole, self._read_ahead)
        try:
            yield as_bytes(extent.storage)
        except BaseException:
            if is_fresh:
                self.window.drop(extent)
                raise
            self._forget_all_but(record, extent)
            raise
        if is_fresh:
            self.window.add(extent) if extent.part else self._keep(extent)
        # Again, since the change may have made room for other operands by writing this one.
        self._forget_all_but(record, extent)

    def _new_bytes(self, record: Record) -> torch.Tensor:
        return torch.empty(record.nbytes, dtype=torch.uint8, device=self.device)

    def _forget_all_but(self, record: Record, extent: Extent | None) -> None:
        """From now on that extent alone has the record's value."""
        for each in record.extents:
            self.window.await_write(each)
        self._drop_extents(record, but=extent)
        if extent is not None:
            extent.is_dirty, extent.scalings_applied = True, 0
        # Whoever still has the mapping goes on seeing the old file, which is reused only once the mapping has gone.
        if record.mapping is not None:
            record.mapping, record.file = None, None
        record.scalings, record.norm, record.is_from_checkpoint = [], None, False

    def clear(self, record: Record) -> None:
        self._forget_all_but(record, None)
        record.ranges, record.file = [], None

    def adopt(self, record: Record, data: torch.Tensor) -> None:
        """Gives a blank record its bytes. If it is to stay in memory, they are not copied."""
        storage = data.untyped_storage()
        if record.is_chosen and data.device == self.device and storage.nbytes() == record.nbytes:
            self._keep(Extent(record, range(record.nbytes), storage, is_dirty=True))
        else:
            self.fill(record, lambda span: data[span.start : span.stop].view(record.dtype))

    def fill(self, record: Record, elements_of: Callable[[range], torch.Tensor]) -> None:
        """Gives a blank record its value, a span of bytes at a time."""
        if not record.is_chosen:
            try:
                self._write_in_pieces(record, elements_of, record.dtype)
            except BaseException:
                # Its file may still have another tensor's bytes.
                self.clear(record)
                raise
            return
        data = self._new_bytes(record)
        for span in self.pieces_of(record):
            data[span.start : span.stop].view(record.dtype).copy_(elements_of(span))
        self._keep(Extent(record, range(record.nbytes), data.untyped_storage(), is_dirty=True))

    def _write_in_pieces(
        self, record: Record, elements_of: Callable[[range], torch.Tensor], dtype: torch.dtype = torch.uint8
    ) -> None:
        for span in self.pieces_of(record):
            elements = elements_of(span)
            extent = self.window.allocate(Want(record, span), self._read_ahead)
            as_bytes(extent.storage).view(dtype).copy_(elements)
            extent.is_dirty = True
            self.window.add(extent)
            self.window.start_write(extent)
