"""A sealed memfd, mapped and pinned, that the daemon can map too."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import fcntl
import mmap
import os

from .._base.errors import warn_of_slow_route
from .._base.operation import in_parallel
from .._cuda import driver
from .shared import SharedRange

HUGE_PAGE = 2 << 20
_POPULATED_AT_ONCE = 4 * HUGE_PAGE
# Python builds made against an old C library, such as conda's, lack these.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 1, 2, 1033, 2
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


def _map(address: int, size: int, protection: int, flags: int, descriptor: int) -> int:
    start: int = _libc.mmap(*_range(address, size), protection, flags, descriptor, ctypes.c_long(0))
    if start == -1:
        raise MemoryError(f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return start


def _range(address: int, size: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(address), ctypes.c_size_t(size)


class Use(enum.Enum):
    """What the memory is used for. In both cases, nothing that a forked child does reaches its parent."""

    #: Page-locked for CUDA. The parent keeps it shared with the daemon at a fork, so the child sees it change.
    BUFFER = enum.auto()
    #: Like an ordinary tensor's memory: it may be dropped right after a `non_blocking` copy, and a fork gives each
    #: process its own.
    ORDINARY = enum.auto()


class Segment(SharedRange):
    def __init__(self, size: int, use: Use) -> None:
        self.use, self.is_private = use, False
        self._reservation = _map(0, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        super().__init__(-(-self._reservation // HUGE_PAGE) * HUGE_PAGE, size, descriptor=-1)
        self.cuda_context: int | None = None
        self._was_refused_by_cuda = False
        try:
            self.descriptor = _libc.memfd_create(b"spillfs", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
            if self.descriptor < 0:
                raise OSError(ctypes.get_errno(), f"cannot make a memfd: {os.strerror(ctypes.get_errno())}")
            os.ftruncate(self.descriptor, size)
            fcntl.fcntl(self.descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
            _map(self.address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, self.descriptor)
        except BaseException:
            self.close()
            raise
        self._populate()
        self.is_locked: bool = _libc.mlock(*_range(self.address, size)) == 0
        self.publish()

    def _populate(self) -> None:
        """Faults pages in on several threads, since one core zeroes pages more slowly than a drive reads."""
        starts = iter(range(0, self.size, _POPULATED_AT_ONCE))

        def work() -> None:
            for start in starts:
                end = min(start + _POPULATED_AT_ONCE, self.size)
                # Huge pages make each transfer cheaper. The kernel only collapses ranges that have a page.
                for offset in range(start, end, HUGE_PAGE):
                    ctypes.memset(self.address + offset, 0, 1)
                _libc.madvise(*_range(self.address + start, end - start), _MADV_COLLAPSE)

        in_parallel(work, min(len(os.sched_getaffinity(0)), self.size // _POPULATED_AT_ONCE), "pages")

    def lock_for_cuda(self) -> None:
        if self.cuda_context is not None or self._was_refused_by_cuda or not (context := driver.context_in_use()):
            return
        try:
            with driver.using(context):
                driver.page_lock(self.address, self.size)
            self.cuda_context = context
        except driver.CudaError as error:
            self._was_refused_by_cuda = True
            cause = f"pool memory is not page-locked ({error.strerror}), so its copies to and from a GPU block"
            warn_of_slow_route("pageable", f"{cause}; raise `ulimit -l`, or free host memory")

    def make_private(self) -> None:
        """From now on a write changes only this process's copy of the page.

        The daemon keeps its mapping, so a transfer that is under way still completes: the data that it reads appears in
        the pages that this process has not written.
        """
        if not self.is_private:
            self.is_private, self.is_locked = True, False
            self.hide()
            protection = mmap.PROT_READ | mmap.PROT_WRITE
            _map(self.address, self.size, protection, mmap.MAP_PRIVATE | _MAP_FIXED, self.descriptor)

    def close(self) -> None:
        self.withdraw()
        context, self.cuda_context = self.cuda_context, None
        if context is not None:
            with contextlib.suppress(driver.CudaError), driver.using(context):
                driver.call("cuMemHostUnregister", ctypes.c_void_p(self.address))
        _libc.munmap(*_range(self._reservation, self.size + HUGE_PAGE))
        if self.descriptor >= 0:
            os.close(self.descriptor)
