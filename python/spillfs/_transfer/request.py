"""What a transfer is to do."""

from __future__ import annotations

import enum
import errno
from collections.abc import Callable
from typing import NamedTuple

from .._base.errors import TransferError, failure
from .._base.operation import Result
from .._control.connection import Connection, Fields
from .._control.sharing import CANNOT_SEE_US, target_for, with_target


class Direction(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()


class Tuning(NamedTuple):
    block_size: int
    #: Blocks in flight.
    depth: int
    #: Whether a finished block makes way for the next at once, or only a whole batch does.
    overlap: bool = True
    #: For file I/O: whether neighbouring blocks share a system call.
    batch_submit: bool = False
    #: For CUDA memory: whether to take GPUDirect even at the price of checksums.
    prefers_gpudirect: bool = False


class Request(NamedTuple):
    is_write: bool
    #: For messages.
    name: str
    offset: int
    nbytes: int
    #: None leaves it to the route.
    tuning: Tuning | None
    #: Of a file that a write has to make.
    mode: int = 0o666

    def command(self, target: bytes, buffer: int, at: int) -> bytes:
        verb = b"write" if self.is_write else b"read"
        line = b"%b %b buffer=%d at=%d offset=%d length=%d" % (verb, target, buffer, at, self.offset, self.nbytes)
        if self.tuning is None:
            return line
        refill = b"block" if self.tuning.overlap else b"batch"
        return b"%b block=%d depth=%d refill=%b" % (line, self.tuning.block_size, self.tuning.depth, refill)

    def run_on(self, connection: Connection, descriptor: int, buffer: int, at: int) -> Result:
        def run(target: bytes) -> Result:
            return connection.send(self.command(target, buffer, at), self.name, self.parse_reply).wait()

        return with_target(connection, descriptor, run)

    def start_on(self, connection: Connection, descriptor: int, buffer: int, at: int) -> Callable[[], Result]:
        """Gives what waits for it."""
        ticket = connection.send(
            self.command(target_for(connection, descriptor), buffer, at), self.name, self.parse_reply
        )

        def wait() -> Result:
            try:
                return ticket.wait()
            except TransferError as error:
                if error.errno not in CANNOT_SEE_US:
                    raise
            return self.run_on(connection, descriptor, buffer, at)

        return wait

    def parse_reply(self, fields: Fields) -> Result:
        if int(fields[b"bytes"]) != self.nbytes:
            raise self.too_short()
        return Result(self.nbytes, fields[b"route"].decode())

    def too_short(self) -> TransferError:
        return failure(errno.ENODATA, f"the file ends before byte {self.offset + self.nbytes}", self.name)
