"""Shared memory that the program has made itself."""

from __future__ import annotations

import contextlib
import os
from typing import Any, NamedTuple

from .._base import address_space
from .._base.descriptor import Descriptor, open_descriptor
from .region import memory_of
from .segment import Segment
from .shared import SharedRange, shared_range_holding


class _Backing(NamedTuple):
    """What a range of addresses is a shared, writable mapping of."""

    device: int
    inode: int
    #: An offset in the file less its address.
    shift: int


class _Mapping(NamedTuple):
    address: int
    size: int
    backing: _Backing
    #: The entry in /proc of each mapping that the range touches.
    links: list[str]


def _mappings_of(address: int, size: int) -> list[_Mapping]:
    """The shared, writable mappings that make up the range, joined where contiguous. Empty unless they cover it all."""
    mappings: list[_Mapping] = []
    covered = address
    for each in address_space.mappings():
        if each.is_shared and each.is_writable and covered in (span := each.addresses) and covered < address + size:
            backing = _Backing(each.device, each.inode, each.offset - span.start)
            first, links = covered, [f"/proc/self/map_files/{span.start:x}-{span.stop:x}"]
            if mappings and mappings[-1].backing == backing:
                first, links = mappings[-1].address, mappings.pop().links + links
            covered = min(span.stop, address + size)
            mappings.append(_Mapping(first, covered - first, backing, links))
    return mappings if covered == address + size else []


def _targets(mapping: _Mapping) -> list[str] | None:
    try:
        return [os.readlink(link) for link in mapping.links]
    except OSError:
        return None


def _open_backing(mapping: _Mapping) -> Descriptor:
    """Opens the mapped file through a descriptor of this process, by name, or with privileges through `map_files`."""
    descriptors = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    for path in [*descriptors, *(_targets(mapping) or ())[:1], mapping.links[0]]:
        with contextlib.suppress(OSError), open_descriptor(path, os.O_PATH) as handle:
            status = os.fstat(handle)
            if (status.st_dev, status.st_ino) == mapping.backing[:2]:
                return open_descriptor(f"/proc/self/fd/{handle}", os.O_RDWR)
    raise ValueError("the memory's file has no name and no open descriptor; register it before closing that")


class _RegisteredRange(SharedRange):
    def __init__(self, mapping: _Mapping, owners: object) -> None:
        self._file = _open_backing(mapping)
        super().__init__(mapping.address, mapping.size, self._file, mapping.address + mapping.backing.shift)
        self.owners, self._mapping, self._targets = owners, mapping, _targets(mapping)

    def is_still_mapped(self) -> bool:
        """Holding the owner does not always prevent an unmapping, after which other memory may get the address."""
        if self._targets is None or _targets(self._mapping) != self._targets:
            mappings = _mappings_of(self.address, self.size)
            if [mapping.backing for mapping in mappings] != [self._mapping.backing]:
                self.withdraw()
                return False
            self._mapping, self._targets = mappings[0], _targets(mappings[0])
        return True

    def close(self) -> None:
        self.withdraw()
        self.descriptor, self.owners = -1, None
        self._file.close()


class Registration:
    """Keeps its memory alive and registered until it is closed, as by leaving its `with` block."""

    def __init__(self, ranges: contextlib.ExitStack) -> None:
        self._ranges = ranges

    def close(self) -> None:
        self._ranges.close()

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
    """Makes transfers zero-copy for a shared mapping of a memfd or a /dev/shm file, and for any part of it.

    The memory may be several such mappings side by side. A transfer must then lie within one.
    """
    region = memory_of(memory, writable=False)
    # The daemon can reach pool memory anyway, and only the pool knows when that ends.
    if region.stream is None and isinstance(shared_range_holding(region.address, region.nbytes), Segment):
        return Registration(contextlib.ExitStack())
    mappings = _mappings_of(region.address, region.nbytes) if region.stream is None else []
    if not mappings:
        raise ValueError(
            "only contiguous, writable, shared host memory can be registered: a MAP_SHARED mapping of a memfd or a "
            "/dev/shm file, or a tensor after share_memory_()"
        )
    with contextlib.ExitStack() as ranges:
        for mapping in mappings:
            shared = _RegisteredRange(mapping, (region, _export_of_base(memory)))
            ranges.callback(shared.close)
            shared.publish()
        return Registration(ranges.pop_all())
