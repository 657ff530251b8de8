"""A drop-in for DeepSpeed's `async_io` and `gds` modules.

Arguments and return values are the same as DeepSpeed's. Unlike those modules it takes any size, alignment or kind of
path, and raises `spillfs.TransferError` where they abort the process.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import weakref
from typing import TYPE_CHECKING, Any

from ._base.errors import MissingFileError
from ._base.operation import let_end
from ._base.size import Size, parse_size
from ._control.location import File
from ._memory.pool import default_pool
from ._memory.region import address_of, memory_of
from ._memory.shared import shared_range_holding
from ._transfer.gpu import through_daemon
from ._transfer.gpu.transfer import copy_to_host
from ._transfer.request import Direction, Tuning
from ._transfer.submit import Operations, submit

if TYPE_CHECKING:
    import torch

__all__ = ["aio_handle", "aio_read", "aio_write", "deepspeed_memcpy", "gds_handle"]

_MISSING = -1
_PRIVATE = 0o600
_SECTOR, _PAGE = 512, 4096
_LARGEST_BLOCK, _DEEPEST_QUEUE = 1 << 30, 4096

#: The storage of each locked tensor that has not been freed, by address.
_locked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class aio_handle:
    def __init__(
        self,
        block_size: Size = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
    ) -> None:
        self._pending: Operations = []
        self._process = os.getpid()
        #: The route of the last transfer to be waited for.
        self.last_route: str | None = None
        block_size = parse_size(block_size, "block_size")
        if min(block_size, queue_depth, intra_op_parallelism) < 1:
            raise ValueError("block_size, queue_depth and intra_op_parallelism must be positive")
        self._block_size, self._queue_depth, self._parallelism = block_size, queue_depth, intra_op_parallelism
        self._single_submit, self._overlap_events = single_submit, overlap_events
        self._tuning = Tuning(
            block_size=min(-(-block_size // _PAGE) * _PAGE, _LARGEST_BLOCK),
            depth=min(queue_depth * intra_op_parallelism, _DEEPEST_QUEUE),
            overlap=overlap_events,
            batch_submit=not single_submit,
            prefers_gpudirect=isinstance(self, gds_handle),
        )

    def get_block_size(self) -> int:
        return self._block_size

    def get_queue_depth(self) -> int:
        return self._queue_depth

    def get_single_submit(self) -> bool:
        return self._single_submit

    def get_overlap_events(self) -> bool:
        return self._overlap_events

    def get_intra_op_parallelism(self) -> int:
        return self._parallelism

    #: Its name in older releases of DeepSpeed.
    get_thread_count = get_intra_op_parallelism

    def get_alignment(self) -> int:
        return _SECTOR * self._parallelism

    def _own_pending(self) -> Operations:
        if self._process != os.getpid():
            self._process, self._pending = os.getpid(), []
        return self._pending

    def _run(self, direction: Direction, buffer: object, file: File, validate: bool, offset: Size) -> int:
        started: Operations = []
        try:
            if not self._start(direction, buffer, file, validate, offset, started):
                return _MISSING
            self.last_route = started[0].wait().route
        except BaseException:
            let_end(started)
            raise
        return 0

    def _start(
        self, direction: Direction, buffer: object, file: File, validate: bool, offset: Size, started: Operations
    ) -> bool:
        """False if the file is missing."""
        with contextlib.suppress(MissingFileError):
            submit(
                direction, file, buffer, offset, tuning=self._tuning, validate=validate, mode=_PRIVATE, started=started
            )
            return True
        return False

    def _queue(
        self, direction: Direction, buffer: object, file: File, offset: Size, *, validate: bool = False, is_async: bool
    ) -> int:
        if is_async and direction is Direction.WRITE:
            buffer = self._as_it_is_now(buffer)
        if not self._start(direction, buffer, file, validate, offset, self._own_pending()):
            return _MISSING
        return 0 if is_async else self.wait()

    def _as_it_is_now(self, buffer: Any) -> object:
        """Copies a GPU or unpinned tensor, as DeepSpeed's own handle does. Callers may change it during the write."""
        is_on_gpu = buffer.is_cuda if hasattr(buffer, "is_cuda") else hasattr(buffer, "__cuda_array_interface__")
        return _copy_in_the_pool(buffer) if is_on_gpu or _is_unpinned(buffer) else buffer

    def read(self, buffer: object, filename: File, validate: bool, file_offset: Size = 0) -> int:
        return self._run(Direction.READ, buffer, filename, validate, file_offset)

    def write(self, buffer: object, filename: File, validate: bool, file_offset: Size = 0) -> int:
        return self._run(Direction.WRITE, buffer, filename, validate, file_offset)

    def pread(
        self,
        buffer: object,
        filename: File,
        validate: bool,
        async_: bool | None = None,
        file_offset: Size = 0,
        **named: bool,
    ) -> int:
        return self._queue(
            Direction.READ, buffer, filename, file_offset, validate=validate, is_async=_is_async(async_, named)
        )

    def pwrite(
        self,
        buffer: object,
        filename: File,
        validate: bool,
        async_: bool | None = None,
        file_offset: Size = 0,
        **named: bool,
    ) -> int:
        return self._queue(
            Direction.WRITE, buffer, filename, file_offset, validate=validate, is_async=_is_async(async_, named)
        )

    def sync_pread(self, buffer: object, filename: File, file_offset: Size = 0) -> int:
        return self._queue(Direction.READ, buffer, filename, file_offset, is_async=False)

    def sync_pwrite(self, buffer: object, filename: File, file_offset: Size = 0) -> int:
        return self._queue(Direction.WRITE, buffer, filename, file_offset, is_async=False)

    def async_pread(self, buffer: object, filename: File, file_offset: Size = 0) -> int:
        return self._queue(Direction.READ, buffer, filename, file_offset, is_async=True)

    def async_pwrite(
        self, buffer: object, filename: File | None = None, file_offset: Size = 0, *, fd: int | None = None
    ) -> int:
        file = fd if filename is None else filename
        if file is None:
            raise TypeError("async_pwrite needs a filename or an fd")
        return self._queue(Direction.WRITE, buffer, file, file_offset, is_async=True)

    def wait(self) -> int:
        """Gives how many operations completed. If any failed, raises the first failure once all are over."""
        pending = self._own_pending()
        waited, first_failure = pending[:], None
        for operation in waited:
            try:
                self.last_route = operation.wait().route
            except Exception as error:
                # A signal handler's error is not the operation's, which stays pending.
                if error is not operation.outcome:
                    raise
                first_failure = first_failure or error
        del pending[: len(waited)]
        if first_failure is not None:
            raise first_failure
        return len(waited)

    def new_cpu_locked_tensor(
        self, num_elem: int, example_tensor: torch.Tensor | None = None, **named: torch.Tensor
    ) -> torch.Tensor:
        tensor = default_pool().tensor(int(num_elem), _example(example_tensor, named).dtype)
        storage = tensor.untyped_storage()
        _locked[storage.data_ptr()] = storage
        return tensor

    def free_cpu_locked_tensor(self, tensor: torch.Tensor) -> bool:
        """The memory is reused only once the last view of it is gone, so a late access does no harm."""
        return tensor.storage_offset() == 0 and _locked.pop(tensor.untyped_storage().data_ptr(), None) is not None

    def is_pinned(self, buffer: torch.Tensor) -> bool:
        if not buffer.is_cpu:
            return through_daemon.is_pinned(buffer.data_ptr())
        return buffer.untyped_storage().data_ptr() in _locked or buffer.is_pinned()


