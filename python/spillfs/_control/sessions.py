"""This process's session on each mount, and which volume it has used there."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import errno
import os
from collections.abc import Callable

from .._base.errors import TransferError
from .._base.interrupts import ForkSafeLock
from . import order
from .connection import Connection
from .location import Path
from .mount_table import MountId, mount_table


@dataclasses.dataclass
class Volume:
    id: bytes
    is_scratch: bool
    #: While its daemon is away: when all who wait for it give up.
    deadline: float | None = None


_connections: dict[MountId, Connection] = {}
#: By mountpoint. A forked child inherits them.
volumes: dict[bytes, Volume] = {}
#: Callbacks that close whatever else keeps a mount busy. Each gets a path on that mount, ending in a slash, or None for
#: all mounts.
on_disconnect: list[Callable[[bytes | None], None]] = []
_guard = ForkSafeLock()


def connection_to(mount: MountId) -> Connection:
    connection = _connections.get(mount)
    if connection is not None and connection.mounts_seen != (generation := mount_table.generation):
        # Check that the daemon still answers, since a new mount often gets the device number of the one before.
        with contextlib.suppress(TransferError):
            connection.call(b"hello")
        connection.mounts_seen = generation
    if connection is not None and connection.broken is None:
        return connection
    with _guard.lock:
        for known, connection in list(_connections.items()):
            if connection.broken:
                _connections.pop(known).close()
        if mount not in _connections:
            _connections[mount] = _connect(mount)
        return _connections[mount]


def _connect(mount: MountId) -> Connection:
    connection = Connection(mount)
    try:
        connection.mounts_seen = mount_table.generation
        greeting = connection.call(b"hello")
        connection.alignment = int(greeting[b"alignment"])
        if b"volume" not in greeting:
            raise OSError(errno.EPROTO, f"the daemon of {connection.name} is older than this package; mount it again")
        volume = volumes.setdefault(mount.point, Volume(greeting[b"volume"], greeting[b"scratch"] == b"1"))
        volume.deadline = None
        if volume.id != greeting[b"volume"]:
            cause = f"another volume is mounted at {connection.name} now, without this process's data"
            raise OSError(errno.ESTALE, f"{cause}; call spillfs.disconnect() to use it all the same")
    except BaseException:
        connection.abandon()
        raise
    return connection


def connection_if_available(mount: MountId) -> Connection | None:
    """None on a read-only mount, and while every session is taken. Each call asks again."""
    try:
        return connection_to(mount)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EMFILE):
            raise
        return None


def disconnect(path: Path | None = None) -> None:
    """Waits for transfers, then closes this process's session on a mount, or on all, so that it can be unmounted."""
    point = None if path is None else os.fsencode(os.path.realpath(path)) + b"/"
    for mount in list(_connections):
        if point is None or point.startswith(mount.point + b"/"):
            order.wait_below(mount.point)
    with _guard.lock:
        wanted = [mount for mount in list(_connections) if point is None or point.startswith(mount.point + b"/")]
        closing = [_connections.pop(mount) for mount in wanted]
        for used in [used for used in volumes if point is None or point.startswith(used + b"/")]:
            del volumes[used]
    for connection in closing:
        connection.close()
    for release in on_disconnect:
        release(point)


def _forget_parents_connections() -> None:
    while _connections:
        _connections.popitem()[1].abandon()


os.register_at_fork(after_in_child=_forget_parents_connections)
atexit.register(disconnect)
