"""What the default cache takes and gives. Each figure is one number a round."""

import os
import re
import time
from pathlib import Path

from pairing import MIB, mounted, run, scratch
from zero3 import memory

import spillfs


def memory_for_a_small_job():
    with mounted(cache="auto", learns=True) as place:
        (place.path / "file").write_bytes(os.urandom(16 * MIB))
        (place.path / "file").read_bytes()
        return memory(place.pid, "VmHWM") / MIB


def seconds_to_mount(cache):
    with scratch() as home:
        started = time.perf_counter()
        run("spillfs", "mount", home / "mount", f"--store={home}/store", f"--cache={cache}")
        seconds = time.perf_counter() - started
        run("spillfs", "unmount", home / "mount")
        return seconds


def share_of_a_loop_from_the_drive():
    free = int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
    pieces, buffer = free * 3 // 2 // (8 * MIB), bytearray(os.urandom(8 * MIB))
    with mounted(cache="auto", learns=True) as place:
        with open(place.path / "file", "wb", buffering=0) as file:
            for _ in range(pieces):
                file.write(buffer)
        for _ in range(4):
            before = spillfs.stats(place.path)["stores"][0]["read_bytes"]
            with open(place.path / "file", "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        return (spillfs.stats(place.path)["stores"][0]["read_bytes"] - before) / (pieces * len(buffer))


def times_a_shard_is_moved():
    import safetensors.torch
    import torch

    with mounted(cache="auto", learns=True) as place:
        shard, tensors = place.path / "shard", {f"layer.{index}": torch.ones(3 << 16) for index in range(144)}
        safetensors.torch.save_file(tensors, shard)
        for name in tensors:
            with safetensors.safe_open(shard, "pt") as file:
                assert file.get_tensor(name).sum() == 3 << 16
        return spillfs.stats(place.path)["mount"]["read_bytes"] / shard.stat().st_size


#: With the most rounds that each is worth.
FIGURES = {
    "MiB that the daemon takes for a job that stores 16 MiB": (memory_for_a_small_job, 99),
    "seconds until a mount is ready": (lambda: seconds_to_mount("auto"), 99),
    "the same with `--cache 16G`": (lambda: seconds_to_mount("16G"), 99),
    "times that a shard of 108 MiB is moved, if it is opened for each of 144 tensors": (times_a_shard_is_moved, 99),
    "share from the disk of the fourth pass over 1.5 times the free memory": (share_of_a_loop_from_the_drive, 1),
}
