"""A staging ring whose parts are tensors: pool memory on the host, and torch's own on a GPU."""

from __future__ import annotations

import torch

from .._memory.pool import ExactPool
from .._memory.staging import Part, StagingRing


class TensorRing(StagingRing[torch.Tensor]):
    def __init__(self) -> None:
        pool = self._pool = ExactPool()

        def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
            with torch.inference_mode(False):
                if device.type == "cpu":
                    return pool.tensor(nbytes, torch.uint8)
                return torch.empty(nbytes, dtype=torch.uint8, device=device)

        super().__init__(allocate, block_size=0, limit=0)

    def free_idle_blocks(self, down_to: float) -> None:
        super().free_idle_blocks(down_to)
        self._pool.empty()

    def start_anew(self) -> None:
        super().start_anew()
        self._pool.empty()


def bytes_of(part: Part[torch.Tensor]) -> torch.Tensor:
    return part.block[part.start : part.end]
