"""Mounting and unmounting."""

from __future__ import annotations

import atexit
import contextlib
import os
import pathlib
import shutil
import site
import subprocess
import sysconfig
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._base.errors import MountError
from .._base.size import Size
from . import commands
from .location import Path
from .mount_table import mount_table
from .quoting import unescape
from .sessions import disconnect


def _program() -> str:
    """The `spillfs` program that was installed with this package, even if its environment is not activated."""
    places = [sysconfig.get_path("scripts"), os.path.join(site.getuserbase(), "bin")]
    user_install_first = __file__.startswith(site.getusersitepackages())
    search = os.pathsep.join([*(places[::-1] if user_install_first else places[:1]), os.environ.get("PATH", "")])
    found = shutil.which("spillfs", path=search)
    if found is None:
        raise MountError("the spillfs program is not installed")
    return found


def run_program(*arguments: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([_program(), *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode != 0:
        raise MountError(done.stderr.strip())
    return done


class Mount:
    """A mount that this process made or attached to. It works as a path, and leaving its `with` block unmounts."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self._owner: int | None = os.getpid()
        self._end: Callable[[], object] = lambda: run_program("unmount", str(path))

    def __fspath__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str | os.PathLike[str]) -> pathlib.Path:
        return self.path / name

    def __repr__(self) -> str:
        return f"Mount({str(self.path)!r})"

    def stats(self) -> dict[str, Any]:
        return commands.stats(self.path)

    def unmount(self) -> None:
        """Returns once everything is written. Does nothing the second time, or in a forked child.

        A mount that others made, or a scratch mount that others are attached to, stays.
        """
        if self._owner == os.getpid():
            disconnect(self.path)
            self._end()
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


def _listed(paths: Path | Sequence[Path]) -> Sequence[Path]:
    return [paths] if isinstance(paths, str | bytes | os.PathLike) else paths


def mount(
    mountpoint: Path,
    store: Path | Sequence[Path] = (),
    *,
    attach: bool = False,
    expendable: Path | Sequence[Path] | Mapping[str, Size | None] | None = None,
    **options: str | float | bool | None,
) -> Mount:
    """Runs `spillfs mount`. Options are its flags: `cache="4G"`, `flush="lazy"`, `checksum=False`,
    `expendable={"kv": "2T"}`.

    With `attach`, a live mount there is used as it is. With `scratch`, the volume goes when this process does,
    or the last of those that attached with `scratch`.
    """
    stores = _listed(store)
    if isinstance(expendable, Mapping):
        expendable = [f"{name}={'none' if limit is None else limit}" for name, limit in expendable.items()]
    flags = [f"--store={os.fsdecode(path)}" for path in stores]
    flags += [f"--expendable={os.fsdecode(given)}" for given in _listed(() if expendable is None else expendable)]
    if options.get("foreground"):
        raise ValueError("a mount made from Python cannot stay in the foreground")
    is_scratch = options.pop("scratch", False)
    if options.get("checksum") is False:
        options["no_checksum"] = True
    for name, value in options.items():
        if value is not None and value is not False:
            flags.append("--" + name.replace("_", "-") + ("" if value is True else f"={value}"))
    # If a killed daemon cannot exit, even resolving the path of its mount would hang. A failure is ignored, since
    # attaching works without the `spillfs` program.
    with contextlib.suppress(MountError):
        _pass_on_warnings(run_program("end-stuck-daemons").stderr)
    path = os.fsdecode(os.path.realpath(mountpoint))
    made, messages = Mount(pathlib.Path(path)), ""
    live = _live_stats(path) if attach or is_scratch else None
    if live is None and not is_scratch:
        done = run_program("mount", path, *flags, *(["--attach"] if attach else []))
        # Another rank may have been quicker.
        messages, live = done.stderr, _live_stats(path) if done.stdout.strip() == "attached" else None
    if live is not None and not attach:
        raise MountError(f"spillfs is mounted at {path!r} already; pass attach=True to use that mount")
    if live is not None:
        _check_stores(path, live, stores)
    if is_scratch and (live is None or live.get("job_tasks") is not None):
        made._end, messages = _hold_scratch(f"--mountpoint={path}", *flags)
        atexit.register(made.unmount)
    elif live is not None:
        made._end = lambda: None
    if live is None:
        # Whatever volume this process had there before, it has now asked for this one.
        disconnect(path)
    mount_table.note_as_used(os.fsencode(path))
    _pass_on_warnings(messages)
    return made


def _pass_on_warnings(log: str) -> None:
    for line in log.splitlines():
        if " WARN " in line:
            warnings.warn(line.split(" WARN ", 1)[1], stacklevel=3)


def _live_stats(path: str) -> dict[str, Any] | None:
    try:
        stats = commands.read_stats(path)
    except OSError:
        return None
    return stats if os.path.ismount(path) else None


def _check_stores(path: str, stats: dict[str, Any], wanted: Sequence[Path]) -> None:
    found = {unescape(store["path"].encode()) for store in stats["stores"]}
    if stats["modes"].get("scratch"):
        found = set(map(os.path.dirname, found))
    if wanted and found != {os.path.realpath(os.fsencode(store)) for store in wanted}:
        raise MountError(f"the mount at {path!r} has other stores: {sorted(map(os.fsdecode, found))}")


def _hold_scratch(*flags: str) -> tuple[Callable[[], object], str]:
    """Starts a process that keeps the mount until its input ends. Gives a function that ends it, and its log."""
    pipe = subprocess.PIPE
    holder = subprocess.Popen(
        [_program(), "job-holder", *flags], stdin=pipe, stdout=pipe, stderr=pipe, errors="replace"
    )
    assert holder.stdout is not None and holder.stderr is not None
    try:
        messages = holder.stderr.read()
        if not holder.stdout.readline():
            raise MountError(messages.strip())
    except BaseException:
        holder.communicate()
        raise
    # Send a byte, since closing the pipe is not enough if a forked child holds it open.
    return lambda: holder.communicate("\n"), messages
