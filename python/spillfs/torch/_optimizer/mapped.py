"""Memory that is a file with no name, so that the kernel can take its pages away and bring them back."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable

import torch

from ..._base.descriptor import duplicate
from ..._base.signals import deferring_signals
from .._paging import Pager, Region

_F_GET_SEALS = 1034


class MappedFile:
    """It grows by a region at a time, and goes with the last tensor that lies in one."""

    def __init__(self, directory: str, slack: int) -> None:
        # Ctrl-C would otherwise leak the descriptor.
        with deferring_signals():
            self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self._size, self._pager = 0, Pager(slack)
        self._regions: weakref.WeakSet[Region] = weakref.WeakSet()
        self._on_change: Callable[[], object] | None = None

    def reserve(self, nbytes: int) -> int:
        """Gives the offset of a new region, which must be written before it is mapped."""
        offset, self._size = self._size, self._size + nbytes + -nbytes % mmap.PAGESIZE
        self._file.truncate(self._size)
        return offset

    def write(self, offset: int, data: torch.Tensor) -> None:
        """Unlike a store into the mapping, this can say that the drive is full."""
        data = data.cpu()
        view = memoryview((ctypes.c_ubyte * data.nbytes).from_address(data.data_ptr())).cast("B")
        while view:
            written = os.pwrite(self._file.fileno(), view, offset)
            view, offset = view[written:], offset + written

    def _flush(self) -> None:
        """On a mount, this hands changed pages to the daemon, and is where a lost write is reported."""
        duplicate(self._file.fileno()).close()

    def _is_in_tmpfs(self) -> bool:
        """Only such files have seals."""
        with contextlib.suppress(OSError):
            return fcntl.fcntl(self._file, _F_GET_SEALS) >= 0
        return False

    def map(self, offset: int, nbytes: int) -> memoryview:
        self._flush()
        # tmpfs does not note the time of a store into a shared mapping, and its pages could not leave memory anyway.
        region = Region(self._file, offset, nbytes, is_private=self._is_in_tmpfs(), on_end=self._look_for_changes_in)
        self._regions.add(region)
        return self._pager.map(region)

    def spill(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of a contiguous tensor."""
        self.write(offset := self.reserve(tensor.nbytes), tensor)
        mapped = torch.frombuffer(self.map(offset, tensor.nbytes), dtype=tensor.dtype)
        return mapped.new_empty(0).set_(mapped.untyped_storage(), 0, tensor.shape, tensor.stride())

    def page_out_if_grown(self) -> None:
        self._pager.page_out_if_grown()

    def watch(self, on_change: Callable[[], object]) -> None:
        """It is called if a region has been written, when that is unmapped or at `look_for_changes`."""
        self._flush()
        # The kernel sets the time anew at the first store into any page.
        os.utime(self._file.fileno(), (0, 0))
        self._on_change = on_change

    def look_for_changes(self) -> None:
        for region in list(self._regions):
            self._look_for_changes_in(region)
        self._on_change = None

    def _look_for_changes_in(self, region: Region) -> None:
        # A drive that has failed is reported by whatever needs it next.
        with contextlib.suppress(OSError):
            if self._on_change is not None:
                self._flush()
                if os.fstat(self._file.fileno()).st_mtime or region.has_private_changes():
                    self._on_change()

    def __del__(self) -> None:
        with contextlib.suppress(OSError, AttributeError):
            self._file.close()
