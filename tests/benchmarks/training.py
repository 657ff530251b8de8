"""The rows that need torch and DeepSpeed."""

import itertools
import os
import time

import safetensors.torch
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder
from pairing import MIB, SIZE, Run, mounted, plain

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


class Replay:
    """A ZeRO-3 step over 3.5 GiB: bf16 parameters, and fp32 weights, moments and gradients for each layer."""

    LAYERS, PARAMETERS, STATE = 25, 16 * MIB, 32 * MIB
    WORKING_SET = LAYERS * (PARAMETERS + 4 * STATE)

    def __init__(self, place, handle):
        self.place, self.handle, self.seconds_per_byte = place, handle, 0.0
        self.buffers = [handle.new_cpu_locked_tensor(self.STATE, BYTES).fill_(7) for _ in range(4)]
        for layer, kind in itertools.product(range(self.LAYERS), "pwmvg"):
            self.move(handle.async_pwrite, layer, kind)

    def move(self, start, layer, kinds):
        """Gives the bytes, and the seconds that submitting and waiting took."""
        tensors = [
            buffer[: self.PARAMETERS if kind == "p" else None]
            for buffer, kind in zip(self.buffers, kinds, strict=False)
        ]
        started = time.perf_counter()
        for tensor, kind in zip(tensors, kinds, strict=True):
            assert start(tensor, f"{self.place.path}/{kind}{layer}", 0) == 0
        assert self.handle.wait() == len(kinds)
        return sum(tensor.numel() for tensor in tensors), time.perf_counter() - started

    def step(self):
        layers, moved, blocked = range(self.LAYERS), 0, 0.0
        forward = [(layer, "p", "") for layer in layers]
        backward = [(layer, "p", "g") for layer in reversed(layers)]
        for layer, reads, writes in forward + backward + [(layer, "wmvg", "wmvp") for layer in layers]:
            size = sum(self.PARAMETERS if kind == "p" else self.STATE for kind in reads + writes)
            blocked += self.move(self.handle.async_pread, layer, reads)[1]
            # The GPU computes, for as long as the native handle takes over this layer's I/O.
            time.sleep(size * self.seconds_per_byte)
            blocked += self.move(self.handle.async_pwrite, layer, writes)[1] if writes else 0
            moved += size
        return Run(moved, blocked)


def replayed_steps():
    variants = (
        ("default flush", "close", True),
        ("`--flush lazy`", "lazy", True),
        ("`--flush lazy --no-learn`", "lazy", False),
    )
    with plain() as drive:
        native = Replay(drive, native_handle())
        unpaused = native.step()
        native.seconds_per_byte = unpaused.seconds / unpaused.bytes
        for name, flush, learns in variants:
            with mounted("--flush", flush, cache=Replay.WORKING_SET // 4, learns=learns) as ours:
                replay = Replay(ours, aio.aio_handle(*HANDLE))
                replay.seconds_per_byte = native.seconds_per_byte
                for _ in range(3 if learns else 1):
                    replay.step()
                yield f"replayed step, {name}", replay.step, native.step
