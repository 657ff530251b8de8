"""Starts transfers, and keeps those on one file in order."""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from .._base.errors import TransferError, about
from .._base.interrupts import to_the_end
from .._base.operation import InThread, Operation, Result, let_end
from .._base.size import Size, parse_size
from .._control import fallbacks, order, sessions
from .._control.connection import Connection, Ticket
from .._control.location import MOST_RACES, File, Location, Path, descriptor_of, locate, locate_descriptor, open_handle
from .._control.mount_table import mount_table
from .._control.quoting import quote
from .._control.restart import DAEMON_IS_GONE, outlasting_restarts
from .._control.sharing import target_for
from .._cuda.streams import handle_of
from .._memory.region import Memory, memory_of
from . import route
from .gpu.stream_read import read_for_stream
from .request import Direction, Request, Tuning
from .threaded import ThreadedTransfer

_WAITING_POOLS = 8

T = TypeVar("T")
Operations = list[Operation[Result]]


class _Job(NamedTuple):
    memory: Memory
    validate: bool
    started: Operations


def read(file: File, into: object, offset: Size = 0) -> Result:
    """Fills a buffer, array or tensor from a path, descriptor or open file. A file that ends too soon is an error."""
    return _transfer(Direction.READ, file, into, offset, _result)


def write(file: File, data: object, offset: Size = 0) -> Result:
    """Writes a buffer, array or tensor. A missing file is made; an existing one is never truncated."""
    return _transfer(Direction.WRITE, file, data, offset, _result)


def read_async(file: File, into: object, offset: Size = 0, *, stream: object = None) -> Future[Result]:
    """As `read`. Leave the memory alone until the future is done, except on the CUDA `stream`, which waits for it."""
    if stream is None:
        return _transfer(Direction.READ, file, into, offset, _future)
    memory, start = memory_of(into, writable=True), parse_size(offset, "offset")
    if memory.stream is None or memory.copy_back is not None:
        raise TypeError("a stream can wait only for a read into contiguous CUDA memory")
    if not memory.nbytes:
        return read_async(file, into, start)

    def start_read(staging: memoryview) -> Operation[Result]:
        return submit(Direction.READ, file, staging, start)

    return read_for_stream(functools.partial(_locate, file), start, memory, handle_of(stream), start_read)


def _locate(file: File) -> Location:
    path: Any = file
    return locate(path) if (descriptor := descriptor_of(file)) is None else locate_descriptor(descriptor)


def write_async(file: File, data: object, offset: Size = 0) -> Future[Result]:
    """As `write`. Leave the memory unchanged until the future is done."""
    return _transfer(Direction.WRITE, file, data, offset, _future)


def _result(operation: Operation[Result]) -> Result:
    return operation.wait()


def _future(operation: Operation[Result]) -> Future[Result]:
    return operation.future()


def _transfer(
    direction: Direction, file: File, data: object, offset: Size, then: Callable[[Operation[Result]], T]
) -> T:
    started: Operations = []
    try:
        return then(submit(direction, file, data, offset, started=started))
    except BaseException:
        let_end(started)
        raise


def submit(
    direction: Direction,
    file: File,
    data: object,
    offset: Size,
    *,
    tuning: Tuning | None = None,
    validate: bool = False,
    mode: int = 0o666,
    started: Operations | None = None,
) -> Operation[Result]:
    """Raises at once if the file cannot be found; later failures come from the operation.

    It adds the operation to `started`, where a caller that Ctrl-C has interrupted still finds it.
    """
    is_write, offset = direction is Direction.WRITE, parse_size(offset, "offset")
    memory, descriptor = memory_of(data, writable=not is_write), descriptor_of(file)
    path: Any = file
    name = os.fsdecode(path) if descriptor is None else f"descriptor {descriptor}"
    request = Request(is_write, name, offset, memory.nbytes, tuning, mode)
    job = _Job(memory, validate, [] if started is None else started)
    try:
        if descriptor is None:
            return outlasting_restarts(path, lambda: _start_by_path(request, path, job))
        location = locate_descriptor(descriptor)
        name = os.fsdecode(location.path)
        return _start(request._replace(name=name), location, job, descriptor, is_callers=True)
    except OSError as error:
        raise about(name, error) from None


def _start_by_path(request: Request, path: Path, job: _Job) -> Operation[Result]:
    for _ in range(MOST_RACES):
        try:
            return _open_and_start(request, path, job)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        # O_PATH finds an evicted file until some other call has made the kernel look its name up again.
        os.path.exists(path)
    return _open_and_start(request, path, job)


def _open_and_start(request: Request, path: Path, job: _Job) -> Operation[Result]:
    try:
        if request.is_write and fallbacks.is_strict() and not os.path.exists(path):
            # What is refused must leave no file.
            route.choose(request, locate(os.path.dirname(os.path.realpath(path))), job.memory, is_trial=True)
        handle, location = open_handle(path, request.mode if request.is_write else None)
    except FileNotFoundError:
        # It may be missing because the volume is another, which this raises.
        if sessions.volumes and os.path.isabs(path) and (mount := mount_table.holding(os.fsencode(path))):
            sessions.connection_if_available(mount)
        raise
    try:
        return _start(request, location, job, handle, is_callers=False)
    finally:
        handle.close()


def _start(request: Request, location: Location, job: _Job, descriptor: int, *, is_callers: bool) -> Operation[Result]:
    """A descriptor that is not the caller's is an O_PATH one."""
    memory, validate, started = job
    connection, place = route.choose(request, location, memory)
    target = None
    if connection and place and not validate and memory.copy_back is None and (is_callers or connection.takes_paths):
        target = target_for(connection, descriptor) if is_callers else quote(location.inside)
        connection.await_room()
    end = request.offset + request.nbytes
    with order.guard.lock:
        earlier = order.preceding(location, request.is_write, request.offset, end)
        operation: Operation[Result]
        if connection and place and target and not earlier:
            retry = None if is_callers else functools.partial(_second_attempt, connection, request, location, memory)
            command = request.command(target, *place)
            operation = Ticket(connection, command, request.name, request.parse_reply, memory, retry)
        else:
            threaded = ThreadedTransfer(request, location, memory, validate)
            threaded.earlier = earlier
            (threaded.open_descriptor if is_callers else threaded.open_handle)(descriptor, connection)
            # Those that wait for a stuck transfer must not take the threads of all others.
            purpose = threaded.gpu.purpose if threaded.gpu else "operations"
            purpose = f"waiting-{hash(location.identity) % _WAITING_POOLS}" if earlier else purpose
            operation = InThread(threaded.run, purpose)

        def start() -> None:
            operation.start()
            order.add(order.Started(location, request.is_write, request.offset, end, operation), earlier)
            if operation not in started[-1:]:
                started.append(operation)

        to_the_end(start)
    return operation


def _second_attempt(
    connection: Connection, request: Request, location: Location, memory: Memory, error: TransferError
) -> Callable[[], Result] | None:
    if error.errno == errno.EACCES and not connection.is_seen:
        # The kernel knows the groups and capabilities that the daemon cannot see.
        connection.takes_paths = False
    elif error.errno not in DAEMON_IS_GONE:
        return None
    return ThreadedTransfer(request, location, memory, validate=False).run
