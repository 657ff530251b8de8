"""The optimizer of an offloaded model. It updates each weight when that is next used, as a rule by the next forward.

That spreads its traffic over the forward, and the weight is read once for both. Unlike an update during backward, it
comes after all gradients are known, so clipping by their norm stays exact.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._budget import BudgetRule
from .._directory import SwapDirectory
from .._optimizer.chunk import Chunk, Piece
from .._optimizer.offloaded import SCALING, OffloadedOptimizer
from .._optimizer.state import StateStore
from .._optimizer.update import Updater, with_attributes
from .cache import Cache
from .parallel import DataParallel
from .record import Record, Want
from .tensor import StoredTensor, record_of

_UPDATES_AHEAD = 8


def _want_of(piece: Piece, gradient: StoredTensor, record: Record) -> Want:
    view = piece.part_of(gradient)
    if record.is_chosen or not isinstance(view, StoredTensor):
        return record.whole
    return record.part(view.span.start, view.span.stop)


class _StoredUpdater(Updater):
    """Gives the optimizer plain tensors, so that nothing counts as a change of the parameters in mid-forward."""

    def __init__(self, optimizer: torch.optim.Optimizer, cache: Cache, *, has_masters: bool) -> None:
        super().__init__(optimizer, has_masters=has_masters)
        self._cache = cache
        #: As they were at `step()`.
        self.groups: list[dict[str, Any]] = []
        self.changes_gradients = False
        #: The bytes of what the update under way changes.
        self._changed: dict[Record, torch.Tensor] = {}
        self._stack = contextlib.ExitStack()

    def updating(self) -> contextlib.ExitStack:
        """A weight that is cut stays in memory from its first piece to its last, which is when this ends."""
        self._stack.callback(self._changed.clear)
        return self._stack

    def _groups(self) -> list[dict[str, Any]]:
        return self.groups

    def _is_used_as_it_is(self, piece: Piece, gradient: torch.Tensor) -> bool:
        is_stored = isinstance(piece.parameter, StoredTensor) or isinstance(gradient, StoredTensor)
        return not is_stored and super()._is_used_as_it_is(piece, gradient)

    def _part_of(self, piece: Piece, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, StoredTensor) or (record := record_of(tensor)) is None:
            return super()._part_of(piece, tensor)
        is_changed = tensor is piece.parameter or (self.changes_gradients and tensor is piece.parameter.grad)
        view = piece.part_of(tensor)
        if not isinstance(view, StoredTensor):
            return view
        if is_changed and record not in self._changed:
            self._changed[record] = self._stack.enter_context(self._cache.changing(record))
        want = record.whole if is_changed else _want_of(piece, tensor, record)
        data = self._changed[record] if is_changed else self._cache.read(want)
        return view.over(data.untyped_storage(), int(data.storage_offset()) - want.span.start)


class _Update:
    """Of the weights that share chunks: one large one, or a few small ones."""

    def __init__(self, optimizer: DeferringOptimizer, chunks: list[Chunk], gradients: dict[torch.Tensor, Any]) -> None:
        self._optimizer, self.chunks, self.gradients = optimizer, chunks, gradients
        self.records = [record for pair in gradients.items() for record in map(record_of, pair) if record]
        self._needs: list[Want] = []
        for piece in (piece for chunk in chunks for piece in chunk.pieces if piece.parameter in gradients):
            gradient, weight = gradients[piece.parameter], record_of(piece.parameter)
            self._needs += [weight.whole] if weight and weight.whole not in self._needs else []
            self._needs += [_want_of(piece, gradient, record)] if (record := record_of(gradient)) else []

    def needs(self) -> list[Want]:
        return self._needs

    def run(self, *, is_overwritten: bool = False) -> None:
        self._optimizer._run(self, is_overwritten=is_overwritten)


class DeferringOptimizer(OffloadedOptimizer):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        directory: SwapDirectory,
        budget: int,
        cache: Cache,
        parallel: DataParallel,
        before_step: Callable[[], None],
        *,
        master_weights: bool,
    ) -> None:
        self._cache, self._parallel, self._before_step = cache, parallel, before_step
        self._pending: dict[_Update, None] = {}
        self._gradients: dict[torch.Tensor, torch.Tensor] | None = None
        self._scaling: dict[str, object] = {}
        super().__init__(optimizer, directory, BudgetRule(budget), master_weights=master_weights, in_backward=False)
        self._updater = self._stored_updater = _StoredUpdater(optimizer, cache, has_masters=master_weights)
        self._stream.heap = cache.heap
        self._group_parameters()

    @property
    def _is_usable(self) -> bool:
        return not self._store.is_closed and self._store.failure is None

    def set_budget(self, budget: int, *, holds_all_state: bool) -> None:
        self._stream.is_expected_to_fit = holds_all_state
        if budget != self._store.budget:
            with self._open_store().changing():
                self._store.set_budget(budget)
                self._store.end_step(self._store.chunks)

    def _follow_device(self) -> None:
        """An offloaded model stays where it is."""

    def _group_parameters(self) -> None:
        # Those in memory are updated at once, so they share no chunk with the others.
        self._store.add_chunks_for(each for each in self._parameters() if not isinstance(each, StoredTensor))
        super()._group_parameters()

    def _gradient_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return super()._gradient_of(parameter) if self._gradients is None else self._gradients.get(parameter)

    def _open_store(self) -> StateStore:
        self.finish_updates()
        return super()._open_store()

    def finish_updates(self) -> None:
        while self._pending:
            first = next(iter(self._pending))
            with self._cache.exclusively():
                following = itertools.islice(self._pending, _UPDATES_AHEAD)
                self._cache.expect(want for update in following for want in update.needs())
                first.run()

    def _begin_step(self) -> None:
        if any(isinstance(it, StoredTensor) and it._stored.cache is not self._cache for it in self._parameters()):
            raise ValueError("this optimizer has weights of two offloaded models; offload one module that holds both")
        self._before_step()
        super()._begin_step()

    def _end_backward(self) -> None:
        self._begin_step()

    def _step_whole(self, *given: Any, **named: Any) -> Any:
        try:
            self._cache.is_in_optimizer = True
            return super()._step_whole(*given, **named)
        finally:
            self._cache.is_in_optimizer = False

    def _update_all(self, due: list[Chunk]) -> None:
        def copied(values: dict[str, Any]) -> dict[str, Any]:
            return {
                name: copy.deepcopy(it) if name in self.defaults or name in SCALING else it
                for name, it in values.items()
            }

        updater = self._stored_updater
        self._scaling = copied({name: vars(self)[name] for name in SCALING if name in vars(self)})
        updater.groups = [copied(group) for group in self.param_groups]
        updater.changes_gradients = bool(self._scaling) or any(group.get("nesterov") for group in updater.groups)
        updates = self._updates_for(due)
        is_at_once = {update: self._cannot_wait(update) for update in updates}
        updates.sort(key=lambda update: not is_at_once[update])
        with self._cache.exclusively():
            for update in updates:
                for record in update.records:
                    # It is another optimizer's.
                    if record.update:
                        record.update.run()
                    self._cache.detach_dependents(record)
            for update in updates:
                # A graph that was made before this step must notice it now.
                torch.autograd.graph.increment_version(list(update.gradients))
                self._pending[update] = None
                for record in update.records:
                    # Backward seldom adds to a gradient after a step, so it is not read ahead for that.
                    record.update, record.gradient = update, None
            self._stream.expect(chunk for update in updates for chunk in update.chunks)
            for update in filter(is_at_once.__getitem__, updates):
                update.run()
            self._cache.read_ahead()

    def _cannot_wait(self, update: _Update) -> bool:
        """The program can read an ordinary tensor, or state that it holds, without our hearing of it."""
        tensors = [each for pair in update.gradients.items() for each in pair]
        is_lent = self._store.is_all_lent or any(parameter in self._store.loans for parameter in update.gradients)
        return is_lent or not all(record_of(tensor) for tensor in tensors)

    def _updates_for(self, due: list[Chunk]) -> list[_Update]:
        by_parameter: dict[torch.Tensor, list[Chunk]] = {}
        for chunk in due:
            by_parameter.setdefault(chunk.pieces[0].parameter, []).append(chunk)
        updates = []
        for chunks in by_parameter.values():
            gradients = {piece.parameter: self._gradient_of(piece.parameter) for piece in chunks[0].pieces}
            updates.append(_Update(self, chunks, {each: it for each, it in gradients.items() if it is not None}))
        return updates

    def _run(self, update: _Update, *, is_overwritten: bool) -> None:
        if is_overwritten and self._store.failure is not None:
            # The program is loading a checkpoint, as the failure told it to.
            self._end(update)
            return
        self._store.check_usable()
        # This may be inside any operator, and so in any mode.
        with torch.inference_mode(False), torch._C._DisableAutocast(), self._store.changing():
            self._cache.expect_first(update.needs())
            try:
                self._gradients = update.gradients
                for record in update.records:
                    record.update = None
                with self._stored_updater.updating():
                    for chunk in update.chunks:
                        with_attributes(self._wrapped, functools.partial(self._update, chunk), **self._scaling)
            except BaseException:
                for record in update.records:
                    record.update = update
                raise
            finally:
                self._gradients = None
            self._end(update)
            self._cache.window.write_behind()
            if not self._pending:
                self._end_step()

    def _end(self, update: _Update) -> None:
        self._pending.pop(update, None)
        for record in update.records:
            record.update = None
        update.gradients, update._needs = {}, []

    def _end_step(self) -> None:
        used = self._updated
        self._store.chunks = [*used, *(chunk for chunk in self._store.chunks if chunk not in used)]
        super()._end_step()

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Backward inside it only adds to this rank's gradients, as inside DDP's `no_sync()`."""
        before, self._parallel.is_paused = self._parallel.is_paused, True
        try:
            yield
        finally:
            self._parallel.is_paused = before

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._store.failure is None:
            self.finish_updates()
        super().load_state_dict(state_dict)

    def _forget(self) -> None:
        for update in list(self._pending):
            self._end(update)
        super()._forget()

    def close(self) -> None:
        if self._store.failure is None and not self._stream.directory.is_inherited:
            self.finish_updates()
        super().close()
