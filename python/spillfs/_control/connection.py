"""A session on a mount's control file."""

from __future__ import annotations

import _thread
import contextlib
import errno
import itertools
import os
import queue
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from .._base.descriptor import open_descriptor
from .._base.errors import TransferError, about, failure
from .._base.interrupts import RunningFuture, to_the_end
from .._base.operation import InThread, Operation
from .._base.workers import can_run_on, workers
from .location import open_special_file
from .mount_table import MountId
from .quoting import unescape
from .reading_turns import ReadingTurns

T = TypeVar("T")
Fields = dict[bytes, bytes]
#: Gives the work that is to stand in for a failed command, if there is any.
Retry = Callable[[TransferError], Callable[[], T] | None]

_MOST_PENDING = 2048
#: Each line of a batch takes a ticket, and half of the session's tickets are kept for other commands.
_MOST_BATCHES = 8
_SECONDS_BETWEEN_WAKE_UPS = 0.005
_FIELD = re.compile(rb'([^ =]+)=("(?:[^"\\]|\\.)*"|[^ ]*)')
_WAKE, _STOP = True, False


def text_of(value: bytes) -> str:
    return unescape(value[1:-1] if value.startswith(b'"') else value).decode(errors="replace")


class Ticket(Operation[T]):
    def __init__(
        self,
        connection: Connection,
        command: bytes,
        name: str,
        parse_reply: Callable[[Fields], T],
        keep: object = None,
        retry: Retry[T] | None = None,
        body: bytes = b"",
    ) -> None:
        """`keep` stays alive until the command is over. `body` has the further lines of a batch."""
        super().__init__()
        self.number = next(connection.ticket_numbers)
        self.text = b"%b ticket=%d\n%b" % (command, self.number, body)
        #: What `write` gave, once the daemon has taken the command.
        self.written: list[int] = []
        self._connection, self._name, self._parse_reply = connection, name, parse_reply
        self._keep, self._retry = keep, retry
        self._second_attempt: InThread[None] | None = None
        #: Its one value is the outcome or the second attempt, whichever a call of `end` chose first.
        self._choice: dict[None, tuple[T] | BaseException | InThread[None]] = {}
        self._futures: list[RunningFuture[T]] = []

    def start(self) -> None:
        self._connection.deliver(self)

    def is_answered(self) -> bool:
        return self.outcome is not None or self._second_attempt is not None

    def drive(self) -> None:
        self._connection.read_until(self.is_answered)
        if self._second_attempt is not None:
            # Whoever read the reply may have been interrupted before starting it.
            self._second_attempt.start()
            self._second_attempt.wait()

    def future(self) -> Future[T]:
        future: RunningFuture[T] = RunningFuture()
        self._futures.append(future)
        to_the_end(lambda: self._connection.watch(self))
        return future

    def answer(self, is_ok: bool, fields: bytes) -> None:
        if is_ok:
            try:
                self.end((self._parse_reply(dict(_FIELD.findall(fields))),))
            except (TransferError, LookupError, ValueError) as error:
                self.end(error)
        else:
            number, _, message = fields.partition(b" message=")
            self.end(failure(int(number.removeprefix(b"errno=")), text_of(message), self._name))

    def fail(self, error: OSError) -> None:
        self.end(about(self._name, error))

    def end(self, outcome: tuple[T] | BaseException) -> None:
        """Safe to interrupt and run again, and to run on two threads at once."""
        choice = self._choice.setdefault(None, self._attempt_after(outcome) or outcome)
        self._retry = None
        if isinstance(choice, InThread):
            self._second_attempt = choice
            choice.start()
            self.report()
        else:
            self._conclude(choice)

    def _attempt_after(self, outcome: tuple[T] | BaseException) -> InThread[None] | None:
        if not (retry := self._retry) or not isinstance(outcome, TransferError):
            return None
        work = [retry(outcome)]
        return InThread(lambda: self._attempt_again(work), "retries") if work[0] and can_run_on("retries") else None

    def _attempt_again(self, work: list[Any]) -> None:
        outcome: tuple[T] | BaseException
        try:
            outcome = (work.pop()(),)
        except BaseException as error:
            outcome = error
        self._conclude(outcome)

    def _conclude(self, outcome: tuple[T] | BaseException) -> None:
        self._keep = None
        self.outcome = outcome
        self.report()

    def report(self) -> None:
        """Futures are settled on other threads, since their callbacks may wait for more replies."""
        if self._futures and self.outcome is not None:
            workers("callbacks").put(self._settle_futures)
        self._connection.watched.discard(self)

    def _settle_futures(self) -> None:
        assert self.outcome is not None
        # Another thread may pop the last future.
        with contextlib.suppress(IndexError):
            while True:
                self._futures.pop().settle(self.outcome)


