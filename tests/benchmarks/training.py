"""The rows that need torch and DeepSpeed."""

import os
import time

import accelerate
import safetensors.torch
import torch
import transformers
from deepspeed.ops.op_builder import AsyncIOBuilder
from pairing import MIB, SIZE, mounted, plain

import spillfs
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


def empty_the_pool():
    """As in a new process. The daemon frees the memory, which must not fall into the next run."""
    spillfs.default_pool().empty()
    spillfs.disconnect()


def checkpoints(*, only_ours=False):
    size = 2 * SIZE
    weights = {str(index): torch.full((size // 64 // 4,), float(index)) for index in range(64)}

    def save(place, saver):
        def work():
            saver(weights, place.path / "model")
            with open(place.path / "model", "rb") as file:
                os.fsync(file.fileno())

        return lambda: (place.clear(), empty_the_pool(), place.timed(size, work))[-1]

    def load(place, loader):
        def work():
            started, tensors = time.perf_counter(), loader(place.path / "model")
            # Mapped tensors are only read when they are touched.
            assert sum(tensor[:: 4096 // 4].sum() for tensor in tensors.values()) > 0
            return time.perf_counter() - started

        return lambda: (place.make_cold(), empty_the_pool(), place.timed(size, work))[-1]

    stock_save, stock_load = safetensors.torch.save_file, safetensors.torch.load_file
    with mounted(cache=size // 8) as ours, plain() as drive:
        if not only_ours:
            yield "torch.save with fsync", save(ours, torch.save), save(drive, torch.save)
            yield "cold torch.load", load(ours, torch.load), load(drive, torch.load)
        yield "spillfs.save, against safetensors with fsync", save(ours, spillfs.save), save(drive, stock_save)
        yield "cold spillfs.load, against safetensors", load(ours, spillfs.load), load(drive, stock_load)
        if not only_ours:
            yield "cold safetensors load", load(ours, stock_load), load(drive, stock_load)


def checkpoints_on_the_disk():
    for name, *sides in checkpoints(only_ours=True):
        yield f"disk: {name}", *sides


def disk_offload():
    """accelerate maps each weight's file anew in every forward."""

    def forward(place):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
        size, tokens = sum(weight.nbytes for weight in model.parameters()), torch.arange(8)[None]
        accelerate.disk_offload(model, place.path, execution_device="cpu")
        work = torch.no_grad()(lambda: model(tokens))
        work()
        return lambda: place.timed(size, work)

    with mounted(cache="auto", learns=True) as ours, plain() as drive:
        yield "GPT-2 under accelerate's disk offload", forward(ours), forward(drive)
