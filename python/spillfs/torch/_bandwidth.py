"""Measures bandwidth from transfers that overlap."""

from __future__ import annotations

import collections
import time
from concurrent.futures import Future
from typing import Any

_REMEMBERED = 256


class BandwidthMeter:
    def __init__(self) -> None:
        self._transfers: collections.deque[tuple[float, float, int]] = collections.deque(maxlen=_REMEMBERED)

    def watch(self, future: Future[Any], started: float, nbytes: int) -> None:
        def note(done: Future[Any]) -> None:
            if done.exception() is None:
                self._transfers.append((started, time.perf_counter(), nbytes))

        future.add_done_callback(note)

    def bandwidth(self) -> float | None:
        """Recent bytes over the time in which any of them was under way."""
        transfers = sorted(self._transfers.copy())
        busy = covered_until = 0.0
        for start, end, _ in transfers:
            busy += max(0.0, end - max(start, covered_until))
            covered_until = max(covered_until, end)
        return sum(nbytes for _, _, nbytes in transfers) / busy if busy else None
