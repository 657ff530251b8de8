"""How much memory this process may use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

#: By the controller's name in /proc/self/cgroup: its directory, and the names of its limit, use and idle page cache.
_CONTROLLERS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def _control_groups(root: Path) -> Iterator[tuple[int, int]]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 1 can mount several controllers together.
        controller = "memory" if "memory" in controllers.split(",") else controllers
        if controller not in _CONTROLLERS:
            continue
        top, limit_name, use_name, idle_name = _CONTROLLERS[controller]
        own = Path(path.lstrip("/"))
        for group in (root / top / level for level in (own, *own.parents)):
            # A level may have no limit, and a container may not see those above its own.
            with contextlib.suppress(OSError, ValueError, KeyError):
                limit, used = (int((group / name).read_text()) for name in (limit_name, use_name))
                yield limit, max(limit - used + _fields(group / "memory.stat")[idle_name], 0)


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """The total and what is free, in bytes, within the limits of the process's control groups."""
    machine = _fields(root / "proc/meminfo")
    totals, frees = zip(
        (machine["MemTotal:"] << 10, machine["MemAvailable:"] << 10), *_control_groups(root), strict=True
    )
    return min(totals), min(frees)
