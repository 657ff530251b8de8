"""Moves buffers, arrays and tensors to and from a spillfs mount by the fastest route each can take."""

from ._base.errors import MountError, TransferError
from ._base.operation import Result
from ._control.commands import evict, flush, label, pin, plan, prefetch, stage, stats, step, unpin, unplan
from ._control.connection import disconnect
from ._control.daemon import Mount, mount
from ._memory.buffer import Buffer
from ._memory.pool import BufferPool, PoolStats, default_pool
from ._transfer.submit import read, read_async, write, write_async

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
