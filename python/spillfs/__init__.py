"""Moves buffers, arrays and tensors to and from a spillfs mount by the fastest route each can take."""

from ._base.errors import MountError, SlowRouteWarning, TransferError
from ._base.operation import Result
from ._control.commands import (
    evict,
    expendable,
    flush,
    label,
    pin,
    plan,
    prefetch,
    stage,
    stats,
    step,
    unexpendable,
    unpin,
    unplan,
)
from ._control.daemon import Mount, mount
from ._control.sessions import disconnect
from ._memory.buffer import Buffer
from ._memory.pool import BufferPool, PoolStats, default_pool
from ._memory.registration import Registration, register
from ._safetensors.load import load
from ._safetensors.save import save, save_async
from ._transfer.gpu.choice import gpu_route
from ._transfer.many import read_many, write_many
from ._transfer.submit import read, read_async, write, write_async

__all__ = [
    "Buffer",
    "BufferPool",
    "Mount",
    "MountError",
    "PoolStats",
    "Registration",
    "Result",
    "SlowRouteWarning",
    "TransferError",
    "default_pool",
    "disconnect",
    "evict",
    "expendable",
    "flush",
    "gpu_route",
    "label",
    "load",
    "mount",
    "pin",
    "plan",
    "prefetch",
    "read",
    "read_async",
    "read_many",
    "register",
    "save",
    "save_async",
    "stage",
    "stats",
    "step",
    "unexpendable",
    "unpin",
    "unplan",
    "write",
    "write_async",
    "write_many",
]
