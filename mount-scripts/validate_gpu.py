"""The work behind validate-gpu.sh."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import spillfs
from spillfs import aio
from spillfs._cuda import driver

SETUPS: dict[str, dict[str, str | bool]] = {
    "bounce": {"gpu_route": "bounce"},
    "default": {},
    "default, stream-ordered": {"cufile_stream": True},
    "cufile-direct": {"gpu_route": "cufile-direct"},
    "cufile-direct, stream-ordered": {"gpu_route": "cufile-direct", "cufile_stream": True},
}
#: File offset, offset in GPU memory, and length.
AWKWARD = [(0, 0, 1), (0, 4096, 8192), (4095, 3, 2), (123, 123, 1_000_001), (4096, 5, 900_000)]


class DeviceBytes:
    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}

    def store(self, data: bytes) -> None:
        driver.copy("HtoD", self.address, ctypes.cast(data, ctypes.c_void_p).value or 0, len(data))

    def load(self) -> bytes:
        host = ctypes.create_string_buffer(self.size)
        driver.copy("DtoH", ctypes.addressof(host), self.address, self.size)
        return host.raw


def require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"wrong bytes: {what}")


def speed(size: int, work: Callable[[], object]) -> str:
    started = time.perf_counter()
    work()
    return f"{size / (time.perf_counter() - started) / 1e9:.2f}"


def check_awkward_ranges(file: Path, gpu: DeviceBytes, data: bytes) -> None:
    window = DeviceBytes(gpu.address, 1 << 20)
    for offset, at, length in AWKWARD:
        part = DeviceBytes(gpu.address + at, length)
        window.store(bytes(window.size))
        spillfs.evict(file)
        spillfs.read(file, part, offset)
        expected = (bytes(at) + data[offset : offset + length]).ljust(window.size, b"\0")
        require(window.load() == expected, f"reading {length} bytes at {offset}")
        other = file.with_name(f"part-{offset}-{length}")
        spillfs.write(other, part, offset)
        require(
            other.read_bytes() == bytes(offset) + data[offset : offset + length], f"writing {length} bytes at {offset}"
        )


def check_torch(file: Path, device: int) -> None:
    import torch

    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        written = (torch.randn(2048, 2048, device="cuda") @ torch.randn(2048, 2048, device="cuda")).bfloat16().T
        read = torch.empty_like(written)
        spillfs.write(file, written)
        spillfs.read(file, read)
        require(torch.equal(written, read), "a torch tensor")


def check_setup(mount: spillfs.Mount, gpu: DeviceBytes, torch_device: int | None) -> list[str]:
    data, file, handle = os.urandom(gpu.size), mount / "data", aio.gds_handle()
    host = spillfs.default_pool().allocate(gpu.size)

    def read_then_copy() -> None:
        spillfs.read(file, host)
        driver.copy("HtoD", gpu.address, host.address, gpu.size)

    gpu.store(data)
    handle.pin_device_tensor(gpu)
    try:
        # The first transfers start the worker and register the memory.
        route = spillfs.write(mount / "warm-up", gpu).route
        spillfs.read(mount / "warm-up", host)
        writing = speed(gpu.size, lambda: spillfs.write(file, gpu))
        require(file.read_bytes() == data, "GPU to file")
        gpu.store(bytes(gpu.size))
        spillfs.evict(file)
        reading = speed(gpu.size, lambda: spillfs.read(file, gpu))
        require(gpu.load() == data, "file to GPU")
        spillfs.evict(file)
        baseline = speed(gpu.size, read_then_copy)
        check_awkward_ranges(file, gpu, data)
    finally:
        handle.unpin_device_tensor(gpu)
    if route == "host-copy":
        raise ValueError("the daemon cannot use this GPU; `spillfs doctor` may say why")
    if torch_device is not None:
        check_torch(mount / "tensor", torch_device)
    for notice in mount.stats()["notices"]:
        print(f"note: {notice}", file=sys.stderr)
    return [route, writing, reading, baseline]


def torch_has_cuda() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


def main() -> int:
    parser = argparse.ArgumentParser(prog="validate-gpu.sh")
    parser.add_argument("directory", type=Path, help="on the drive to test, and not on a spillfs mount")
    parser.add_argument("--size", type=int, default=1024, metavar="MIB")
    parser.add_argument("--device", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.size < 2 or not arguments.directory.is_dir():
        parser.error("the size is at least 2 MiB, and the directory must exist")
    row, failures, size = "{:32}{:22}{:>12}{:>12}{:>22}".format, 0, arguments.size << 20
    with contextlib.ExitStack() as stack:
        try:
            driver.call("cuInit", 0)
            stack.enter_context(driver.using(driver.primary_context(arguments.device)))
            gpu = DeviceBytes(stack.enter_context(driver.plain_allocation(size)), size)
        except OSError as error:
            sys.exit(f"validate-gpu.sh: there is no usable GPU: {error.strerror}")
        torch_device = arguments.device if torch_has_cuda() else None
        print(row("setup", "route taken", "write GB/s", "read GB/s", "read-then-copy GB/s"))
        for name, options in SETUPS.items():
            try:
                with (
                    tempfile.TemporaryDirectory(dir=arguments.directory) as home,
                    spillfs.mount(f"{home}/mount", f"{home}/store", cache="64M", no_learn=True, **options) as mount,
                ):
                    print(row(name, *check_setup(mount, gpu, torch_device)))
            except (OSError, ValueError) as error:
                print(f"{name:32}FAILED: {error}")
                failures += 1
    if torch_device is None:
        print("torch tensors were skipped: there is no torch with CUDA here")
    print(f"{len(SETUPS) - failures} passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
