"""Shared memory that the program has made itself."""

from __future__ import annotations

import contextlib
import os
from typing import Any, NamedTuple

from .region import memory_of
from .shared import SharedRange


class _Backing(NamedTuple):
    """What a range of addresses is a shared, writable mapping of."""

    device: int
    inode: int
    offset: int


class _Mapping(NamedTuple):
    backing: _Backing
    #: The entry in /proc of each mapping that the range touches.
    links: list[str]


def _mapping_of(address: int, size: int) -> _Mapping | None:
    backings, links, covered = set(), [], address
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, offset, device, inode = line.split()[:5]
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= covered < min(end, address + size) and permissions[1::2] == b"ws":
                major, minor = (int(part, 16) for part in device.split(b":"))
                backings.add(_Backing(os.makedev(major, minor), int(inode), int(offset, 16) + address - start))
                links.append(f"/proc/self/map_files/{start:x}-{end:x}")
                covered = end
    return _Mapping(backings.pop(), links) if covered >= address + size and len(backings) == 1 else None


def _targets(mapping: _Mapping) -> list[str] | None:
    try:
        return [os.readlink(link) for link in mapping.links]
    except OSError:
        return None


def _open_backing(mapping: _Mapping) -> int:
    """Through a descriptor that the process has, or by name, or with privileges through the mapping itself."""
    descriptors = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    for path in [*descriptors, *(_targets(mapping) or ())[:1], mapping.links[0]]:
        with contextlib.suppress(OSError):
            handle = os.open(path, os.O_PATH)
            try:
                status = os.fstat(handle)
                if (status.st_dev, status.st_ino) == mapping.backing[:2]:
                    return os.open(f"/proc/self/fd/{handle}", os.O_RDWR)
            finally:
                os.close(handle)
    raise ValueError("the memory's file has no name and no open descriptor; register it before closing that")


class _RegisteredRange(SharedRange):
    def __init__(self, address: int, size: int, mapping: _Mapping, owners: object) -> None:
        super().__init__(address, size, _open_backing(mapping), mapping.backing.offset)
        self.owners, self._mapping, self._targets = owners, mapping, _targets(mapping)

    def is_still_mapped(self) -> bool:
        """Not every owner can stop an unmapping, after which other memory may get the address."""
        if self._targets is None or _targets(self._mapping) != self._targets:
            mapping = _mapping_of(self.address, self.size)
            if mapping is None or mapping.backing != self._mapping.backing:
                self.withdraw()
                return False
            self._mapping, self._targets = mapping, _targets(mapping)
        return True


class Registration:
    """Keeps its memory alive and registered until it is closed, as by leaving its `with` block."""

    def __init__(self, shared: _RegisteredRange) -> None:
        self._shared = shared

    def close(self) -> None:
        self._shared.withdraw()
        descriptor, self._shared.descriptor, self._shared.owners = self._shared.descriptor, -1, None
        if descriptor >= 0:
            os.close(descriptor)

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _export_of_base(array: Any) -> memoryview | None:
    """A numpy array alone does not keep the `mmap` under it from being closed."""
    while getattr(array, "base", None) is not None:
        array = array.base
    try:
        return memoryview(array)
    except (TypeError, ValueError):
        return None


def register(memory: object) -> Registration:
    """Makes transfers zero-copy for a shared mapping of a memfd or a /dev/shm file, and for any part of it."""
    region = memory_of(memory, writable=False)
    mapping = _mapping_of(region.address, region.nbytes) if region.stream is None else None
    if mapping is None:
        raise ValueError(
            "only contiguous, writable, shared host memory can be registered: a MAP_SHARED mapping of a memfd or a "
            "/dev/shm file, or a tensor after share_memory_()"
        )
    shared = _RegisteredRange(region.address, region.nbytes, mapping, (region, _export_of_base(memory)))
    shared.publish()
    return Registration(shared)
