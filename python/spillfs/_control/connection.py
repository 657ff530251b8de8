"""A session on a mount's control file."""

from __future__ import annotations

import atexit
import collections
import contextlib
import errno
import functools
import itertools
import os
import queue
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from .._base.errors import TransferError, about, failure
from .._base.operation import ForkSafeLock, Operation, run_on, running_future, settle
from .._memory.segment import Segment
from . import order
from .location import Path, open_special_file
from .mount_table import MountId

T = TypeVar("T")
Fields = dict[bytes, bytes]

_MOST_PENDING = 2048
_WAKE, _STOP = True, False
_NEEDS_ESCAPE = re.compile(rb'[\x00-\x1f"\\]')
#: What the daemon answers when it cannot reach this process's descriptors.
CANNOT_SEE_US = (errno.ESRCH, errno.EACCES, errno.EPERM, errno.ENOSYS, errno.ENOBUFS, errno.ENOMEM)


def quote(path: bytes) -> bytes:
    return b'"%b"' % _NEEDS_ESCAPE.sub(lambda found: b"\\x%02x" % found[0][0], path)


def _unquote(text: bytes) -> str:
    plain = re.sub(rb"\\(x..|.)", lambda m: bytes([int(m[1][1:], 16)]) if len(m[1]) == 3 else m[1], text[1:-1])
    return plain.decode(errors="replace")


class Ticket(Operation[T]):
    def __init__(self, connection: Connection, name: str, parse_reply: Callable[[Fields], T], keep: object) -> None:
        super().__init__()
        self._connection, self._name, self._parse_reply = connection, name, parse_reply
        self._keep = keep
        self.futures: list[Future[T]] = []

    def drive(self) -> None:
        self._connection.read_until(lambda: self.outcome is not None)

    def future(self) -> Future[T]:
        future: Future[T] = running_future()
        self.futures.append(future)
        self._connection.watch(self)
        return future

    def answer(self, is_ok: bool, fields: bytes) -> None:
        if is_ok:
            try:
                self.end((self._parse_reply(dict(pair.split(b"=", 1) for pair in fields.split() if b"=" in pair)),))
            except Exception as error:
                self.end(error)
        else:
            number, _, message = fields.partition(b" message=")
            self.end(failure(int(number.removeprefix(b"errno=")), _unquote(message), self._name))

    def fail(self, error: OSError) -> None:
        self.end(about(self._name, error))

    def end(self, outcome: tuple[T] | BaseException) -> None:
        if self.outcome is None:
            self._keep = None
            self.outcome = outcome
        if self.futures:
            self._connection.note_end(self)


