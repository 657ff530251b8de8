"""Transfers of CUDA memory."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterator

from .._base.errors import TransferError
from .._base.operation import Result
from .._control import fallbacks, sharing
from .._control.connection import Connection
from .._cuda import driver
from .._memory.pool import default_pool
from .._memory.region import Memory, memory_of
from .request import Request

_STAGING_SIZE = 64 << 20

HostMove = Callable[[Request, Memory], Result]


class _Pin:
    """Memory that stays registered between transfers, and alive until it is unpinned."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.buffers: dict[Connection, int] = {}


_pins: dict[int, _Pin] = {}
os.register_at_fork(after_in_child=_pins.clear)


def pin(memory: Memory) -> None:
    _pins.setdefault(memory.address, _Pin(memory))


def unpin(address: int) -> bool:
    pinned = _pins.pop(address, None)
    for connection, buffer in pinned.buffers.items() if pinned else ():
        _unregister(connection, buffer)
    return pinned is not None


def _pin_around(address: int) -> _Pin | None:
    return next((pin for start, pin in list(_pins.items()) if 0 <= address - start < pin.memory.nbytes), None)


def is_pinned(address: int) -> bool:
    return _pin_around(address) is not None


def _unregister(connection: Connection, buffer: int) -> None:
    with contextlib.suppress(TransferError):
        connection.call(b"unregister buffer=%d" % buffer)


class GpuTransfer:
    """Made in the caller's thread, where it notes how far the stream has got; run in another."""

    def __init__(self, request: Request, memory: Memory) -> None:
        self.request, self.memory = request, memory
        self.device = driver.device_of(memory.address)
        self.context = driver.primary_context(self.device)
        self.earlier_work = driver.CudaEvent(self.context, memory.stream or 0)

    def run(self, connection: Connection | None, descriptor: int, on_host: HostMove) -> Result:
        self.earlier_work.wait()
        with driver.using(self.context):
            if connection is not None:
                try:
                    return self._through_daemon(connection, descriptor)
                except _Unreachable as cause:
                    fallbacks.note("gpu-host-copy", connection, self.request.name, cause.error)
            return self._through_host(on_host)

    def _chunks(self) -> Iterator[tuple[Request, int]]:
        for skip in range(0, self.request.nbytes, _STAGING_SIZE):
            size = min(_STAGING_SIZE, self.request.nbytes - skip)
            yield self.request._replace(offset=self.request.offset + skip, nbytes=size), self.memory.address + skip

    def _through_daemon(self, connection: Connection, descriptor: int) -> Result:
        def move(request: Request, buffer: int, at: int) -> Result:
            try:
                return request.run_on(connection, descriptor, buffer, at)
            except OSError as error:
                # ENOTTY is from an earlier release's daemon, which gives no handles.
                if error.errno in (*sharing.AT_A_LIMIT, errno.ENOTTY):
                    raise _Unreachable(error) from error
                raise

        if exported := driver.export(self.memory.address):
            with self._registered(connection, exported[0], _pin_around(self.memory.address)) as buffer:
                return move(self.request, buffer, self.memory.address - exported[1])
        with driver.plain_allocation(min(self.request.nbytes, _STAGING_SIZE)) as staging:
            exported = driver.export(staging)
            if exported is None:
                raise _Unreachable(None)
            with self._registered(connection, exported[0], None) as buffer:
                for request, address in self._chunks():
                    if request.is_write:
                        driver.copy("DtoD", staging, address, request.nbytes)
                    route = move(request, buffer, staging - exported[1]).route
                    if not request.is_write:
                        driver.copy("DtoD", address, staging, request.nbytes)
        return Result(self.request.nbytes, route)

    @contextlib.contextmanager
    def _registered(self, connection: Connection, handle: bytes, pinned: _Pin | None) -> Iterator[int]:
        """Memory that is not pinned may be freed after the transfer, so the daemon must have let go of it."""
        buffer = pinned.buffers.get(connection) if pinned else None
        if buffer is None:
            device = driver.device_uuid(self.device).hex()
            try:
                reply = connection.call(
                    f"register-gpu device={device} handle={handle.hex()}".encode(), self.request.name
                )
            except TransferError as error:
                if error.errno in (errno.ENODEV, errno.EINVAL):
                    raise _Unreachable(error) from error
                raise
            buffer = int(reply[b"buffer"])
        is_kept = pinned is not None and pinned.buffers.setdefault(connection, buffer) == buffer
        try:
            yield buffer
        except TransferError:
            # The worker may have died, and taken the registration with it.
            if is_kept and pinned is not None:
                pinned.buffers.pop(connection, None)
                is_kept = False
            raise
        finally:
            if not is_kept:
                _unregister(connection, buffer)

    def _through_host(self, on_host: HostMove) -> Result:
        staging = default_pool().allocate(min(self.request.nbytes, _STAGING_SIZE))
        for request, address in self._chunks():
            if request.is_write:
                driver.copy("DtoH", staging.address, address, request.nbytes)
            on_host(request, memory_of(staging.data[: request.nbytes], writable=True))
            if not request.is_write:
                driver.copy("HtoD", address, staging.address, request.nbytes)
        return Result(self.request.nbytes, "host-copy")

    def on_host(self) -> Memory:
        """A copy, for validation."""
        copy = memory_of(bytearray(self.request.nbytes), writable=True)
        with driver.using(self.context):
            driver.copy("DtoH", copy.address, self.memory.address, copy.nbytes)
        return copy


class _Unreachable(Exception):
    """The daemon has no way to this GPU's memory."""

    def __init__(self, error: OSError | None) -> None:
        self.error = error
