"""The checks of validate-gpu.sh that need only the CUDA driver. Each gives its figures, or raises."""

from __future__ import annotations

import concurrent.futures
import ctypes
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import spillfs
from spillfs import aio
from spillfs._cuda import driver
from spillfs._cuda.streams import side_stream

MIB = 1 << 20
#: File offset, offset in GPU memory, and length.
AWKWARD = [(0, 0, 1), (0, 4096, 8192), (4095, 3, 2), (123, 123, 1_000_001), (4096, 5, 900_000)]
CONCURRENT, ROUNDS = 8, 3
#: The variable that names the route which a check is meant to show.
WANTED_ROUTE = "VALIDATE_GPU_ROUTE"


class Skipped(Exception):
    """Says why a check cannot run here."""


class DeviceBytes:
    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}

    @classmethod
    def allocate(cls, size: int, *, from_pool: bool = False) -> DeviceBytes:
        """Memory from a pool has no IPC handle. Either kind lasts as long as the process."""
        if not from_pool:
            return cls(driver.allocate(size), size)
        address = ctypes.c_uint64()
        driver.call("cuMemAllocAsync", ctypes.byref(address), ctypes.c_size_t(size), None)
        return cls(address.value, size)

    def part(self, start: int, size: int) -> DeviceBytes:
        return DeviceBytes(self.address + start, size)

    def store(self, data: bytes) -> None:
        driver.call("cuMemcpyHtoD_v2", ctypes.c_uint64(self.address), data, ctypes.c_size_t(len(data)))
        # From pageable memory the call may return before the bytes have landed.
        driver.call("cuStreamSynchronize", None)

    def load(self) -> bytes:
        host = ctypes.create_string_buffer(self.size)
        driver.call("cuMemcpyDtoH_v2", host, ctypes.c_uint64(self.address), ctypes.c_size_t(self.size))
        return host.raw

    def fill_later(self, byte: int, stream: int) -> None:
        size = ctypes.c_size_t(self.size)
        driver.call("cuMemsetD8Async", ctypes.c_uint64(self.address), byte, size, ctypes.c_void_p(stream))


def enter(device: int) -> int:
    try:
        driver.call("cuInit", 0)
        context = driver.primary_context(device)
    except OSError as error:
        raise Skipped(f"there is no usable GPU: {error.strerror}") from None
    driver.call("cuCtxSetCurrent", ctypes.c_void_p(context))
    return context


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"wrong bytes: {what}")


def speed(size: int, work: Callable[[], object], before: Callable[[], object] = lambda: None) -> str:
    seconds = []
    for _ in range(ROUNDS):
        before()
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return f"{size / statistics.median(seconds) / 1e9:.2f} GB/s"


