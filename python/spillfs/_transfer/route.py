"""Whether the daemon can move a piece of host memory itself, and saying so if not."""

from __future__ import annotations

import errno
import mmap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._base.errors import TransferError, failure
from .._control import fallbacks, sharing
from .._control.connection import Connection
from .._control.location import Location
from .._control.sessions import connection_if_available
from .._memory.region import Memory
from .._memory.shared import shared_range_holding
from .request import Request


class Place(NamedTuple):
    """A registered buffer, and where in it."""

    buffer: int
    at: int


def place_in(connection: Connection, memory: Memory) -> Place | TransferError | None:
    """None for private memory, and for shared memory that has no place, the reason."""
    shared = shared_range_holding(memory.address, memory.nbytes)
    if shared is None:
        return None
    buffer = sharing.buffer_for(connection, shared)
    return Place(buffer, shared.offset + memory.address - shared.address) if isinstance(buffer, int) else buffer


def places_in(connection: Connection, memories: Iterable[Memory]) -> Iterator[Place | None]:
    """The same for many, which mostly lie in one range. None for each that the daemon cannot move as it is."""
    shared, buffer = None, None
    for memory in memories:
        if shared is None or not 0 <= memory.address - shared.address <= shared.size - max(memory.nbytes, 1):
            shared = shared_range_holding(memory.address, memory.nbytes)
            buffer = shared and sharing.buffer_for(connection, shared)
        if shared and isinstance(buffer, int) and memory.copy_back is None and memory.stream is None:
            yield Place(buffer, shared.offset + memory.address - shared.address)
        else:
            yield None


def is_unaligned(connection: Connection, shift: int, nbytes: int) -> bool:
    """`shift` is the place in the buffer less the offset in the file."""
    return shift % connection.alignment != 0 and nbytes >= 2 * mmap.PAGESIZE


def note_unregistered(connection: Connection, request: Request, why: TransferError) -> None:
    fallbacks.note("limit" if why.errno in sharing.AT_A_LIMIT else "unreachable", connection, request.name, why)


def _is_notably_unaligned(connection: Connection, request: Request, place: Place, is_trial: bool) -> bool:
    is_copied = is_unaligned(connection, place.at - request.offset, request.nbytes)
    if request.tuning is None:
        return is_copied
    # DeepSpeed cuts some gradients at any element, and no setting changes that.
    excess = connection.unaligned_excess + (request.nbytes if is_copied else -request.nbytes)
    if not is_trial:
        connection.unaligned_excess = excess
    return is_copied and excess > 0


def refuse_if_unmounted(location: Location, name: str) -> None:
    if location.mount is None and fallbacks.is_strict():
        raise failure(errno.EXDEV, "SPILLFS_STRICT forbids a path that is not on a spillfs mount", name)


def choose(
    request: Request, location: Location, memory: Memory, *, is_trial: bool = False
) -> tuple[Connection | None, Place | None]:
    if location.mount is None:
        refuse_if_unmounted(location, request.name)
        return None, None
    connection = connection_if_available(location.mount)
    place = place_in(connection, memory) if connection and memory.stream is None else None
    if isinstance(place, Place):
        assert connection is not None
        if _is_notably_unaligned(connection, request, place, is_trial):
            fallbacks.note("unaligned", connection, request.name)
        return connection, place
    # Less than a page is copied by any route.
    if request.nbytes >= mmap.PAGESIZE:
        if connection is None:
            fallbacks.note("no-session", None, request.name)
        elif place is not None:
            note_unregistered(connection, request, place)
        elif memory.stream is None:
            fallbacks.note("private-memory", connection, request.name)
    return connection, None
