"""A read that a CUDA stream waits for, so that its caller need not.

The file is read into page-locked memory. The stream waits for a flag there, and then copies. Setting the flag takes no
CUDA call, since any might block behind the very stream that waits.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Callable
from concurrent.futures import Future

from ..._base.interrupts import RunningFuture
from ..._base.operation import Operation, Result, WatchedFuture, in_thread
from ..._control import order
from ..._control.location import Location
from ..._cuda import driver
from ..._cuda.streams import Stream
from ..._memory.pool import GrowingPool
from ..._memory.region import Memory
from .choice import HOST_COPY

#: Not a number, in every floating-point type that has one.
_FAILED_BYTE = 0xFF
_pool = GrowingPool()


#: Reads that are under way, or whose failure may not have been seen.
_unchecked: dict[WatchedFuture[Result], None] = {}


def _raise_unseen_failure() -> None:
    for future in [future for future in list(_unchecked) if future.done()]:
        _unchecked.pop(future, None)
        if future.unseen:
            future.result()


def read_for_stream(
    locate: Callable[[], Location],
    offset: int,
    memory: Memory,
    handle: int,
    start_read: Callable[[memoryview], Operation[Result]],
) -> Future[Result]:
    _raise_unseen_failure()
    # The read itself says what is wrong with the file.
    with contextlib.suppress(OSError):
        location = locate()
        with order.guard.lock:
            preceding = order.preceding(location, False, offset, offset + memory.nbytes)
        # Wait for earlier writes here. They may still have copies to queue, which the GPU could order behind the
        # waiting stream, and that would deadlock.
        order.wait_for(preceding)
    stream = Stream(driver.context_of(memory.address), handle)
    with driver.using(stream.context):
        at = mmap.PAGESIZE + offset % mmap.PAGESIZE
        staging = _pool.allocate(at + memory.nbytes)
        flag = ctypes.c_uint32.from_address(staging.address)
        released: RunningFuture[None] = RunningFuture()
        flag.value = 0

        def release_stream(reading: Future[Result]) -> None:
            if reading.exception():
                ctypes.memset(staging.address + at, _FAILED_BYTE, memory.nbytes)
            flag.value = 1
            released.set_result(None)

        reading = start_read(staging.data[at:]).future()
        reading.add_done_callback(release_stream)
        try:
            if memory.stream != handle:
                stream.wait_for(Stream(stream.context, memory.stream or 0).event())
            if not _queue_wait(stream, staging.address):
                released.result()
            copied = stream.copy("HtoD", memory.address, staging.address + at, memory.nbytes)
        except BaseException:
            # The stream may yet use the staging memory.
            _never_reused.append(staging)
            raise

    def finish() -> Result:
        released.result()
        copied.wait()
        staging.release()
        return reading.result()._replace(nbytes=memory.nbytes, route=HOST_COPY)

    future = WatchedFuture(in_thread(finish, "stream-reads").future())
    _unchecked[future] = None
    return future


def _queue_wait(stream: Stream, flag_address: int) -> bool:
    """False if the memory is pageable, or the GPU has no such call."""
    with contextlib.suppress(driver.CudaError):
        if (on_device := driver.address_on_device(flag_address)) is not None:
            stream.wait_until_set(on_device)
            return True
    return False


_never_reused: list[object] = []
