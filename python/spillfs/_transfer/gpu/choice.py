"""Whether this process or the daemon moves a device's memory, which is decided once for each session."""

from __future__ import annotations

import logging
import os
import weakref
from typing import NamedTuple

from ..._base.errors import TransferError
from ..._control import fallbacks
from ..._control.connection import Connection, text_of
from ..._control.location import Path, locate
from ..._control.sessions import connection_if_available
from ..._cuda import driver

HOST_COPY = "host-copy"
_SETTINGS = ("auto", "client", "daemon")


class GpuRoute(NamedTuple):
    #: "host-copy" for this process's own pipeline, and otherwise the daemon's route.
    route: str
    reason: str


#: By device, setting, and whether GPUDirect was asked for.
_chosen: weakref.WeakKeyDictionary[Connection, dict[tuple[int, str, bool], GpuRoute]] = weakref.WeakKeyDictionary()


def gpu_route(path: Path, device: object) -> GpuRoute:
    """The route that transfers between `path` and a CUDA device, such as 1 or "cuda:1", take, and why."""
    ordinal = str(device).strip().lower().removeprefix("cuda:")
    if not ordinal.isdecimal():
        raise ValueError(f'a device is given by its number, as in 0 or "cuda:0", not as {device!r}')
    mount = locate(path).mount
    driver.call("cuInit", 0)
    driver.device_uuid(int(ordinal))
    return choose(connection_if_available(mount) if mount else None, int(ordinal))


def setting() -> str:
    given = os.environ.get("SPILLFS_GPU_ROUTE", "").strip().lower() or "auto"
    if given not in _SETTINGS:
        raise ValueError(f"SPILLFS_GPU_ROUTE is auto, client or daemon, not {given!r}")
    return given


def choose(connection: Connection | None, device: int, *, prefers_gpudirect: bool = False) -> GpuRoute:
    """Unless it is preferred, GPUDirect is not chosen on a volume with checksums, which it would bypass."""
    if connection is None:
        return GpuRoute(HOST_COPY, "the path is not on a mount that gives a session")
    known = _chosen.setdefault(connection, {}).get((device, setting(), prefers_gpudirect))
    return known or settle(connection, device, prefers_gpudirect, _ask(connection, device, prefers_gpudirect))


def settle(connection: Connection, device: int, prefers_gpudirect: bool, route: GpuRoute) -> GpuRoute:
    chosen, key = _chosen.setdefault(connection, {}), (device, setting(), prefers_gpudirect)
    # Threads may ask side by side, and a late answer must not undo a fallback to `host-copy`.
    if (known := chosen.get(key)) is None or known.route != HOST_COPY == route.route:
        chosen[key] = known = route
        logging.getLogger("spillfs").info(
            "GPU %d takes the route %s on %r: %s", device, route.route, connection.name, route.reason
        )
    return known


def _ask(connection: Connection, device: int, prefers_gpudirect: bool) -> GpuRoute:
    if setting() == "client":
        return GpuRoute(HOST_COPY, "SPILLFS_GPU_ROUTE is client")
    is_asked_for = setting() == "daemon"
    verb = "gpu-info" if is_asked_for else "gpu-route prefer=gpudirect" if prefers_gpudirect else "gpu-route"
    try:
        reply = connection.call(f"{verb} device={driver.device_uuid(device).hex()}".encode())
    except TransferError as error:
        if connection.broken:
            raise
        if is_asked_for:
            fallbacks.note("gpu-host-copy", connection, connection.name, error)
        return GpuRoute(HOST_COPY, f"the daemon cannot serve it: {error.strerror}")
    reason = "SPILLFS_GPU_ROUTE is daemon" if is_asked_for else text_of(reply[b"reason"])
    return GpuRoute(text_of(reply[b"route"]), reason)
