"""Runs in a guest with two NUMA nodes, each with one core and one of the drives."""

import errno
import fcntl
import mmap
import os
import re
from pathlib import Path

import pytest

from old_kernels.guest import DRIVES
from support.control import F_ADD_SEALS, F_SEAL_SHRINK, MFD_ALLOW_SEALING, Control
from support.system import EMULATED, LIBC, MIB, noise

MFD_HUGETLB = 4
pytestmark = pytest.mark.skipif(
    not (EMULATED and Path("/sys/devices/system/node/node1").exists()),
    reason="runs in the guest of tests/old_kernels/test_numa.py",
)


def test_rings_run_near_their_drives_and_the_pool_is_spread(volume):
    mount = volume([drive / "placed" for drive in DRIVES]).start()
    (mount / "file").write_bytes(bytes(64 * MIB))
    threads = {
        (task / "comm").read_text().strip(): int(task.name) for task in Path(f"/proc/{mount.pid}/task").iterdir()
    }
    assert [os.sched_getaffinity(threads[f"ring-{index}"]) for index in range(2)] == [{0}, {1}]
    pages = re.search(r"interleave.* N0=(\d+) N1=(\d+)", Path(f"/proc/{mount.pid}/numa_maps").read_text())
    assert [int(count) * 4096 for count in pages.groups()] == pytest.approx([32 * MIB] * 2, abs=2 * MIB)


def test_a_hugetlb_buffer_works_and_a_page_that_is_gone_is_an_error(mount):
    huge_pages, data = Path("/proc/sys/vm/nr_hugepages"), noise(4 * MIB)
    huge_pages.write_text("2")
    descriptor = LIBC.memfd_create(b"huge", MFD_ALLOW_SEALING | MFD_HUGETLB)
    os.ftruncate(descriptor, len(data))
    fcntl.fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK)
    with Control(mount) as control, mmap.mmap(descriptor, len(data)) as memory:
        buffer = control.call(f"register fd={descriptor}")["buffer"]
        memory[:] = data
        assert control.call(f"write file buffer={buffer}")["route"] == "zero-copy"
        assert control.call(f"read file buffer={buffer} offset=7")["route"] == "cache"
        assert memory[:-7] == data[7:] and (mount / "file").read_bytes() == data
        memory.madvise(mmap.MADV_REMOVE)
        huge_pages.write_text("0")
        assert control.attempt(f"read file buffer={buffer} offset=7")["errno"] == errno.EFAULT
    assert (mount / "file").read_bytes() == data
