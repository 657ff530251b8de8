"""What one step saved, and when. Time is counted in ticks: one for each tensor that autograd saves or takes back."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable

from . import _json


@dataclasses.dataclass
class TensorProfile:
    """One storage, however many views of it were saved. The shape and dtype are those of the first."""

    id: int
    module: str
    nbytes: int
    shape: list[int]
    dtype: str
    device: str
    stage: str
    micro_batch: int
    saved_at: int
    saves: int = 1
    used_at: list[int] = dataclasses.field(default_factory=list)
    #: The first tick without it, or None if it outlived the step.
    freed_at: int | None = None
    #: The longest run of ticks, end excluded, in which nothing but autograd held it.
    idle_from: int = 0
    idle_until: int = 0


@dataclasses.dataclass(frozen=True)
class ModuleProfile:
    tensors: list[TensorProfile]
    nbytes: int
    #: The most that this module's tensors take at once, if nothing is swapped.
    peak_bytes: int
    longest_lifetime_seconds: float


@dataclasses.dataclass
class Profile:
    #: For each tick, the time since the step began, less the time spent on swapping.
    seconds: list[float] = dataclasses.field(default_factory=list)
    #: In bytes a second. None until something has been moved.
    write_bandwidth: float | None = None
    read_bandwidth: float | None = None
    tensors: list[TensorProfile] = dataclasses.field(default_factory=list)

    @property
    def ticks(self) -> int:
        return len(self.seconds)

    @property
    def peak_bytes(self) -> int:
        """The most that saved activations take at once, if nothing is swapped."""
        return max(self.memory(), default=0)

    def end_of(self, tensor: TensorProfile) -> int:
        return self.ticks if tensor.freed_at is None else tensor.freed_at

    def memory(self, tensors: Iterable[TensorProfile] | None = None) -> list[int]:
        """The bytes alive at each tick, if nothing is swapped."""
        changes = [0] * (self.ticks + 1)
        for tensor in self.tensors if tensors is None else tensors:
            changes[tensor.saved_at] += tensor.nbytes
            changes[self.end_of(tensor)] -= tensor.nbytes
        return list(itertools.accumulate(changes[:-1]))

    def lifetime_seconds(self, tensor: TensorProfile) -> float:
        return self.seconds[min(self.end_of(tensor), self.ticks - 1)] - self.seconds[tensor.saved_at]

    def modules(self) -> dict[str, ModuleProfile]:
        """Each tensor belongs to the innermost module that was running when it was first saved."""
        groups: dict[str, list[TensorProfile]] = {}
        for tensor in self.tensors:
            groups.setdefault(tensor.module, []).append(tensor)
        return {
            name: ModuleProfile(
                tensors,
                sum(tensor.nbytes for tensor in tensors),
                max(self.memory(tensors)),
                max(map(self.lifetime_seconds, tensors)),
            )
            for name, tensors in groups.items()
        }

    def __str__(self) -> str:
        rows = [f"{'tensors':>7} {'bytes':>14} {'peak':>14} {'lifetime':>9}  module"]
        rows += [
            f"{len(row.tensors):7} {row.nbytes:14,} {row.peak_bytes:14,} {row.longest_lifetime_seconds:8.3f}s  {name}"
            for name, row in self.modules().items()
        ]
        return "\n".join([*rows, f"peak without swapping: {self.peak_bytes:,} bytes"])

    def check(self) -> None:
        if self.seconds != sorted(self.seconds):
            raise _json.FormatError("profile.seconds must never decrease")
        for index, tensor in enumerate(self.tensors):
            where, end = f"profile.tensors[{index}]", self.end_of(tensor)
            if index and tensor.id <= self.tensors[index - 1].id:
                raise _json.FormatError(f"{where}: ids must rise, and {tensor.id} does not")
            if not tensor.saved_at < end <= self.ticks:
                raise _json.FormatError(f"{where}: saved_at < freed_at <= {self.ticks} must hold")
            if tensor.idle_until and not tensor.saved_at < tensor.idle_from <= tensor.idle_until <= end:
                raise _json.FormatError(f"{where}: saved_at < idle_from <= idle_until <= freed_at must hold")

    def save(self, path: _json.Path) -> None:
        _json.save(self, path)

    @classmethod
    def load(cls, path: _json.Path) -> Profile:
        return _json.load(cls, path, cls.check)
