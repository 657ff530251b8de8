"""A file that gets its name only once it is whole."""

from __future__ import annotations

import contextlib
import errno
import os

from .._base.descriptor import Descriptor, duplicate, open_descriptor
from .._control import leftovers
from .._control.location import open_making_parents

_PREFIX = ".draft"
_MOST_REMEMBERED = 4096
#: The directories that this process has cleared of abandoned drafts. That takes a listing, so it is done once.
_cleared: set[object] = set()


class Draft:
    """It has no name, so a process that is killed leaves nothing. Where that cannot be, it has a hidden one."""

    def __init__(self) -> None:
        self.directory: int = -1
        self.file: int = -1
        self._hidden_name: str | None = None
        self._maker = os.getpid()

    def create(self, directory: str) -> None:
        """Makes missing parents. Whatever happens, the caller closes it."""
        self.directory, self._location = open_making_parents(directory)
        try:
            self.file = open_descriptor(".", os.O_WRONLY | os.O_TMPFILE, 0o666, dir_fd=self.directory)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                raise
            name = self._hide()
            self.file = open_descriptor(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=self.directory)
            leftovers.lock(self.file, self._location)

    def _hide(self) -> str:
        if (identity := (self._location.path, self._location.identity)) not in _cleared:
            if len(_cleared) >= _MOST_REMEMBERED:
                _cleared.clear()
            leftovers.remove_abandoned(self.directory, self._location, (_PREFIX,))
            _cleared.add(identity)
        self._hidden_name = leftovers.new_name(_PREFIX)
        return self._hidden_name

    def finish_writing(self) -> None:
        """On a mount, this is where a lost write is reported."""
        duplicate(self.file).close()

    def _link(self, name: str) -> None:
        os.link(f"/proc/self/fd/{self.file}", name, dst_dir_fd=self.directory)

    def name_unless_taken(self, name: str) -> bool:
        if self._hidden_name is not None:
            leftovers.disown_lock(self.file)
        with contextlib.suppress(FileExistsError):
            self._link(name)
            return True
        return False

    def replace(self, name: str) -> None:
        if self._hidden_name is None:
            self._link(self._hide())
        else:
            leftovers.disown_lock(self.file)
        assert self._hidden_name is not None
        os.replace(self._hidden_name, name, src_dir_fd=self.directory, dst_dir_fd=self.directory)
        self._hidden_name = None

    def sync_directory(self) -> None:
        with open_descriptor(".", os.O_RDONLY, dir_fd=self.directory) as descriptor:
            os.fsync(descriptor)

    def close(self) -> None:
        if self._hidden_name is not None and self._maker == os.getpid():
            with contextlib.suppress(OSError):
                os.unlink(self._hidden_name, dir_fd=self.directory)
        descriptors, self.file, self.directory, self._hidden_name = (self.file, self.directory), -1, -1, None
        for descriptor in descriptors:
            if isinstance(descriptor, Descriptor):
                with contextlib.suppress(OSError):
                    descriptor.close()

    __del__ = close
