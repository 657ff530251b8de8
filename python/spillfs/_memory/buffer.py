"""What a pool hands out."""

from __future__ import annotations

import ctypes


class Buffer:
    """Page-aligned memory from a pool. It goes back once no view, array, tensor or transfer refers to it."""

    def __init__(self, memory: ctypes.Array[ctypes.c_ubyte], nbytes: int) -> None:
        self._view: memoryview | None = memoryview(memory).cast("B")[:nbytes]
        self.address, self.nbytes = ctypes.addressof(memory), nbytes

    @property
    def data(self) -> memoryview:
        if self._view is None:
            raise ValueError("the buffer was released")
        return self._view[:]

    def release(self) -> None:
        self._view = None

    def __len__(self) -> int:
        return self.nbytes

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
