"""A transfer that needs a thread: it must wait for earlier ones, copy, check, or do the I/O itself."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os

from .._base.descriptor import Descriptor, duplicate, open_descriptor
from .._base.errors import TransferError, about, failure
from .._base.operation import Operation, Result
from .._control import order
from .._control.connection import Connection
from .._control.location import Location, open_handle
from .._control.restart import outlasting_restarts
from .._control.sessions import connection_if_available
from .._memory.region import Memory, memory_of
from . import files
from .gpu.transfer import GpuTransfer, copy_to_host
from .request import Request
from .route import Place, place_in

_ACCESS = os.O_ACCMODE | os.O_PATH


class ThreadedTransfer:
    def __init__(self, request: Request, location: Location, memory: Memory, validate: bool) -> None:
        self.request, self.location, self.memory, self.validate = request, location, memory, validate
        self.gpu = GpuTransfer(request, memory) if memory.stream is not None and memory.nbytes else None
        self.earlier: list[Operation[Result]] = []
        self._connection: Connection | None = None
        #: Opened ahead, so that the caller may close, rename or remove the file meanwhile.
        self._descriptor: Descriptor | None = None
        self._has_path = True

    def open_handle(self, handle: int, connection: Connection | None) -> None:
        """Never by path, which may lead under the mount by now."""
        self._connection = connection
        self._descriptor = open_descriptor(
            f"/proc/self/fd/{handle}", os.O_WRONLY if self.request.is_write else os.O_RDONLY
        )

    def open_descriptor(self, descriptor: int, connection: Connection | None) -> None:
        self._connection, self._has_path = connection, False
        # On a mount, closing a duplicate would commit whatever the caller has half written through it.
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & _ACCESS
        if self.location.mount is not None and access != os.O_RDONLY:
            with contextlib.suppress(OSError):
                self._descriptor = open_descriptor(f"/proc/self/fd/{descriptor}", access)
        if self._descriptor is None:
            self._descriptor = duplicate(descriptor)

    def _open_again(self) -> None:
        # A crash may have taken an expendable file, and any write would then make it anew.
        may_create = self.request.is_write and self.location.is_expendable
        handle, location = open_handle(self.location.path, self.request.mode if may_create else None)
        try:
            connection = connection_if_available(location.mount) if location.mount else None
            is_known_by_name = location.is_expendable or self.location.is_expendable
            if location.lasting_identity != self.location.lasting_identity and not is_known_by_name:
                raise failure(
                    errno.ESTALE, "the file was replaced before the transfer could be repeated", self.request.name
                )
            self.open_handle(handle, connection)
        finally:
            handle.close()

    def run(self) -> Result:
        try:
            return outlasting_restarts(self.location.path, self._attempt) if self._has_path else self._attempt()
        except TransferError:
            raise
        except OSError as error:
            raise about(self.request.name, error) from None

    def _attempt(self) -> Result:
        if self._descriptor is None:
            self._open_again()
        descriptor, self._descriptor = self._descriptor, None
        assert descriptor is not None
        try:
            result = self._move(descriptor)
        except BaseException:
            with contextlib.suppress(OSError):
                descriptor.close()
            raise
        # On a mount, this is where a lost write is reported.
        descriptor.close()
        return result

    def _move_host(self, descriptor: int) -> Result:
        if self._connection and isinstance(place := place_in(self._connection, self.memory), Place):
            return self.request.run_on(self._connection, descriptor, *place)
        with files.positioned(descriptor, self.request) as plain:
            return files.move(self.request, plain, self.memory, try_direct=self.location.mount is None)

    def _move(self, descriptor: int) -> Result:
        order.wait_for(self.earlier)
        if self.gpu:
            result = self.gpu.run(self._connection, descriptor, is_on_mount=self.location.mount is not None)
        else:
            result = self._move_host(descriptor)
        if self.validate and self.request.nbytes:
            on_host = self.memory
            if self.gpu:
                on_host = memory_of(bytearray(self.request.nbytes), writable=True)
                copy_to_host(self.gpu.memory, on_host.address)
            files.compare(self.request, descriptor, on_host)
        if self.memory.copy_back:
            self.memory.copy_back()
        return result
