"""Showing the daemon this process's memory and open files, whether or not it can see the process."""

from __future__ import annotations

import array
import contextlib
import errno
import fcntl
import functools
import os
import secrets
import select
import socket
from collections.abc import Callable
from typing import TypeVar

from .._base.descriptor import open_descriptor
from .._base.errors import TransferError, about
from .._memory.shared import SharedRange
from .connection import Connection

T = TypeVar("T")

#: What the daemon answers when it cannot look at this process's descriptors.
CANNOT_SEE_US = (errno.ESRCH, errno.EACCES, errno.EPERM, errno.ENOSYS)
AT_A_LIMIT = (errno.ENOBUFS, errno.ENOMEM)
_NAME_HANDLE, _HANDLE_BYTES = 0x8010E701, 16
_POLL_MILLISECONDS = 2
_TOKEN_SECONDS = 5


def target_for(connection: Connection, descriptor: int) -> bytes:
    """How a command names an open file."""
    if connection.is_seen:
        return b"fd=%d" % descriptor
    return b"handle=" + fcntl.ioctl(descriptor, _NAME_HANDLE, bytes(_HANDLE_BYTES)).hex().encode()


def with_target(connection: Connection, descriptor: int, call: Callable[[bytes], T]) -> T:
    target = target_for(connection, descriptor)
    try:
        return call(target)
    except TransferError as error:
        if error.errno not in CANNOT_SEE_US or not target.startswith(b"fd="):
            raise
    connection.is_seen = False
    return call(target_for(connection, descriptor))


def buffer_for(connection: Connection, shared: SharedRange) -> int | TransferError:
    """The daemon's number for the file of a range, or why it cannot have one."""
    if (known := connection.buffers.get(shared.serial)) is not None:
        return known
    outcome: int | TransferError
    try:
        outcome = _register(connection, shared.descriptor)
    except OSError as error:
        if connection.broken or error.errno in (errno.ENOTCONN, errno.ECONNABORTED):
            raise
        outcome = about(connection.name, error)
        # These errors are transient, so they are not remembered, and each transfer asks again.
        if error.errno in (*AT_A_LIMIT, errno.EAGAIN, errno.EMFILE, errno.ETIMEDOUT):
            return outcome
    if (known := connection.buffers.setdefault(shared.serial, outcome)) is not outcome:
        _unregister(connection, outcome)
    shared.on_close.append(functools.partial(_forget, connection))
    return known


def _forget(connection: Connection, shared: SharedRange) -> None:
    _unregister(connection, connection.buffers.pop(shared.serial, None))


def _unregister(connection: Connection, number: object) -> None:
    if isinstance(number, int) and connection.broken is None:
        connection.send(b"unregister buffer=%d" % number, connection.name, lambda _: None)


def _register(connection: Connection, descriptor: int) -> int:
    if connection.is_seen:
        try:
            return int(connection.call(b"register fd=%d" % descriptor)[b"buffer"])
        except TransferError as error:
            if error.errno not in CANNOT_SEE_US:
                raise
        connection.is_seen = False
    return _register_by_socket(connection, descriptor)


def _register_by_socket(connection: Connection, descriptor: int) -> int:
    name, token = f"socket-{secrets.token_hex(16)}", secrets.token_hex(16).encode()
    with socket.socket(socket.AF_UNIX) as listener:
        # The path of a socket has at most 107 bytes.
        with open_descriptor(connection.point + b"/.spillfs", os.O_PATH) as directory:
            listener.bind(f"/proc/self/fd/{directory}/{name}")
        listener.listen()
        command = b"register-socket %b %b" % (name.encode(), token)
        ticket = connection.send(command, connection.name, lambda fields: int(fields[b"buffer"]))
        # So that another thread reads the reply.
        ticket.future()
        callers = select.poll()
        callers.register(listener, select.POLLIN)
        while ticket.outcome is None and not (callers.poll(_POLL_MILLISECONDS) and _send(listener, token, descriptor)):
            pass
        return ticket.wait()


def _send(listener: socket.socket, token: bytes, descriptor: int) -> bool:
    """Sends the descriptor only to a caller that has the token, and so acts for our session."""
    with contextlib.suppress(OSError), listener.accept()[0] as caller:
        caller.settimeout(_TOKEN_SECONDS)
        if secrets.compare_digest(caller.recv(len(token)), token):
            caller.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))])
            return True
    return False
