"""Sorts a model's parameters into those that may leave memory and those that stay, and adds up what they need."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import statistics

import torch

from .._optimizer.grouping import needs_master
from .._optimizer.known import is_elementwise
from .._tensors import is_plain
from .shares import Needs
from .tensor import StoredTensor, is_dense

#: A transfer of less than this, or than that share of the largest weight, costs more than its memory is worth.
_SMALLEST_STORED, _SMALLEST_SHARE = 256 << 10, 1 / 16
#: With less, an optimizer's chunks would be too small for a drive.
_LEAST_FOR_CUT_STATE = 256 << 10, 24 << 20


def is_routed(name: str) -> bool:
    return "experts" in name.split(".")


class Inventory:
    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None,
        held_in_place: set[torch.Tensor],
        *,
        has_masters: bool,
    ) -> None:
        self._model, self._optimizer, self._has_masters = model, optimizer, has_masters
        self.names: dict[torch.Tensor, list[str]] = collections.defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self.names[parameter].append(name)
        groups = optimizer.param_groups if optimizer else []
        self.trained = {parameter for group in groups for parameter in group["params"] if parameter.requires_grad}
        smallest = min(_SMALLEST_STORED, _SMALLEST_SHARE * max((each.nbytes for each in self.names), default=0))
        shared = _sharing_memory([*self.names, *model.buffers()])
        large = [each for each in self.names if _is_ordinary(each) and each.nbytes >= max(smallest, 1)]
        #: They would leave memory, if the program had no other tensor or array over their bytes.
        self.held_in_place = [each for each in large if each in held_in_place and each not in shared]
        leaving = set(large) - shared - held_in_place
        self.storable = [each for each in self.names if isinstance(each, StoredTensor) or each in leaving]
        tables = [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]
        #: Of these only a few rows are read.
        self.tables = {table for table in tables if len(self.names.get(table, ())) == 1 and table not in self.trained}

    def is_used_in_parts(self, parameter: torch.Tensor) -> bool:
        return parameter in self.tables or (is_routed(self.names[parameter][0]) and parameter not in self.trained)

    def _use_of(self, parameter: torch.Tensor) -> int:
        is_cut = parameter in self.tables or (self.is_used_in_parts(parameter) and parameter.dim() > 2)
        return parameter.nbytes // len(parameter) if is_cut else parameter.nbytes

    def _state_of(self, parameter: torch.Tensor) -> int:
        """A guess, until a step has shown it."""
        assert self._optimizer is not None
        defaults = self._optimizer.defaults
        is_sgd = isinstance(self._optimizer, torch.optim.SGD)
        tensors = bool(defaults["momentum"]) if is_sgd else 3 if defaults.get("amsgrad") else 2
        if self._has_masters and needs_master(parameter):
            return 4 * parameter.numel() * (tensors + 1)
        return parameter.nbytes * tensors

    def needs(self) -> Needs:
        stay = self.names.keys() - set(self.storable)
        uses = [self._use_of(parameter) for parameter in self.storable] or [0]
        needs = Needs(
            fixed=sum(each.nbytes for each in (*stay, *self._model.buffers(), *(stay & self.trained))),
            weights=sum(parameter.nbytes for parameter in self.storable),
            largest_use=max(uses),
            typical_weight=int(statistics.median(uses)),
        )
        if self._optimizer is None:
            return needs
        trained = [parameter for parameter in self.storable if parameter in self.trained]
        largest_state = max(map(self._state_of, self.trained), default=0)
        least, most = _LEAST_FOR_CUT_STATE
        may_cut = is_elementwise(self._optimizer)
        uncut = [each for each in self.trained if not (may_cut and each.is_contiguous())]
        # The state of one that cannot be cut, a buffer of that size, and about as much in temporaries.
        least_for_state = max(least, min(largest_state, most), *(4 * self._state_of(each) for each in uncut))
        # Backward holds the first gradient of a tied weight while it makes the second.
        in_making = [each.nbytes * min(len(self.names[each]), 2) for each in trained]
        return dataclasses.replace(
            needs,
            is_training=True,
            gradients=sum(parameter.nbytes for parameter in trained),
            state=sum(map(self._state_of, self.trained)),
            gradient_in_making=max(in_making, default=0),
            least_for_state=least_for_state,
        )


def _is_ordinary(parameter: torch.Tensor) -> bool:
    is_dense_parameter = type(parameter) is torch.nn.Parameter and (parameter.is_meta or is_plain(parameter))
    return is_dense_parameter and not parameter.is_complex() and is_dense(parameter)


def _sharing_memory(parameters: list[torch.Tensor]) -> set[torch.Tensor]:
    """Different parameters or buffers over the same bytes must go on changing together."""
    shared, farthest = set(), None
    in_memory = sorted(filter(is_plain, parameters), key=lambda each: (str(each.device), each.data_ptr()))
    for _, on_device in itertools.groupby(in_memory, key=lambda each: each.device):
        end = 0
        for parameter in on_device:
            if parameter.data_ptr() < end and farthest is not None:
                shared |= {parameter, farthest}
            if parameter.data_ptr() + parameter.nbytes > end:
                end, farthest = parameter.data_ptr() + parameter.nbytes, parameter
    return shared
