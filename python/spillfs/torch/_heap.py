"""Has the C library give freed memory back to the system.

glibc keeps the pages of freed tensors. Before 2.38 it also seldom reuses the hole that an aligned tensor leaves.
Left alone, a process that swaps CPU tensors out would stay nearly as large as one that does not.
"""

from __future__ import annotations

import ctypes
import re

#: To ask for the size of the process takes as long as to copy a small tensor.
_LOOKS_A_SLACK = 16
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def _process_bytes() -> int:
    """With the shared memory of our buffers. Pages of mapped files have a bound of their own."""
    with open("/proc/self/status", "rb", buffering=0) as file:
        return sum(map(int, re.findall(rb"\nRss(?:Anon|Shmem):\s*(\d+)", file.read(1 << 16)))) << 10


class HeapTrimmer:
    """Pages that are given back must be faulted in again, so it waits until the process has grown by `slack`."""

    def __init__(self, slack: int) -> None:
        self.slack = slack
        self._lowest = _process_bytes()
        self._freed = 0
        #: From `allow_growth`: the size up to which nothing is given back, and that call's argument and size.
        self._allowed_size = self._allowed_growth = self._size_when_allowed = 0
        #: Of the allowed size, what the program has freed since.
        self._shrinkage = 0
        self._has_trimmed = True
        #: Whether no trim was needed between the last two calls of `allow_growth`.
        self.was_growth_enough = False

    def allow_growth(self, nbytes: int) -> None:
        """For a moment at which a share of `nbytes` is not in use. Freed memory may then stay in that share."""
        self.was_growth_enough = not self._has_trimmed
        has_shrunk = _process_bytes() < self._size_when_allowed - self.slack
        # Only a trim shows how much of the process is in use.
        if self._has_trimmed or has_shrunk or nbytes != self._allowed_growth:
            self.trim()
            self._allowed_size, self._allowed_growth, self._has_trimmed = self._lowest + nbytes, nbytes, False
        self._size_when_allowed, self._shrinkage = _process_bytes(), 0

    def follow_shrinkage(self) -> None:
        """For when the program's own code has run. What that has freed must not be taken for a part of the share."""
        self._shrinkage = max(self._shrinkage, self._size_when_allowed - _process_bytes())

    def trim_next_time(self) -> None:
        """For when the program is about to free much that the process's present size includes."""
        self._lowest = self._allowed_size = 0

    def note_freed(self, nbytes: int) -> None:
        self._freed += nbytes
        if self._freed * _LOOKS_A_SLACK >= self.slack:
            self.trim_if_grown()

    def trim_if_grown(self) -> None:
        self._freed, size = 0, _process_bytes()
        self._lowest = min(self._lowest, size)
        if size > max(self._lowest, self._allowed_size - self._shrinkage) + self.slack:
            self.trim()

    def trim(self) -> None:
        if _malloc_trim is not None:
            _malloc_trim(ctypes.c_size_t(0))
        self._lowest, self._has_trimmed = _process_bytes(), True
