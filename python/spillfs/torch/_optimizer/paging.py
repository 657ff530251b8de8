"""Gives back the pages of mapped files, which the kernel would keep until memory ran short."""

from __future__ import annotations

import ctypes
import mmap
import threading
import time
import weakref

_MADV_PAGEOUT = 21
_POLL_SECONDS = 0.005
_libc = ctypes.CDLL(None)


def keep_paging_out(mapping: mmap.mmap, slack: int) -> None:
    """Whenever `slack` more bytes of files are in memory, for as long as the mapping lives."""
    threading.Thread(target=_watch, args=(weakref.ref(mapping), slack), name="spillfs-paging", daemon=True).start()


def _mapped_bytes() -> int:
    with open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[2]) * mmap.PAGESIZE


def _watch(reference: weakref.ref[mmap.mmap], slack: int) -> None:
    lowest = _mapped_bytes()
    while (mapping := reference()) is not None:
        if _mapped_bytes() > lowest + slack:
            page_out(ctypes.addressof(ctypes.c_char.from_buffer(mapping)), len(mapping))
            lowest = _mapped_bytes()
        lowest, mapping = min(lowest, _mapped_bytes()), None
        time.sleep(_POLL_SECONDS)


def page_out(address: int, nbytes: int) -> None:
    """Frees the pages of a mapped file that have not been changed."""
    start = address - address % mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), _MADV_PAGEOUT)


def file_mappings() -> list[range]:
    """The addresses at which this process maps a file privately, as `torch.load(mmap=True)` does."""
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.split() for line in maps]
    spans = [span.split(b"-") for span, permissions, _, _, inode, *_ in rows if permissions[3:] == b"p" and int(inode)]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]
