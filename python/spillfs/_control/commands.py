"""Cache hints, step marks and stats."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal

from .._base.errors import MissingFileError, TransferError, about, failure
from .._base.operation import Operation
from .._base.size import Size, parse_size
from . import order
from .connection import Connection, Fields, Retry
from .location import Location, Path, locate, open_special_file
from .quoting import quote
from .restart import outlasting_restarts
from .sessions import connection_to
from .sharing import with_target


def _find(path: Path) -> tuple[Connection, Location]:
    try:
        location = locate(path)
        if location.mount is not None:
            return connection_to(location.mount), location
    except OSError as error:
        raise about(os.fsdecode(path), error) from None
    raise failure(errno.EXDEV, "it is not on a spillfs mount", os.fsdecode(path))


def _call(mount: Path, command: bytes) -> Fields:
    return outlasting_restarts(mount, lambda: _find(mount)[0].call(command))


def _start_hint(verb: bytes, path: Path, offset: Size, length: Size | None) -> Operation[int]:
    span = b" offset=%d" % start if (start := parse_size(offset, "offset")) else b""
    span += b"" if length is None else b" length=%d" % parse_size(length, "length")
    connection, location = _find(path)
    if verb != b"prefetch":
        order.wait_below(location.path)

    def send(target: bytes, retry: Retry[int] | None = None) -> Operation[int]:
        command = b"%b %b%b" % (verb, target, span)
        return connection.send(command, os.fsdecode(path), lambda fields: int(fields[b"bytes"]), retry=retry)

    def by_descriptor() -> int:
        """Has the kernel check the permissions, since the daemon may not see our groups and capabilities."""
        try:
            with open(location.path, "rb", buffering=0) as file:
                return with_target(connection, file.fileno(), lambda target: send(target).wait())
        except OSError as error:
            raise about(os.fsdecode(path), error) from None

    def retry(error: TransferError) -> Callable[[], int] | None:
        return by_descriptor if error.errno == errno.EACCES and os.path.isfile(location.path) else None

    return send(quote(location.inside), retry)


def _hint(verb: bytes, path: Path, offset: Size, length: Size | None) -> int:
    return outlasting_restarts(path, lambda: _start_hint(verb, path, offset, length).wait())


def prefetch(path: Path, offset: Size = 0, length: Size | None = None) -> Future[int]:
    """Starts to load a range, file or directory into the cache. The future gives the bytes covered."""
    return outlasting_restarts(path, lambda: _start_hint(b"prefetch", path, offset, length)).future()


def evict(path: Path, offset: Size = 0, length: Size | None = None) -> int:
    """Writes a range, file or directory out and drops it from the cache, unless it is pinned."""
    return _hint(b"evict", path, offset, length)


def flush(path: Path, offset: Size = 0, length: Size | None = None) -> int:
    """Writes a range, file or directory out, and returns once the drive has the data."""
    return _hint(b"flush", path, offset, length)


def pin(path: Path, offset: Size = 0, length: Size | None = None) -> int:
    """Loads a range, file or directory, and keeps it in the cache until it is unpinned."""
    return _hint(b"pin", path, offset, length)


def unpin(path: Path, offset: Size = 0, length: Size | None = None) -> int:
    return _hint(b"unpin", path, offset, length)


def step(mount: Path, number: int | None = None) -> int:
    """Says that this process begins a step, by default the next. `mount` is any path on the mount."""
    return int(_call(mount, b"step" if number is None else b"step %d" % number)[b"step"])


def stage(mount: Path, name: str) -> None:
    """Names the part of the step that this process is in, for the trace."""
    _call(mount, b"stage " + quote(name.encode()))


def _find_even_if_missing(path: Path) -> tuple[Connection, Location]:
    try:
        return outlasting_restarts(path, lambda: _find(path))
    except MissingFileError:
        whole = os.path.realpath(os.fsencode(path))
        connection, location = _find_even_if_missing(os.path.dirname(whole))
        return connection, location._replace(path=whole)


def label(path: Path, *, kind: str | None = None, priority: Literal["low", "normal", "high"] | None = None) -> None:
    """Gives a file, or all below a directory, a kind and a priority in the cache. With neither, removes both."""
    connection, location = _find_even_if_missing(path)
    command = b"label " + quote(location.inside)
    for key, value in (("kind", kind), ("priority", priority)):
        if value is not None:
            if value.split() != [value]:
                raise ValueError(f"a {key} is one word, not {value!r}")
            command += f" {key}={value}".encode()
    connection.call(command, os.fsdecode(path))


def expendable(directory: Path, limit: Size | None = None) -> None:
    """Lets the mount delete the files below a directory, to keep it within `limit` and to make room for others.

    A missing directory is made. Without `limit`, a limit that was set before stays; `"none"` removes it.
    """
    if isinstance(limit, str) and limit.strip().lower() == "none":
        option = b" limit=none"
    else:
        option = b"" if limit is None else b" limit=%d" % parse_size(limit, "limit", '"none", ')
    _call_about(directory, b"expendable", option)


def unexpendable(directory: Path) -> None:
    """Makes an expendable directory ordinary again."""
    _call_about(directory, b"unexpendable")


def _call_about(path: Path, verb: bytes, options: bytes = b"") -> None:
    if not os.fspath(path):
        raise ValueError("the directory's path is empty")
    connection, location = _find_even_if_missing(path)
    connection.call(b"%b %b%b" % (verb, quote(location.inside), options), os.fsdecode(path))


def plan(path: Path) -> int:
    """Loads a plan file that lies on the mount, and gives its number of accesses."""
    connection, location = outlasting_restarts(path, lambda: _find(path))
    return int(connection.call(b"plan " + quote(location.inside), os.fsdecode(path))[b"accesses"])


def unplan(mount: Path) -> None:
    """Drops this user's plans."""
    _call(mount, b"unplan")


def stats(mount: Path) -> dict[str, Any]:
    """The stats of the mount that a path lies on."""
    return outlasting_restarts(mount, lambda: read_stats(mount))


def read_stats(mount: Path) -> dict[str, Any]:
    try:
        if (found := locate(mount).mount) is not None:
            with open_special_file(found, b"stats", os.O_RDONLY) as stats, open(stats, "rb", closefd=False) as file:
                parsed: dict[str, Any] = json.load(file)
            return parsed
    except OSError as error:
        raise about(os.fsdecode(mount), error) from None
    raise failure(errno.EXDEV, "it is not on a spillfs mount", os.fsdecode(mount))
