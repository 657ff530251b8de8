"""A budget as users give it: bytes, a share of the device's memory, or "auto"."""

from __future__ import annotations

import os
import re

import torch

from .._base.host_memory import host_memory
from .._base.size import Size, parse_size

Budget = Size | float

_PERCENTAGE = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*%")
#: The rest of what is free is left to gradients and temporaries.
_AUTO_SHARE = 0.5
#: A smaller change in what is free is not worth a new plan.
_AUTO_STEADINESS = 0.1


def _device_memory(device: torch.device | None) -> tuple[int, int]:
    """The total and what is free. By default that is of the current GPU once the process uses one, else of the host."""
    if torch.cuda.is_initialized() if device is None else device.type == "cuda":  # type: ignore[no-untyped-call]
        free, total = torch.cuda.mem_get_info(device)
        return total, free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    total, free = host_memory()
    return total, free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class BudgetRule:
    def __init__(self, budget: Budget) -> None:
        text = budget.strip().lower() if isinstance(budget, str) else ""
        self.is_auto, self._share, self._bytes = text == "auto", 0.0, 0
        if percentage := _PERCENTAGE.fullmatch(text):
            self._share = float(percentage[1]) / 100
            if self._share > 1:
                raise ValueError(f"budget must be at most 100% of the device's memory, not {budget!r}")
        elif isinstance(budget, float) and 0 < budget <= 1:
            self._share = budget
        elif not self.is_auto:
            self._bytes = parse_size(budget, "budget", others='a fraction such as 0.25 or "25%", "auto", ')  # type: ignore[arg-type]

    def evaluate(self, held: int = 0, device: torch.device | None = None) -> int:
        """`held` is what is in memory on this budget's account."""
        if self._share:
            return int(self._share * _device_memory(device)[0])
        if self.is_auto:
            wanted = int(_AUTO_SHARE * (_device_memory(device)[1] + held))
            if abs(wanted - self._bytes) > _AUTO_STEADINESS * self._bytes:
                self._bytes = wanted
        return self._bytes
