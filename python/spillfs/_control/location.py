"""Finds out which spillfs mount, if any, a file lies on, and refuses a path whose mount has gone.

A mount can go between any two calls. So a file's mount is checked on a descriptor, and the file is then made, opened or
reopened only through a descriptor that was checked.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import struct
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from .._base.descriptor import Descriptor, open_descriptor
from .._base.errors import mount_is_gone
from .mount_table import Device, MountId, mount_table

T = TypeVar("T")
Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
#: Inode number and device, which outlast a rename.
Identity = tuple[int, Device]

#: How often a call is repeated that has lost a race with an eviction, or with someone who clears a cache.
MOST_RACES = 100
#: The daemon gives an expendable file an inode number from here up, and a new one at each mount.
_FIRST_EXPENDABLE_INODE = 1 << 62

_statx = getattr(ctypes.CDLL(None), "statx", None)
_EMPTY_PATH, _DONT_SYNC, _STATX_INO = 0x1000, 0x4000, 0x100
_INODE_AND_DEVICE = struct.Struct("=32xQ96xII")


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


File = Path | int | HasDescriptor


class Location(NamedTuple):
    #: Absolute and free of links.
    path: bytes
    mount: MountId | None
    identity: Identity

    @property
    def lasting_identity(self) -> object:
        """An identity that survives a daemon's restart, which may change the device. It is not unique across mounts."""
        return self.identity if self.mount is None else self.identity[0]

    @property
    def is_expendable(self) -> bool:
        return self.mount is not None and self.identity[0] >= _FIRST_EXPENDABLE_INODE

    @property
    def inside(self) -> bytes:
        assert self.mount is not None
        return self.path[len(self.mount.point) + 1 :] or b"."


def descriptor_of(file: File) -> int | None:
    if isinstance(file, int):
        return file
    if isinstance(file, str | bytes | os.PathLike):
        return None
    if not hasattr(file, "fileno"):
        raise TypeError(f"expected a path, a descriptor or an open file, not {type(file).__name__}")
    if hasattr(file, "flush"):
        file.flush()
    return file.fileno()


def _identity_of(descriptor: int) -> Identity:
    # Unlike `fstat`, this never sends a FUSE file's daemon a request.
    status = ctypes.create_string_buffer(256)
    if _statx is not None and _statx(descriptor, b"", _EMPTY_PATH | _DONT_SYNC, _STATX_INO, status) == 0:
        inode, major, minor = _INODE_AND_DEVICE.unpack_from(status)
        return inode, (major, minor)
    plain = os.fstat(descriptor)
    return plain.st_ino, (os.major(plain.st_dev), os.minor(plain.st_dev))


def locate_descriptor(descriptor: int) -> Location:
    identity = _identity_of(descriptor)
    path = os.readlink(b"/proc/self/fd/%d" % descriptor)
    mount = mount_table.holding(path)
    if mount is not None and mount.device != identity[1]:
        cause = f"it lies in the directory under the spillfs mount at {os.fsdecode(mount.point)}, and not on the mount"
        raise OSError(errno.ENOTCONN, f"{cause}; open it, or enter the working directory, again")
    return Location(path, mount, identity)


def locate(path: Path) -> Location:
    handle, location = open_handle(path)
    handle.close()
    return location


def open_handle(path: Path, create_mode: int | None = None, start: int | None = None) -> tuple[Descriptor, Location]:
    """An O_PATH descriptor, which the caller closes, and where it is.

    With `create_mode`, a missing file is made. A relative path begins at the directory `start`.
    """
    try:
        handle = open_descriptor(path, os.O_PATH, dir_fd=start)
    except FileNotFoundError:
        handle = _open_from_parent(os.fsencode(path), create_mode, start)
    except OSError:
        _look_up_by_name(path, start)
        raise
    try:
        location = locate_descriptor(handle)
        # The file was replaced between the `open` and the `readlink`.
        if location.path.endswith(b" (deleted)") and not os.path.lexists(location.path):
            location = location._replace(path=location.path.removesuffix(b" (deleted)"))
        if location.mount is None:
            _refuse_if_detached(location)
            # If a mount has gone, a symbolic link in the directory that it covered may have led elsewhere. So check the
            # path as it was given too.
            if mount_table.has_lost_mounts() and os.path.isabs(path):
                mount_table.holding(os.path.normpath(os.fsencode(path)))
    except BaseException:
        handle.close()
        raise
    return handle, location


