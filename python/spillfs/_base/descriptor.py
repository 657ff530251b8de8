"""File descriptors that Ctrl-C cannot leak. One that stayed open would keep a mount busy, or a draft's space taken."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any


class Descriptor(int):
    """It is closed at the latest when nothing refers to it. Never give it to `os.close`."""

    _is_closed = False

    def close(self, _close: Callable[[int], None] = os.close) -> None:
        if not self._is_closed:
            self._is_closed = True
            _close(self)

    def __enter__(self) -> Descriptor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        # As the interpreter ends, other modules may have gone first.
        try:  # noqa: SIM105
            self.close()
        except OSError:
            pass


def _made_by(call: Callable[[Any], int], argument: object) -> Descriptor:
    # One call into C, so that Ctrl-C cannot come between getting the number and owning it.
    return next(map(Descriptor, map(call, (argument,))))


def open_descriptor(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Descriptor:
    return _made_by(functools.partial(os.open, flags=flags, mode=mode, dir_fd=dir_fd), path)


def duplicate(descriptor: int) -> Descriptor:
    return _made_by(os.dup, descriptor)
