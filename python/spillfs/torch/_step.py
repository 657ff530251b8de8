"""Decides, tick by tick, which transfers start: by the plan, and by rule of thumb where the step differs from it."""

from __future__ import annotations

import collections
import heapq
import math

from ._matching import PlanMatcher
from ._out_of_memory import is_out_of_memory
from ._profile import TensorProfile
from ._recorder import Recorder
from ._swapper import SavedStorage, Swapper

#: Without a plan, this share of the budget is filled, and the rest left for transfers under way.
_UNPLANNED_FILL = 0.75
#: Without a plan, this share of the budget is the most that is read ahead.
_UNPLANNED_READ_AHEAD = 0.25

#: A heap of records, by the plan's tick and then the tensor's id.
_Agenda = list[tuple[int, int, SavedStorage]]


def _take_due(agenda: _Agenda, position: int) -> list[SavedStorage]:
    due = []
    while agenda and agenda[0][0] <= position:
        due.append(heapq.heappop(agenda)[2])
    return due


class Step:
    def __init__(self, swapper: Swapper, matcher: PlanMatcher | None) -> None:
        self.swapper, self.matcher, self.recorder = swapper, matcher, Recorder()
        self._writes: _Agenda = []
        self._reads: _Agenda = []
        self._due_writes: list[SavedStorage] = []
        self._due_reads: collections.deque[SavedStorage] = collections.deque()

    def abandon_plan(self, reason: str) -> None:
        self.matcher = None
        self.swapper.note("shape-changed", 0, reason)

    def schedule(self, record: SavedStorage, tensor: TensorProfile) -> None:
        if self.matcher is None or (entry := self.matcher.match(tensor)) is None:
            return
        swap_out = entry.swap_out
        if not (self.matcher.is_exact or self.matcher.is_edited):
            # At other sizes, more or fewer of the first tensors must go.
            must_go = self.matcher.bytes_to_come(tensor) > _UNPLANNED_FILL * self.swapper.budget
            swap_out = 0 if must_go else None
        if swap_out is not None:
            heapq.heappush(self._writes, (swap_out, tensor.id, record))
            if entry.swap_in is not None:
                heapq.heappush(self._reads, (entry.swap_in, tensor.id, record))

    def used(self, record: SavedStorage) -> None:
        tensor = self.recorder.tensors.get(record)
        if self.matcher and tensor and not tensor.used_at and (entry := self.matcher.entries.get(tensor.id)):
            self.matcher.align(entry.needed_at, self.recorder.tick)
        self.recorder.used(record)
        self._cancel_write(record)

    def _cancel_write(self, record: SavedStorage) -> None:
        if record in self._due_writes:
            self._due_writes.remove(record)

    def urgency(self, record: SavedStorage) -> tuple[float, int]:
        """The least urgent is spilled first. Backward usually takes tensors in the reverse order of saving."""
        if (tensor := self.recorder.tensors.get(record)) is None:
            return -math.inf, -1
        if self.matcher and (entry := self.matcher.entries.get(tensor.id)):
            needed_at = entry.needed_at
            if needed_at is not None and needed_at >= self.matcher.position(self.recorder.tick):
                return -needed_at, tensor.id
        return -math.inf, tensor.id

    def start_transfers(self) -> None:
        if self.matcher and self.recorder.tick >= self.matcher.plan.ticks + self.matcher.tolerance:
            self.abandon_plan(f"the step is longer than the plan's {self.matcher.plan.ticks} ticks")
        is_exact = self.matcher is not None and self.matcher.is_exact
        if not is_exact and self.recorder.stage == "backward":
            self._read_ahead()
        if self.matcher:
            self._follow_plan(self.matcher.position(self.recorder.tick))
        if not is_exact and self.recorder.stage == "forward":
            self._write_behind()

    def _follow_plan(self, position: int) -> None:
        self._due_writes += _take_due(self._writes, position)
        for record in _take_due(self._reads, position):
            self._cancel_write(record)
            record.is_wanted = True
            self._due_reads.append(record)
        due, self._due_writes = self._due_writes, []
        for record in due:
            if self.swapper.can_swap_out(record):
                self.swapper.swap_out(record, "ahead")
            elif record.storage is not None and record.may_leave and record not in self.swapper.writing:
                self._due_writes.append(record)
        while self._due_reads and self._prefetch(self._due_reads[0]):
            self._due_reads.popleft()

    def _write_behind(self) -> None:
        swapper = self.swapper
        excess = (
            swapper.resident_bytes - sum(record.nbytes for record in swapper.writing) - _UNPLANNED_FILL * swapper.budget
        )
        if excess > 0:
            for record in sorted(swapper.resident.values(), key=self.urgency):
                if excess > 0 and swapper.can_swap_out(record):
                    swapper.swap_out(record, "ahead")
                    excess -= record.nbytes

    def _read_ahead(self) -> None:
        ahead = 0
        for record, tensor in reversed(self.recorder.tensors.items()):
            if not tensor.used_at:
                if ahead > _UNPLANNED_READ_AHEAD * self.swapper.budget or not self._prefetch(record):
                    return
                ahead += record.nbytes

    def _prefetch(self, record: SavedStorage) -> bool:
        """False if it must wait for room."""
        if record.storage is None and record.views and not record.read_failed:
            if not self.swapper.has_room(record.nbytes):
                return False
            try:
                self.swapper.swap_in(record, "ahead")
            except (RuntimeError, MemoryError) as error:
                # It is tried again when it is needed, and only then is a failure an error.
                if not is_out_of_memory(error):
                    raise
                return False
        return True
