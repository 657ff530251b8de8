"""Makes a daemon see memory come and go, with no change to the machine's settings."""

import ctypes
import os
import re
from pathlib import Path

from support.system import LIBC, MIB, run

PIDFD_OPEN, PROCESS_MADVISE, MADV_PAGEOUT = 434, 440, 21


class SpareMemory:
    """Stands in for /proc/meminfo, as lxcfs does. It needs root, and a mount namespace of the caller's own."""

    def __init__(self, path, spare):
        self.path = path
        path.touch()
        self.set(spare)

    def set(self, spare):
        with self.path.open("r+b", buffering=0) as file:
            file.write(b"MemAvailable: %12d kB\n" % (spare >> 10))

    def start(self, mount, *flags, **options):
        """The daemon keeps the file open."""
        run("mount", "--bind", self.path, "/proc/meminfo")
        try:
            return mount.start("--cache", "auto", *flags, **options)
        finally:
            run("umount", "--lazy", "/proc/meminfo")


def anonymous_memory(mount):
    """Leaves out the huge pages that a kernel gives unasked, which round each thread's buffers up to megabytes."""
    smaps = Path(f"/proc/{mount.pid}/smaps").read_text()
    mappings = re.findall(r"^Anonymous: *(\d+).*?^AnonHugePages: *(\d+).*?^VmFlags:(.*?)$", smaps, re.M | re.S)
    assert mappings
    return sum(int(every) - (0 if "hg" in flags.split() else int(huge)) for every, huge, flags in mappings) << 10


def reclaim_from(mount, offset=0, size=1024 * MIB):
    """Has the kernel take what it can from part of the pool's frames, as it does when memory runs out."""
    maps = Path(f"/proc/{mount.pid}/maps").read_text()
    spans = [(int(start, 16), int(end, 16)) for start, end in re.findall(r"^(\w+)-(\w+) rw-p", maps, re.MULTILINE)]
    start, end = max(spans, key=lambda span: span[1] - span[0])
    vector, process = (
        (ctypes.c_size_t * 2)(start + offset, min(size, end - start - offset)),
        LIBC.syscall(PIDFD_OPEN, mount.pid, 0),
    )
    done = LIBC.syscall(PROCESS_MADVISE, process, vector, ctypes.c_size_t(1), MADV_PAGEOUT, 0)
    os.close(process)
    assert done > 0, os.strerror(ctypes.get_errno())
