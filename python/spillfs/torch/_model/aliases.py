"""The program's other tensors over a parameter's memory, such as views, or an earlier `state_dict()`.

They must go on following the parameter. So each moves with it, or else the parameter stays where it is.
"""

from __future__ import annotations

import bisect
import collections
import gc

import torch

from .._tensors import is_plain


def _addresses(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _is_in_memory(tensor: torch.Tensor, device: torch.device) -> bool:
    # Fake and functional tensors of torch.compile have no storage to ask.
    has_storage = is_plain(tensor) and torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)
    return has_storage and tensor.device == device and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


class Aliases:
    """Of the parameters that are on `device`. On another device they are left behind, as `Module.to` leaves them."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self._parameters = sorted(
            (it for it in model.parameters() if _is_in_memory(it, device)), key=torch.Tensor.data_ptr
        )
        self._own = {id(each) for each in (*model.parameters(), *model.buffers())}
        self._search(device)
        if self.held_in_place:
            # Those that hold a parameter in place may be garbage.
            gc.collect()
            self._search(device)

    def _search(self, device: torch.device) -> None:
        #: The parameters that have an alias which cannot move.
        self.held_in_place: set[torch.Tensor] = set()
        self._movable: dict[torch.Tensor, list[torch.Tensor]] = collections.defaultdict(list)
        objects = gc.get_objects() if self._parameters else []
        tensors = [it for it in objects if type(it) in (torch.Tensor, torch.nn.Parameter) and id(it) not in self._own]
        named = set(map(id, gc.get_referents(*(it for it in objects if type(it) in (dict, collections.OrderedDict)))))
        spans = [_addresses(parameter) for parameter in self._parameters]
        starts = [span.start for span in spans]
        for tensor in (each for each in tensors if _is_in_memory(each, device)):
            span = _addresses(tensor)
            for index in range(max(bisect.bisect(starts, span.start) - 1, 0), bisect.bisect_left(starts, span.stop)):
                parameter, outer = self._parameters[index], spans[index]
                if span.start >= outer.stop:
                    continue
                is_inside = outer.start <= span.start and span.stop <= outer.stop
                if is_inside and _can_move(tensor, parameter, is_named=id(tensor) in named):
                    self._movable[parameter].append(tensor)
                else:
                    self.held_in_place.add(parameter)

    def take(self, parameter: torch.Tensor) -> list[tuple[torch.Tensor, int]]:
        """Each alias that is to move with it, and how many elements after its first the alias begins."""
        aliases = self._movable.pop(parameter, [])
        return [(alias, (alias.data_ptr() - parameter.data_ptr()) // parameter.itemsize) for alias in aliases]


def _can_move(alias: torch.Tensor, parameter: torch.Tensor, *, is_named: bool) -> bool:
    # A numpy array holds the address, and keeps it valid with a nameless tensor whose storage cannot be resized.
    may_be_an_arrays = not (is_named or alias.untyped_storage().resizable())
    is_ordinary = type(alias) is torch.Tensor and not (alias.requires_grad or alias.is_neg() or alias.is_inference())
    is_alike = alias.dtype == parameter.dtype and (alias.data_ptr() - parameter.data_ptr()) % parameter.itemsize == 0
    return is_ordinary and is_alike and not may_be_an_arrays
