"""The few buffers that chunks pass through."""

from __future__ import annotations

import torch

from ..._memory.pool import BufferPool


class Buffers:
    def __init__(self) -> None:
        #: Of each new buffer, and of all together.
        self.size = self.limit = 0
        self.nbytes = 0
        self.spare: list[torch.Tensor] = []
        self._pools: dict[int, BufferPool] = {}

    def take(self, nbytes: int, device: torch.device) -> torch.Tensor | None:
        """None if one must be given back first. There is always one, whatever the limit."""
        for index, buffer in enumerate(self.spare):
            if buffer.nbytes >= nbytes and buffer.device == device:
                return self.spare.pop(index)
        self.drop_spares(down_to=self.limit - self.size)
        if self.nbytes and self.nbytes + self.size > self.limit:
            return None
        if device.type == "cpu":
            # A pool each, so that no memory is reserved beyond the buffers.
            pool = BufferPool(self.size)
            buffer = pool.tensor(self.size, torch.uint8)
            self._pools[buffer.data_ptr()] = pool
        else:
            buffer = torch.empty(self.size, dtype=torch.uint8, device=device)
        self.nbytes += self.size
        return buffer

    def drop_spares(self, down_to: int) -> None:
        self.spare.sort(key=lambda buffer: -buffer.nbytes)
        while self.spare and self.nbytes > down_to:
            self.nbytes -= self.spare[-1].nbytes
            if pool := self._pools.pop(self.spare.pop().data_ptr(), None):
                pool.empty()

    def start_anew(self) -> None:
        pools, self._pools, self.spare, self.nbytes = self._pools, {}, [], 0
        for pool in pools.values():
            pool.empty()
