"""A record's value as a read-only mapping of a file, for code that needs an address, as savers do."""

from __future__ import annotations

import mmap

import torch

from .._paging import Region
from .cache import Cache
from .files import FileRange, SwapFile
from .record import Record, Want


def mapping_of(cache: Cache, record: Record) -> torch.UntypedStorage:
    """It never changes: the record's next change goes to another file. It takes no memory that cannot be paged out."""
    with cache.exclusively():
        if record.update:
            record.update.run()
        if record.mapping is None:
            record.mapping = _map(cache, _one_range_holding(cache, record))
        return record.mapping


def _one_range_holding(cache: Cache, record: Record) -> FileRange:
    for extent in list(record.extents):
        cache.write_out(extent)
    if len(record.ranges) == 1 and not record.scalings and not (record.file and record.file.is_on_host):
        return record.ranges[0]
    file = SwapFile(cache.directory, record.nbytes, may_be_on_host=False)
    copy = Record(record.name, record.kind, record.dtype, record.nbytes, [FileRange(file, 0, record.nbytes)], file)
    cache.fill(copy, lambda span: cache.read(Want(record, span)).view(record.dtype))
    for extent in copy.extents[:]:
        cache.write_out(extent)
    cache.dropped.append(copy)
    return copy.ranges[0]


def _map(cache: Cache, where: FileRange) -> torch.UntypedStorage:
    lead = where.offset % mmap.PAGESIZE
    with where.file.open() as file:
        # The region refers to the swap file, so that no other tensor is given that meanwhile.
        region = Region(file, where.offset - lead, lead + where.nbytes, is_writable=False, on_end=lambda _: where)
        return torch.frombuffer(cache.pager.map(region)[lead:], dtype=torch.uint8).untyped_storage()
