"""The record of each swap, for reports and profilers."""

from __future__ import annotations

import dataclasses
import time
from concurrent.futures import Future
from typing import Any, Literal

Kind = Literal["activation", "optimizer", "weight", "gradient"]
Cause = Literal["ahead", "demand", "budget", "out-of-memory"]


@dataclasses.dataclass
class Swap:
    direction: Literal["out", "in"]
    kind: Kind
    #: The module that saved the activation, the number of the optimizer's chunk, or the parameter's name.
    name: str
    nbytes: int
    cause: Cause
    #: What counted against the budget as it began.
    resident_bytes: int
    #: By `time.perf_counter`. They are equal while it is under way, and if the file already had the bytes.
    started: float
    ended: float

    @property
    def out_of_memory(self) -> bool:
        return self.cause == "out-of-memory"

    def end_with(self, transfer: Future[Any]) -> None:
        transfer.add_done_callback(lambda _: setattr(self, "ended", time.perf_counter()))


#: Each running profiler's list.
subscribers: dict[object, list[Swap]] = {}


def begin_swap(
    direction: Literal["out", "in"],
    kind: Kind,
    name: str,
    nbytes: int,
    cause: Cause,
    resident_bytes: int,
) -> Swap:
    now = time.perf_counter()
    swap = Swap(direction, kind, name, nbytes, cause, resident_bytes, now, now)
    for swaps in list(subscribers.values()):
        swaps.append(swap)
    return swap
