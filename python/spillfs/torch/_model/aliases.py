"""The program's other tensors over a parameter's memory, such as views, or an earlier `state_dict()`.

They must go on following the parameter. So each moves with it, or else the parameter stays where it is.
"""

from __future__ import annotations

import bisect
import collections
import gc
import sys
from collections.abc import Iterable, Iterator

import torch

from ..._base import address_space
from ..._memory.shared import shared_range_holding
from .._tensors import identity, is_plain, span_of, tensors_on
from .objects import Objects


def _span_of(tensor: torch.Tensor) -> range:
    return span_of(tensor, tensor.data_ptr())


def _storage_references(tensor: torch.Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


#: How references are counted differs between releases of Python and torch.
_OF_A_STORAGE_THAT_IS_NOT_HELD = _storage_references(torch.empty(1, device="cpu"))


def _has_bytes_on(device: torch.device, tensor: torch.Tensor) -> bool:
    # The tensors of `torch.compile` and `torch.func` have no storage to ask.
    has_storage = is_plain(tensor) and torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)
    return has_storage and tensor.device == device and tensor.untyped_storage().nbytes() > 0


class Aliases:
    """Of the parameters that are on `device`. On another device they are left behind, as `Module.to` leaves them."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        parameters = (it for it in model.parameters() if _has_bytes_on(device, it) and it.numel())
        self._parameters = sorted(parameters, key=torch.Tensor.data_ptr)
        self._spans = list(map(_span_of, self._parameters))
        self._own = {id(each): each for each in (*model.parameters(), *model.buffers())}
        self._search(device)
        if self.held_in_place:
            # What holds a parameter in place may be garbage.
            gc.collect()
            self._search(device)

    def _overlapping(self, span: range) -> Iterator[tuple[torch.Tensor, range]]:
        first = max(bisect.bisect(self._spans, span.start, key=lambda each: each.start) - 1, 0)
        for index in range(first, bisect.bisect_left(self._spans, span.stop, key=lambda each: each.start)):
            if span.start < self._spans[index].stop:
                yield self._parameters[index], self._spans[index]

    def _search(self, device: torch.device) -> None:
        #: The parameters that have an alias which cannot move.
        self.held_in_place: set[torch.Tensor] = set()
        self._movable: dict[torch.Tensor, list[torch.Tensor]] = collections.defaultdict(list)
        # Another process may use a shared mapping. Those of our own pools are for the daemon.
        shared = (it.addresses for it in address_space.mappings() if it.inode and it.is_shared and it.is_writable)
        self._hold(span for span in shared if not shared_range_holding(span.start, 1))
        # The search takes a good part of a second in a large program. torch cannot resize memory that an array owns.
        may_be_arrays = not all(parameter.untyped_storage().resizable() for parameter in self._parameters)
        own = _Users([each for each in self._own.values() if _has_bytes_on(device, each)], [])
        if not (may_be_arrays or any(map(own.has_unknown_user, self._parameters))):
            return
        objects = Objects()
        found = {id(it): it for it in objects.all if type(it) in (torch.Tensor, torch.nn.Parameter)} | self._own
        users = _Users([each for each in found.values() if _has_bytes_on(device, each)], objects.all)
        self.held_in_place.update(filter(users.has_unknown_user, self._parameters))
        for tensor in (each for each in users.tensors if id(each) not in self._own and each.numel()):
            for parameter, outer in self._overlapping(span := _span_of(tensor)):
                is_inside = outer.start <= span.start and span.stop <= outer.stop
                if is_inside and _is_detached_view(tensor, parameter) and not users.holds_an_address(tensor):
                    self._movable[parameter].append(tensor)
                else:
                    self.held_in_place.add(parameter)
        if may_be_arrays:
            self._hold(objects.spans_of_buffers())

    def _hold(self, spans: Iterable[range]) -> None:
        self.held_in_place.update(parameter for span in spans for parameter, _ in self._overlapping(span))

    def take(self, parameter: torch.Tensor) -> list[tuple[torch.Tensor, int]]:
        """Each alias that is to move with it, and how many elements after its first the alias begins."""
        aliases = self._movable.pop(parameter, [])
        return [(alias, (alias.data_ptr() - parameter.data_ptr()) // parameter.itemsize) for alias in aliases]


class _Users:
    """Compares torch's counts of users with the tensors that Python has. A graph or TorchScript may hold others."""

    def __init__(self, tensors: list[torch.Tensor], objects: list[object]) -> None:
        bases = [tensor._base for tensor in tensors if tensor._base is not None]
        self._views = collections.Counter(map(id, bases))
        self.tensors = list({id(each): each for each in (*tensors, *filter(is_plain, bases))}.values())
        self._on_storage = collections.Counter(identity(each.untyped_storage()) for each in self.tensors)
        dictionaries = (it for it in objects if type(it) in (dict, collections.OrderedDict))
        self._named = set(map(id, gc.get_referents(*dictionaries)))

    def has_unknown_user(self, tensor: torch.Tensor) -> bool:
        if _storage_references(tensor) > _OF_A_STORAGE_THAT_IS_NOT_HELD:
            return True
        if tensors_on(storage := tensor.untyped_storage()) > self._on_storage[identity(storage)]:
            return True
        known, count = 1 + self._views[id(tensor)], tensor._use_count  # type: ignore[attr-defined]
        if count() > known and tensor.is_leaf and tensor.requires_grad:
            # The node that accumulates its gradient reads no value. While it is held here, it counts for certain.
            _node = torch.autograd.graph.get_gradient_edge(tensor).node
            return bool(count() > known + 1)
        return bool(count() > known)

    def holds_an_address(self, alias: torch.Tensor) -> bool:
        """`numpy()` keeps its array's address valid with a nameless tensor, whose storage cannot be resized."""
        is_known = id(alias) in self._named or id(alias) in self._views or alias.untyped_storage().resizable()
        return not is_known or self.has_unknown_user(alias)


def _is_detached_view(alias: torch.Tensor, parameter: torch.Tensor) -> bool:
    is_ordinary = type(alias) is torch.Tensor and not (alias.requires_grad or alias.is_neg() or alias.is_inference())
    is_aligned = (alias.data_ptr() - parameter.data_ptr()) % parameter.itemsize == 0
    return is_ordinary and alias.dtype == parameter.dtype and is_aligned