class Connection:
    """Whichever thread is waiting reads the replies, for itself and for all others."""

    def __init__(self, mount: MountId) -> None:
        self.name = os.fsdecode(mount.point)
        self.descriptor = open_special_file(mount, b"control", os.O_RDWR)
        self.broken: OSError | None = None
        #: False once the daemon has said that it cannot reach this process.
        self.shares_memory = True
        self._numbers = itertools.count(1)
        self._pending: dict[int, Ticket[Any]] = {}
        self._received: list[bytes] = []
        self._reading = threading.RLock()
        self._has_reader = False
        self._progress = threading.Condition()
        self._buffers: dict[int, int] = {}
        self._user = os.geteuid()
        self._watched: set[Ticket[Any]] = set()
        self._unreported: collections.deque[Ticket[Any]] = collections.deque()
        self._watcher: queue.SimpleQueue[bool] | None = None

    def await_room(self) -> None:
        if len(self._pending) >= _MOST_PENDING:
            self.read_until(lambda: len(self._pending) < _MOST_PENDING)

    def send(self, command: bytes, name: str, parse_reply: Callable[[Fields], T], keep: object = None) -> Ticket[T]:
        """`keep` stays alive until the command is over."""
        self.await_room()
        number, ticket = next(self._numbers), Ticket(self, name, parse_reply, keep)
        self._pending[number] = ticket
        try:
            if self.broken is None:
                os.write(self.descriptor, b"%b ticket=%d\n" % (command, number))
        except OSError as error:
            # Any other refusal is answered like a failure, with its reason.
            if error.errno in (errno.ENOTCONN, errno.ECONNABORTED):
                self._fail_all(error)
            elif error.errno == errno.EOVERFLOW:
                # Too many replies are unread, and the command was not taken.
                del self._pending[number]
                fewer = len(self._pending) // 2
                self.read_until(lambda: len(self._pending) <= fewer)
                return self.send(command, name, parse_reply, keep)
            elif error.errno == errno.EPERM and os.geteuid() != self._user:
                self._pending.pop(number).fail(error)
        except BaseException:
            # Ctrl-C: the command may or may not have gone, so its memory is never reused.
            self._pending.pop(number, None)
            _never_reused.append(keep)
            raise
        if self.broken is not None:
            self._fail_all(self.broken)
        return ticket

    def call(self, command: bytes, name: str | None = None) -> Fields:
        return self.send(command, name or self.name, lambda fields: fields).wait()

    def read_until(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            if self._reading.acquire(blocking=False):
                try:
                    self._has_reader = True
                    self._take_replies()
                    if not is_over():
                        self._receive()
                finally:
                    self._has_reader = False
                    self._reading.release()
                    with self._progress:
                        self._progress.notify_all()
                self._report()
            else:
                with self._progress:
                    if not is_over():
                        self._progress.wait(0.5 if self._has_reader else 0.001)

    def _receive(self) -> None:
        try:
            # One call into C, so that Ctrl-C cannot come between reading the bytes and keeping them.
            self._received.extend(map(os.read, (self.descriptor,), (1 << 16,)))
        except OSError as error:
            if error.errno not in (errno.ENOTCONN, errno.ECONNABORTED, errno.EBADF):
                raise
            self._fail_all(error)
        self._take_replies()

    def _take_replies(self) -> None:
        """Safe to interrupt and run again."""
        *lines, rest = b"".join(self._received).split(b"\n")
        for line in lines:
            status, number, *fields = line.split(b" ", 2)
            if ticket := self._pending.get(int(number)):
                ticket.answer(status == b"ok", b"".join(fields))
                self._pending.pop(int(number), None)
        self._received = [rest]

    def _fail_all(self, error: OSError) -> None:
        self.broken = self.broken or OSError(error.errno, f"the spillfs daemon of {self.name} is gone")
        for number, ticket in list(self._pending.items()):
            ticket.fail(self.broken)
            self._pending.pop(number, None)

    def watch(self, ticket: Ticket[Any]) -> None:
        """Has a thread read replies for as long as futures wait for them."""
        with self._progress:
            self._watched.add(ticket)
            if ticket.outcome is not None:
                self.note_end(ticket)
            if self._watcher is None:
                self._watcher = queue.SimpleQueue()
                threading.Thread(target=self._watch, args=(self._watcher,), name="spillfs-replies", daemon=True).start()
            self._watcher.put(_WAKE)
        self._report()

    def note_end(self, ticket: Ticket[Any]) -> None:
        self._unreported.append(ticket)
        self._watched.discard(ticket)

    def _watch(self, calls: queue.SimpleQueue[bool]) -> None:
        while calls.get() is _WAKE:
            self.read_until(lambda: not self._watched)
            self._report()

    def _report(self) -> None:
        """Futures end on other threads, since their callbacks may wait for more replies."""
        while self._unreported:
            # Another thread may take the last of either.
            with contextlib.suppress(IndexError):
                ticket = self._unreported.popleft()
                while ticket.outcome is not None and ticket.futures:
                    run_on("callbacks", functools.partial(settle, ticket.futures.pop(), ticket.outcome))

    def buffer_for(self, segment: Segment) -> int | None:
        """The daemon's number for a segment, or None if it cannot reach it."""
        if segment.serial not in self._buffers and self.shares_memory:
            try:
                number = int(self.call(b"register fd=%d" % segment.descriptor)[b"buffer"])
            except TransferError as error:
                if error.errno not in CANNOT_SEE_US:
                    raise
                self.shares_memory = error.errno in (errno.ENOBUFS, errno.ENOMEM)
                return None
            if self._buffers.setdefault(segment.serial, number) != number:
                self.call(b"unregister buffer=%d" % number)
            segment.on_close.append(self._forget)
        return self._buffers.get(segment.serial)

    def _forget(self, segment: Segment) -> None:
        number = self._buffers.pop(segment.serial, None)
        if number is not None and self.broken is None:
            self.send(b"unregister buffer=%d" % number, self.name, lambda _: None)

    def close(self) -> None:
        """Lets what is under way finish first."""
        self.read_until(lambda: not self._pending)
        self.broken = self.broken or OSError(errno.ENOTCONN, f"the connection to {self.name} was closed")
        self._report()
        if self._watcher is not None:
            self._watcher.put(_STOP)
        self.abandon()

    def abandon(self) -> None:
        self.broken = self.broken or OSError(errno.ENOTCONN, "the connection belongs to the parent process")
        descriptor, self.descriptor = self.descriptor, -1
        with contextlib.suppress(OSError):
            os.close(descriptor)


_never_reused: list[object] = []
_connections: dict[MountId, Connection] = {}
_guard = ForkSafeLock()


def connection_to(mount: MountId) -> Connection:
    connection = _connections.get(mount)
    if connection is not None and connection.broken is None:
        return connection
    with _guard.lock:
        for known in [known for known, connection in _connections.items() if connection.broken]:
            _connections.pop(known).close()
        if mount not in _connections:
            _connections[mount] = Connection(mount)
        return _connections[mount]


def connection_if_available(mount: MountId) -> Connection | None:
    """None on a read-only mount, and while every session is taken. Each call asks again."""
    try:
        return connection_to(mount)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EMFILE):
            raise
        return None


def disconnect(path: Path | None = None) -> None:
    """Waits for transfers, then closes this process's session on a mount, or on all, so that it can be unmounted."""
    point = None if path is None else os.fsencode(os.path.realpath(path)) + b"/"
    for mount in list(_connections):
        if point is None or point.startswith(mount.point + b"/"):
            order.wait_below(mount.point)
    with _guard.lock:
        wanted = [mount for mount in _connections if point is None or point.startswith(mount.point + b"/")]
        closing = [_connections.pop(mount) for mount in wanted]
    for connection in closing:
        connection.close()


def _forget_parents_connections() -> None:
    while _connections:
        _connections.popitem()[1].abandon()


os.register_at_fork(after_in_child=_forget_parents_connections)
atexit.register(disconnect)