def drop_from_cache(file: Path) -> None:
    if (file.parent / ".spillfs").exists():
        return spillfs.evict(file)
    with open(file, "rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def awkward_ranges(file: Path, gpu: DeviceBytes, data: bytes) -> None:
    window = gpu.part(0, MIB)
    for offset, at, length in AWKWARD:
        part, other = gpu.part(at, length), file.with_name("part")
        window.store(bytes(window.size))
        drop_from_cache(file)
        spillfs.read(file, part, offset)
        expected = (bytes(at) + data[offset : offset + length]).ljust(window.size, b"\0")
        require(window.load() == expected, f"reading {length} bytes at {offset}")
        spillfs.write(other, part, offset)
        require(other.read_bytes() == bytes(offset) + expected[at:][:length], f"writing {length} bytes at {offset}")
        other.unlink()


def concurrent_transfers(directory: Path, gpu: DeviceBytes, data: bytes) -> None:
    size = gpu.size // CONCURRENT - 1
    parts = {directory / f"share{index}": gpu.part(index * size, size) for index in range(CONCURRENT)}
    for start, before in ((spillfs.write_async, data[: gpu.size]), (spillfs.read_async, bytes(gpu.size))):
        gpu.store(before)
        for future in concurrent.futures.as_completed([start(file, part) for file, part in parts.items()]):
            future.result()
    expected = data[: size * CONCURRENT]
    require(b"".join(file.read_bytes() for file in parts) == expected, "concurrent writes")
    require(gpu.load()[: len(expected)] == expected, "concurrent reads")
    for file in parts:
        file.unlink()


def stream_order(file: Path, gpu: DeviceBytes, data: bytes, context: int) -> None:
    """A transfer follows the work on its stream, and a stream follows a read."""
    other, half = file.with_name("ordered"), gpu.size // 2
    with side_stream(context) as stream:
        late = gpu.part(0, gpu.size)
        late.__cuda_array_interface__["stream"] = stream.handle
        for byte in range(64):
            late.fill_later(byte, stream.handle)
        spillfs.write(other, late)
        require(other.read_bytes() == bytes([byte]) * gpu.size, "a write behind work on its stream")
        drop_from_cache(file)
        reading = spillfs.read_async(file, gpu.part(0, half), stream=stream.handle)
        stream.copy("DtoD", gpu.address + half, gpu.address, half).wait()
        require(gpu.load()[half : 2 * half] == data[:half], "work on a stream behind a read")
        reading.result()
    other.unlink()


def route(directory: Path, device: int, size: int) -> dict[str, str]:
    context, data, file, handle = enter(device), os.urandom(size), directory / "data", aio.gds_handle()
    gpu = DeviceBytes.allocate(size)
    gpu.store(data)
    handle.pin_device_tensor(gpu)
    taken = spillfs.write(file, gpu).route
    require(file.read_bytes() == data, "GPU to file")
    figures = {"route": taken, "write": speed(size, lambda: spillfs.write(file, gpu))}
    gpu.store(bytes(size))
    figures["read"] = speed(size, lambda: spillfs.read(file, gpu), lambda: drop_from_cache(file))
    require(gpu.load() == data, "file to GPU")
    gpu.store(bytes(size))
    drop_from_cache(file)
    # Unlike `read`, this asks for GPUDirect even on a volume with checksums.
    require(handle.sync_pread(gpu, file) == 1 and gpu.load() == data, "file to GPU, as with use_gds")
    figures["use_gds"] = str(handle.last_route)
    handle.unpin_device_tensor(gpu)
    small = min(size, 128 * MIB)
    pinned, pooled = DeviceBytes.allocate(small), DeviceBytes.allocate(small, from_pool=True)
    handle.pin_device_tensor(pinned)
    for memory in (gpu.part(0, small), pinned, pooled):
        awkward_ranges(file, memory, data)
        concurrent_transfers(directory, memory, data)
        stream_order(file, memory, data, context)
    handle.unpin_device_tensor(pinned)
    reason, wanted = spillfs.gpu_route(directory, device).reason, os.environ.get(WANTED_ROUTE)
    if wanted and taken.removesuffix("-compat") != wanted:
        raise Skipped(f"the bytes were right, but took the route {taken} and not {wanted}; the report says why")
    return figures | {"reason": reason}


def pinned_copy(directory: Path, device: int, size: int) -> dict[str, str]:
    """The baseline: one page-locked buffer, with file I/O and the copy one after the other."""
    context, file = enter(device), directory / "data"
    gpu, host = DeviceBytes.allocate(size), spillfs.default_pool().allocate(size)
    gpu.store(os.urandom(size))
    with side_stream(context) as stream:

        def to_gpu() -> None:
            stream.copy("HtoD", gpu.address, host.address, size).wait()

        def write() -> None:
            stream.copy("DtoH", host.address, gpu.address, size).wait()
            spillfs.write(file, host)

        write()
        return {
            "write": speed(size, write),
            "read": speed(size, lambda: (spillfs.read(file, host), to_gpu()), lambda: drop_from_cache(file)),
            "the copy alone": speed(size, to_gpu),
        }


def kvikio(directory: Path, device: int, size: int) -> dict[str, str]:
    try:
        from kvikio import CuFile
    except ImportError:
        raise Skipped("kvikio is not installed") from None
    enter(device)
    gpu, file = DeviceBytes.allocate(size), directory / "data"
    gpu.store(os.urandom(size))
    with CuFile(file, "w") as opened:
        opened.write(gpu)
        writing = speed(size, lambda: opened.write(gpu))
    with CuFile(file, "r") as opened:
        return {"write": writing, "read": speed(size, lambda: opened.read(gpu), lambda: drop_from_cache(file))}