class Connection:
    """Whichever thread is waiting reads the replies, for itself and for all others."""

    def __init__(self, mount: MountId) -> None:
        self.name = os.fsdecode(mount.point)
        self.descriptor: int = open_special_file(mount, b"control", os.O_RDWR)
        self.broken: OSError | None = None
        self.point, self.alignment = mount.point, 1
        #: The generation of the mount table at which the daemon last answered.
        self.mounts_seen = 0
        #: False once the daemon has said that it cannot look at this process's descriptors.
        self.is_seen = True
        #: False once the daemon has refused a path for want of this process's groups or capabilities.
        self.takes_paths = True
        #: By the serial of each shared range: the daemon's number for it, or why it has none.
        self.buffers: dict[int, int | TransferError] = {}
        #: Bytes of `spillfs.aio` transfers that were not aligned, less those that were.
        self.unaligned_excess = 0
        self.reported_fallbacks: set[str] = set()
        self.ticket_numbers = itertools.count(1)
        #: The unanswered tickets that futures wait for.
        self.watched: set[Ticket[Any]] = set()
        self._batch_turns = [threading.Lock() for _ in range(_MOST_BATCHES - 1)]
        self._pending: dict[int, Ticket[Any]] = {}
        #: What each `read` gave. It is changed only in place, since a suspended `read` still adds to it.
        self._received: list[bytes] = []
        self._turns = ReadingTurns(lambda has_ended: _thread.start_new_thread(self._wake_readers, (has_ended,)))
        self._user = os.geteuid()
        self._watcher: queue.SimpleQueue[bool] | None = None
        self._watcher_guard = threading.RLock()

    def batch_turn(self) -> contextlib.AbstractContextManager[object]:
        """To be held while a batch is under way. The main thread has its own, since a handler can suspend it."""
        if threading.get_ident() == threading.main_thread().ident:
            return contextlib.nullcontext()
        free = (turn for turn in self._batch_turns if not turn.locked())
        return next(free, None) or self._batch_turns[next(self.ticket_numbers) % len(self._batch_turns)]

    def await_room(self) -> None:
        if len(self._pending) >= _MOST_PENDING:
            self.read_until(lambda: len(self._pending) < _MOST_PENDING)

    def send(
        self, command: bytes, name: str, parse_reply: Callable[[Fields], T], retry: Retry[T] | None = None
    ) -> Ticket[T]:
        self.await_room()
        ticket = Ticket(self, command, name, parse_reply, retry=retry)
        to_the_end(ticket.start)
        return ticket

    def deliver(self, ticket: Ticket[Any]) -> None:
        """Safe to interrupt and run again."""
        while not (ticket.written or ticket.is_answered()):
            self._pending[ticket.number] = ticket
            if self.broken is not None:
                break
            try:
                # One call into C, so that Ctrl-C cannot come between sending the command and noting that.
                ticket.written.extend(map(os.write, (self.descriptor,), (ticket.text,)))
            except OSError as error:
                if error.errno is None:
                    raise
                self._note_refusal(ticket, error)
        if self.broken is not None:
            self._fail_all(self.broken)

    def _note_refusal(self, ticket: Ticket[Any], error: OSError) -> None:
        if error.errno in (errno.ENOTCONN, errno.ECONNABORTED):
            self._fail_all(error)
        elif error.errno == errno.EOVERFLOW:
            # Too many replies are unread, and the command was not taken.
            del self._pending[ticket.number]
            fewer = len(self._pending) // 2
            self.read_until(lambda: len(self._pending) <= fewer)
        elif error.errno == errno.EPERM and os.geteuid() != self._user:
            self._pending.pop(ticket.number).fail(error)
        else:
            # Any other refusal is answered like a failure, with its reason.
            ticket.written.append(0)

    def call(self, command: bytes, name: str | None = None) -> Fields:
        return self.send(command, name or self.name, lambda fields: fields).wait()

    def read_until(self, is_over: Callable[[], bool]) -> None:
        def read() -> None:
            self._take_replies()
            if not is_over():
                self._receive()

        while not is_over():
            self._turns.read_or_wait(read, is_over)

    def _wake_readers(self, has_overlap_ended: Callable[[], bool]) -> None:
        """Of two reads that overlap, each can take the reply that the other waits for. A further reply wakes it."""
        greeting: Ticket[Fields] | None = None
        is_last = False
        while not is_last and self.broken is None:
            time.sleep(_SECONDS_BETWEEN_WAKE_UPS)
            is_last = has_overlap_ended()
            # A suspended reader may have received the last greeting's reply.
            self._take_replies()
            if is_last or greeting is None or greeting.is_answered():
                greeting = Ticket(self, b"hello", self.name, dict)
                greeting.start()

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
        """Safe to interrupt and run again, and to run on two threads at once."""
        chunks: list[bytes] = []
        for chunk in self._received.copy():
            chunks.append(chunk)
            # The daemon cuts only a reply that is longer than a whole read.
            if chunk.endswith(b"\n"):
                for line in b"".join(chunks).split(b"\n")[:-1]:
                    status, number, *fields = line.split(b" ", 2)
                    if ticket := self._pending.get(int(number)):
                        ticket.answer(status == b"ok", b"".join(fields))
                        self._pending.pop(int(number), None)
                with contextlib.suppress(ValueError):
                    # One call into C, so that no part of a reply is left without its start.
                    list(map(self._received.remove, chunks))
                chunks = []

    def _fail_all(self, error: OSError) -> None:
        self.broken = self.broken or OSError(error.errno, f"the spillfs daemon of {self.name} is gone")
        for number, ticket in list(self._pending.items()):
            ticket.fail(self.broken)
            self._pending.pop(number, None)

    def watch(self, ticket: Ticket[Any]) -> None:
        """Has a thread read replies for as long as futures wait for them. Safe to interrupt and run again."""
        with self._watcher_guard:
            if self._watcher is None:
                workers("callbacks")
                calls: queue.SimpleQueue[bool] = queue.SimpleQueue()
                _thread.start_new_thread(self._watch, (calls,))
                self._watcher = calls
        self.watched.add(ticket)
        if ticket.is_answered():
            ticket.report()
        self._watcher.put(_WAKE)

    def _watch(self, calls: queue.SimpleQueue[bool]) -> None:
        while calls.get() is _WAKE:
            self.read_until(lambda: not self.watched)

    def close(self) -> None:
        """Lets what is under way finish first."""
        self.read_until(lambda: not self._pending)
        if self._turns.is_taken:
            # This thread may have taken that reader's reply, and a blocked read would keep the mount busy.
            Ticket(self, b"hello", self.name, dict).start()
        self.broken = self.broken or OSError(errno.ENOTCONN, f"the connection to {self.name} was closed")
        if self._watcher is not None:
            self._watcher.put(_STOP)
        self.abandon()

    def abandon(self) -> None:
        self.broken = self.broken or OSError(errno.ENOTCONN, "the connection belongs to the parent process")
        descriptor, self.descriptor = self.descriptor, -1
        # Python repeats a read that a signal's handler has interrupted, so its number must not become another file's.
        # This closes the session, and leaves a descriptor that refuses I/O until its last user has let go of it.
        with contextlib.suppress(OSError), open_descriptor("/", os.O_PATH) as placeholder:
            os.dup2(placeholder, descriptor, inheritable=False)
