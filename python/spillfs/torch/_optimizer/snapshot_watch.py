"""Notices that the program has changed a snapshot, as if that changed the optimizer."""

from __future__ import annotations

import collections
import weakref
from collections.abc import MutableMapping
from typing import Any

import torch

from .._tensors import as_bytes, is_plain
from .mapped import MappedFile
from .references import has_views
from .shards import local_part
from .snapshot import States


class SnapshotWatch:
    """In plain PyTorch the entries of `state_dict()` are the state itself, so `dcp.load` into them is enough."""

    def __init__(self) -> None:
        self._files: weakref.WeakSet[MappedFile] = weakref.WeakSet()
        #: The bytes of each tensor that is not in a file, and a copy of them.
        self._in_memory: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._has_seen_change = False

    def note_change(self) -> None:
        self._has_seen_change = True

    def watched(self, states: States, file: MappedFile | None) -> States:
        """The states to hand out. It looks at their bytes, since a write through `.data` or numpy counts no version."""
        self._compare_those_in_memory(only_dropped=True)
        if file is not None:
            file.watch(self.note_change)
            self._files.add(file)
        values = (value for state in states.values() for value in state.values())
        for local in (local_part(value) for value in values if isinstance(value, torch.Tensor)):
            # Storage that lies in a file cannot be resized.
            if is_plain(local) and local.untyped_storage().resizable():
                data = as_bytes(local.untyped_storage())
                self._in_memory.append((data, data.clone()))
        watched = {parameter: _WatchedState(state) for parameter, state in states.items()}
        for state in watched.values():
            state.watch = self
        return dict(watched)

    def _compare_those_in_memory(self, *, only_dropped: bool) -> None:
        kept = []
        for data, before in self._in_memory:
            if only_dropped and has_views(data):
                kept.append((data, before))
            elif not torch.equal(data, before):
                self.note_change()
        self._in_memory = kept

    def check(self) -> None:
        """Before a step. It raises once."""
        self._compare_those_in_memory(only_dropped=False)
        while self._files:
            self._files.pop().look_for_changes()
        is_changed, self._has_seen_change = self._has_seen_change, False
        if is_changed:
            raise RuntimeError(
                "the entries of the optimizer's state_dict() have been changed in place, but they are a copy; give "
                "it to load_state_dict(), or change optimizer.state"
            )


class _WatchedState(dict[Any, Any]):
    watch: SnapshotWatch | None = None

    def _note_change(self) -> None:
        if self.watch is not None:
            self.watch.note_change()

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self or self[key] is not value:
            self._note_change()
        super().__setitem__(key, value)

    def update(self, *given: Any, **named: Any) -> None:
        for key, value in dict(*given, **named).items():
            self[key] = value

    def __ior__(self, other: Any) -> _WatchedState:  # type: ignore[misc]
        self.update(other)
        return self

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(key)
        self._note_change()

    def pop(self, key: Any, *default: Any) -> Any:
        if key in self:
            self._note_change()
        return super().pop(key, *default)

    popitem = MutableMapping.popitem
    clear = MutableMapping.clear
    setdefault = MutableMapping.setdefault

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        """`torch.load` refuses most classes, and a call of `dict` too."""
        return collections.OrderedDict, (), None, None, iter(self.items())
