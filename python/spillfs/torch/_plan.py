"""Which tensors of a step leave memory, and at which ticks."""

from __future__ import annotations

import dataclasses

from . import _json


@dataclasses.dataclass
class PlanEntry:
    #: The tensor's id in the profile. In a step of another shape, a module's tensors take its entries in order.
    id: int
    module: str
    nbytes: int
    #: The write starts at this tick, or as soon after as the program lets go of the tensor. None keeps it.
    swap_out: int | None = None
    #: The read starts at this tick, or as soon after as there is room. None waits until it is asked for.
    swap_in: int | None = None
    #: If more must be spilled than was planned, what is needed last goes first.
    needed_at: int | None = None
    #: With `needed_at`, these tell where a step of another shape has got to.
    saved_at: int | None = None
    micro_batch: int | None = None


@dataclasses.dataclass
class Plan:
    #: The length of the step that it is for.
    ticks: int
    #: What the planner expects. Editing these two changes nothing.
    expected_peak_bytes: int = 0
    expected_stall_seconds: float = 0.0
    entries: list[PlanEntry] = dataclasses.field(default_factory=list)

    @property
    def swapped_bytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries if entry.swap_out is not None)

    def check(self) -> None:
        seen: set[int] = set()
        for index, entry in enumerate(self.entries):
            if fault := "its id appears twice" if entry.id in seen else self._fault_in(entry):
                raise _json.FormatError(f"plan.entries[{index}] (id {entry.id}, module {entry.module!r}): {fault}")
            seen.add(entry.id)

    def _fault_in(self, entry: PlanEntry) -> str | None:
        for name, tick in (("swap_out", entry.swap_out), ("swap_in", entry.swap_in)):
            if tick is not None and (type(tick) is not int or not 0 <= tick < self.ticks):
                return f"{name} is {tick!r}, but the step's ticks are 0 to {self.ticks - 1}"
        if entry.swap_in is None:
            return None
        if entry.swap_out is None:
            return "it has a swap_in but no swap_out"
        if entry.swap_in <= entry.swap_out:
            return f"swap_in ({entry.swap_in}) must come after swap_out ({entry.swap_out})"
        return None

    def save(self, path: _json.Path) -> None:
        _json.save(self, path)

    @classmethod
    def load(cls, path: _json.Path) -> Plan:
        return _json.load(cls, path, cls.check)
