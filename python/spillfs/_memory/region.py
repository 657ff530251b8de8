"""Sees any buffer, array or tensor as one run of bytes. Neither numpy nor torch is ever imported here."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .._cuda import driver
from .._cuda.streams import CudaEvent
from .buffer import Buffer


class Memory(NamedTuple):
    #: Keeps the bytes alive.
    owner: Any
    #: Zero for read-only memory that only gives a view.
    address: int
    nbytes: int
    #: For a read into a copy: puts the bytes where they belong.
    copy_back: Callable[[], object] | None = None
    #: For GPU memory: the stream whose work comes first.
    stream: int | None = None
    #: If set, the transfer waits for these events, and not for all of that stream's work so far.
    ready: tuple[CudaEvent, ...] = ()

    def after_work_on(self, streams: Iterable[int]) -> Memory:
        """GPU memory that is ready once those streams have done what they have been given until now."""
        context = driver.context_of(self.address)
        return self._replace(ready=tuple(CudaEvent(context, stream) for stream in streams))

    def view(self) -> memoryview:
        if isinstance(self.owner, memoryview):
            return self.owner
        return memoryview((ctypes.c_ubyte * self.nbytes).from_address(self.address)).cast("B")


def memory_of(thing: Any, *, writable: bool) -> Memory:
    """Elements are in row-major order whatever their strides."""
    if isinstance(thing, Memory):
        return thing
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(thing, torch.Tensor):
        return _of_tensor(torch, thing, writable)
    if numpy is not None and isinstance(thing, numpy.ndarray):
        return _of_array(numpy, thing, writable)
    if hasattr(thing, "__cuda_array_interface__"):
        return _of_cuda_array(thing, writable)
    return _of_view(memoryview(thing.data if isinstance(thing, Buffer) else thing), writable)


def address_of(thing: Any) -> int:
    return int(thing.data_ptr()) if hasattr(thing, "data_ptr") else memory_of(thing, writable=False).address


def _read_only() -> TypeError:
    return TypeError("cannot read into read-only memory")


def _of_tensor(torch: Any, tensor: Any, writable: bool) -> Memory:
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError(f"only dense CPU and CUDA tensors can be moved, not {tensor.layout} on {tensor.device}")
    if hasattr(tensor, "_as_plain"):
        if writable:
            raise TypeError("cannot read into an offloaded tensor; read into another, and copy that")
        tensor = tensor._as_plain()
    stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
    # Detached, since the caller may point `tensor.data` elsewhere while the transfer runs.
    flat = original = tensor.detach()
    copy_back = None
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        flat = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if writable:
            copy_back = functools.partial(_copy_tensor, torch, original, flat)
        else:
            flat.copy_(original)
    return Memory(flat, flat.data_ptr(), flat.nbytes, copy_back, None if stream is None else stream.cuda_stream)


def _copy_tensor(torch: Any, to: Any, source: Any) -> None:
    with torch.inference_mode(to.is_inference()):
        if not to.is_cuda:
            to.copy_(source)
            return
        # Select the device first. Leaving a stream restores the previous device, which in a new thread is 0, and that
        # would create a context on GPU 0.
        with torch.cuda.device(to.device), torch.cuda.stream(torch.cuda.Stream(to.device)):
            to.copy_(source)
            copied = torch.cuda.Event(blocking=True)
            copied.record()
        copied.synchronize()


def _of_array(numpy: Any, array: Any, writable: bool) -> Memory:
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects has no bytes to move")
    if writable and not array.flags.writeable:
        raise _read_only()
    flat, copy_back = array, None
    if not array.flags.c_contiguous:
        flat = numpy.empty(array.shape, array.dtype) if writable else numpy.ascontiguousarray(array)
        copy_back = functools.partial(numpy.copyto, array, flat) if writable else None
    return Memory(flat, flat.ctypes.data, flat.nbytes, copy_back)


def _of_cuda_array(array: Any, writable: bool) -> Memory:
    interface = array.__cuda_array_interface__
    address, is_read_only = interface["data"]
    if writable and is_read_only:
        raise _read_only()
    shape, item_size = tuple(interface["shape"]), int(interface["typestr"][2:])
    dense = tuple(item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if tuple(interface.get("strides") or dense) != dense:
        raise TypeError("a CUDA array must be contiguous, unless it is a torch tensor")
    return Memory(array, address, item_size * math.prod(shape), stream=interface.get("stream") or 0)


def _of_view(view: memoryview, writable: bool) -> Memory:
    if writable and view.readonly:
        raise _read_only()
    if view.nbytes == 0:
        return Memory(memoryview(bytearray()), 0, 0)
    flat, copy_back = view.cast("B") if view.c_contiguous else memoryview(bytearray(view)), None
    if writable and not view.c_contiguous:
        if view.ndim != 1:
            raise TypeError("a buffer with several dimensions must be contiguous, unless it is an array or tensor")
        element: Any = view.format
        copy_back = functools.partial(view.__setitem__, slice(None), flat.cast(element))
    address = 0 if flat.readonly else ctypes.addressof(ctypes.c_char.from_buffer(flat))
    return Memory(flat, address, flat.nbytes, copy_back)
