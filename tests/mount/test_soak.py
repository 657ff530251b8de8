"""A dozen processes on a real mount whose cache is far smaller than their data. SPILLFS_SEED repeats their choices."""

import os
import random
import zlib

import pytest

from support.soak import SHARE, Worker
from support.system import Child, needs_root

WORKERS = 12


def soak(mount, seconds):
    seed = int(os.environ.get("SPILLFS_SEED", random.randrange(10**6)))
    print(f"SPILLFS_SEED={seed}")
    (mount / "shared").touch()
    os.truncate(mount / "shared", WORKERS * SHARE)
    workers = [Child(lambda index=index: Worker(mount, index, seed).run(seconds)) for index in range(WORKERS)]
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
    mount.stop()
    mount.command("check", *mount.store_flags)
    mount.start()
    assert {path: zlib.crc32(path.read_bytes()) for path in files} == files


@pytest.mark.parametrize("stores, flush", [(1, "close"), (3, "lazy")])
def test_half_a_minute(volume, stores, flush):
    soak(volume(stores).start("--cache", "4M", "--flush", flush), 30)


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
