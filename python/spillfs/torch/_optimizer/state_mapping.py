"""`optimizer.state`, which behaves like torch's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch

from .state import StateStore


class _FormerState:
    """Stands for the store in a mapping that the program has kept after giving its optimizer another."""

    def __init__(self, states: dict[Any, Any]) -> None:
        self.states = states
        self.replace, self.delete, self.clear = states.__setitem__, states.__delitem__, states.clear

    def __contains__(self, key: object) -> bool:
        return key in self.states

    def lend(self, key: Any) -> Any:
        return self.states.setdefault(key, {})

    def keys(self, _parameters: object) -> list[Any]:
        return list(self.states)


class StateMapping(MutableMapping[Any, Any]):
    """What the program, and the wrapped optimizer's own methods, take for a `defaultdict(dict)`."""

    def __init__(self, open_store: Callable[[], StateStore], parameters: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._open_store, self._parameters = open_store, parameters
        self._former: _FormerState | None = None

    def _open(self) -> StateStore | _FormerState:
        # Opening the store is what notices that the optimizer has been given another mapping.
        store = self._former or self._open_store()
        return self._former or store

    def detach(self, store: StateStore) -> None:
        """It keeps the present state, and the optimizer no longer changes that."""
        if self._former is None:
            self._former = _FormerState({key: store.lend(key) for key in store.keys(self._parameters())})
            self._parameters = tuple

    def __contains__(self, key: object) -> bool:
        return key in self._open()

    def __getitem__(self, key: Any) -> Any:
        return self._open().lend(key)

    def __setitem__(self, key: Any, state: Any) -> None:
        self._open().replace(key, state)

    def __delitem__(self, key: Any) -> None:
        self._open().delete(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._open().keys(self._parameters()))

    def __len__(self) -> int:
        return len(self._open().keys(self._parameters()))

    def get(self, key: Any, default: Any = None) -> Any:
        return default if key not in self else self[key]  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return {}.pop(key, *default)
        state = self[key]
        del self[key]
        return state

    def popitem(self) -> tuple[Any, Any]:
        key, _ = dict.fromkeys(self).popitem()
        return key, self.pop(key)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def clear(self) -> None:
        self._open().clear()

    def copy(self) -> dict[Any, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def dict_behind(states: Any) -> dict[Any, Any]:
    """The dict in which changes of something that is assigned to `optimizer.state` show."""
    if not isinstance(states, StateMapping):
        return states if isinstance(states, dict) else dict(states)
    if states._former is None:
        raise ValueError("two offloaded optimizers cannot share one state; load the other's state_dict()")
    return states._former.states
