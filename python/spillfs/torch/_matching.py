"""Matches a running step to a plan that may be for other sizes, or slightly other operators."""

from __future__ import annotations

import collections

from ._plan import Plan, PlanEntry
from ._profile import TensorProfile

#: A step may be longer or shorter than its plan by this share, and in any case by this many ticks.
_TOLERATED_SHARE, _TOLERATED_TICKS = 0.2, 8


class PlanMatcher:
    def __init__(self, plan: Plan, *, is_edited: bool) -> None:
        self.plan, self.is_edited = plan, is_edited
        #: Whether every tensor so far was the one that the plan expects.
        self.is_exact = True
        self.tolerance = max(_TOLERATED_TICKS, int(_TOLERATED_SHARE * plan.ticks))
        #: The entries of the step's tensors, by the tensors' ids.
        self.entries: dict[int, PlanEntry] = {}
        self._by_id = {entry.id: entry for entry in plan.entries}
        self._unmatched: dict[tuple[int | None, str], list[PlanEntry]] = collections.defaultdict(list)
        #: For each entry, its bytes and those of all that follow in its micro-batch.
        self._bytes_from: dict[int, int] = {}
        following: collections.Counter[int | None] = collections.Counter()
        for entry in sorted(plan.entries, key=lambda entry: -entry.id):
            self._unmatched[entry.micro_batch, entry.module].append(entry)
            following[entry.micro_batch] += entry.nbytes
            self._bytes_from[entry.id] = following[entry.micro_batch]
        self._found_bytes: collections.Counter[int] = collections.Counter()
        self._planned_bytes: collections.Counter[int] = collections.Counter()
        self._shift = 0

    def match(self, tensor: TensorProfile) -> PlanEntry | None:
        if self.is_exact:
            expected = self._by_id.get(tensor.id)
            if expected is None and self.is_edited:
                return None
            self.is_exact = expected is not None and (expected.module, expected.nbytes) == (
                tensor.module,
                tensor.nbytes,
            )
        candidates = self._unmatched[tensor.micro_batch, tensor.module] or self._unmatched[None, tensor.module]
        if not candidates:
            return None
        entry = self.entries[tensor.id] = candidates.pop()
        self._found_bytes[tensor.micro_batch] += tensor.nbytes
        self._planned_bytes[tensor.micro_batch] += entry.nbytes
        self.align(entry.saved_at, tensor.saved_at)
        return entry

    def align(self, planned_tick: int | None, tick: int) -> None:
        if planned_tick is not None and abs(planned_tick - tick) <= self.tolerance:
            self._shift = planned_tick - tick

    def position(self, tick: int) -> int:
        """The plan's tick that the step has reached."""
        return tick + self._shift

    def bytes_to_come(self, tensor: TensorProfile) -> float:
        """What its micro-batch is expected to save from a matched tensor on, at the sizes seen so far."""
        scale = self._found_bytes[tensor.micro_batch] / max(self._planned_bytes[tensor.micro_batch], 1)
        return scale * self._bytes_from[self.entries[tensor.id].id]

    def misfit(self, ticks: int, tensors: int) -> str | None:
        """Why a finished step is not the one that was planned."""
        if abs(ticks - self.plan.ticks) > self.tolerance:
            return f"the step has {ticks} ticks, and the plan {self.plan.ticks}"
        if not self.is_exact and 2 * len(self.entries) < min(tensors, len(self.plan.entries)):
            return f"the plan has entries for only {len(self.entries)} of the step's {tensors} tensors"
        return None
