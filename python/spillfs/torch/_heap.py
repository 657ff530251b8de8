"""Has the C library give freed memory back to the system.

glibc seldom reuses the hole that an aligned tensor leaves between the graph's small, long-lived nodes, and keeps
its pages. Left alone, a process that swaps CPU tensors out would stay nearly as large as one that does not.
"""

from __future__ import annotations

import ctypes
import mmap

#: To ask for the size of the process takes as long as to copy a small tensor.
_LOOKS_A_SLACK = 16
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def _private_bytes() -> int:
    with open("/proc/self/statm", "rb") as file:
        _, resident, shared, *_ = file.read().split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE


class HeapTrimmer:
    """Pages that are given back must be faulted in again, so it waits until the process has grown by `slack`."""

    def __init__(self, slack: int) -> None:
        self._slack = slack
        self._lowest = _private_bytes()
        self._freed = 0

    def note_freed(self, nbytes: int) -> None:
        self._freed += nbytes
        if self._freed * _LOOKS_A_SLACK >= self._slack:
            self.trim_if_grown()

    def trim_if_grown(self) -> None:
        self._freed, size = 0, _private_bytes()
        if size > self._lowest + self._slack and _malloc_trim is not None:
            _malloc_trim(ctypes.c_size_t(0))
            self._lowest = _private_bytes()
        self._lowest = min(self._lowest, size)
