"""The exceptions, and how an OS error becomes one."""

import errno
import inspect
import os
import warnings


class TransferError(OSError, RuntimeError):
    """A transfer or command failed. `filename` names the file."""


class MissingFileError(TransferError, FileNotFoundError):
    pass


class MountError(OSError):
    """`spillfs mount` or `spillfs unmount` failed."""


class SlowRouteWarning(RuntimeWarning):
    """Transfers on a mount take a slower route than they could. Each cause is reported once."""


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_warned: set[str] = set()


def warn_of_slow_route(cause: str, explanation: str) -> None:
    """Warns once for each cause, and attributes the warning to the line that called into the package."""
    if cause not in _warned:
        _warned.add(cause)
        frame, level = inspect.currentframe(), 1
        while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
            frame, level = frame.f_back, level + 1
        warnings.warn(f"spillfs: {explanation}", SlowRouteWarning, stacklevel=level)


def failure(number: int | None, cause: str | None, name: str) -> TransferError:
    number = number or errno.EIO
    kind = MissingFileError if number == errno.ENOENT else TransferError
    return kind(number, cause or os.strerror(number), name)


def mount_is_gone(point: bytes) -> OSError:
    return OSError(errno.ENOTCONN, f"the spillfs mount at {os.fsdecode(point)} is gone; mount it again")


def about(name: str, error: OSError) -> TransferError:
    # The kernel has two errors for a FUSE mount with no daemon, and the message of neither says that the daemon is
    # gone.
    if error.errno in (errno.ENOTCONN, errno.ECONNABORTED):
        is_explained = error.strerror != os.strerror(error.errno)
        cause = error.strerror if is_explained else "the daemon of its mount is gone; mount it again"
        return failure(errno.ENOTCONN, cause, name)
    return failure(error.errno, error.strerror or str(error), name)
