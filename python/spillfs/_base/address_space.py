"""This process's mappings, as /proc lists them."""

from __future__ import annotations

import os
from collections.abc import Iterator


class Mapping:
    """A process has thousands, so a field is parsed only when it is asked for."""

    def __init__(self, line: bytes) -> None:
        self._span, permissions, self._offset, self._device, inode, *self._path = line.rstrip(b"\n").split(None, 5)
        self.is_writable, self.is_shared = b"w" in permissions, b"s" in permissions
        #: 0 if no file is mapped.
        self.inode = int(inode)

    @property
    def addresses(self) -> range:
        return range(*(int(bound, 16) for bound in self._span.split(b"-")))

    @property
    def offset(self) -> int:
        return int(self._offset, 16)

    @property
    def device(self) -> int:
        return os.makedev(*(int(part, 16) for part in self._device.split(b":")))

    @property
    def path(self) -> str:
        return os.fsdecode(b"".join(self._path))


def mappings() -> list[Mapping]:
    with open("/proc/self/maps", "rb") as maps:
        return list(map(Mapping, maps))


def private_file_mappings() -> Iterator[tuple[Mapping, bool]]:
    """Each with whether this process has changed any of its pages."""
    with open("/proc/self/smaps", "rb") as smaps:
        for line in smaps:
            name, *values = line.split()
            if not name.endswith(b":"):
                mapping, is_changed = Mapping(line), False
            elif name in (b"Anonymous:", b"Swap:"):
                is_changed |= int(values[0]) > 0
            elif name == b"VmFlags:" and mapping.inode and not mapping.is_shared:
                yield mapping, is_changed
