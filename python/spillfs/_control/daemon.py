"""Mounting and unmounting."""

from __future__ import annotations

import os
import pathlib
import shutil
import site
import subprocess
import sysconfig
import warnings
from collections.abc import Sequence
from typing import Any

from .._base.errors import MountError
from . import commands
from .connection import disconnect
from .location import Path
from .mount_table import mount_table


def _program() -> str:
    """The one that was installed with this package, even if its environment is not activated."""
    places = [sysconfig.get_path("scripts"), os.path.join(site.getuserbase(), "bin")]
    user_install_first = __file__.startswith(site.getusersitepackages())
    search = os.pathsep.join([*(places[::-1] if user_install_first else places[:1]), os.environ.get("PATH", "")])
    found = shutil.which("spillfs", path=search)
    if found is None:
        raise MountError("the spillfs program is not installed")
    return found


def _run(*arguments: str) -> str:
    done = subprocess.run([_program(), *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode != 0:
        raise MountError(done.stderr.strip())
    return done.stderr


class Mount:
    """A mount that this process made. It stands for its path, and leaving its `with` block unmounts it."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self._owner: int | None = os.getpid()

    def __fspath__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str | os.PathLike[str]) -> pathlib.Path:
        return self.path / name

    def __repr__(self) -> str:
        return f"Mount({str(self.path)!r})"

    def stats(self) -> dict[str, Any]:
        return commands.stats(self.path)

    def unmount(self) -> None:
        """Returns once everything is written. Does nothing the second time, or in a forked child."""
        if self._owner == os.getpid():
            disconnect(self.path)
            _run("unmount", str(self.path))
            self._owner = None

    def __enter__(self) -> Mount:
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        try:
            self.unmount()
        except MountError as error:
            if not failed:
                raise
            # The error that ended the block says more than this one.
            warnings.warn(str(error), stacklevel=2)


def mount(mountpoint: Path, store: Path | Sequence[Path] = (), **options: str | float | bool | None) -> Mount:
    """Runs `spillfs mount`. Options are its flags: `cache="4G"`, `flush="lazy"`, `checksum=True`."""
    stores = [store] if isinstance(store, str | bytes | os.PathLike) else store
    flags = [f"--store={os.fsdecode(path)}" for path in stores]
    if options.get("foreground"):
        raise ValueError("a mount made from Python cannot stay in the foreground")
    for name, value in options.items():
        if value is not None and value is not False:
            flags.append("--" + name.replace("_", "-") + ("" if value is True else f"={value}"))
    path = os.fsdecode(os.path.realpath(mountpoint))
    messages = _run("mount", path, *flags)
    mount_table.note_as_used(os.fsencode(path))
    for line in messages.splitlines():
        if " WARN " in line:
            warnings.warn(line.split(" WARN ", 1)[1], stacklevel=2)
    return Mount(pathlib.Path(path))
