"""Many small files at once: as batches on the control file, or else one by one."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._base.errors import about, failure
from .._base.interrupts import to_the_end
from .._base.operation import in_parallel, let_end
from .._control import fallbacks, order
from .._control.connection import Connection, Ticket, text_of
from .._control.location import Location, Path, locate, open_making_parents, outlasting_deletions
from .._control.quoting import quote
from .._control.restart import DAEMON_IS_GONE, outlasting_restarts
from .._control.sessions import connection_if_available
from .._memory.region import Memory, memory_of
from . import route
from .draft import Draft
from .request import Direction
from .submit import read, write

Items = Mapping[Any, object] | Iterable[tuple[Path, object]]
#: True if the bytes were moved, and False for a miss or a name that was taken.
Outcome = bool | OSError

_LONGEST_BATCH = 256
#: So that the kernel does not cut a batch, and let another thread's command in.
_MOST_BATCH_BYTES = 256 << 10
_THREADS = 8


class Item(NamedTuple):
    #: Relative to the directory.
    name: bytes
    memory: Memory


def write_many(directory: Path, items: Items) -> list[bool]:
    """Writes each (name, data) as a new file below `directory`, which appears whole or not at all.

    Missing directories are made. A name that exists is left as it is, and gives False.
    """
    return _raising(move_many(Direction.WRITE, directory, _items_of(items, writable=False)))


def read_many(directory: Path, items: Items) -> list[bool]:
    """Fills each (name, memory) from the start of that file below `directory`.

    A missing file gives False, and leaves its memory undefined.
    """
    return _raising(move_many(Direction.READ, directory, _items_of(items, writable=True)))


def _items_of(items: Items, *, writable: bool) -> list[Item]:
    pairs = items.items() if isinstance(items, Mapping) else items
    found = [Item(os.fsencode(name), memory_of(thing, writable=writable)) for name, thing in pairs]
    for name, _ in found:
        parts = name.split(b"/")
        if not parts[0] or parts[-1] in (b"", b".") or b".." in parts or 0 in name:
            raise ValueError(f"{os.fsdecode(name)!r} is not the name of a file below the directory")
    return found


def _raising(outcomes: list[Outcome]) -> list[bool]:
    for outcome in outcomes:
        if isinstance(outcome, OSError):
            raise outcome
    return [outcome is True for outcome in outcomes]


def move_many(direction: Direction, directory: Path, items: Sequence[Item]) -> list[Outcome]:
    """One file's failure does not stop the others."""
    outcomes: dict[int, Outcome] = {}
    try:
        outlasting_restarts(directory, lambda: _attempt(direction, directory, items, outcomes))
    except OSError as error:
        raise about(os.fsdecode(directory), error) from None
    return [outcomes.get(index, False) for index in range(len(items))]


def _attempt(direction: Direction, directory: Path, items: Sequence[Item], outcomes: dict[int, Outcome]) -> None:
    location = _directory_for(direction, directory) if items else None
    if location is None:
        return
    route.refuse_if_unmounted(location, os.fsdecode(directory))
    order.wait_below(location.path)
    connection = connection_if_available(location.mount) if location.mount else None
    if connection is not None and connection.takes_paths:
        wanted = {index: item for index, item in enumerate(items) if index not in outcomes}
        for batch in _batches(_lines(direction, connection, location, wanted)):
            outcomes.update(_run_batch(direction, connection, location, items, batch))
    left = [index for index in range(len(items)) if index not in outcomes]
    indices = iter(left)

    def work() -> None:
        for index in indices:
            name, memory = items[index]
            outcomes[index] = _move_one(direction, os.path.join(location.path, name), memory)

    in_parallel(work, min(_THREADS, len(left)), "files")


def _directory_for(direction: Direction, directory: Path) -> Location | None:
    if direction is Direction.WRITE:
        handle, location = open_making_parents(os.fsdecode(directory))
        handle.close()
        return location
    with contextlib.suppress(FileNotFoundError):
        return locate(directory)
    return None


