"""What one expendable directory costs as it grows, with files of 4 KiB that are named as vLLM names them."""

import hashlib
import itertools
import os
import shutil
import statistics
import time
from pathlib import Path

from pairing import ram_drive, scratch

import spillfs
from support.expendable import counts, settled
from support.mounts import Mount

PAGE, BATCH, EVICTED = 4096, 1000, 20_000
FLAGS = ("--no-learn",)


def name_of(number):
    return hashlib.sha256(b"%d" % number).hexdigest() + "_g0.bin"


def seconds_of(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def publish(mount, numbers, count):
    page = spillfs.default_pool().allocate(PAGE)
    for _ in range(count // BATCH):
        spillfs.write_many(mount / "kv", [(name_of(next(numbers)), page) for _ in range(BATCH)])
    spillfs.disconnect(mount)


def mounting(mount, count, numbers, when):
    """Meanwhile a client stores and loads blocks in that directory."""
    started, waits = time.perf_counter(), []
    ready = seconds_of(lambda: mount.start(*FLAGS))
    while counts(mount)["scanning"]:
        file = mount / "kv" / name_of(next(numbers))
        waits.append(seconds_of(lambda file=file: file.write_bytes(bytes(PAGE)) and file.read_bytes()))
        time.sleep(0.005)
    return {
        f"seconds until the mount serves, {when}": ready,
        f"µs a file to scan, {when}": (time.perf_counter() - started) / count * 1e6,
        f"median ms to write and read a file meanwhile, {when}": statistics.median(waits) * 1e3,
        f"longest of those, {when}": max(waits) * 1e3,
    }


def measure(count, rounds):
    with ram_drive("-N", 1_200_000), scratch() as home:
        mount, numbers = Mount(Path(shutil.which("spillfs")), home / "volume"), itertools.count()
        try:
            empty = settled(mount.start(*FLAGS, f"--expendable=kv={count * PAGE}")).memory("VmRSS")
            publish(mount, numbers, count)
            for _ in range(rounds):
                mount.kill()
                after_a_crash = mounting(mount, count, numbers, "after SIGKILL")
                mount.stop()
                figures = mounting(mount, count, numbers, "after an unmount") | after_a_crash
                figures["µs a name to list"] = seconds_of(lambda: os.listdir(mount / "kv")) / count * 1e6
                seconds = seconds_of(lambda: publish(mount, numbers, EVICTED))
                assert counts(mount)["evictions"] >= EVICTED - BATCH
                figures["µs to publish a file and evict one"] = seconds / EVICTED * 1e6
                yield figures | {"bytes of memory a file, at the peak": (mount.memory() - empty) / count}
        finally:
            mount.discard()
