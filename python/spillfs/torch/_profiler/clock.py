"""Times on the host's clock for work on a GPU, which runs long after it is launched."""

from __future__ import annotations

import time
from typing import Any

import torch


class DeviceClock:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._origin = self.mark()
        self._origin.synchronize()
        self._origin_time = time.perf_counter()

    def mark(self) -> Any:
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._device))
        return event

    def span(self, start: Any, end: Any) -> tuple[float, float]:
        """Waits for the device to get there."""
        end.synchronize()
        started = self._origin_time + self._origin.elapsed_time(start) / 1e3
        # Milliseconds come in single precision, so a short time is exact only between near events.
        return started, started + start.elapsed_time(end) / 1e3
