import errno
import os


class TransferError(OSError, RuntimeError):
    """A transfer or command failed. `filename` names the file."""


class MissingFileError(TransferError, FileNotFoundError):
    pass


class MountError(OSError):
    """`spillfs mount` or `spillfs unmount` failed."""


def failure(number: int | None, cause: str | None, name: str) -> TransferError:
    number = number or errno.EIO
    kind = MissingFileError if number == errno.ENOENT else TransferError
    return kind(number, cause or os.strerror(number), name)


def about(name: str, error: OSError) -> TransferError:
    return failure(error.errno, error.strerror or str(error), name)
