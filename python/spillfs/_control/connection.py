"""A session on a mount's control file."""

from __future__ import annotations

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
from .._base.operation import Operation, run_on, running_future, settle, workers
from .location import open_special_file
from .mount_table import MountId
from .quoting import unescape

T = TypeVar("T")
Fields = dict[bytes, bytes]
#: Gives the work that is to stand in for a failed command, if there is any.
Retry = Callable[[TransferError], Callable[[], T] | None]

_MOST_PENDING = 2048
_FIELD = re.compile(rb'([^ =]+)=("(?:[^"\\]|\\.)*"|[^ ]*)')
_WAKE, _STOP = True, False


def text_of(value: bytes) -> str:
    return unescape(value[1:-1] if value.startswith(b'"') else value).decode(errors="replace")


class Ticket(Operation[T]):
    def __init__(
        self,
        connection: Connection,
        name: str,
        parse_reply: Callable[[Fields], T],
        keep: object,
        retry: Retry[T] | None,
    ) -> None:
        super().__init__()
        self._connection, self._name, self._parse_reply = connection, name, parse_reply
        self._keep, self._retry = keep, retry
        self._second_attempt: Future[None] | None = None
        self.futures: list[Future[T]] = []

    def is_answered(self) -> bool:
        return self.outcome is not None or self._second_attempt is not None

    def drive(self) -> None:
        self._connection.read_until(self.is_answered)
        if self._second_attempt is not None:
            self._second_attempt.result()

    def future(self) -> Future[T]:
        future: Future[T] = running_future()
        self.futures.append(future)
        self._connection.watch(self)
        return future

    def answer(self, is_ok: bool, fields: bytes) -> None:
        if is_ok:
            try:
                self.end((self._parse_reply(dict(_FIELD.findall(fields))),))
            except Exception as error:
                self.end(error)
        else:
            number, _, message = fields.partition(b" message=")
            self.end(failure(int(number.removeprefix(b"errno=")), text_of(message), self._name))

    def fail(self, error: OSError) -> None:
        self.end(about(self._name, error))

    def end(self, outcome: tuple[T] | BaseException) -> None:
        retry, self._retry = self._retry, None
        if retry and isinstance(outcome, TransferError) and (work := retry(outcome)):
            # No thread can be had once the interpreter is shutting down.
            with contextlib.suppress(RuntimeError):
                self._second_attempt = workers("retries").submit(self._attempt_again, [work])
        if not self.is_answered():
            self._keep = None
            self.outcome = outcome
        if self.futures:
            self._connection.note_end(self)

    def _attempt_again(self, work: list[Callable[[], T]]) -> None:
        outcome: tuple[T] | BaseException
        try:
            outcome = (work.pop()(),)
        except BaseException as error:
            outcome = error
        self._keep = None
        self.outcome = outcome
        self._connection.note_end(self)
        self._connection.report()


class Connection:
    """Whichever thread is waiting reads the replies, for itself and for all others."""

    def __init__(self, mount: MountId) -> None:
        self.name = os.fsdecode(mount.point)
        self.descriptor = open_special_file(mount, b"control", os.O_RDWR)
        self.broken: OSError | None = None
        self.point, self.alignment = mount.point, 1
        #: The generation of the mount table at which the daemon last answered.
        self.mounts_seen = 0
        #: False once the daemon has said that it cannot look at this process's descriptors.
        self.is_seen = True
        #: False once it has refused a path for want of this process's groups or capabilities.
        self.takes_paths = True
        #: An earlier release's daemon does not.
        self.takes_batches = False
        #: Each line of a batch takes a ticket, and half of the session's are kept for other commands.
        self.batch_turns = threading.Semaphore(8)
        #: By the serial of each shared range: the daemon's number for it, or why it has none.
        self.buffers: dict[int, int | TransferError] = {}
        #: Bytes of `spillfs.aio` transfers that were not aligned, less those that were.
        self.unaligned_excess = 0
        self.reported_fallbacks: set[str] = set()
        self._numbers = itertools.count(1)
        self._pending: dict[int, Ticket[Any]] = {}
        self._received: list[bytes] = []
        self._reading = threading.RLock()
        self._has_reader = False
        self._progress = threading.Condition()
        self._user = os.geteuid()
        self._watched: set[Ticket[Any]] = set()
        self._unreported: collections.deque[Ticket[Any]] = collections.deque()
        self._watcher: queue.SimpleQueue[bool] | None = None

    def await_room(self) -> None:
        if len(self._pending) >= _MOST_PENDING:
            self.read_until(lambda: len(self._pending) < _MOST_PENDING)

    def send(
        self,
        command: bytes,
        name: str,
        parse_reply: Callable[[Fields], T],
        keep: object = None,
        retry: Retry[T] | None = None,
        body: bytes = b"",
    ) -> Ticket[T]:
        """`keep` stays alive until the command is over. `body` has the further lines of a batch."""
        self.await_room()
        number, ticket = next(self._numbers), Ticket(self, name, parse_reply, keep, retry)
        self._pending[number] = ticket
        try:
            if self.broken is None:
                os.write(self.descriptor, b"%b ticket=%d\n%b" % (command, number, body))
        except OSError as error:
            # Any other refusal is answered like a failure, with its reason.
            if error.errno in (errno.ENOTCONN, errno.ECONNABORTED):
                self._fail_all(error)
            elif error.errno == errno.EOVERFLOW:
                # Too many replies are unread, and the command was not taken.
                del self._pending[number]
                fewer = len(self._pending) // 2
                self.read_until(lambda: len(self._pending) <= fewer)
                return self.send(command, name, parse_reply, keep, retry, body)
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
                self.report()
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
            if ticket.is_answered():
                self.note_end(ticket)
            if self._watcher is None:
                self._watcher = queue.SimpleQueue()
                threading.Thread(target=self._watch, args=(self._watcher,), name="spillfs-replies", daemon=True).start()
            self._watcher.put(_WAKE)
        self.report()

    def note_end(self, ticket: Ticket[Any]) -> None:
        self._unreported.append(ticket)
        self._watched.discard(ticket)

    def _watch(self, calls: queue.SimpleQueue[bool]) -> None:
        while calls.get() is _WAKE:
            self.read_until(lambda: not self._watched)
            self.report()

    def report(self) -> None:
        """Futures end on other threads, since their callbacks may wait for more replies."""
        while self._unreported:
            # Another thread may take the last of either.
            with contextlib.suppress(IndexError):
                ticket = self._unreported.popleft()
                while ticket.outcome is not None and ticket.futures:
                    run_on("callbacks", functools.partial(settle, ticket.futures.pop(), ticket.outcome))

    def close(self) -> None:
        """Lets what is under way finish first."""
        self.read_until(lambda: not self._pending)
        self.broken = self.broken or OSError(errno.ENOTCONN, f"the connection to {self.name} was closed")
        self.report()
        if self._watcher is not None:
            self._watcher.put(_STOP)
        self.abandon()

    def abandon(self) -> None:
        self.broken = self.broken or OSError(errno.ENOTCONN, "the connection belongs to the parent process")
        descriptor, self.descriptor = self.descriptor, -1
        with contextlib.suppress(OSError):
            os.close(descriptor)


_never_reused: list[object] = []
