"""Puts an offloaded model's rings in the CUDA double's memory, and its operators on the double's streams.

torch still computes on the CPU. But an operator's result reaches device memory only when something waits for its
stream, and its operands are copied again at that time. So a transfer that starts too early either moves old bytes, or
changes an operand, as it would on a GPU. Transfers take the real GPU routes.
"""

import contextlib
import ctypes
import mmap

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import spillfs
from spillfs._cuda import driver, streams
from spillfs._memory import region
from spillfs.torch import _host_tier, _staging
from spillfs.torch._model import window
from spillfs.torch._optimizer import stream as state_stream

from .cuda_client import DEVICE, new_stream
from .system import MIB

GPU = torch.device("cuda", DEVICE)
#: By the addresses at which the CPU sees an allocation: its address on the device.
_allocations = {}
_current = []


class Stream:
    """As much of `torch.cuda.Stream` as the package uses."""

    def __init__(self, _device=None):
        self.queue = streams.Stream(driver.primary_context(DEVICE), new_stream())
        #: The addresses that its operators have yet to write.
        self.unwritten = []

    def wait_stream(self, other):
        self.queue.wait_for(other.queue.event())
        self.unwritten += other.unwritten

    def synchronize(self):
        self.queue.event().wait()
        self.unwritten = []


class Event:
    def __init__(self, **_):
        pass

    def record(self, stream):
        self.synchronize = stream.queue.event().wait


@contextlib.contextmanager
def on_stream(stream):
    _current.append(stream)
    yield
    _current.pop()


def _allocate(nbytes, _place):
    find = ctypes.CDLL("libcuda.so.1").double_bytes
    find.restype, address = ctypes.c_void_p, driver.allocate(nbytes)
    seen_at = find(ctypes.c_uint64(address), ctypes.c_size_t(nbytes), None)
    _allocations[range(seen_at, seen_at + nbytes)] = address
    return torch.frombuffer((ctypes.c_ubyte * nbytes).from_address(seen_at), dtype=torch.uint8)


def _on_device(address):
    return next((base + address - seen.start for seen, base in _allocations.items() if address in seen), None)


def _device_spans(values):
    spans = []
    for tensor in tree_leaves(values):
        if isinstance(tensor, torch.Tensor) and tensor.numel() and _on_device(tensor.data_ptr()):
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append(range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize))
    return spans


class _DeviceRing(_staging.TensorRing):
    def __init__(self):
        super().__init__()
        self._allocate = _allocate


class LateOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self._operands = 0, []
        self._pinned, self._used = spillfs.BufferPool().allocate(32 * MIB), 0

    def _staging(self, nbytes):
        self._used += nbytes + -nbytes % mmap.PAGESIZE
        return self._pinned.address + self._used - nbytes

    def check_operands(self):
        driver.await_all_devices()
        for operator, at_launch, later in self._operands:
            assert ctypes.string_at(later, len(at_launch)) == at_launch, f"an operand changed before {operator} had run"
        self._operands, self._used = [], 0

    def __torch_dispatch__(self, operator, types, given=(), named=None):
        named = named or {}
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        is_launch = not (operator.is_view or torch.Tag.inplace_view in operator.tags)
        if not is_launch or not (spans := _device_spans((given, named))):
            return operator(*given, **named)
        stream = _current[-1]
        if operator is torch.ops.aten.copy_.default and given[2:] == (True,):
            to, source = (each.data_ptr() for each in given[:2])
            kind = "HtoD" if _on_device(to) else "DtoH"
            stream.queue.copy(kind, _on_device(to) or to, _on_device(source) or source, given[0].nbytes)
            return given[0]
        if self._used > 24 * MIB:
            self.check_operands()
        is_stale = any(span.start < it.stop and it.start < span.stop for span in spans for it in stream.unwritten)
        # A result lies in device memory for a moment at its launch, when another thread could run earlier operators.
        if is_stale or operator._schema.is_mutable:
            stream.synchronize()
        return self._launch(stream, spans, operator, given, named)

    def _launch(self, stream, spans, operator, given, named):
        self.launches += 1
        before = {span: ctypes.string_at(span.start, len(span)) for span in spans}
        for span, at_launch in before.items():
            self._operands.append((operator, at_launch, later := self._staging(len(span))))
            stream.queue.copy("DtoH", later, _on_device(span.start), len(span))
        result = operator(*given, **named)
        changed = [span for span in before if ctypes.string_at(span.start, len(span)) != before[span]]
        for span in changed:
            ctypes.memmove(staged := self._staging(len(span)), span.start, len(span))
            stream.queue.copy("HtoD", _on_device(span.start), staged, len(span))
        for span in changed:
            ctypes.memmove(span.start, before[span], len(span))
        stream.unwritten += changed
        return result


def install():
    """For the rest of this process."""
    of_tensor, start_copy, make_window = region._of_tensor, _host_tier._start_copy, window.Window.__init__

    def memory_of_tensor(*given):
        memory = of_tensor(*given)
        address = _on_device(memory.address)
        return memory._replace(address=address, stream=_current[-1].queue.handle) if address else memory

    _current.append(Stream())
    region._of_tensor = memory_of_tensor
    window.TensorRing = state_stream.TensorRing = _DeviceRing
    window.Window.__init__ = lambda self, directory, _: make_window(self, directory, GPU)
    _host_tier._start_copy = lambda to, source, _: start_copy(to, source, GPU)
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.stream = Stream, Event, on_stream
    torch.cuda.current_stream = lambda _: _current[-1]
