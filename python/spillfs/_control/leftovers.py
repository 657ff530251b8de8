"""Finds the drafts and directories that killed processes have left, and removes them.

The name of each identifies the process that made it, and that process holds a lock on it. Within one pid namespace, and
after a restart of the machine, the name shows whether the maker still runs. Between containers the lock shows it.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import re
import secrets
import shutil
import stat
import zlib
from pathlib import Path
from typing import NamedTuple

from .._base.descriptor import open_descriptor
from . import commands
from .location import Location

#: On a mount: the pid of the daemon under which the lock was taken. A lock does not outlast that daemon, so under
#: another daemon a free lock proves nothing.
_LOCK_XATTR = "user.locked-under"
#: As `statfs` gives them: ext4, XFS, btrfs, tmpfs, F2FS, ZFS, overlayfs.
_LOCAL_FILESYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0xF2F52010, 0x2FC12FC1, 0x794C7630}
_NAME = re.compile(r"-(\d+)-(\d+)-(\d+)-([0-9a-f]{8})-([0-9a-f]{8})-[0-9a-f]{8}")


class _Maker(NamedTuple):
    pid: str
    #: In clock ticks since the boot. It tells a process from a later one with the same number.
    start: str
    pid_namespace: str
    boot: str
    host: str


def _start_of(pid: str) -> str | None:
    """None for a process that has ended."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        state, threads, start = fields[0], fields[17], fields[19]
        return None if state == b"Z" and threads == b"1" else start.decode()
    return None


def _this_process() -> _Maker:
    boot, host = Path("/proc/sys/kernel/random/boot_id").read_text()[:8], zlib.crc32(os.fsencode(os.uname().nodename))
    namespace = os.stat("/proc/self/ns/pid").st_ino
    return _Maker(str(os.getpid()), _start_of("self") or "0", str(namespace), boot, f"{host:08x}")


def new_name(prefix: str) -> str:
    return "-".join([prefix, *_this_process(), secrets.token_hex(4)])


def _daemon_of(location: Location) -> bytes:
    return b"%d" % commands.read_stats(location.mount.point)["pid"] if location.mount else b""


def lock(descriptor: int, location: Location) -> None:
    """Tells other containers that the maker lives, until the descriptor is closed."""
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.setxattr(descriptor, _LOCK_XATTR, _daemon_of(location))


def disown_lock(descriptor: int) -> None:
    """A maker that lives on calls this before closing the descriptor, or the free lock would mark it as dead."""
    with contextlib.suppress(OSError):
        os.removexattr(descriptor, _LOCK_XATTR)


def _is_local(descriptor: int, location: Location) -> bool:
    status = (ctypes.c_ulong * 32)()
    return location.mount is not None or (
        not ctypes.CDLL(None).fstatfs(descriptor, status) and status[0] in _LOCAL_FILESYSTEMS
    )


def _is_abandoned(maker: _Maker, descriptor: int, location: Location) -> bool:
    me = _this_process()
    if maker.boot != me.boot:
        # Cloned nodes may share a host name, so on a shared filesystem the lock must agree.
        if _is_local(descriptor, location):
            return True
        if maker.host != me.host:
            return False
    elif maker.pid_namespace == me.pid_namespace and os.readlink("/proc/self") == me.pid:
        return _start_of(maker.pid) != maker.start
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return os.getxattr(descriptor, _LOCK_XATTR) == _daemon_of(location)


def remove_abandoned(handle: int, location: Location, prefixes: tuple[str, ...]) -> None:
    """Removes from a directory this user's entries that `new_name` named, and whose makers have ended."""
    directory = f"/proc/self/fd/{handle}"
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for name in [entry.name for entry in entries if entry.name.startswith(prefixes)]:
            prefix = next(prefix for prefix in prefixes if name.startswith(prefix))
            if found := _NAME.fullmatch(name, len(prefix)):
                with contextlib.suppress(OSError):
                    _remove_if_abandoned(f"{directory}/{name}", _Maker(*found.groups()), location)


def _remove_if_abandoned(path: str, maker: _Maker, location: Location) -> None:
    status = os.lstat(path)
    if status.st_uid != os.geteuid():
        return
    is_directory = stat.S_ISDIR(status.st_mode)
    # A file that has lost data cannot be opened for reading.
    flags = (os.O_RDONLY if is_directory else os.O_WRONLY) | os.O_NOFOLLOW | os.O_NONBLOCK
    with open_descriptor(path, flags) as descriptor:
        if _is_abandoned(maker, descriptor, location):
            shutil.rmtree(path) if is_directory else os.unlink(path)
