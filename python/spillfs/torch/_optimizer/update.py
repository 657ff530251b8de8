"""Has the wrapped optimizer update one chunk, as if those were all the parameters it had."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._tensors import is_plain
from .chunk import Chunk, Piece, State
from .grouping import needs_master

MASTER = "master_weight"
_ALIGNED_ELEMENTS = 16
Gradients = Callable[[torch.Tensor], torch.Tensor | None]


def _sum_of_bytes(weight: torch.Tensor) -> int | None:
    """None where comparing with the master costs as little, or a sum would mean waiting for a GPU."""
    if not (is_plain(weight) and weight.is_cpu and weight.is_contiguous()):
        return None
    if not weight.nbytes or (weight.storage_offset() * weight.element_size() | weight.nbytes) % 8:
        return None
    return int(weight.view(-1).view(torch.int64).sum())


class Updater:
    def __init__(self, optimizer: torch.optim.Optimizer, *, has_masters: bool) -> None:
        self.optimizer, self.has_masters = optimizer, has_masters
        self.is_running = False
        #: Each parameter's group, by its place in `param_groups`.
        self.group_numbers: dict[torch.Tensor, int] = {}
        #: What the optimizer has changed in each group. Some count their steps there.
        self._groups_after: dict[int, dict[str, Any]] = {}
        #: The version of each weight when it last agreed with its master.
        self._versions: dict[torch.Tensor, int] = {}
        #: Those updated in this step, and whether something else had written to them, as loading a checkpoint does.
        self._updated: dict[torch.Tensor, bool] = {}
        #: Of each weight after its update, since a write through `.data` leaves the version alone.
        self._sums: dict[Piece, int | None] = {}
        #: One chunk's gradients in fp32. Fresh memory for each would cost more than the update.
        self._widened, self._widened_count = torch.empty(0, device="cpu"), 0

    @contextlib.contextmanager
    def using_optimizer(self) -> Iterator[None]:
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False

    def update(self, chunk: Chunk, states: list[State], gradient_of: Gradients) -> None:
        """Changes `states`, which has one for each piece."""
        optimizer, real_groups = self.optimizer, self.optimizer.param_groups
        groups: dict[int, dict[str, Any]] = {}
        active, self._widened_count = [], 0
        try:
            for piece, state in zip(chunk.pieces, states, strict=True):
                if (gradient := gradient_of(piece.parameter)) is not None:
                    stand_in = self._stand_in(piece, state, gradient)
                    number = self.group_numbers[piece.parameter]
                    groups.setdefault(number, {**real_groups[number], "params": []})["params"].append(stand_in)
                    optimizer.state[stand_in] = state
                    active.append((piece, state, stand_in))
            optimizer.param_groups = list(groups.values())
            # Without the wrapper that runs the hooks, which are for the whole step.
            step = type(optimizer).step
            with self.using_optimizer():
                (getattr(step, "__wrapped__", step) if getattr(step, "hooked", False) else step)(optimizer)
        finally:
            optimizer.param_groups = real_groups
            after = [dict(optimizer.state.pop(stand_in, {})) for _, _, stand_in in active]
        for (piece, state, stand_in), new_state in zip(active, after, strict=True):
            state.clear()
            state.update(new_state)
            if self._has_master(piece):
                state[MASTER] = stand_in.detach()
                self._sums[piece] = _sum_of_bytes(piece.part_of(piece.parameter.detach()).copy_(state[MASTER]))
        for number, group in groups.items():
            before = real_groups[number]
            changed = {key: value for key, value in group.items() if key != "params" and value is not before.get(key)}
            self._groups_after[number] = changed

    def _has_master(self, piece: Piece) -> bool:
        return self.has_masters and needs_master(piece.parameter)

    def _stand_in(self, piece: Piece, state: State, gradient: torch.Tensor) -> torch.Tensor:
        """What the optimizer takes for the parameter."""
        parameter = piece.parameter
        if piece.span is None and not self._has_master(piece) and gradient is parameter.grad:
            return parameter
        weight = piece.part_of(parameter.detach())
        if self._has_master(piece):
            master = state.pop(MASTER, None)
            was_set = self._updated.setdefault(parameter, self._versions.get(parameter) != parameter._version)
            if master is None:
                master = weight.float()
            elif was_set or (total := self._sums.get(piece)) is None or total != _sum_of_bytes(weight):
                master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
            weight = master
        stand_in = weight.detach().requires_grad_()
        part = piece.part_of(gradient)
        stand_in.grad = self._widen(part) if self._has_master(piece) else part
        return stand_in

    def _widen(self, gradient: torch.Tensor) -> torch.Tensor:
        if not (is_plain(gradient) and gradient.is_cpu and gradient.is_contiguous()):
            return gradient.float()
        start = self._widened_count + -self._widened_count % _ALIGNED_ELEMENTS
        self._widened_count = start + gradient.numel()
        if self._widened_count > len(self._widened):
            self._widened = torch.empty(self._widened_count, dtype=torch.float32, device="cpu")
        return self._widened[start : start + gradient.numel()].view(gradient.shape).copy_(gradient)

    def end_step(self) -> None:
        for number, group in self._groups_after.items():
            self.optimizer.param_groups[number].update(group)
        self._versions.update({parameter: parameter._version for parameter in self._updated})
        self._groups_after.clear()
        self._updated.clear()
        self._widened = torch.empty(0, device="cpu")

    def forget(self) -> None:
        for holder in (self._groups_after, self._versions, self._updated, self._sums):
            holder.clear()
