"""One offloader's or optimizer's files, in a directory of their own so that ranks can share the parent."""

from __future__ import annotations

import collections
import contextlib
import errno
import itertools
import os
import shutil
import tempfile
import weakref

from .._base.errors import about
from .._control import commands
from .._control.location import open_making_parents


class SwapDirectory:
    def __init__(self, parent: str | os.PathLike[str], kind: str, reuse_files: bool = True) -> None:
        try:
            self.path, self.is_on_mount = _make_private_directory(os.fspath(parent), f"{kind}s")
        except OSError as error:
            if error.errno != errno.ENOTCONN:
                raise
            raise about(os.fspath(parent), error) from None
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())
        self.reuse_files = reuse_files
        self._owner = os.getpid()
        self._numbers = itertools.count()
        self._spare: dict[int, list[str]] = collections.defaultdict(list)
        self._unused: set[str] = set()
        with contextlib.suppress(OSError):
            commands.label(self.path, kind=kind)

    def take(self, nbytes: int) -> str:
        """Overwriting a file of the same size saves making it and allocating its blocks."""
        if not self._spare[nbytes]:
            return os.path.join(self.path, str(next(self._numbers)))
        path = self._spare[nbytes].pop()
        self._unused.discard(path)
        return path

    def give_back(self, path: str, nbytes: int) -> None:
        if self.reuse_files:
            self._spare[nbytes].append(path)
        else:
            self.delete(path)

    def delete(self, path: str) -> None:
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def trim(self) -> None:
        """Deletes the spare files that nothing has taken since the last call, so that new shapes do not pile up."""
        for path in self._unused:
            self.delete(path)
        kept = {nbytes: [path for path in paths if path not in self._unused] for nbytes, paths in self._spare.items()}
        self._spare = collections.defaultdict(list, {nbytes: paths for nbytes, paths in kept.items() if paths})
        self._unused = set(itertools.chain(*kept.values()))

    def mark(self, stage: str | None) -> None:
        """Tells the daemon of a stage, or with None of a step. It is only a hint, so it never fails a step."""
        if self.is_on_mount:
            with contextlib.suppress(OSError):
                if stage is None:
                    commands.step(self.path)
                else:
                    commands.stage(self.path, stage)


def _make_private_directory(parent: str, prefix: str) -> tuple[str, bool]:
    """Gives its path, and whether it is on a mount."""
    handle, location = open_making_parents(parent)
    try:
        made = tempfile.mkdtemp(prefix=f"{prefix}-{os.getpid()}-", dir=f"/proc/self/fd/{handle}")
    except OSError as error:
        raise OSError(error.errno, error.strerror, parent) from None
    finally:
        os.close(handle)
    return os.path.join(os.path.abspath(parent), os.path.basename(made)), location.mount is not None


def _remove(path: str, owner: int) -> None:
    # A forked data loader must not take its parent's files with it.
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)
