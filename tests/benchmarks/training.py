"""The rows that need torch and DeepSpeed."""

import os

import safetensors.torch
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder
from pairing import MIB, SIZE, mounted, plain

from spillfs import aio

#: As in the ZeRO-3 workload: 1 MiB blocks, eight in flight, overlapped.
HANDLE = (MIB, 8, False, True, 1)
BYTES = torch.empty(0, dtype=torch.uint8)


def native_handle():
    return AsyncIOBuilder().load(verbose=False).aio_handle(*HANDLE)


def swap(place, handle, tensor_size, is_write):
    """A file a tensor, overwritten in place, each submitted and waited for."""
    tensor = handle.new_cpu_locked_tensor(tensor_size, BYTES).fill_(7)
    paths = [str(place.path / f"{tensor_size}-{index}") for index in range(SIZE // tensor_size)]

    def move(start):
        for path in paths:
            assert start(tensor, path, 0) == 0 and handle.wait() == 1

    move(handle.async_pwrite)
    os.sync()
    return lambda: place.timed(SIZE, lambda: move(handle.async_pwrite if is_write else handle.async_pread))


def handles():
    for size in (1, 16, 512):
        with mounted() as ours, plain() as drive:
            for work in ("read", "write"):
                sides = ((ours, aio.aio_handle(*HANDLE)), (drive, native_handle()))
                runs = [swap(place, handle, size * MIB, work == "write") for place, handle in sides]
                yield f"DeepSpeed handle, {size} MiB, {work}", *runs


def checkpoints():
    size = 2 * SIZE
    weights = {str(index): torch.full((size // 64 // 4,), float(index)) for index in range(64)}

    def save(place):
        def work():
            with open(place.path / "model.pt", "wb") as file:
                torch.save(weights, file)
                file.flush()
                os.fsync(file.fileno())

        return lambda: (place.clear(), place.timed(size, work))[1]

    def load(place, name, loader):
        def work():
            # Mapped tensors are only read when they are touched.
            assert sum(tensor[:: 4096 // 4].sum() for tensor in loader(place.path / name).values()) > 0

        return lambda: (place.make_cold(), place.timed(size, work))[1]

    with mounted(cache=size // 8) as ours, plain() as drive:
        yield "torch.save with fsync", save(ours), save(drive)
        yield "cold torch.load", *(load(place, "model.pt", torch.load) for place in (ours, drive))
        for place in (ours, drive):
            place.clear()
            safetensors.torch.save_file(weights, place.path / "model")
        yield (
            "cold safetensors load",
            *(load(place, "model", safetensors.torch.load_file) for place in (ours, drive)),
        )
