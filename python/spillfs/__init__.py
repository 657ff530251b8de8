"""Moves buffers, arrays and tensors to and from a spillfs mount by the fastest route each can take."""

from ._commands import evict, flush, label, pin, plan, prefetch, stage, stats, step, unpin, unplan
from ._connection import disconnect
from ._daemon import Mount, mount
from ._errors import MountError, TransferError
from ._operation import Result
from ._pool import Buffer, BufferPool, PoolStats, default_pool
from ._transfer import read, read_async, write, write_async

__all__ = [
    "Buffer",
    "BufferPool",
    "Mount",
    "MountError",
    "PoolStats",
    "Result",
    "TransferError",
    "default_pool",
    "disconnect",
    "evict",
    "flush",
    "label",
    "mount",
    "pin",
    "plan",
    "prefetch",
    "read",
    "read_async",
    "stage",
    "stats",
    "step",
    "unpin",
    "unplan",
    "write",
    "write_async",
]
