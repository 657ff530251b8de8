"""A dozen processes on a real mount whose cache is far smaller than their data. SPILLFS_SEED repeats their choices."""

import os
import random
import time
import zlib

import pytest

from support.memory import SpareMemory, reclaim_from
from support.soak import SHARE, Worker
from support.system import MIB, Child, needs_root

WORKERS = 12


def vary_memory(mount, spare, seconds, seed):
    """Has the cache grow and shrink, and the kernel take parts of it. Gives the sizes that the cache had."""
    choose, sizes, deadline = random.Random(seed), set(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        spare.set(choose.choice([0, 80, 120, 400]) * MIB)
        for _ in range(10):
            time.sleep(0.04)
            reclaim_from(mount, choose.randrange(8192) * 4096, choose.choice([4096, 8 * MIB]))
        sizes.add(mount.stats()["cache"]["memory_bytes"])
    return sizes


def soak(mount, seconds, spare=None):
    seed = int(os.environ.get("SPILLFS_SEED", random.randrange(10**6)))
    print(f"SPILLFS_SEED={seed}")
    (mount / "shared").touch()
    os.truncate(mount / "shared", WORKERS * SHARE)
    workers = [Child(lambda index=index: Worker(mount, index, seed).run(seconds)) for index in range(WORKERS)]
    sizes = spare and vary_memory(mount, spare, seconds, seed)
    counts, files, failures = [], {}, []
    for worker in workers:
        try:
            count, sums = worker.result()
        except AssertionError as failure:
            failures.append(str(failure))
        else:
            counts.append(count)
            files |= sums
    complaints = [line for line in mount.log().splitlines() if "ERROR" in line or "lost" in line]
    assert not failures + complaints, "\n".join(complaints[:5] + failures)
    print(f"{sum(counts)} operations")
    stats = mount.stats()
    assert min(counts) > 0 and stats["cache"]["evictions"] > 0 and not any(stats["faults"].values())
    assert not spare or (len(sizes) > 2 and stats["cache"]["reclaimed_bytes"] > 0)
    mount.stop()
    mount.command("check", *mount.store_flags)
    mount.start()
    assert {path: zlib.crc32(path.read_bytes()) for path in files} == files


@pytest.mark.parametrize("stores, flush", [(1, "close"), (3, "lazy")])
def test_half_a_minute(volume, stores, flush):
    soak(volume(stores).start("--cache", "4M", "--flush", flush), 30)


@needs_root
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "flush, seconds", [("lazy", 20), *(pytest.param(flush, 150, marks=pytest.mark.long) for flush in ("lazy", "close"))]
)
def test_while_the_cache_grows_and_shrinks(volume, scratch, flush, seconds):
    spare = SpareMemory(scratch / "meminfo", 400 * MIB)
    soak(spare.start(volume(), "--flush", flush, "--no-checksum"), seconds, spare)


@needs_root
@pytest.mark.long
@pytest.mark.timeout(400)
@pytest.mark.parametrize("flush", ["close", "lazy"])
@pytest.mark.parametrize("filesystem", ["ext4", "xfs", "btrfs"])
def test_each_filesystem(volume, drive, filesystem, stores, flush):
    # Half of the twelve, which covers each value of each parameter, run without checksums.
    checksum = "--checksum" if (stores == 1) == (flush == "close") else "--no-checksum"
    mount = volume([drive("2G", filesystem) / "store" for _ in range(stores)])
    soak(mount.start("--cache", "4M" if flush == "close" else "12M", "--flush", flush, checksum), 150)
