"""Has the wrapped optimizer update one chunk, as if those were all the parameters it had."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .chunk import Chunk, Piece, State
from .grouping import MASTER, needs_master
from .known import without_hooks
from .masters import Scratch, follow_weight

T = TypeVar("T")
Gradients = Callable[[torch.Tensor], torch.Tensor | None]


class Updater:
    def __init__(self, optimizer: torch.optim.Optimizer, *, has_masters: bool) -> None:
        self.optimizer, self.has_masters = optimizer, has_masters
        #: Each parameter's group, by its place in `param_groups`.
        self.group_numbers: dict[torch.Tensor, int] = {}
        self._gradients, self._rounded = Scratch(), Scratch()
        #: Out of their states while the optimizer runs, since it takes a state that is not empty for one that it made.
        self._masters: dict[Piece, torch.Tensor] = {}

    def update(self, chunk: Chunk, states: list[State], gradient_of: Gradients) -> None:
        """Changes `states`, which has one for each piece."""
        optimizer, real_groups = self.optimizer, self._groups()
        groups: dict[int, dict[str, Any]] = {}
        own_state: dict[torch.Tensor, State] = collections.defaultdict(dict)
        active = []
        self._gradients.free_all()
        for piece, state in zip(chunk.pieces, states, strict=True):
            if (gradient := gradient_of(piece.parameter)) is not None:
                stand_in = self._stand_in(piece, state, gradient)
                number = self.group_numbers[piece.parameter]
                groups.setdefault(number, {**real_groups[number], "params": []})["params"].append(stand_in)
                own_state[stand_in] = state
                active.append((piece, state))
        # The hooks are for the whole step.
        step = functools.partial(without_hooks(type(optimizer).step), optimizer)
        with_attributes(optimizer, step, param_groups=list(groups.values()), state=own_state)
        for piece, state in active:
            if self._has_master(piece):
                state[MASTER] = self._masters.pop(piece)
                self._part_of(piece, piece.parameter).copy_(state[MASTER])

    def _groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    def _part_of(self, piece: Piece, tensor: torch.Tensor) -> torch.Tensor:
        """Of the piece's parameter, or of its gradient."""
        return piece.part_of(tensor.detach())

    def _is_used_as_it_is(self, piece: Piece, gradient: torch.Tensor) -> bool:
        return piece.span is None and not self._has_master(piece) and gradient is piece.parameter.grad

    def _has_master(self, piece: Piece) -> bool:
        return self.has_masters and needs_master(piece.parameter)

    def _stand_in(self, piece: Piece, state: State, gradient: torch.Tensor) -> torch.Tensor:
        """What the optimizer takes for the parameter."""
        parameter = piece.parameter
        if self._is_used_as_it_is(piece, gradient):
            return parameter
        weight, part = self._part_of(piece, parameter), self._part_of(piece, gradient)
        if self._has_master(piece):
            self._rounded.free_all()
            if (master := state.pop(MASTER, None)) is not None:
                follow_weight(master, weight, self._rounded)
            weight = self._masters[piece] = weight.float() if master is None else master
            part = self._gradients.converted(part, torch.float32)
        stand_in = weight.detach().requires_grad_()
        stand_in.grad = part
        return stand_in

    def end_step(self) -> None:
        self._gradients, self._rounded, self._masters = Scratch(), Scratch(), {}


def with_attributes(optimizer: torch.optim.Optimizer, work: Callable[[], T], **attributes: object) -> T:
    """Runs `work` while the optimizer has these in place of its own."""
    own = {name: vars(optimizer)[name] for name in attributes if name in vars(optimizer)}

    def restore() -> None:
        for name in attributes.keys() - own.keys():
            vars(optimizer).pop(name, None)
        vars(optimizer).update(own)

    try:
        vars(optimizer).update(attributes)
        result = work()
        restore()
    except BaseException:
        restore()
        raise
    return result
