"""The optimizer that users get."""

from __future__ import annotations

import contextlib
import itertools
import os
import pathlib
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._budget import Budget, BudgetRule
from .._directory import SwapDirectory
from .._tensors import outside_compilation
from .backward import BackwardUpdates
from .chunk import Chunk
from .grouping import group
from .loading import load_into, take_over
from .shards import local_part
from .snapshot import read_state, take_snapshot
from .stream import StateStream
from .update import Updater

#: A chunk is this share of the budget, but no more than the size at which a drive is as fast as it gets.
_CHUNKS_A_BUDGET, _LARGEST_CHUNK = 8, 32 << 20
#: GradScaler sets these on an optimizer that unscales for itself.
_SCALING = ("grad_scale", "found_inf")
_NOTABLE_ELEMENTS = 1024


def offload_optimizer(
    optimizer: torch.optim.Optimizer,
    directory: str | os.PathLike[str],
    budget: Budget,
    *,
    master_weights: bool = False,
    in_backward: bool = False,
) -> OffloadedOptimizer:
    """Keeps an optimizer's state in files, with at most `budget` bytes in memory. Use the result in its place."""
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, OffloadedOptimizer):
        raise TypeError(f"expected a torch optimizer that is not offloaded yet, not {type(optimizer).__name__}")
    if isinstance(optimizer, torch.optim.LBFGS) or optimizer.defaults.get("differentiable"):
        raise ValueError("only an optimizer that updates each parameter by itself, and in place, can be offloaded")
    limit = BudgetRule(budget).evaluate()
    stream = StateStream(SwapDirectory(directory, "optimizer"), limit)
    return OffloadedOptimizer(optimizer, stream, master_weights=master_weights, in_backward=in_backward)


