"""What happened in a step."""

from __future__ import annotations

import dataclasses
import time
from concurrent.futures import Future
from typing import Any, Literal

from ._swap_log import Swap

EventKind = Literal["over-budget", "overrun", "out-of-memory", "write-failed", "read-failed", "shape-changed"]


@dataclasses.dataclass(frozen=True)
class Event:
    kind: EventKind
    tick: int
    nbytes: int
    detail: str


@dataclasses.dataclass
class Report:
    #: Whether a plan was followed from start to end.
    planned: bool = False
    #: The most that saved activations took at once, those in transit included.
    peak_bytes: int = 0
    written_bytes: int = 0
    read_bytes: int = 0
    #: Spent waiting for transfers.
    stall_seconds: float = 0.0
    #: How many saves were left alone, by reason: "parameter", "small", "repeat", "cast" or "unsupported".
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)
    events: list[Event] = dataclasses.field(default_factory=list)
    #: The most memory that "small", "cast" and "unsupported" saves took at once, beside the budget.
    uncounted_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    swaps: list[Swap] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Traffic:
    read_bytes: int = 0
    written_bytes: int = 0
    stall_seconds: float = 0.0

    def wait_for(self, transfer: Future[Any]) -> BaseException | None:
        """Gives its error, if it failed."""
        if not transfer.done():
            started = time.perf_counter()
            transfer.exception()
            self.stall_seconds += time.perf_counter() - started
        return transfer.exception()
