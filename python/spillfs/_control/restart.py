"""Waiting for a daemon that is being restarted."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

from . import sessions
from .location import Path, locate

T = TypeVar("T")

DAEMON_IS_GONE = (errno.ENOTCONN, errno.ECONNABORTED)
_USUAL_SECONDS = 30.0
_POLL_SECONDS = 0.05
_MOST_RESTARTS = 3


def outlasting_restarts(path: Path, attempt: Callable[[], T]) -> T:
    """Makes the attempt again if the daemon of `path` is gone, and a new one starts in time."""
    for _ in range(_MOST_RESTARTS):
        try:
            return attempt()
        except OSError as error:
            if error.errno not in DAEMON_IS_GONE or not _await_daemon(path):
                raise
    return attempt()


def _patience() -> float:
    setting = os.environ.get("SPILLFS_RESTART_TIMEOUT", "").strip().lower()
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(setting.removesuffix("s") or _USUAL_SECONDS)) < math.inf:
            return seconds
    raise ValueError(f"SPILLFS_RESTART_TIMEOUT is a number of seconds, not {setting!r}")


def _await_daemon(path: Path) -> bool:
    try:
        whole = os.path.realpath(os.fsencode(path)) + b"/"
    except OSError:
        # The working directory was in the mount, and will not come back with it.
        return False
    point = max((point for point in list(sessions.volumes) if whole.startswith(point + b"/")), key=len, default=b"")
    # The user may disconnect meanwhile.
    while (volume := sessions.volumes.get(point)) is not None:
        if _answers(point):
            volume.deadline = None
            return True
        if volume.is_scratch:
            return False
        if volume.deadline is None and (patience := _patience()):
            volume.deadline = time.monotonic() + patience
            waiting = f"the daemon of {os.fsdecode(point)!r} is gone; waiting up to {patience:g} s for a new one"
            warnings.warn(f"spillfs: {waiting}", RuntimeWarning, stacklevel=1)
        if time.monotonic() > (volume.deadline or 0):
            return False
        time.sleep(_POLL_SECONDS)
    return False


def _answers(point: bytes) -> bool:
    try:
        mount = locate(point).mount
        if mount is not None and (connection := sessions.connection_if_available(mount)):
            connection.call(b"hello")
    except OSError as error:
        # A different volume (ESTALE) counts as an answer too. The next attempt then raises that error.
        return error.errno == errno.ESTALE
    return mount is not None
