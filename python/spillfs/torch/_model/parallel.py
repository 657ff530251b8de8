"""Data-parallel training as DDP does it, but a gradient at a time, since DDP's buckets hold all of them."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import distributed

from .cache import Cache
from .tensor import StoredTensor, record_of

_END_OF_BACKWARD = -1


class DataParallel:
    def __init__(self, cache: Cache, *, is_wanted: bool) -> None:
        self._cache, self._is_wanted = cache, is_wanted
        #: Inside `accumulating()`, and in a forward inside DDP's `no_sync()`.
        self.is_paused = self._is_paused_by_ddp = False
        self._group: Any = None
        self._numbers: dict[torch.Tensor, int] = {}
        self._unaveraged: dict[torch.Tensor, None] = {}
        self._has_begun = self._is_in_backward = False

    def _has_several_ranks(self) -> bool:
        is_initialised = self._is_wanted and distributed.is_available() and distributed.is_initialized()
        return is_initialised and distributed.get_world_size() > 1

    def begin_forward(self, model: torch.nn.Module) -> None:
        self._is_in_backward = False
        if not self._has_several_ranks():
            self._group = None
            return
        self._has_begun = True
        # Trainers wrap the model in DDP, which has been told to leave its parameters to us.
        wrapper = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-untyped-call]
        group = distributed.group.WORLD if wrapper is None else wrapper.process_group
        self._group = group if distributed.get_world_size(group) > 1 else None
        if self._group is None:
            return
        for parameter in (each for each in model.parameters() if each not in self._numbers):
            self._numbers[parameter] = len(self._numbers)
            if not ((record := record_of(parameter)) and record.is_from_checkpoint):
                self._broadcast(parameter)
        if wrapper is None and not self._unaveraged:
            for buffer in model.buffers():
                self._broadcast(buffer)
        self._is_paused_by_ddp = wrapper is not None and not wrapper.require_backward_grad_sync

    def _plain(self, tensor: torch.Tensor, stack: contextlib.ExitStack) -> torch.Tensor:
        """Its elements, to be changed in place."""
        if not isinstance(tensor, StoredTensor) or (record := record_of(tensor)) is None:
            return tensor.data
        stack.enter_context(self._cache.exclusively())
        if record.update:
            record.update.run()
        self._cache.detach_dependents(record)
        return stack.enter_context(self._cache.changing(record)).view(tensor.dtype)

    def _broadcast(self, tensor: torch.Tensor) -> None:
        with contextlib.ExitStack() as stack:
            plain = self._plain(tensor, stack)
            distributed.broadcast(dense := plain.contiguous(), group=self._group, group_src=0)
            plain.copy_(dense)

    def average(self, parameter: torch.Tensor) -> None:
        """Called when backward has made its gradient."""
        if not self._has_begun and self._has_several_ranks():
            raise RuntimeError("on several ranks an offloaded model must be run by calling it, or one of its children")
        if self._group is None or parameter not in self._numbers:
            return
        if self.is_paused or self._is_paused_by_ddp:
            self._unaveraged[parameter] = None
            return
        if not self._is_in_backward:
            self._is_in_backward = True
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        self._average_now(parameter)

    def _average_now(self, parameter: torch.Tensor) -> None:
        self._unaveraged.pop(parameter, None)
        if (gradient := parameter.grad) is None:
            return
        self._check_in_step(self._numbers[parameter])
        with contextlib.ExitStack() as stack:
            plain = self._plain(gradient, stack)
            dense = plain if plain.is_sparse else plain.contiguous()
            distributed.all_reduce(dense.mul_(1 / distributed.get_world_size(self._group)), group=self._group)
            gradient.copy_(dense) if plain.is_sparse else plain.copy_(dense)

    def _end_backward(self) -> None:
        self._is_in_backward = False
        for parameter in list(self._unaveraged):
            self._average_now(parameter)
        self._check_in_step(_END_OF_BACKWARD)

    def _check_in_step(self, number: int) -> None:
        """Otherwise the gradients of two different weights of one size would be added up."""
        extremes = torch.tensor([number, -number], device=self._cache.device)
        distributed.all_reduce(extremes, distributed.ReduceOp.MAX, group=self._group)
        if extremes.tolist() != [number, -number]:
            raise RuntimeError("the ranks made gradients for different parameters; each must use the same ones")


def leave_parameters_to_us(model: torch.nn.Module) -> None:
    """Tells a DDP that may wrap the model later. It insists on one parameter, and averaging that twice does no harm."""
    plain = [each for each in model.parameters() if each.requires_grad and not isinstance(each, StoredTensor)]
    kept = min(plain or [each for each in model.parameters() if each.requires_grad], key=torch.numel, default=None)
    names = [name for name, each in model.named_parameters(remove_duplicate=False) if each is not kept]
    # DDP names a parameter of the outermost module in both ways.
    vars(model)["_ddp_params_and_buffers_to_ignore"] = names + [f".{name}" for name in names if "." not in name]
