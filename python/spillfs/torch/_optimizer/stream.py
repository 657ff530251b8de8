"""Keeps some chunks in memory for good, and passes the rest through a few buffers, reading ahead and writing behind."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

import torch

from ..._base.operation import Result
from ..._memory.staging import Part
from .._directory import SwapDirectory
from .._heap import HeapTrimmer
from .._report import Traffic
from .._spread import spread
from .._staging import TensorRing, bytes_of
from .._swap_log import Cause, begin_swap
from .chunk import Chunk, State

#: Enough for one to be updated while others are read and written.
_BUFFERS = 6
_HEAP_SLACKS_A_BUDGET, _LEAST_HEAP_SLACK = 16, 16 << 20
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


Buffer = Part[torch.Tensor]


class _Transfer(NamedTuple):
    buffer: Buffer
    future: Future[Result]


class StateStream:
    """The budget holds the resident chunks, the buffers, and room for one chunk that the optimizer makes anew."""

    def __init__(self, directory: SwapDirectory, budget: int) -> None:
        self.directory, self.budget = directory, budget
        #: With the part that the owner keeps for state that it lends.
        self.whole_budget = budget
        self.peak_bytes, self.traffic = 0, Traffic()
        self.is_expected_to_fit = False
        self._ring = TensorRing()
        self.heap = HeapTrimmer(slack=max(budget // _HEAP_SLACKS_A_BUDGET, _LEAST_HEAP_SLACK))
        #: Those that are resident, or will be once they have been read.
        self._chosen: set[Chunk] = set()
        self._resident: dict[Chunk, torch.Tensor] = {}
        self._resident_bytes = 0
        self._reads: dict[Chunk, _Transfer] = {}
        self._writes: dict[Chunk, _Transfer] = {}
        self._in_use: dict[Chunk, Buffer] = {}
        #: Those expected next, in order.
        self._upcoming: dict[Chunk, None] = {}

    @property
    def held_bytes(self) -> int:
        return self._resident_bytes + self._ring.nbytes

    def memory(self) -> list[torch.Tensor]:
        return [*self._resident.values(), *self._ring.blocks]

    def _bytes_of(self, chunk: Chunk) -> torch.Tensor:
        return bytes_of(self._in_use[chunk]) if chunk in self._in_use else self._resident.get(chunk, _NOTHING)

    def expect(self, chunks: Iterable[Chunk]) -> None:
        self._upcoming = dict.fromkeys(chunk for chunk in chunks if chunk.nbytes and chunk not in self._resident)
        for chunk in [chunk for chunk in self._reads if chunk not in self._upcoming]:
            self._cancel_read(chunk)
        self._read_ahead()

    def acquire(self, chunk: Chunk) -> torch.Tensor:
        """Its bytes, until `store` or `release`."""
        self._upcoming.pop(chunk, None)
        if chunk.nbytes and chunk not in self._resident:
            if chunk in self._writes:
                self._end_write(chunk)
            if chunk in self._reads and self.traffic.wait_for(self._reads[chunk].future):
                self._cancel_read(chunk)
            if chunk not in self._reads:
                self._start_read(chunk, self._await_buffer(chunk), "demand")
                self._read_ahead()
            if error := self.traffic.wait_for(self._reads[chunk].future):
                raise error
            self._in_use[chunk] = self._reads.pop(chunk).buffer
        self._read_ahead()
        return self._bytes_of(chunk)

    def acquire_to_overwrite(self, chunk: Chunk) -> None:
        """The same, for a caller that will `store` all of its state anew."""
        self._upcoming.pop(chunk, None)
        if chunk.nbytes and chunk not in self._resident:
            if chunk in self._writes:
                self._end_write(chunk)
            if chunk in self._reads:
                self._cancel_read(chunk)
            self._in_use[chunk] = self._await_buffer(chunk)

    def release(self, chunk: Chunk) -> None:
        if chunk in self._in_use:
            self._ring.give_back(self._in_use.pop(chunk))

    def store(self, chunk: Chunk, states: list[State]) -> None:
        """Takes the chunk's new state, most of which usually lies in place already. It empties `states`."""
        size_before, buffer = chunk.nbytes, self._bytes_of(chunk)
        placed = chunk.lay_out(states)
        states.clear()
        if chunk.nbytes == size_before:
            placed = [(slot, value) for slot, value in placed if not slot.is_filled_by(value, buffer)]
        # One that has moved could be overwritten before its turn.
        inside = range(buffer.data_ptr(), buffer.data_ptr() + buffer.nbytes)
        placed = [(slot, value.clone() if value.data_ptr() in inside else value) for slot, value in placed]
        if chunk.nbytes != size_before:
            del buffer
            buffer = self._buffer_of_new_size(chunk)
        self.note_peak(extra=sum(slot.nbytes for slot, _ in placed))
        while placed:
            placed[-1][0].local_in(buffer).copy_(placed.pop()[1])
        if chunk.device.type == "cpu":
            self.heap.trim_if_grown()
        if chunk not in self._in_use:
            return
        if chunk in self._chosen:
            self._resident[chunk] = buffer.clone()
            self._resident_bytes += chunk.nbytes
            self.note_peak()
            self.release(chunk)
            self.directory.delete(self._path(chunk))
        else:
            self._start_write(chunk, self._in_use.pop(chunk))

    def _buffer_of_new_size(self, chunk: Chunk) -> torch.Tensor:
        self.release(chunk)
        self._chosen.discard(chunk)
        if chunk in self._resident:
            self._resident_bytes -= self._resident.pop(chunk).nbytes
        if not chunk.nbytes:
            return _NOTHING
        if chunk.nbytes > self._ring.block_size:
            if 2 * self._ring.block_size <= self.whole_budget < 2 * chunk.nbytes:
                message = f"the optimizer's budget of {self.whole_budget} is exceeded: {chunk.nbytes} bytes of state"
                warnings.warn(f"{message} cannot be cut, and need twice that", RuntimeWarning, stacklevel=1)
            self._ring.block_size = chunk.nbytes
            self._choose(list(self._chosen), buffers=1 if self.is_expected_to_fit else _BUFFERS)
        if self.is_expected_to_fit:
            self._keep_from_the_start(chunk)
        self._in_use[chunk] = self._await_buffer(chunk)
        return self._bytes_of(chunk)

    def _keep_from_the_start(self, chunk: Chunk) -> None:
        """Otherwise the first step would write all of the state, since its size is known only after that step."""
        room = self.budget - self._resident_bytes - chunk.nbytes - self._ring.block_size
        if room >= self._ring.block_size:
            self._chosen.add(chunk)
            self._ring.limit = min(self._ring.limit, room)

    def arrange(self, order: list[Chunk]) -> None:
        """Chooses the resident chunks, given all in the order of their use."""
        all_fit = sum(chunk.nbytes for chunk in order) + 2 * self._ring.block_size <= self.budget
        self._choose(order, buffers=1 if all_fit else _BUFFERS)

    def _choose(self, order: list[Chunk], buffers: int) -> None:
        room = self.budget - self._ring.block_size
        limit = min(buffers * self._ring.block_size, room)
        self._chosen = spread(order, room - limit, head_start=limit // 2)
        self._ring.limit = min(limit, self._ring.limit)
        for chunk in [chunk for chunk in self._resident if chunk not in self._chosen]:
            buffer = self._await_buffer(chunk)
            bytes_of(buffer).copy_(self._resident.pop(chunk))
            self._resident_bytes -= chunk.nbytes
            self._start_write(chunk, buffer)
        self._ring.limit = limit
        self._ring.free_idle_blocks(down_to=max(limit, self._ring.block_size))

    def finish_writes(self) -> None:
        while self._writes:
            self._end_write(next(iter(self._writes)))

    def drop_buffers(self) -> None:
        """After an interruption, which may have lost count of them. No write may still be needed."""
        for transfer in (*self._reads.values(), *self._writes.values()):
            transfer.future.exception()
        self._reads, self._writes, self._in_use, self._upcoming = {}, {}, {}, {}
        self._ring.start_anew()

    def forget(self) -> None:
        """Drops all state, whatever has failed."""
        self.drop_buffers()
        self.directory.host.free_all_in(self.directory.path)
        self._resident, self._chosen, self._resident_bytes, self._ring = {}, set(), 0, TensorRing()
        with contextlib.suppress(OSError):
            for name in os.listdir(self.directory.path):
                self.directory.delete(os.path.join(self.directory.path, name))

    def _path(self, chunk: Chunk) -> str:
        return os.path.join(self.directory.path, str(chunk.number))

    def note_peak(self, extra: int = 0) -> None:
        self.peak_bytes = max(self.peak_bytes, self.held_bytes + extra)

    def _start_read(self, chunk: Chunk, buffer: Buffer, cause: Cause) -> None:
        self.note_peak()
        swap = begin_swap("in", "optimizer", str(chunk.number), chunk.nbytes, cause, self.held_bytes)
        try:
            self._reads[chunk] = _Transfer(buffer, self.directory.read(self._path(chunk), bytes_of(buffer)))
        except BaseException:
            self._ring.give_back(buffer)
            raise
        swap.end_with(self._reads[chunk].future)
        self.traffic.read_bytes += chunk.nbytes

    def _cancel_read(self, chunk: Chunk) -> None:
        self._reads[chunk].future.exception()
        self._ring.give_back(self._reads.pop(chunk).buffer)

    def _start_write(self, chunk: Chunk, buffer: Buffer) -> None:
        swap = begin_swap("out", "optimizer", str(chunk.number), chunk.nbytes, "ahead", self.held_bytes)
        self.directory.host.place(self._path(chunk), chunk.nbytes)
        self._writes[chunk] = _Transfer(buffer, self.directory.write(self._path(chunk), bytes_of(buffer)))
        swap.end_with(self._writes[chunk].future)
        self.traffic.written_bytes += chunk.nbytes

    def _end_write(self, chunk: Chunk) -> None:
        if error := self.traffic.wait_for(self._writes[chunk].future):
            raise error
        self._ring.give_back(self._writes.pop(chunk).buffer)

    def _read_ahead(self) -> None:
        for chunk in [chunk for chunk, transfer in self._writes.items() if transfer.future.done()]:
            self._end_write(chunk)
        # A read that fails is tried again when its chunk is needed.
        with contextlib.suppress(OSError):
            for chunk in self._upcoming:
                if chunk not in self._reads:
                    if chunk in self._writes or (buffer := self._ring.take(chunk.nbytes, chunk.device)) is None:
                        return
                    self._start_read(chunk, buffer, "ahead")

    def _await_buffer(self, chunk: Chunk) -> Buffer:
        while (buffer := self._ring.take(chunk.nbytes, chunk.device)) is None:
            if self._writes:
                self._end_write(next(iter(self._writes)))
            else:
                self._cancel_read(next(reversed(self._reads)))
        return buffer
