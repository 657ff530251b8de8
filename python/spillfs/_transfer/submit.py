"""Chooses each transfer's route, and keeps the transfers on one file in order."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .._base.errors import TransferError, about
from .._base.operation import InThread, Operation, Result
from .._base.size import Size, parse_size
from .._control import order
from .._control.connection import Connection, connection_if_available, quote
from .._control.location import File, Location, descriptor_of, locate_descriptor, open_handle
from .._memory.region import Memory, memory_of
from .._memory.segment import segment_holding
from . import files
from .gpu import GpuTransfer
from .request import Direction, Request, Tuning

_ACCESS = os.O_ACCMODE | os.O_PATH
_WAITING_POOLS = 8


def read(file: File, into: object, offset: Size = 0) -> Result:
    """Fills a buffer, array or tensor from a path, descriptor or open file. A file that ends too soon is an error."""
    return submit(Direction.READ, file, into, offset).wait()


def write(file: File, data: object, offset: Size = 0) -> Result:
    """Writes a buffer, array or tensor. A missing file is made; an existing one is never truncated."""
    return submit(Direction.WRITE, file, data, offset).wait()


def read_async(file: File, into: object, offset: Size = 0) -> Future[Result]:
    """As `read`. Leave the memory alone until the future is done."""
    return submit(Direction.READ, file, into, offset).future()


def write_async(file: File, data: object, offset: Size = 0) -> Future[Result]:
    """As `write`. Leave the memory unchanged until the future is done."""
    return submit(Direction.WRITE, file, data, offset).future()


def submit(
    direction: Direction,
    file: File,
    data: object,
    offset: Size,
    tuning: Tuning | None = None,
    validate: bool = False,
    mode: int = 0o666,
) -> Operation[Result]:
    """Raises at once if the file cannot be found; later failures come from the operation."""
    is_write, offset = direction is Direction.WRITE, parse_size(offset, "offset")
    memory, descriptor = memory_of(data, writable=not is_write), descriptor_of(file)
    path: Any = file
    name = os.fsdecode(path) if descriptor is None else f"descriptor {descriptor}"
    handle = None
    try:
        if descriptor is None:
            handle, location = open_handle(path, mode if is_write else None)
        else:
            location = locate_descriptor(descriptor)
            name = os.fsdecode(location.path)
        request = Request(is_write, name, offset, memory.nbytes, tuning)
        connection = connection_if_available(location.mount) if location.mount else None
        place = _place_in(connection, memory) if memory.stream is None else None
        if connection and place:
            connection.await_room()
        with order.guard.lock:
            earlier = order.preceding(location, is_write, offset, offset + memory.nbytes)
            operation: Operation[Result]
            if connection and place and not earlier and not validate and memory.copy_back is None:
                target = quote(location.inside) if descriptor is None else b"fd=%d" % descriptor
                operation = connection.send(request.command(target, *place), name, request.parse_reply, keep=memory)
            else:
                open_file = functools.partial(_open_for_transfer, handle, descriptor, location, is_write)
                transfer = _ThreadedTransfer(request, location, connection, open_file, memory, earlier, validate)
                # Those that wait for a stuck transfer must not take the threads of all others.
                purpose = f"waiting-{hash(location.identity) % _WAITING_POOLS}" if earlier else "operations"
                operation = InThread(transfer.run, purpose)
            order.add(order.Started(location, is_write, offset, offset + memory.nbytes, operation))
        return operation
    except OSError as error:
        raise about(name, error) from None
    finally:
        if handle is not None:
            os.close(handle)


def _open_for_transfer(handle: int | None, descriptor: int | None, location: Location, is_write: bool) -> int:
    """Never by path, which may lead under the mount by now."""
    if descriptor is not None:
        # On a mount, closing a duplicate would commit whatever the caller has half written through it.
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & _ACCESS
        if location.mount is not None and access != os.O_RDONLY:
            with contextlib.suppress(OSError):
                return os.open(f"/proc/self/fd/{descriptor}", access)
        return os.dup(descriptor)
    return os.open(f"/proc/self/fd/{handle}", os.O_WRONLY if is_write else os.O_RDONLY)


def _place_in(connection: Connection | None, memory: Memory) -> tuple[int, int] | None:
    """The registered buffer that holds the memory, and where in it."""
    segment = segment_holding(memory.address, memory.nbytes) if connection else None
    buffer = connection.buffer_for(segment) if connection and segment else None
    return None if segment is None or buffer is None else (buffer, memory.address - segment.address)


class _ThreadedTransfer:
    """A transfer that needs a thread: it must wait for earlier ones, copy, check, or do the I/O itself."""

    def __init__(
        self,
        request: Request,
        location: Location,
        connection: Connection | None,
        open_file: Callable[[], int],
        memory: Memory,
        earlier: list[Operation[Result]],
        validate: bool,
    ) -> None:
        self.request, self.memory, self.earlier, self.validate = request, memory, earlier, validate
        self.connection, self.is_on_mount = connection, location.mount is not None
        self.gpu = GpuTransfer(request, memory) if memory.stream is not None and memory.nbytes else None
        # Opened now, so that the caller may close, rename or remove the file meanwhile.
        self.descriptor = open_file()

    def run(self) -> Result:
        try:
            try:
                result = self._move()
            except BaseException:
                with contextlib.suppress(OSError):
                    os.close(self.descriptor)
                raise
            # On a mount, this is where a lost write is reported.
            os.close(self.descriptor)
            return result
        except TransferError:
            raise
        except OSError as error:
            raise about(self.request.name, error) from None

    def _move(self) -> Result:
        order.wait_for(self.earlier)
        if self.gpu:
            result = self.gpu.run(self.connection, self.descriptor, self._move_on_host)
        else:
            result = self._move_on_host(self.request, self.memory)
        if self.validate and self.request.nbytes:
            files.compare(self.request, self.descriptor, self.gpu.on_host() if self.gpu else self.memory)
        if self.memory.copy_back:
            self.memory.copy_back()
        return result

    def _move_on_host(self, request: Request, memory: Memory) -> Result:
        if self.connection and (place := _place_in(self.connection, memory)):
            command = request.command(b"fd=%d" % self.descriptor, *place)
            return self.connection.send(command, request.name, request.parse_reply).wait()
        with files.positioned(self.descriptor, request) as descriptor:
            return files.move(request, descriptor, memory, try_direct=not self.is_on_mount)
