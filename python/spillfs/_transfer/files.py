"""The route that works everywhere: parallel positioned reads and writes."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
from collections.abc import Iterable, Iterator

from .._base.descriptor import Descriptor, open_descriptor
from .._base.errors import failure
from .._base.operation import Result, in_parallel
from .._memory.region import Memory
from .request import Request, Tuning

_PAGE = 4096
_DEFAULT_TUNING = Tuning(block_size=4 << 20, depth=4)
_MOST_THREADS = 16
_COMPARED_AT_ONCE = 8 << 20

_Piece = tuple[int, int, int]


def move(request: Request, descriptor: int, memory: Memory, *, try_direct: bool) -> Result:
    tuning = request.tuning or _DEFAULT_TUNING
    threads = min(tuning.depth, _MOST_THREADS)
    call_size = tuning.block_size * (-(-tuning.depth // min(threads, 4)) if tuning.batch_submit else 1)
    threads = min(threads, 4) if tuning.batch_submit else threads
    view = memory.view()

    def move_pieces(pieces: Iterable[_Piece]) -> None:
        for through, start, end in pieces:
            _move_piece(request, through, view[start:end], request.offset + start)

    with contextlib.ExitStack() as stack:
        body, direct = range(0), descriptor
        head = -request.offset % _PAGE
        is_in_line = memory.address and ((memory.address - request.offset) | call_size) % _PAGE == 0
        if try_direct and is_in_line and request.nbytes >= head + _PAGE:
            # Swap data should not fill the page cache, where the filesystem can avoid that.
            with contextlib.suppress(OSError):
                direct = stack.enter_context(_reopened(descriptor, request.is_write, os.O_DIRECT))
                body = range(head, head + (request.nbytes - head) // _PAGE * _PAGE)
        spans = [(direct, body), (descriptor, range(body.start)), (descriptor, range(body.stop, request.nbytes))]
        pieces = [(how, start, min(start + call_size, span.stop)) for how, span in spans for start in span[::call_size]]
        batch_size = max(len(pieces), 1) if tuning.overlap else threads
        for first in range(0, len(pieces), batch_size):
            batch = pieces[first : first + batch_size]
            in_parallel(functools.partial(move_pieces, iter(batch)), min(threads, len(batch)), "blocks")
    return Result(request.nbytes, "file")


def _reopened(descriptor: int, for_writing: bool, flags: int = 0) -> Descriptor:
    return open_descriptor(f"/proc/self/fd/{descriptor}", (os.O_WRONLY if for_writing else os.O_RDONLY) | flags)


def _move_piece(request: Request, descriptor: int, view: memoryview, offset: int) -> None:
    while view.nbytes:
        moved = os.pwrite(descriptor, view, offset) if request.is_write else os.preadv(descriptor, [view], offset)
        if not request.is_write and moved < view.nbytes and os.fstat(descriptor).st_size < offset + view.nbytes:
            raise request.too_short()
        if moved == 0:
            raise failure(errno.EIO, f"no progress at byte {offset}", request.name)
        view, offset = view[moved:], offset + moved


def compare(request: Request, descriptor: int, memory: Memory) -> None:
    """Checks a finished transfer against an ordinary read."""
    view = memory.view()
    with _reopened(descriptor, for_writing=False) as plain:
        for start in range(0, request.nbytes, _COMPARED_AT_ONCE):
            expected = view[start : start + _COMPARED_AT_ONCE]
            stored = bytearray(expected.nbytes)
            _move_piece(request._replace(is_write=False), plain, memoryview(stored), request.offset + start)
            if stored != expected:
                cause = f"validation failed: an ordinary read differs after byte {request.offset + start}"
                raise failure(errno.EIO, cause, request.name)


@contextlib.contextmanager
def positioned(descriptor: int, request: Request) -> Iterator[int]:
    """The file without the flags that would ignore an offset or demand alignment."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if flags & os.O_ACCMODE == (os.O_RDONLY if request.is_write else os.O_WRONLY):
        raise failure(errno.EBADF, "the descriptor is not open for that kind of access", request.name)
    if flags & (os.O_APPEND | os.O_DIRECT):
        with _reopened(descriptor, request.is_write) as plain:
            yield plain
    else:
        yield descriptor
