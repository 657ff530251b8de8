"""Keeps the budget whatever the plan says, by swapping out at once."""

from __future__ import annotations

import math

from ._step import Step
from ._swap_log import Cause
from ._swapper import Swapper


def make_room(swapper: Swapper, step: Step | None, nbytes: int) -> None:
    if swapper.has_room(nbytes):
        return
    limit = swapper.budget - nbytes
    _await_writes(swapper, limit)
    if spilled := _spill(swapper, step, limit, "budget"):
        swapper.note("over-budget", spilled, f"spilled at once, to make room for {nbytes} bytes")
    if not swapper.has_room(nbytes):
        cause = "all that is in memory is in use, is kept or cannot be written"
        swapper.note("overrun", swapper.resident_bytes - limit, cause)


def spill_everything(swapper: Swapper, step: Step | None, error: BaseException) -> int:
    """Answers an allocation failure. Gives the bytes freed."""
    before = swapper.resident_bytes
    swapper.finish_transfers(wait=True)
    _spill(swapper, step, -math.inf, "out-of-memory")
    swapper.pool.empty()
    freed = before - swapper.resident_bytes
    swapper.note("out-of-memory", freed, str(error).partition("\n")[0])
    return freed


def _await_writes(swapper: Swapper, limit: float) -> None:
    while swapper.writing and swapper.resident_bytes > limit:
        swapper.finish(next(iter(swapper.writing)))


def _spill(swapper: Swapper, step: Step | None, limit: float, cause: Cause) -> int:
    """Returns when no more than `limit` is in memory, or nothing more can leave. Gives the bytes freed."""
    before = swapper.resident_bytes
    if before <= limit:
        return 0
    records = list(swapper.resident.values())
    for record in sorted(records, key=step.urgency) if step else records:
        if swapper.resident_bytes - sum(leaving.nbytes for leaving in swapper.writing) <= limit:
            # A write may fail, and then another tensor has to go.
            _await_writes(swapper, limit)
            if swapper.resident_bytes <= limit:
                break
        if record in swapper.reading:
            swapper.finish(record)
        if swapper.can_swap_out(record):
            swapper.swap_out(record, cause)
    _await_writes(swapper, limit)
    return before - swapper.resident_bytes
