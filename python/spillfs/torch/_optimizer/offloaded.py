"""The optimizer that users get."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import os
import pathlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from ..._base.signals import deferring_handlers
from .._budget import Budget, BudgetRule
from .._directory import SwapDirectory
from .._tensors import outside_compilation
from .backward import BackwardUpdates
from .chunk import Chunk, Piece
from .known import is_elementwise, updates_each_parameter_alone, without_hooks
from .lent_pieces import LentPieces
from .loading import hides_tensors, load_into
from .references import is_shared
from .refusals import check_can_offload, check_can_step
from .shards import local_part
from .snapshot_watch import SnapshotWatch
from .state import StateStore
from .state_mapping import StateMapping, dict_behind
from .stream import StateStream
from .trainers import patch_trainers
from .update import Updater, with_attributes
from .whole_step import SpillingForeachResults, run_on_masters

#: GradScaler sets these on an optimizer that unscales for itself.
SCALING = ("grad_scale", "found_inf")
_NOTABLE_ELEMENTS = 1024
#: An attribute of the wrapped optimizer, while its wrapper uses it.
_IS_IN_USE = "_is_used_by_spillfs"


def offload_optimizer(
    optimizer: torch.optim.Optimizer,
    directory: str | os.PathLike[str],
    budget: Budget,
    *,
    master_weights: bool = False,
    in_backward: bool = False,
) -> OffloadedOptimizer:
    """Keeps an optimizer's state in files, with at most `budget` bytes in memory. Use the result in its place."""
    check_can_offload(optimizer, in_backward=in_backward)
    rule = BudgetRule(budget)
    patch_trainers()
    return OffloadedOptimizer(
        optimizer, SwapDirectory(directory, "optimizer"), rule, master_weights=master_weights, in_backward=in_backward
    )