class OffloadedOptimizer(torch.optim.Optimizer):
    """Made by `offload_optimizer`."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, stream: StateStream, *, master_weights: bool, in_backward: bool
    ) -> None:
        self._wrapped, self._stream = optimizer, stream
        self._updater = Updater(optimizer, has_masters=master_weights)
        self._backward = BackwardUpdates(self._chunks_for_backward, self._update_in_backward) if in_backward else None
        self._numbers = itertools.count()
        #: In the order in which they are expected.
        self._chunks: list[Chunk] = []
        self._chunks_of: dict[torch.Tensor, list[Chunk]] = {}
        self._updated: dict[Chunk, None] = {}
        self._failure: str | None = None
        self._is_closed = False
        # The base class's constructor would make groups and state of its own.
        vars(self).update({name: hooks for name, hooks in vars(optimizer).items() if name.endswith("_hooks")})
        self._patch_step_function()
        self._step_supports_amp_scaling = getattr(optimizer, "_step_supports_amp_scaling", False)
        refuse = _refuse_direct_use(weakref.ref(self._updater))
        optimizer.register_step_pre_hook(refuse)
        optimizer.register_state_dict_pre_hook(refuse)
        optimizer.register_load_state_dict_pre_hook(refuse)
        self._watch_gradients()
        self._take_over_state()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._wrapped.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._wrapped.param_groups = groups

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self._wrapped.defaults

    @property
    def state(self) -> Mapping[torch.Tensor, Mapping[Any, Any]]:  # type: ignore[override]
        """Looking a parameter up reads a copy of its state."""
        return _StateView(self)

    @property
    def budget(self) -> int:
        return self._stream.budget

    @property
    def peak_bytes(self) -> int:
        """The most memory that state has taken."""
        return self._stream.peak_bytes

    @property
    def directory(self) -> pathlib.Path:
        return pathlib.Path(self._stream.directory.path)

    def _parameters(self) -> dict[torch.Tensor, int]:
        return {parameter: number for number, each in enumerate(self.param_groups) for parameter in each["params"]}

    def _watch_gradients(self) -> None:
        for parameter in self._parameters() if self._backward else ():
            assert self._backward is not None
            self._backward.watch(parameter)

    def _group_parameters(self) -> None:
        """Only once they are needed, since a model is often moved or sharded after its optimizer is made."""
        parameters = self._updater.group_numbers = self._parameters()
        new = [parameter for parameter in parameters if parameter not in self._chunks_of]
        size = max(min(self.budget // _CHUNKS_A_BUDGET, _LARGEST_CHUNK), 1)
        # Backward reaches the last layers first.
        for pieces in group(
            new[::-1] if self._backward else new, self._wrapped, size, has_masters=self._updater.has_masters
        ):
            chunk = Chunk(next(self._numbers), local_part(pieces[0].parameter).device, pieces)
            self._chunks.append(chunk)
            for piece in pieces:
                self._chunks_of.setdefault(piece.parameter, []).append(chunk)

    def _check_usable(self) -> None:
        if self._is_closed:
            raise RuntimeError("the optimizer has been closed")
        if self._failure is not None:
            raise RuntimeError(
                f"the optimizer stopped halfway ({self._failure}), so its weights and state no longer agree; "
                "load both from a checkpoint"
            )

    @contextlib.contextmanager
    def _changing_state(self) -> Iterator[None]:
        self._check_usable()
        try:
            with torch.no_grad():
                yield
        except BaseException as error:
            self._failure = f"{type(error).__name__}: {error}"
            raise

    def _gradient_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        if self._backward and parameter in self._backward.gradients:
            return self._backward.gradients[parameter]
        return parameter.grad if parameter in self._updater.group_numbers else None

    def _check_pieces(self, chunk: Chunk) -> None:
        piece = chunk.pieces[0]
        if not piece.is_still_a_view():
            raise ValueError(
                f"the parameter of shape {list(piece.whole_shape)} has changed its shape or memory format since its "
                "state was made; after a change of format, call optimizer.load_state_dict(optimizer.state_dict())"
            )
        if piece.span and (gradient := self._gradient_of(piece.parameter)) is not None and gradient.is_sparse:
            raise ValueError(
                f"the parameter of shape {list(piece.parameter.shape)} has a sparse gradient, and is too large to "
                "be updated whole; give it an optimizer of its own, such as SparseAdam"
            )

    def _update(self, chunk: Chunk) -> None:
        states = chunk.states_in(self._stream.acquire(chunk))
        self._updater.update(chunk, states, self._gradient_of)
        is_first = not any(piece.state for piece in chunk.pieces)
        self._stream.store(chunk, states)
        self._updated[chunk] = None
        if is_first:
            _warn_of_unstreamed(chunk)

    def _chunks_for_backward(self, parameter: torch.Tensor) -> list[Chunk]:
        self._check_usable()
        assert self._backward is not None
        if not self._backward.gradients:
            self._group_parameters()
        return self._chunks_of[parameter] if parameter in self._updater.group_numbers else []

    @outside_compilation
    def _update_in_backward(self, chunk: Chunk) -> None:
        with self._changing_state():
            self._check_pieces(chunk)
            self._update(chunk)
            # Fused kernels do not, and backward must notice if it still needs the old weight.
            torch.autograd.graph.increment_version([piece.parameter for piece in chunk.pieces])

    @outside_compilation
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._check_usable()
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._group_parameters()
        due = [
            chunk
            for chunk in self._chunks
            if chunk not in self._updated
            and any(self._gradient_of(piece.parameter) is not None for piece in chunk.pieces)
        ]
        for chunk in due:
            self._check_pieces(chunk)
        with self._changing_state(), self._passing_on_scaling():
            self._stream.directory.mark("optimizer")
            self._stream.expect(due)
            for chunk in due:
                self._update(chunk)
            self._end_step()
        return loss

    @contextlib.contextmanager
    def _passing_on_scaling(self) -> Iterator[None]:
        scaling = {name: vars(self)[name] for name in _SCALING if name in vars(self)}
        vars(self._wrapped).update(scaling)
        try:
            yield
        finally:
            for name in scaling:
                del vars(self._wrapped)[name]

    def _end_step(self) -> None:
        self._updater.end_step()
        used, self._updated = self._updated, {}
        if self._backward:
            self._backward.end_step()
            self._watch_gradients()
            self._chunks = [*used, *(chunk for chunk in self._chunks if chunk not in used)]
        # A scheduler that was made before the wrapping looks for this.
        vars(self._wrapped)["_opt_called"] = True
        self._stream.finish_writes()
        self._stream.arrange(self._chunks)
        self._stream.finish_writes()
        # Forward hides these reads.
        self._stream.expect(used)

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Backward inside it only adds to the gradients. Without `in_backward` that is always so."""
        if self._backward is None:
            yield
            return
        before, self._backward.is_paused = self._backward.is_paused, True
        try:
            yield
        finally:
            self._backward.is_paused = before

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._wrapped.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._wrapped.add_param_group(param_group)
        self._watch_gradients()
        self._take_over_state()

    def _check_between_steps(self) -> None:
        self._check_usable()
        if self._updated:
            raise RuntimeError("backward has updated some weights; call step() before using the state")

    def state_dict(self) -> dict[str, Any]:
        """A snapshot in the wrapped optimizer's format. Its large tensors map a file that has no name."""
        self._check_between_steps()
        parameters = self._parameters()
        states = {key: state for key, state in take_snapshot(self._stream, self._chunks).items() if key in parameters}
        self._wrapped.state.update({parameter: states[parameter] for parameter in parameters if parameter in states})
        try:
            with self._updater.using_optimizer():
                return self._wrapped.state_dict()
        finally:
            for parameter in states:
                del self._wrapped.state[parameter]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also makes an optimizer that has failed usable again."""
        if self._is_closed:
            self._check_usable()
        with self._updater.using_optimizer():
            load_into(self._wrapped, state_dict, has_masters=self._updater.has_masters)
        self._forget()
        self._failure = None
        self._take_over_state()

    def _forget(self) -> None:
        self._stream.forget()
        self._updater.forget()
        self._chunks, self._chunks_of, self._updated = [], {}, {}
        if self._backward:
            self._backward.end_step()

    def _take_over_state(self) -> None:
        held = {each: state for each in self._parameters() if (state := self._wrapped.state.pop(each, None))}
        if held:
            self._group_parameters()
            with self._changing_state():
                take_over(self._stream, self._chunks, held, has_masters=self._updater.has_masters)

    def close(self) -> None:
        """Deletes the state. This also happens when the optimizer is collected, and at exit."""
        self._forget()
        self._is_closed = True
        if self._backward:
            self._backward.close()
        self._stream.directory.remove()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("an offloaded optimizer cannot be copied or pickled; use its state_dict()")


class _StateView(Mapping[torch.Tensor, Mapping[Any, Any]]):
    def __init__(self, optimizer: OffloadedOptimizer) -> None:
        self._optimizer = optimizer

    def __contains__(self, parameter: object) -> bool:
        chunks = self._optimizer._chunks_of.get(parameter, ()) if isinstance(parameter, torch.Tensor) else ()
        return any(piece.state for chunk in chunks for piece in chunk.pieces if piece.parameter is parameter)

    def __getitem__(self, parameter: torch.Tensor) -> Mapping[Any, Any]:
        optimizer = self._optimizer
        optimizer._check_between_steps()
        return types.MappingProxyType(read_state(optimizer._stream, optimizer._chunks_of.get(parameter, []), parameter))

    def __iter__(self) -> Iterator[torch.Tensor]:
        return filter(self.__contains__, self._optimizer._parameters())

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _refuse_direct_use(reference: weakref.ref[Updater]) -> Callable[..., None]:
    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        updater = reference()
        if not isinstance(optimizer, OffloadedOptimizer) and not (updater and updater.is_running):
            raise RuntimeError("this optimizer's state has been offloaded; use the one that offload_optimizer gave")

    return check


def _warn_of_unstreamed(chunk: Chunk) -> None:
    for piece in chunk.pieces:
        for key, value in piece.state.items():
            values = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(each, torch.Tensor) and each.numel() > _NOTABLE_ELEMENTS for each in values):
                message = f"the optimizer's {key!r} stays in memory, since it is no plain, dense tensor"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
