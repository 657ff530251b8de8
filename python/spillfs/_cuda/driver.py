"""The few CUDA driver calls that the client needs. The library is loaded on first use."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import sys
import time
from collections.abc import Iterator

PORTABLE = 1
_NOT_READY, _DEVICE_ORDINAL, _NO_TIMING = 600, 9, 2


class CudaError(OSError):
    pass


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def call(function: str, *arguments: object, tolerate: int = 0) -> int:
    library = _library()
    if library is None:
        raise CudaError(errno.ENODEV, "libcuda.so.1 cannot be loaded")
    code: int = getattr(library, function)(*arguments)
    if code not in (0, tolerate):
        name = ctypes.c_char_p()
        library.cuGetErrorName(code, ctypes.byref(name))
        raise CudaError(errno.EIO, f"{function} failed with {name.value.decode() if name.value else code}")
    return code


def _device(ordinal: int) -> ctypes.c_int:
    device = ctypes.c_int()
    call("cuDeviceGet", ctypes.byref(device), ordinal)
    return device


@functools.cache
def primary_context(ordinal: int) -> int:
    context = ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _device(ordinal))
    return context.value or 0


@functools.cache
def device_uuid(ordinal: int) -> bytes:
    uuid = ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid_v2", uuid, _device(ordinal))
    return uuid.raw


def context_in_use() -> int | None:
    """Never starts CUDA: a context takes GPU memory, and cannot be forked."""
    context = ctypes.c_void_p()
    with contextlib.suppress(CudaError):
        call("cuCtxGetCurrent", ctypes.byref(context))
    torch = sys.modules.get("torch")
    if context.value is None and torch is not None and torch.cuda.is_initialized():
        return primary_context(torch.cuda.current_device())
    return context.value


@contextlib.contextmanager
def using(context: int) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", ctypes.c_void_p(context))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def device_of(address: int) -> int:
    ordinal = ctypes.c_int()
    call("cuPointerGetAttribute", ctypes.byref(ordinal), _DEVICE_ORDINAL, ctypes.c_uint64(address))
    return ordinal.value


def export(address: int) -> tuple[bytes, int] | None:
    """The IPC handle of the allocation around `address`, and its base. None if it cannot be exported."""
    base, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), ctypes.create_string_buffer(64)
    try:
        call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address))
        call("cuIpcGetMemHandle", handle, base)
    except CudaError:
        return None
    return handle.raw, base.value


@contextlib.contextmanager
def plain_allocation(size: int) -> Iterator[int]:
    address = ctypes.c_uint64()
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    try:
        yield address.value
    finally:
        call("cuMemFree_v2", address)


def copy(kind: str, to: int, source: int, size: int) -> None:
    """`kind` is DtoD, DtoH or HtoD. The copy has landed when this returns."""
    call(f"cuMemcpy{kind}_v2", ctypes.c_uint64(to), ctypes.c_uint64(source), ctypes.c_size_t(size))
    call("cuStreamSynchronize", None)


class CudaEvent:
    """The point that a stream's queue has reached now."""

    def __init__(self, context: int, stream: int) -> None:
        self._context = context
        self._event: ctypes.c_void_p | None = ctypes.c_void_p()
        with using(context):
            call("cuEventCreate", ctypes.byref(self._event), _NO_TIMING)
            call("cuEventRecord", self._event, ctypes.c_void_p(stream))

    def has_passed(self) -> bool:
        if self._event is not None:
            with using(self._context):
                if call("cuEventQuery", self._event, tolerate=_NOT_READY) == _NOT_READY:
                    return False
                call("cuEventDestroy_v2", self._event)
            self._event = None
        return True

    def wait(self) -> None:
        while not self.has_passed():
            time.sleep(0.0001)
