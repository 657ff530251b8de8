"""The few CUDA driver calls that the client needs. The library is loaded on first use, and calls release the GIL."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import sys
from collections.abc import Iterator

_OUT_OF_MEMORY = 2
_CONTEXT_ATTRIBUTE, _ORDINAL_ATTRIBUTE = 1, 9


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
        number = errno.ENOMEM if code == _OUT_OF_MEMORY else errno.EIO
        raise CudaError(number, f"{function} failed with {name.value.decode() if name.value else code}")
    return code


def _device(ordinal: int) -> ctypes.c_int:
    device = ctypes.c_int()
    call("cuDeviceGet", ctypes.byref(device), ordinal)
    return device


@functools.cache
def primary_context(ordinal: int) -> int:
    """Creates the context if the process has none on that device."""
    context = ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _device(ordinal))
    return context.value or 0


@functools.cache
def device_uuid(ordinal: int) -> bytes:
    uuid = ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid_v2", uuid, _device(ordinal))
    return uuid.raw


def _has_primary_context(ordinal: int) -> bool:
    is_active = ctypes.c_int()
    call("cuDevicePrimaryCtxGetState", _device(ordinal), ctypes.byref(ctypes.c_uint()), ctypes.byref(is_active))
    return bool(is_active.value)


def context_in_use() -> int | None:
    """This thread's context, or else one that the process has. It never creates one, since a context takes GPU memory
    and does not survive a fork.
    """
    context, count = ctypes.c_void_p(), ctypes.c_int()
    try:
        call("cuCtxGetCurrent", ctypes.byref(context))
        if context.value:
            return context.value
        call("cuDeviceGetCount", ctypes.byref(count))
        torch = sys.modules.get("torch")
        # In a new thread torch's current device is 0, whichever the process uses, so the others are tried too.
        preferred = [torch.cuda.current_device()] if torch is not None and torch.cuda.is_initialized() else []
        return next(map(primary_context, filter(_has_primary_context, [*preferred, *range(count.value)])), None)
    except CudaError:
        return None


@contextlib.contextmanager
def using(context: int) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", ctypes.c_void_p(context))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def device_of(address: int) -> int:
    ordinal = ctypes.c_int()
    call("cuPointerGetAttribute", ctypes.byref(ordinal), _ORDINAL_ATTRIBUTE, ctypes.c_uint64(address))
    return ordinal.value


def context_of(address: int) -> int:
    """Memory from a pool, or mapped piece by piece, belongs to a device and to no context."""
    context = ctypes.c_void_p()
    with contextlib.suppress(CudaError):
        call("cuPointerGetAttribute", ctypes.byref(context), _CONTEXT_ATTRIBUTE, ctypes.c_uint64(address))
    return context.value or primary_context(device_of(address))


def export(address: int) -> tuple[bytes, int]:
    """The IPC handle of the allocation around `address`, and its base. Memory from a pool has none."""
    base, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), ctypes.create_string_buffer(64)
    call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address))
    call("cuIpcGetMemHandle", handle, base)
    return handle.raw, base.value


def allocate(size: int) -> int:
    address = ctypes.c_uint64()
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    return address.value


def page_lock(address: int, size: int) -> None:
    """Page-locks the memory for every context, and maps it so that streams can read it."""
    portable, mapped = 1, 2
    call("cuMemHostRegister_v2", ctypes.c_void_p(address), ctypes.c_size_t(size), portable | mapped)


def is_page_locked(host_address: int) -> bool:
    if _library() is None or (context := context_in_use()) is None:
        return False
    with using(context):
        return address_on_device(host_address) is not None


def await_all_devices() -> None:
    """Returns once every stream of this process has done what it has been given until now."""
    count = ctypes.c_int()
    call("cuDeviceGetCount", ctypes.byref(count))
    for ordinal in filter(_has_primary_context, range(count.value)):
        with using(primary_context(ordinal)):
            call("cuCtxSynchronize")


def address_on_device(host_address: int) -> int | None:
    """None unless the memory is page-locked."""
    address = ctypes.c_uint64()
    with contextlib.suppress(CudaError):
        call("cuMemHostGetDevicePointer_v2", ctypes.byref(address), ctypes.c_void_p(host_address), 0)
        return address.value
    return None
