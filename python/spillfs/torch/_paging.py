"""Maps files as memory, and has the kernel take the pages away again, so that reading all of a file takes little."""

from __future__ import annotations

import _thread
import ctypes
import dataclasses
import mmap
import os
import time
import weakref
from collections.abc import Callable
from typing import IO

import torch

from .._base import address_space
from .._base.interrupts import ForkSafeLock
from .._base.signals import deferring_signals
from .._memory.segment import HUGE_PAGE

_MADV_PAGEOUT, _MAP_FIXED = 21, 0x10
_POLL_SECONDS = 0.005
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
#: Once a region is unmapped its address may be given to other memory, whose pages must not be dropped.
_guard = ForkSafeLock()


@dataclasses.dataclass(eq=False)
class Region:
    file: IO[bytes]
    offset: int
    nbytes: int
    #: Its changed pages exist only in memory.
    is_private: bool = False
    is_writable: bool = True
    #: Runs just before it is unmapped, on any thread.
    on_end: Callable[[Region], object] | None = None
    address: int = 0

    def map(self, *, in_place: bool = False) -> None:
        flags = (mmap.MAP_PRIVATE if self.is_private else mmap.MAP_SHARED) | (_MAP_FIXED if in_place else 0)
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if self.is_writable else 0)
        place = ctypes.c_void_p(self.address), ctypes.c_size_t(self.nbytes)
        address = _libc.mmap(*place, protection, flags, self.file.fileno(), ctypes.c_long(self.offset))
        if address == -1:
            raise OSError(ctypes.get_errno(), f"cannot map {self.nbytes} bytes: {os.strerror(ctypes.get_errno())}")
        self.address = address

    @property
    def addresses(self) -> range:
        return range(self.address, self.address + self.nbytes)

    def has_private_changes(self) -> bool:
        changed = (each.addresses for each, is_changed in address_space.private_file_mappings() if is_changed)
        return self.is_private and any(it.start < self.addresses.stop and self.address < it.stop for it in changed)


class Pager:
    """Gives back the pages of its regions whenever the process has mapped `slack` more bytes of any files."""

    def __init__(self, slack: int) -> None:
        self.slack = slack
        #: With the finalizer of the memory that each was given out as.
        self._regions: dict[Region, weakref.finalize[[Region], object]] = {}
        self._is_watching = False
        self._lowest = 0
        _pagers.add(self)

    def map(self, region: Region) -> memoryview:
        """The region stays mapped for as long as anything refers to the result."""
        with deferring_signals(), _guard.lock:
            region.map()
            memory = (ctypes.c_ubyte * region.nbytes).from_address(region.address)
            self._regions[region] = weakref.finalize(memory, self._unmap, region)
            self._regions[region].atexit = False
            if not self._is_watching:
                self._is_watching, self._lowest = True, _mapped_bytes()
                _thread.start_new_thread(self._keep_paging_out, ())
        return memoryview(memory).cast("B")

    def _unmap(self, region: Region) -> None:
        place = ctypes.c_void_p(region.address), ctypes.c_size_t(region.nbytes)
        with _guard.lock:
            if region in self._regions and region.on_end:
                region.on_end(region)
            if region in self._regions:
                del self._regions[region]
                _libc.munmap(*place)

    def _unmap_abandoned(self) -> None:
        """Ctrl-C can cut a finalizer short, and Python does not run it again."""
        for region, finalizer in self._regions.copy().items():
            if finalizer.peek() is None:
                # One that has never begun still holds the region, and with it the file.
                finalizer()
                self._unmap(region)

    def _keep_paging_out(self) -> None:
        while True:
            self._unmap_abandoned()
            with _guard.lock:
                if not self._regions:
                    self._is_watching = False
                    return
            self.page_out_if_grown()
            time.sleep(_POLL_SECONDS)

    def page_out_if_grown(self) -> None:
        """The thread that does this can fall behind, so code that touches many regions should call it in between."""
        if (mapped := _mapped_bytes()) > self._lowest + self.slack:
            self._page_out()
            self._lowest = _mapped_bytes()
        else:
            self._lowest = min(self._lowest, mapped)

    def _page_out(self) -> None:
        for region in list(self._regions):
            with _guard.lock:
                if region in self._regions:
                    _advise(region.addresses, _MADV_PAGEOUT)
                    if not region.is_private:
                        # What has been changed stays with the file.
                        _advise(region.addresses, mmap.MADV_DONTNEED)

    def _make_private(self) -> None:
        for region in list(self._regions):
            if region in self._regions and region.is_writable and not region.is_private:
                region.is_private = True
                region.map(in_place=True)


_pagers: weakref.WeakSet[Pager] = weakref.WeakSet()


def _before_fork() -> None:
    """So that neither process sees what the other writes from then on."""
    with _guard.lock:
        for pager in list(_pagers):
            pager._make_private()


os.register_at_fork(before=_before_fork)


def _mapped_bytes() -> int:
    with open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[2]) * mmap.PAGESIZE


def _advise(addresses: range, advice: int) -> None:
    _libc.madvise(ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses)), advice)


def page_out_around(tensor: torch.Tensor, mappings: list[range]) -> None:
    """Frees the unchanged pages that reading a tensor in one of these has mapped, which come a huge page at a time."""
    start, end = tensor.data_ptr() - HUGE_PAGE, tensor.data_ptr() + tensor.nbytes + HUGE_PAGE
    for mapping in mappings:
        if tensor.data_ptr() in mapping:
            _advise(range(max(start - start % mmap.PAGESIZE, mapping.start), min(end, mapping.stop)), _MADV_PAGEOUT)


def file_mappings() -> list[range]:
    """The addresses at which this process maps a file privately, as `torch.load(mmap=True)` does."""
    return [each.addresses for each in address_space.mappings() if each.inode and not each.is_shared]