def open_making_parents(path: str) -> tuple[Descriptor, Location]:
    """As `os.makedirs`, but never under a mount that has gone."""
    return outlasting_deletions(lambda: _open_making_parents(path))


def outlasting_deletions(attempt: Callable[[], T]) -> T:
    """For work that makes all that it needs, and so finds nothing missing unless that was deleted meanwhile."""
    for _ in range(MOST_RACES):
        try:
            return attempt()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
    return attempt()


def _open_making_parents(path: str) -> tuple[Descriptor, Location]:
    try:
        return open_handle(path)
    except FileNotFoundError:
        directory, name = os.path.split(path.rstrip("/"))
        if not directory and name in ("", "."):
            raise
    parent, _ = _open_making_parents(directory or ".")
    try:
        os.mkdir(name, dir_fd=parent)
    except FileExistsError:
        pass
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        parent.close()
    return open_handle(path)


def _open_from_parent(path: bytes, create_mode: int | None, start: int | None) -> Descriptor:
    """A file counts as missing, and is made, only in a directory whose mount has been checked."""
    directory = os.path.dirname(path.rstrip(b"/"))
    name = path[len(directory) :].lstrip(b"/")
    if name in (b"", b".") and not directory:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    parent, location = open_handle(directory or b".", None, start)
    try:
        if name.rstrip(b"/") != b"..":
            # The name may be that of a mountpoint that was removed.
            mount_table.holding(os.path.join(location.path, name))
        while True:
            if create_mode is not None:
                _create(name, create_mode, parent)
            try:
                return open_descriptor(name, os.O_PATH, dir_fd=parent)
            except FileNotFoundError:
                if (target := _link_target(name.rstrip(b"/"), parent)) is not None:
                    break
                # Otherwise it was evicted as soon as it was made.
                if create_mode is None:
                    raise
        return open_handle(target, create_mode, parent)[0]
    finally:
        parent.close()


def _create(name: bytes, mode: int, parent: int) -> None:
    """Does not follow a symbolic link, since the mount of its target has not been checked."""
    try:
        # One request to a daemon, where opening and closing make three.
        os.mknod(name, mode, dir_fd=parent)
    except FileExistsError:
        pass
    except OSError:
        open_descriptor(name, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode, dir_fd=parent).close()


def _link_target(name: bytes, parent: int) -> bytes | None:
    try:
        return os.readlink(name, dir_fd=parent)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EINVAL):
            raise
        return None


def _look_up_by_name(path: Path, start: int | None) -> None:
    """For a path that does not open: notes its mount, even a dead one, as used, or raises if that has gone."""
    whole = None
    # A working directory in a detached mount has no path.
    with contextlib.suppress(OSError):
        whole = os.path.realpath(os.fsencode(path))
    if whole is not None and start is None:
        mount_table.holding(whole)


def _refuse_if_detached(location: Location) -> None:
    """Inside a mount that was detached, the kernel gives paths that begin at that mount's root."""
    point = mount_table.former_mountpoint(location.identity[1])
    # Device numbers are reused, but a file on another filesystem is where its path says.
    if point is not None and not _is_at_its_path(location):
        cause = f"it is on the spillfs mount that was detached from {os.fsdecode(point)}"
        raise OSError(errno.ENOTCONN, f"{cause}; mount it again, and enter the working directory again")


def _is_at_its_path(location: Location) -> bool:
    try:
        handle = open_descriptor(location.path, os.O_PATH)
    except OSError:
        return False
    try:
        return _identity_of(handle) == location.identity
    finally:
        handle.close()


def open_special_file(mount: MountId, name: bytes, flags: int) -> Descriptor:
    try:
        return open_descriptor(mount.point + b"/.spillfs/" + name, flags)
    except FileNotFoundError:
        raise mount_is_gone(mount.point) from None