def _is_unpinned(buffer: Any) -> bool:
    return getattr(buffer, "is_cpu", False) and not (shared_range_holding(buffer.data_ptr(), 1) or buffer.is_pinned())


def _copy_in_the_pool(buffer: object) -> object:
    memory = memory_of(buffer, writable=False)
    copy = default_pool().allocate(memory.nbytes)
    if memory.stream is None:
        ctypes.memmove(copy.address, memory.address, memory.nbytes)
    elif memory.nbytes:
        copy_to_host(memory, copy.address)
    return copy


def _is_async(positional: bool | None, named: dict[str, bool]) -> bool:
    """DeepSpeed calls the argument `async`, which Python reserves."""
    is_async = named.pop("async", positional)
    if named or is_async is None:
        raise TypeError(f"unexpected arguments {list(named)}" if named else "the argument 'async' is missing")
    return is_async


def _example(positional: torch.Tensor | None, named: dict[str, torch.Tensor]) -> torch.Tensor:
    """DeepSpeed spells the keyword `example_tenosr`."""
    example = named.pop("example_tenosr", positional)
    if named or example is None:
        raise TypeError(f"unexpected arguments {list(named)}" if named else "the example tensor is missing")
    return example


class gds_handle(aio_handle):
    """Any handle moves CUDA tensors, but this one takes GPUDirect even on a volume with checksums.

    On that route, a pinned tensor needs no copy through staging.
    """

    def _as_it_is_now(self, buffer: Any) -> object:
        return _copy_in_the_pool(buffer) if _is_unpinned(buffer) else buffer

    def new_pinned_device_tensor(
        self, num_elem: int, example_tensor: torch.Tensor | None = None, **named: torch.Tensor
    ) -> torch.Tensor:
        tensor = _example(example_tensor, named).new_empty(int(num_elem))
        self.pin_device_tensor(tensor)
        return tensor

    def free_pinned_device_tensor(self, tensor: object) -> bool:
        return self.unpin_device_tensor(tensor)

    def pin_device_tensor(self, tensor: object) -> bool:
        memory = memory_of(tensor, writable=True)
        if memory.stream is None or memory.copy_back is not None:
            raise TypeError("only a contiguous CUDA tensor can be pinned")
        through_daemon.pin(memory, self)
        return True

    def unpin_device_tensor(self, tensor: object) -> bool:
        return through_daemon.unpin(address_of(tensor))


def aio_read(
    buffer: object,
    filename: File,
    block_size: Size,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    return aio_handle(block_size, queue_depth, single_submit, overlap_events).read(buffer, filename, validate)


def aio_write(
    buffer: object,
    filename: File,
    block_size: Size,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    return aio_handle(block_size, queue_depth, single_submit, overlap_events).write(buffer, filename, validate)


def deepspeed_memcpy(dest: object, src: object) -> int:
    to, source = memory_of(dest, writable=True), memory_of(src, writable=False)
    if to.stream is not None or source.stream is not None:
        raise TypeError("deepspeed_memcpy copies host memory only")
    if to.nbytes > source.nbytes:
        raise ValueError(f"cannot fill {to.nbytes} bytes from {source.nbytes}")
    to.view()[:] = source.view()[: to.nbytes]
    if to.copy_back:
        to.copy_back()
    return 0
