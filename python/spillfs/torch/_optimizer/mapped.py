"""Memory that is a file with no name, so that the kernel can take its pages away and bring them back."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import mmap
import os
import tempfile
import time
import weakref

import torch

from ..._base.interrupts import ForkSafeLock
from ..._memory.segment import HUGE_PAGE

_MADV_PAGEOUT, _MAP_FIXED = 21, 0x10
_POLL_SECONDS = 0.005
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


class MappedFile:
    """It grows by a region at a time, and goes with the last tensor that lies in one."""

    def __init__(self, directory: str, slack: int) -> None:
        """Its pages are given back whenever the process has mapped `slack` more bytes of any files."""
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self._size, self._slack = 0, slack
        #: By address: the length, and the offset in the file.
        self._regions: dict[int, tuple[int, int]] = {}
        #: The addresses of those that a fork has made private. Their changed pages exist only in memory.
        self._private: set[int] = set()
        _files.add(self)
        _thread.start_new_thread(_keep_paging_out, (weakref.ref(self),))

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

    def map(self, offset: int, nbytes: int) -> memoryview:
        # On a mount, this is where a lost write is reported.
        os.close(os.dup(self._file.fileno()))
        address = self._map(0, nbytes, offset, mmap.MAP_SHARED)
        self._regions[address] = nbytes, offset
        region = (ctypes.c_ubyte * nbytes).from_address(address)
        weakref.finalize(region, self._unmap, address).atexit = False
        return memoryview(region).cast("B")

    def _map(self, address: int, nbytes: int, offset: int, flags: int) -> int:
        protection, place = mmap.PROT_READ | mmap.PROT_WRITE, (ctypes.c_void_p(address), ctypes.c_size_t(nbytes))
        start: int = _libc.mmap(*place, protection, flags, self._file.fileno(), ctypes.c_long(offset))
        if start == -1:
            raise OSError(ctypes.get_errno(), f"cannot map {nbytes} bytes of state: {os.strerror(ctypes.get_errno())}")
        return start

    def _unmap(self, address: int) -> None:
        with _paging.lock:
            self._private.discard(address)
            _libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(self._regions.pop(address)[0]))

    def page_out(self) -> None:
        for address in list(self._regions):
            with _paging.lock:
                if region := self._regions.get(address):
                    _advise(range(address, address + region[0]), _MADV_PAGEOUT)
                    if address not in self._private:
                        # What has been changed stays with the file.
                        _advise(range(address, address + region[0]), mmap.MADV_DONTNEED)

    def make_private(self) -> None:
        for address, (nbytes, offset) in list(self._regions.items()):
            if address in self._regions and address not in self._private:
                self._private.add(address)
                self._map(address, nbytes, offset, mmap.MAP_PRIVATE | _MAP_FIXED)

    def __del__(self) -> None:
        with contextlib.suppress(OSError, AttributeError):
            self._file.close()


_files: weakref.WeakSet[MappedFile] = weakref.WeakSet()
#: Once a region is unmapped its address may be given to other memory, whose pages must not be dropped.
_paging = ForkSafeLock()


def _before_fork() -> None:
    """So that neither process sees what the other writes from then on."""
    with _paging.lock:
        for file in list(_files):
            file.make_private()


os.register_at_fork(before=_before_fork)


def _mapped_bytes() -> int:
    with open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[2]) * mmap.PAGESIZE


def _keep_paging_out(reference: weakref.ref[MappedFile]) -> None:
    lowest = _mapped_bytes()
    while (file := reference()) is not None:
        if _mapped_bytes() > lowest + file._slack:
            file.page_out()
            lowest = _mapped_bytes()
        lowest, file = min(lowest, _mapped_bytes()), None
        time.sleep(_POLL_SECONDS)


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
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.split() for line in maps]
    spans = [span.split(b"-") for span, permissions, _, _, inode, *_ in rows if permissions[3:] == b"p" and int(inode)]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]
