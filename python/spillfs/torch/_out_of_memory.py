"""Recognises allocation failures, and runs an operator again once memory has been freed."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.errors import TransferError


def is_out_of_memory(error: BaseException | None) -> bool:
    # The CPU allocator has no exception class of its own.
    is_from_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    is_from_transfer = isinstance(error, TransferError) and error.errno == errno.ENOMEM
    return is_from_cpu or is_from_transfer or isinstance(error, torch.cuda.OutOfMemoryError | MemoryError)


class RetryOperators(TorchDispatchMode):
    def __init__(self, spill: Callable[[BaseException], int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._spill = spill

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, MemoryError) as error:
            # An operator that writes to its arguments may have done half its work.
            if not is_out_of_memory(error) or func._schema.is_mutable or not self._spill(error):
                raise
        return func(*args, **(kwargs or {}))