class OffloadedOptimizer(torch.optim.Optimizer):
    """Made by `offload_optimizer`. Attributes and methods that it lacks are those of the wrapped optimizer."""

    _keeps_state_in_files = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        directory: SwapDirectory,
        rule: BudgetRule,
        *,
        master_weights: bool,
        in_backward: bool,
    ) -> None:
        self._wrapped, self._rule = optimizer, rule
        self._steps_by_chunk = updates_each_parameter_alone(optimizer)
        self._device = self._home_device()
        self._stream = StateStream(directory, rule.evaluate(device=self._device))
        self._store = StateStore(
            self._stream,
            may_cut=is_elementwise(optimizer),
            has_masters=master_weights,
            steps_on_loans=not self._steps_by_chunk,
        )
        self._updater, self._lent_pieces = Updater(optimizer, has_masters=master_weights), LentPieces()
        self._backward = BackwardUpdates(self._chunks_for_backward, self._update_in_backward) if in_backward else None
        self._updated: dict[Chunk, None] = {}
        self._snapshots = SnapshotWatch()
        # The base class's constructor would make groups and state of its own.
        vars(self).update({name: hooks for name, hooks in vars(optimizer).items() if name.endswith("_hooks")})
        self._patch_step_function()
        optimizer.register_step_pre_hook(_refuse_direct_use)
        optimizer.register_state_dict_pre_hook(_refuse_direct_use)
        optimizer.register_load_state_dict_pre_hook(_refuse_direct_use)
        self._state = self._new_mapping()
        for name, inner in vars(optimizer).copy().items():
            if isinstance(inner, torch.optim.Optimizer) and inner.state is not optimizer.state:
                message = f"the state of the optimizer's {name} stays in memory; offload that one instead"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
        self._watch_gradients()
        self._open_store().take_back()
        # The state that it came with was freed without the process growing.
        self._stream.heap.trim()

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped" or name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._wrapped, name)
        if not (inspect.ismethod(value) and self._updater.has_masters and not self._steps_by_chunk):
            return value

        @functools.wraps(value)
        def on_masters(*given: Any, **named: Any) -> Any:
            return run_on_masters(self._open_store(), self._parameters(), functools.partial(value, *given, **named))

        return on_masters

    def __setattr__(self, name: str, value: object) -> None:
        is_ours = name.startswith("_") or hasattr(type(self), name) or not hasattr(self._wrapped, name)
        super().__setattr__(name, value) if is_ours else setattr(self._wrapped, name, value)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._wrapped.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._wrapped.param_groups = groups

    @property
    def defaults(self) -> dict[str, Any]:
        return self._wrapped.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self._wrapped.defaults = defaults

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Any, Any]:
        if vars(self._wrapped)["state"] is not self._state:
            self._open_store()
        return self._state

    @state.setter
    def state(self, states: Mapping[Any, Any]) -> None:
        if states is not self.state:
            self._open_store()
            vars(self._wrapped)["state"] = dict_behind(states)
            self._open_store()

    @property
    def budget(self) -> int:
        self._follow_device()
        return self._store.budget

    @property
    def peak_bytes(self) -> int:
        """The most memory that state has taken."""
        return self._stream.peak_bytes

    @property
    def directory(self) -> pathlib.Path:
        return pathlib.Path(self._stream.directory.path)

    def _parameters(self) -> dict[torch.Tensor, int]:
        return {parameter: number for number, each in enumerate(self.param_groups) for parameter in each["params"]}

    def _home_device(self) -> torch.device | None:
        """That whose memory the budget is a share of."""
        devices = [local_part(parameter).device for parameter in self._parameters()]
        return max(devices, key=lambda device: device.type == "cuda", default=None)

    def _follow_device(self) -> None:
        """A model is often moved after its optimizer is made."""
        if self._store.is_empty and (device := self._home_device()) != self._device:
            self._device = device
            self._store.regroup(self._rule.evaluate(device=device))

    def _watch_gradients(self) -> None:
        for parameter in self._parameters() if self._backward else ():
            assert self._backward is not None
            self._backward.watch(parameter)

    def _group_parameters(self) -> None:
        """Only once they are needed, since a model is often moved or sharded after its optimizer is made."""
        self._follow_device()
        parameters = self._updater.group_numbers = self._parameters()
        # Backward reaches the last layers first.
        self._store.add_chunks_for(reversed(parameters) if self._backward else parameters)

    def _open_store(self) -> StateStore:
        """Before each use of the state from outside a step."""
        self._store.check_usable()
        if self._updated:
            raise RuntimeError("backward has updated some weights; call step() before using the state")
        # The wrapped optimizer's own methods may have given it a new one.
        if (given := vars(self._wrapped)["state"]) is not self._state:
            self._detach_mapping()
            self._store.replace_all(dict_behind(given))
            self._attach_mapping(in_place_of=given)
        if self._store.loans and not self._store.chunks:
            self._group_parameters()
        return self._store

    def _new_mapping(self) -> StateMapping:
        # Weakly, so that the files go with this object even if a scheduler still has the wrapped one.
        return StateMapping(_weakly(self._open_store), _weakly(self._parameters))

    def _detach_mapping(self) -> None:
        """The state is about to be replaced. As in torch, whoever has kept `optimizer.state` keeps the old one."""
        if is_shared(vars(self), "_state", known=vars(self._wrapped)["state"] is self._state):
            self._state.detach(self._store)

    def _attach_mapping(self, in_place_of: object) -> None:
        self._state = self._new_mapping()
        # An optimizer that wraps another may share its state with it.
        inner = [it for it in vars(self._wrapped).values() if isinstance(it, torch.optim.Optimizer)]
        for sharing in [*(it for it in inner if it.state is in_place_of), self._wrapped]:
            vars(sharing)["state"] = self._state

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
        store, states = self._store, chunk.states_in(self._stream.acquire(chunk))
        for piece in chunk.pieces if store.is_all_lent else ():
            if self._gradient_of(piece.parameter) is not None:
                store.loans.setdefault(piece.parameter, {})
        lent = {index: piece for index, piece in enumerate(chunk.pieces) if piece.parameter in store.loans}

        def is_last(piece: Piece) -> bool:
            return all(other is chunk or other in self._updated for other in store.chunks_of[piece.parameter])

        for index, piece in lent.items():
            states[index] = self._lent_pieces.state_of(piece, store.loans[piece.parameter], is_last=is_last(piece))
        self._updater.update(chunk, states, self._gradient_of)
        for index, piece in lent.items():
            self._lent_pieces.put_back(piece, store.loans[piece.parameter], states[index], is_last=is_last(piece))
            states[index] = {}
        is_first = not any(piece.state for piece in chunk.pieces)
        self._stream.store(chunk, states)
        self._updated[chunk] = None
        if is_first:
            _warn_of_unstreamed(chunk)

    def _begin_step(self) -> None:
        store = self._open_store()
        check_can_step(self._wrapped)
        self._snapshots.check()
        self._group_parameters()
        store.take_back()
        store.drop_all_but(self._updater.group_numbers)
        if store.is_all_lent:
            message = "the optimizer's budget does not hold while the program keeps the dict that it gave as its state"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _chunks_for_backward(self, parameter: torch.Tensor) -> list[Chunk]:
        self._store.check_usable()
        assert self._backward is not None
        if not self._backward.gradients:
            self._begin_step()
        return self._store.chunks_of[parameter] if parameter in self._updater.group_numbers else []

    @outside_compilation
    def _update_in_backward(self, chunk: Chunk) -> None:
        with self._store.changing():
            self._check_pieces(chunk)
            self._update(chunk)
            # Fused kernels do not, and backward must notice if it still needs the old weight.
            torch.autograd.graph.increment_version([piece.parameter for piece in chunk.pieces])

    @outside_compilation
    def step(self, closure: Callable[[], Any] | None = None, *given: Any, **named: Any) -> Any:
        self._store.check_usable()
        scaling = {name: vars(self)[name] for name in SCALING if name in vars(self)}
        if not self._steps_by_chunk:
            work = functools.partial(self._step_whole, closure, *given, **named)
        elif given or named:
            raise TypeError(f"{type(self._wrapped).__name__}.step() takes only a closure")
        else:
            work = functools.partial(self._step_by_chunk, closure)
        loss = with_attributes(self._wrapped, work, **scaling)
        # A scheduler that was made before the wrapping looks for this.
        vars(self._wrapped)["_opt_called"] = True
        return loss

    def _step_by_chunk(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with deferring_handlers():
            self._update_what_is_due()
        return loss

    def _update_what_is_due(self) -> None:
        self._end_backward()
        store = self._store
        due = [
            chunk
            for chunk in store.chunks
            if chunk not in self._updated
            and any(self._gradient_of(piece.parameter) is not None for piece in chunk.pieces)
        ]
        for chunk in due:
            self._check_pieces(chunk)
        self._stream.directory.mark("optimizer")
        self._update_all(due)

    def _end_backward(self) -> None:
        self._group_parameters() if self._updated else self._begin_step()

    def _update_all(self, due: list[Chunk]) -> None:
        with self._store.changing():
            self._stream.expect(due)
            for chunk in due:
                self._update(chunk)
            self._end_step()

    def _end_step(self) -> None:
        self._updater.end_step()
        store, used, self._updated = self._store, self._updated, {}
        if self._backward:
            self._backward.end_step()
            self._watch_gradients()
            store.chunks = [*used, *(chunk for chunk in store.chunks if chunk not in used)]
        store.end_step(list(used))

    def _step_whole(self, closure: Callable[[], Any] | None, *given: Any, **named: Any) -> Any:
        store, loss = self._store, None
        if closure is not None and self._updater.has_masters:
            # The model cannot run while its weights are their masters.
            with torch.enable_grad():
                loss, closure = closure(), None
        self._begin_step()
        self._stream.directory.mark("optimizer")
        arguments = () if closure is None and not given else (closure, *given)
        step = functools.partial(without_hooks(type(self._wrapped).step), self._wrapped, *arguments, **named)
        if self._updater.has_masters:
            step = functools.partial(run_on_masters, store, self._parameters(), step)
        try:
            # Only memory of the host can be a file.
            is_on_host = self._device is not None and self._device.type == "cpu"
            with SpillingForeachResults(store) if is_on_host else contextlib.nullcontext():
                result = with_attributes(self._wrapped, step, **{_IS_IN_USE: True})
        except OSError as error:
            store.failure = f"{type(error).__name__}: {error}"
            raise
        is_first = store.is_empty
        self._open_store().take_back()
        with store.changing():
            store.end_step(store.chunks)
        for chunk in store.chunks if is_first else ():
            _warn_of_unstreamed(chunk)
        return result if loss is None else loss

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
        # Some optimizers' own take no argument.
        self._wrapped.zero_grad() if set_to_none else self._wrapped.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._wrapped.add_param_group(param_group)
        self._watch_gradients()

    def state_dict(self) -> dict[str, Any]:
        """A snapshot in the wrapped optimizer's format. Its large tensors map a file that has no name."""
        parameters = self._parameters()
        states = self._open_store().snapshot(parameters, self._snapshots)
        # torch fails on the state of a parameter that is in no group.
        kept = {key: it for key, it in states.items() if key in parameters or not isinstance(key, torch.Tensor)}
        state = collections.defaultdict(dict, kept)
        return with_attributes(self._wrapped, self._wrapped.state_dict, state=state, **{_IS_IN_USE: True})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also makes an optimizer that has failed usable again."""
        self._store.check_usable(may_have_failed=True)
        if not hides_tensors(self._wrapped, has_masters=self._updater.has_masters):
            self._load(state_dict)
            return
        # Hooks must see real tensors, so they run here.
        state_dict = state_dict.copy()
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        self._load(state_dict, _optimizer_load_state_dict_pre_hooks={}, _optimizer_load_state_dict_post_hooks={})
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _load(self, state_dict: dict[str, Any], **attributes: object) -> None:
        def load() -> dict[Any, Any]:
            load_into(self._wrapped, state_dict, has_masters=self._updater.has_masters)
            return self._wrapped.state

        attributes |= {"state": collections.defaultdict(dict), _IS_IN_USE: True}
        loaded = with_attributes(self._wrapped, load, **attributes)
        if self._store.failure is None and not self._updated:
            self._detach_mapping()
        self._forget()
        self._store.failure = "it was interrupted while loading"
        self._attach_mapping(in_place_of=loaded)
        self._store.replace_all(dict(loaded))
        if loaded:
            self._group_parameters()
        self._store.take_in_loaded()
        self._stream.heap.trim_next_time()

    def _forget(self) -> None:
        self._store.forget()
        self._updater.end_step()
        self._updated, self._lent_pieces, self._snapshots = {}, LentPieces(), SnapshotWatch()
        if self._backward:
            self._backward.end_step()

    def close(self) -> None:
        """Deletes the state. This also happens when the optimizer is collected, and at exit."""
        self._forget()
        self._store.close()
        if self._backward:
            self._backward.close()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("an offloaded optimizer cannot be copied or pickled; use its state_dict()")


def _weakly(method: Callable[[], Any]) -> Callable[[], Any]:
    reference = weakref.WeakMethod(method)

    def call() -> Any:
        if (alive := reference()) is None:
            raise RuntimeError("this optimizer's state has gone with the one that offload_optimizer gave")
        return alive()

    return call


def _refuse_direct_use(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not isinstance(optimizer, OffloadedOptimizer) and _IS_IN_USE not in vars(optimizer):
        raise RuntimeError("this optimizer's state has been offloaded; use the one that offload_optimizer gave")


def _warn_of_unstreamed(chunk: Chunk) -> None:
    for piece in chunk.pieces:
        for key, value in piece.state.items():
            values = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(each, torch.Tensor) and each.numel() > _NOTABLE_ELEMENTS for each in values):
                message = f"the optimizer's {key!r} stays in memory, since it is no plain, dense tensor"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
