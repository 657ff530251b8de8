"""The spillfs mounts that there are, and those that this process has used and that are gone."""

from __future__ import annotations

import contextlib
import os
import re
import select
from typing import NamedTuple

from .._base.errors import mount_is_gone
from .._base.interrupts import ForkSafeLock

#: Major and minor number.
Device = tuple[int, int]


class MountId(NamedTuple):
    point: bytes
    device: Device


class _MountTable:
    """Read again only when the kernel says that it changed. A forked child remembers what its parent used."""

    def __init__(self) -> None:
        self._guard = ForkSafeLock()
        #: Counts the times that it was read.
        self.generation = 0
        self._process = 0
        self._descriptor = -1
        self._is_current = False
        #: Our mounts and what is mounted below them, deepest first. Each prefix ends in a slash.
        self._mounts: list[tuple[bytes, MountId | None]] = []
        self._devices: set[Device] = set()
        self._used: dict[Device, bytes] = {}
        self._used_prefixes: set[bytes] = set()
        self._known_as_used: MountId | None = None
        self._gone_prefixes: list[bytes] = []

    def _refresh(self) -> None:
        if self._process != os.getpid():
            # Reopen after a fork: polling a shared descriptor would consume the parent's change events.
            inherited, self._descriptor = self._descriptor, -1
            if inherited >= 0:
                os.close(inherited)
            self._descriptor = os.open("/proc/self/mountinfo", os.O_RDONLY)
            self._changes = select.poll()
            self._changes.register(self._descriptor, select.POLLPRI)
            self._process, self._is_current = os.getpid(), False
        # The kernel tells of a change once, so a read that fails or is interrupted must be made again.
        was_current, self._is_current = self._is_current, False
        if self._changes.poll(0) or not was_current:
            self._read()
            self.generation += 1
        self._is_current = True

    def _read(self) -> None:
        with open("/proc/self/mountinfo", "rb") as table:
            rows = [line.split() for line in table]
        mounts: dict[bytes, MountId | None] = {}
        self._devices = set()
        for row in rows:
            point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), row[4])
            major, minor = map(int, row[2].split(b":"))
            self._devices.add((major, minor))
            kind, source = row[row.index(b"-") + 1 :][:2]
            is_ours = kind.startswith(b"fuse") and source == b"spillfs"
            mounts[point + b"/"] = MountId(point, (major, minor)) if is_ours else None
        ours = tuple(prefix for prefix, mount in mounts.items() if mount)
        self._mounts = sorted((item for item in mounts.items() if item[0].startswith(ours)), key=lambda m: -len(m[0]))
        self._gone_prefixes = list(self._used_prefixes.difference(ours))

    def holding(self, path: bytes) -> MountId | None:
        """The mount that an absolute path names, which now counts as used. Raises if a used one has gone from there."""
        with self._guard.lock:
            self._refresh()
            path += b"/"
            holder, mount = b"", None
            for prefix, candidate in self._mounts:
                if path.startswith(prefix):
                    holder, mount = prefix, candidate
                    break
            for prefix in self._gone_prefixes:
                if path.startswith(prefix) and (mount is None or len(prefix) > len(holder)):
                    raise mount_is_gone(prefix[:-1])
            if mount is not None and mount is not self._known_as_used:
                self._used[mount.device] = mount.point
                self._used_prefixes.add(holder)
                self._known_as_used = mount
            return mount

    def note_as_used(self, point: bytes) -> None:
        """Notes the mountpoint even if its mount has gone already, and otherwise the device too."""
        with self._guard.lock:
            self._used_prefixes.add(point + b"/")
            self._is_current = False
            with contextlib.suppress(OSError):
                self.holding(point)

    def has_lost_mounts(self) -> bool:
        """As of the last call of `holding`, like `former_mountpoint`."""
        return bool(self._gone_prefixes)

    def former_mountpoint(self, device: Device) -> bytes | None:
        """Where a used mount with this device was, if the device is mounted nowhere now."""
        with self._guard.lock:
            return None if device in self._devices else self._used.get(device)


mount_table = _MountTable()
