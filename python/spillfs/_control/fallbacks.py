"""Saying that a transfer takes a slower route: once to the user, and once to the daemon for its stats."""

from __future__ import annotations

import errno
import os

from .._base.errors import failure, warn_of_slow_route
from .connection import Connection

#: By the names that the control file has for them.
_CAUSES = {
    "private-memory": (
        "file I/O, since the memory is not contiguous and shared with the daemon",
        "allocate it from spillfs.default_pool(), or give shared memory to spillfs.register()",
    ),
    "unreachable": (
        "file I/O, since the daemon cannot map the memory",
        "use a memfd or a /dev/shm file, and a daemon of this release",
    ),
    "limit": ("file I/O, since a limit on registered memory is reached", "register fewer, larger buffers"),
    "no-session": (
        "file I/O, since the mount gives no session",
        "mount it without --read-only, or close sessions that are idle",
    ),
    "unaligned": (
        "a copy through the cache, since the address and the offset in the file do not line up",
        "keep both multiples of 4096",
    ),
    "gpu-host-copy": (
        "a copy through the host, since the daemon's GPU route has failed",
        "set SPILLFS_GPU_ROUTE=client, or give the daemon this GPU, room on it, and under Docker --ipc=host",
    ),
    "pageable": (
        "copies that block, since CUDA has not page-locked the memory",
        "raise `ulimit -l`, or free host memory",
    ),
}


def is_strict() -> bool:
    setting = os.environ.get("SPILLFS_STRICT", "").strip().lower()
    if setting not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"SPILLFS_STRICT is 1 or 0, not {setting!r}")
    return setting in ("1", "true", "yes", "on")


def note(cause: str, connection: Connection | None, name: str, error: OSError | None = None) -> None:
    """Reports a slower route to the user and the daemon. Under SPILLFS_STRICT it raises instead."""
    route, fix = _CAUSES[cause]
    explanation = f"{route}{f' ({error.strerror})' if error else ''}; {fix}"
    if is_strict():
        raise failure(errno.ENOTSUP, f"SPILLFS_STRICT forbids {explanation}", name)
    if connection is not None and cause not in connection.reported_fallbacks:
        connection.reported_fallbacks.add(cause)
        connection.send(b"fallback " + cause.encode(), name, lambda _: None)
    warn_of_slow_route(cause, f"{name!r} is moved by {explanation}")
