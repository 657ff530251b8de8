"""Decides, tick by tick, which transfers start: by the plan if the step fits one, and otherwise by rule of thumb."""

from __future__ import annotations

import collections
import math

from ._out_of_memory import is_out_of_memory
from ._plan import Plan
from ._profile import TensorProfile
from ._recorder import Recorder
from ._store import Record, Store

#: Without a plan, this share of the budget is filled, and the rest left for transfers under way.
_UNPLANNED_FILL = 0.75
#: Without a plan, this share of the budget is the most that is read ahead.
_UNPLANNED_READ_AHEAD = 0.25


class Step:
    def __init__(self, store: Store, plan: Plan | None) -> None:
        self.store, self.plan, self.recorder = store, plan, Recorder()
        self._entries = {entry.id: entry for entry in plan.entries} if plan else {}
        self._writes_at: dict[int, list[Record]] = collections.defaultdict(list)
        self._reads_at: dict[int, list[Record]] = collections.defaultdict(list)
        self._due_writes: list[Record] = []
        self._due_reads: collections.deque[Record] = collections.deque()

    def abandon_plan(self, reason: str) -> None:
        self.plan, self._entries = None, {}
        self.store.note("shape-changed", 0, reason)

    def schedule(self, record: Record, tensor: TensorProfile) -> None:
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

    def cancel_write(self, record: Record) -> None:
        if record in self._due_writes:
            self._due_writes.remove(record)

    def urgency(self, record: Record) -> tuple[float, int]:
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
            if self.store.can_leave(record):
                self.store.swap_out(record)
            elif record.storage is not None and record not in self.store.writing and not record.write_failed:
                self._due_writes.append(record)
        while self._due_reads and self._prefetch(self._due_reads[0]):
            self._due_reads.popleft()

    def _write_behind(self) -> None:
        store = self.store
        excess = store.resident_bytes - sum(record.nbytes for record in store.writing) - _UNPLANNED_FILL * store.budget
        if excess > 0:
            for record in sorted(store.resident.values(), key=self.urgency):
                if excess > 0 and store.can_leave(record):
                    store.swap_out(record)
                    excess -= record.nbytes

    def _read_ahead(self) -> None:
        ahead = 0
        for record, tensor in reversed(self.recorder.tensors.items()):
            if not tensor.used_at:
                if ahead > _UNPLANNED_READ_AHEAD * self.store.budget or not self._prefetch(record):
                    return
                ahead += record.nbytes

    def _prefetch(self, record: Record) -> bool:
        """False if it must wait for room."""
        if record.storage is None and record.views and not record.read_failed:
            if not self.store.has_room(record.nbytes):
                return False
            try:
                self.store.swap_in(record)
            except (RuntimeError, MemoryError) as error:
                # It is tried again when it is needed, and only then is a failure an error.
                if not is_out_of_memory(error):
                    raise
                return False
        return True
