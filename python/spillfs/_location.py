"""Finds out which spillfs mount, if any, a file lies on."""

from __future__ import annotations

import ctypes
import os
import re
import select
from typing import NamedTuple, Protocol

from ._operation import ForkSafeLock

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_statx = getattr(ctypes.CDLL(None), "statx", None)
_EMPTY_PATH, _DONT_SYNC, _STATX_INO = 0x1000, 0x4000, 0x100


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


File = Path | int | HasDescriptor


class MountId(NamedTuple):
    point: bytes
    device: bytes


class Location(NamedTuple):
    #: Absolute and free of links.
    path: bytes
    mount: MountId | None
    #: Inode number and device, which outlast a rename.
    identity: bytes

    @property
    def inside(self) -> bytes:
        assert self.mount is not None
        return self.path[len(self.mount.point) + 1 :] or b"."


class _MountTable:
    """Read again only when the kernel says that it changed."""

    def __init__(self) -> None:
        self._guard = ForkSafeLock()
        self._process = 0
        self._descriptor = -1
        self._mounts: list[tuple[bytes, MountId | None]] = []

    def _read(self) -> None:
        if self._process != os.getpid():
            # A descriptor shared with the parent would take its news of changes.
            if self._descriptor >= 0:
                os.close(self._descriptor)
            self._descriptor = os.open("/proc/self/mountinfo", os.O_RDONLY)
            self._changes = select.poll()
            self._changes.register(self._descriptor, select.POLLPRI)
            self._process = os.getpid()
        with open("/proc/self/mountinfo", "rb") as table:
            rows = [line.split() for line in table]
        mounts: dict[bytes, MountId | None] = {}
        for row in rows:
            point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), row[4])
            # A bind mount of a subdirectory has no control file.
            kind, source = row[row.index(b"-") + 1 :][:2]
            is_ours = kind.startswith(b"fuse") and source == b"spillfs" and row[3] == b"/"
            mounts[point + b"/"] = MountId(point, row[2]) if is_ours else None
        ours = tuple(prefix for prefix, mount in mounts.items() if mount)
        self._mounts = sorted((item for item in mounts.items() if item[0].startswith(ours)), key=lambda m: -len(m[0]))

    def holding(self, path: bytes) -> MountId | None:
        with self._guard.lock:
            if self._process != os.getpid() or self._changes.poll(0):
                self._read()
            path += b"/"
            for prefix, mount in self._mounts:
                if path.startswith(prefix):
                    return mount
        return None


_table = _MountTable()


def descriptor_of(file: File) -> int | None:
    if isinstance(file, int):
        return file
    if isinstance(file, str | bytes | os.PathLike):
        return None
    if not hasattr(file, "fileno"):
        raise TypeError(f"expected a path, a descriptor or an open file, not {type(file).__name__}")
    if hasattr(file, "flush"):
        file.flush()
    return file.fileno()


def _identity_of(descriptor: int) -> bytes:
    # Unlike `fstat`, this never sends a FUSE file's daemon a request.
    status = ctypes.create_string_buffer(256)
    if _statx is not None and _statx(descriptor, b"", _EMPTY_PATH | _DONT_SYNC, _STATX_INO, status) == 0:
        return status.raw[32:40] + status.raw[136:144]
    plain = os.fstat(descriptor)
    return b"%d:%d" % (plain.st_ino, plain.st_dev)


def locate_descriptor(descriptor: int) -> Location:
    identity = _identity_of(descriptor)
    path = os.readlink(b"/proc/self/fd/%d" % descriptor)
    return Location(path, _table.holding(path), identity)


def locate(path: Path, *, create_mode: int | None = None) -> Location:
    """With `create_mode`, a missing file is made."""
    try:
        handle = os.open(path, os.O_PATH)
    except FileNotFoundError:
        if create_mode is None:
            raise
        try:
            # One request to a daemon, where opening and closing make three.
            os.mknod(path, create_mode)
        except OSError:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, create_mode))
        handle = os.open(path, os.O_PATH)
    try:
        found = locate_descriptor(handle)
    finally:
        os.close(handle)
    # It was replaced between the two calls.
    if found.path.endswith(b" (deleted)") and not os.path.lexists(found.path):
        return found._replace(path=found.path.removesuffix(b" (deleted)"))
    return found
