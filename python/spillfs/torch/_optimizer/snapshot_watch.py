"""Notices that the program has changed a snapshot, as if that changed the optimizer."""

from __future__ import annotations

import collections
from typing import Any

import torch

from .._tensors import is_plain
from .shards import local_part


class SnapshotWatch:
    """In plain PyTorch the entries of `state_dict()` are the state itself, so `dcp.load` into them is enough."""

    def __init__(self) -> None:
        self._versions: list[tuple[torch.Tensor, int]] = []
        self.has_seen_change = False

    def watched(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """The state of one parameter, to be handed out."""
        tensors = (value for value in state.values() if isinstance(value, torch.Tensor))
        for alias in filter(is_plain, map(local_part, tensors)):
            # Assigning to `data` lets go of the storage, but goes on sharing the version counter.
            alias.data = alias.new_empty(0)
            self._versions.append((alias, alias._version))
        watched = _WatchedState(state)
        watched.watch = self
        return watched

    def check(self) -> None:
        """Before a step. It raises once."""
        is_changed = self.has_seen_change or any(alias._version != version for alias, version in self._versions)
        self._versions, self.has_seen_change = [], False
        if is_changed:
            raise RuntimeError(
                "the entries of the optimizer's state_dict() have been changed in place, but they are a copy; give "
                "it to load_state_dict(), or change optimizer.state"
            )


class _WatchedState(dict[Any, Any]):
    watch: SnapshotWatch | None = None

    def _note_change(self) -> None:
        if self.watch is not None:
            self.watch.has_seen_change = True

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self or self[key] is not value:
            self._note_change()
        super().__setitem__(key, value)

    def update(self, *given: Any, **named: Any) -> None:
        for key, value in dict(*given, **named).items():
            self[key] = value

    def clear(self) -> None:
        self._note_change()
        super().clear()

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        """`torch.load` refuses most classes, and a call of `dict` too."""
        return collections.OrderedDict, (), None, None, iter(self.items())