def _lines(
    direction: Direction, connection: Connection, location: Location, items: dict[int, Item]
) -> Iterator[tuple[int, bytes]]:
    """For the items whose memory the daemon can reach."""
    verb, prefix = b"publish" if direction is Direction.WRITE else b"read", location.inside + b"/"
    places = route.places_in(connection, (memory for _, memory in items.values()))
    for (index, (name, memory)), place in zip(items.items(), places, strict=True):
        if place is None:
            continue
        if route.is_unaligned(connection, place.at, memory.nbytes):
            fallbacks.note("unaligned", connection, os.fsdecode(location.path + b"/" + name))
        yield index, b"%b %b buffer=%d at=%d length=%d\n" % (verb, quote(prefix + name), *place, memory.nbytes)


def _batches(lines: Iterable[tuple[int, bytes]]) -> Iterator[dict[int, bytes]]:
    batch: dict[int, bytes] = {}
    size = 0
    for index, line in lines:
        if batch and (len(batch) == _LONGEST_BATCH or size + len(line) > _MOST_BATCH_BYTES):
            yield batch
            batch, size = {}, 0
        batch[index] = line
        size += len(line)
    if batch:
        yield batch


def _run_batch(
    direction: Direction, connection: Connection, location: Location, items: Sequence[Item], batch: dict[int, bytes]
) -> Iterator[tuple[int, Outcome]]:
    """Leaves out the items that are to be tried again through the kernel."""
    body, usual = b"%bend\n" % b"".join(batch.values()), errno.EEXIST if direction is Direction.WRITE else errno.ENOENT
    ticket = Ticket(connection, b"batch", os.fsdecode(location.path), dict, keep=items, body=body)
    with connection.batch_turn():
        connection.await_room()
        try:
            to_the_end(ticket.start)
            reply = ticket.wait()
        except BaseException:
            let_end([ticket] if ticket.written else [])
            raise
    message = text_of(reply.get(b"message", b""))
    for index, number in zip(batch, map(int, reply[b"errnos"].split(b",")), strict=True):
        if number in (0, usual):
            yield index, number == 0
            continue
        cause, message = ("", message) if number in (errno.ENOENT, errno.EEXIST) else (message, "")
        error = failure(number, cause, os.fsdecode(location.path + b"/" + items[index].name))
        if number in DAEMON_IS_GONE:
            raise error
        # The kernel knows the groups that the daemon may not see, and follows a link out of the mount.
        # The other two say that the file or its directory was deleted meanwhile.
        if number not in (errno.EACCES, errno.EXDEV, errno.ENOENT, errno.ESTALE):
            yield index, error


def _move_one(direction: Direction, path: bytes, memory: Memory) -> Outcome:
    move = _publish if direction is Direction.WRITE else _read_unless_missing
    try:
        return outlasting_deletions(lambda: move(path, memory))
    except OSError as error:
        if error.errno in DAEMON_IS_GONE:
            raise
        return about(os.fsdecode(path), error)


def _read_unless_missing(path: bytes, memory: Memory) -> bool:
    with contextlib.suppress(FileNotFoundError):
        try:
            return bool(read(path, memory))
        except OSError as error:
            if error.errno != errno.EIO:
                raise
        # A damaged file in an expendable directory has gone by now, and may even have been written again.
        return bool(read(path, memory))
    return False


def _publish(path: bytes, memory: Memory) -> bool:
    if os.path.lexists(path):
        return False
    directory, name = os.path.split(os.fsdecode(path))
    with contextlib.closing(Draft()) as draft:
        draft.create(directory)
        # One that can never fit is refused before it evicts others.
        os.ftruncate(draft.file, memory.nbytes)
        write(draft.file, memory)
        draft.finish_writing()
        return draft.name_unless_taken(name)
