"""Streams, and the events that order them without stopping the device."""

from __future__ import annotations

import collections
import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from .driver import call, using

_NOT_READY = 600
_BLOCKING_SYNC, _NO_TIMING = 1, 2
_NON_BLOCKING = 1


class CudaEvent:
    """The point that a stream's queue has reached now."""

    def __init__(self, context: int, stream: int) -> None:
        self._context, self.handle = context, ctypes.c_void_p()
        with using(context):
            call("cuEventCreate", ctypes.byref(self.handle), _BLOCKING_SYNC | _NO_TIMING)
            call("cuEventRecord", self.handle, ctypes.c_void_p(stream))

    def has_passed(self) -> bool:
        with using(self._context):
            return call("cuEventQuery", self.handle, tolerate=_NOT_READY) != _NOT_READY

    def wait(self) -> None:
        """The thread sleeps meanwhile."""
        with using(self._context):
            call("cuEventSynchronize", self.handle)

    def __del__(self) -> None:
        # As the interpreter ends, the driver or this module may have gone first.
        try:  # noqa: SIM105
            call("cuEventDestroy_v2", self.handle)
        except Exception:
            pass


class Stream(NamedTuple):
    """Its context must be current. Each call only queues."""

    context: int
    handle: int

    def event(self) -> CudaEvent:
        return CudaEvent(self.context, self.handle)

    def wait_for(self, event: CudaEvent) -> None:
        call("cuStreamWaitEvent", ctypes.c_void_p(self.handle), event.handle, 0)

    def wait_until_set(self, flag_address: int) -> None:
        call("cuStreamWaitValue32_v2", ctypes.c_void_p(self.handle), ctypes.c_uint64(flag_address), 1, 0)

    def copy(self, kind: Literal["HtoD", "DtoH", "DtoD"], to: int, source: int, size: int) -> CudaEvent:
        ends = ctypes.c_uint64(to), ctypes.c_uint64(source)
        call(f"cuMemcpy{kind}Async_v2", *ends, ctypes.c_size_t(size), ctypes.c_void_p(self.handle))
        try:
            return self.event()
        except OSError:
            # After the error the caller may reuse both buffers, so the copy must be over.
            call("cuStreamSynchronize", ctypes.c_void_p(self.handle))
            raise


def handle_of(stream: Any) -> int:
    """The CUDA handle of a `torch.cuda.Stream`, a `torch.Stream`, or a raw handle."""
    return int(stream.cuda_stream if hasattr(stream, "cuda_stream") else getattr(stream, "native_handle", stream))


_idle: collections.defaultdict[int, list[Stream]] = collections.defaultdict(list)


@contextlib.contextmanager
def side_stream(context: int) -> Iterator[Stream]:
    """A stream that nobody else uses meanwhile, with its context current."""
    with using(context):
        try:
            stream = _idle[context].pop()
        except IndexError:
            handle = ctypes.c_void_p()
            call("cuStreamCreate", ctypes.byref(handle), _NON_BLOCKING)
            stream = Stream(context, handle.value or 0)
        try:
            yield stream
        finally:
            _idle[context].append(stream)
