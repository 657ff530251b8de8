"""Decides, tick by tick, which transfers start: by the plan if the step fits one, and otherwise by rule of thumb."""

from __future__ import annotations

import collections
import math

from ._out_of_memory import is_out_of_memory
from ._plan import Plan
from ._profile import TensorProfile
from ._recorder import Recorder
from ._swapper import SavedStorage, Swapper

#: Without a plan, this share of the budget is filled, and the rest left for transfers under way.
_UNPLANNED_FILL = 0.75
#: Without a plan, this share of the budget is the most that is read ahead.
_UNPLANNED_READ_AHEAD = 0.25


class Step:
    def __init__(self, swapper: Swapper, plan: Plan | None) -> None:
        self.swapper, self.plan, self.recorder = swapper, plan, Recorder()
        self._entries = {entry.id: entry for entry in plan.entries} if plan else {}
        self._writes_at: dict[int, list[SavedStorage]] = collections.defaultdict(list)
        self._reads_at: dict[int, list[SavedStorage]] = collections.defaultdict(list)
        self._due_writes: list[SavedStorage] = []
        self._due_reads: collections.deque[SavedStorage] = collections.deque()

    def abandon_plan(self, reason: str) -> None:
        self.plan, self._entries = None, {}
        self.swapper.note("shape-changed", 0, reason)

    def schedule(self, record: SavedStorage, tensor: TensorProfile) -> None:
        if (entry := self._entries.get(tensor.id)) is None:
            return
        if (entry.module, entry.nbytes) != (tensor.module, tensor.nbytes):
            self.abandon_plan(
                f"tensor {tensor.id} has {tensor.nbytes} bytes in {tensor.module!r}, "
                f"and the plan expects {entry.nbytes} in {entry.module!r}"
            )
        elif entry.swap_out is not None:
            self._writes_at[max(entry.swap_out, tensor.saved_at)].append(record)
            if entry.swap_in is not None:
                self._reads_at[max(entry.swap_in, tensor.saved_at)].append(record)

    def cancel_write(self, record: SavedStorage) -> None:
        if record in self._due_writes:
            self._due_writes.remove(record)

    def urgency(self, record: SavedStorage) -> tuple[float, int]:
        """The least urgent is spilled first. Backward usually takes tensors in the reverse order of saving."""
        if (tensor := self.recorder.tensors.get(record)) is None:
            return -math.inf, -1
        entry = self._entries.get(tensor.id)
        if entry is None or entry.needed_at is None or entry.needed_at < self.recorder.tick:
            return -math.inf, tensor.id
        return -entry.needed_at, tensor.id

    def start_transfers(self) -> None:
        if self.plan is not None and self.recorder.tick >= self.plan.ticks:
            self.abandon_plan(f"the step is longer than the plan's {self.plan.ticks} ticks")
        if self.plan is not None:
            self._follow_plan()
        elif self.recorder.stage == "forward":
            self._write_behind()
        else:
            self._read_ahead()

    def _follow_plan(self) -> None:
        self._due_writes += self._writes_at.pop(self.recorder.tick, ())
        for record in self._reads_at.pop(self.recorder.tick, ()):
            self.cancel_write(record)
            record.is_wanted = True
            self._due_reads.append(record)
        due, self._due_writes = self._due_writes, []
        for record in due:
            if self.swapper.can_swap_out(record):
                self.swapper.swap_out(record)
            elif record.storage is not None and record not in self.swapper.writing and not record.write_failed:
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
                    swapper.swap_out(record)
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
                self.swapper.swap_in(record)
            except (RuntimeError, MemoryError) as error:
                # It is tried again when it is needed, and only then is a failure an error.
                if not is_out_of_memory(error):
                    raise
                return False
        return True
