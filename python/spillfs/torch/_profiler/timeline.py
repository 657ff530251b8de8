"""Operators, swaps and memory as the events that Perfetto opens."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterator
from typing import Any

from .._swap_log import Swap
from .records import OperatorProfile

#: Beyond those that `spillfs timeline` gives the same process.
_STAGE_TRACK, _OPERATOR_TRACK, _FIRST_SWAP_TRACK = 1_000_000, 1_000_001, 1_000_002


def events(operators: list[OperatorProfile], swaps: list[Swap], origin: float) -> Iterator[dict[str, Any]]:
    """Times count from `origin`."""

    def event(phase: str, track: int, name: str, time: float, details: object) -> dict[str, Any]:
        microseconds = round((time - origin) * 1e6)
        return {"ph": phase, "pid": os.getpid(), "tid": track, "name": name, "ts": microseconds, "args": details}

    def span(track: int, name: str, category: str, started: float, ended: float, details: object) -> dict[str, Any]:
        start = event("X", track, name, started, details)
        return start | {"cat": category, "dur": round((ended - origin) * 1e6) - start["ts"]}

    for (step, stage, micro_batch), run in itertools.groupby(operators, lambda it: (it.step, it.stage, it.micro_batch)):
        stretch, details = list(run), {"step": step, "micro_batch": micro_batch}
        yield span(_STAGE_TRACK, stage, "stage", stretch[0].started, max(it.ended for it in stretch), details)
    for operator in operators:
        yield span(
            _OPERATOR_TRACK, operator.name, "operator", operator.started, operator.ended, dataclasses.asdict(operator)
        )
        device = next((tensor.device for tensor in operator.tensors if tensor.device != "cpu"), "cpu")
        counts = {name: getattr(operator, f"{name}_bytes") for name in ("allocated", "reserved", "active")}
        yield event("C", _OPERATOR_TRACK, f"{device} memory", operator.ended, counts)

    row_ends: list[float] = []
    for swap in sorted(swaps, key=lambda swap: swap.started):
        row = next((row for row, end in enumerate(row_ends) if end <= swap.started), len(row_ends))
        row_ends[row : row + 1] = [swap.ended]
        fields = dataclasses.asdict(swap) | {"out_of_memory": swap.out_of_memory}
        yield span(
            _FIRST_SWAP_TRACK + row, f"swap {swap.direction} {swap.name}", "swap", swap.started, swap.ended, fields
        )
        yield event("C", _FIRST_SWAP_TRACK, f"{swap.kind} memory", swap.started, {"resident": swap.resident_bytes})

    titles = ["training", "operators", *(f"swaps {row + 1}" for row in range(len(row_ends)))]
    for track, title in enumerate(titles, _STAGE_TRACK):
        yield event("M", track, "thread_name", origin, {"name": title})
