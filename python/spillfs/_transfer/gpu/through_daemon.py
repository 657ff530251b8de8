"""The route to GPUDirect: the daemon opens this process's GPU memory, and keeps it open between transfers."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref

from ..._base.errors import TransferError
from ..._base.interrupts import ForkSafeLock
from ..._control.connection import Connection
from ..._cuda import driver
from ..._cuda.streams import CudaEvent, Stream
from ..._memory.region import Memory
from ..._memory.staging import StagingRing
from ..request import Request
from .pipeline import CHUNK_SIZE, Chunk, Wait

_MOST_BUFFERS = 8


class Exported:
    """GPU memory that must stay allocated until `close`, since a daemon may have it open."""

    def __init__(self, address: int, nbytes: int, owner: object = None) -> None:
        self.address, self.nbytes, self._owner = address, nbytes, owner
        self._numbers: weakref.WeakKeyDictionary[Connection, int] = weakref.WeakKeyDictionary()
        self.holders: weakref.WeakSet[object] = weakref.WeakSet()
        #: Held to use it, and to close it.
        self.lock = threading.RLock()

    @functools.cached_property
    def handle_and_base(self) -> tuple[bytes, int]:
        return driver.export(self.address)

    def start(self, request: Request, address: int, connection: Connection, descriptor: int) -> Wait:
        handle, base = self.handle_and_base
        if connection not in self._numbers:
            device = driver.device_uuid(driver.device_of(self.address))
            command = f"register-gpu device={device.hex()} handle={handle.hex()}".encode()
            self._numbers[connection] = int(connection.call(command, request.name)[b"buffer"])
        return request.start_on(connection, descriptor, self._numbers[connection], address - base)

    def close(self) -> None:
        with self.lock:
            while self._numbers:
                connection, number = self._numbers.popitem()
                with contextlib.suppress(TransferError):
                    connection.call(b"unregister buffer=%d" % number)


_guard = ForkSafeLock()
_pins: dict[int, Exported] = {}
os.register_at_fork(after_in_child=_pins.clear)
#: By context.
_staging: dict[int, StagingRing[Exported]] = {}


def pin(memory: Memory, holder: object) -> None:
    """The pin lasts until `unpin`, or until all its holders have been garbage-collected."""
    unpin_abandoned()
    with _guard.lock:
        _pins.setdefault(memory.address, Exported(memory.address, memory.nbytes, memory)).holders.add(holder)


def unpin_abandoned() -> None:
    """The garbage collector cannot unpin memory itself, since it may run while any lock is held."""
    with _guard.lock:
        abandoned = [_pins.pop(address) for address, pinned in list(_pins.items()) if not pinned.holders]
    for pinned in abandoned:
        pinned.close()


def unpin(address: int) -> bool:
    with _guard.lock:
        pinned = _pins.pop(address, None)
    if pinned:
        pinned.close()
    return pinned is not None


def _pin_around(address: int, nbytes: int) -> Exported | None:
    return next((pin for pin in list(_pins.values()) if 0 <= address - pin.address <= pin.nbytes - nbytes), None)


def is_pinned(address: int) -> bool:
    return _pin_around(address, 1) is not None


def start_in_place(request: Request, memory: Memory, connection: Connection, descriptor: int) -> Wait | None:
    """None unless the memory is pinned and has an IPC handle."""
    if (pinned := _pin_around(memory.address, memory.nbytes)) is None:
        return None
    for event in memory.ready:
        event.wait()
    with pinned.lock, contextlib.suppress(driver.CudaError):
        if _pins.get(pinned.address) is pinned:
            return pinned.start(request, memory.address, connection, descriptor)
    return None


class DaemonStages:
    """Memory that is not pinned may be freed after its transfer, or have no handle, so it is copied on the device."""

    def __init__(self, stream: Stream, connection: Connection, descriptor: int) -> None:
        ring = StagingRing(
            lambda size, _: Exported(driver.allocate(size), size), CHUNK_SIZE, _MOST_BUFFERS * CHUNK_SIZE
        )
        self.ring = _staging.setdefault(stream.context, ring)
        self._stream, self._connection, self._descriptor = stream, connection, descriptor

    def start_copy(self, chunk: Chunk, buffer: Exported) -> CudaEvent:
        staged = buffer.address + chunk.at
        to, source = (staged, chunk.address) if chunk.request.is_write else (chunk.address, staged)
        return self._stream.copy("DtoD", to, source, chunk.request.nbytes)

    def start_file_io(self, chunk: Chunk, buffer: Exported) -> Wait:
        return buffer.start(chunk.request, buffer.address + chunk.at, self._connection, self._descriptor)
