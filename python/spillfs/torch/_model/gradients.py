"""Takes each gradient as backward makes it, and sends it to the drive unless it is to stay in memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._tensors import is_plain, outside_compilation
from .cache import Cache
from .operators import take_norm
from .parallel import DataParallel
from .record import Record
from .tensor import Stored, StoredTensor, fetched, is_dense, layout_of, record_of


def flat_bytes(dense: torch.Tensor) -> torch.Tensor:
    """In the order in which they lie in memory."""
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


class Gradients:
    def __init__(self, cache: Cache, parallel: DataParallel) -> None:
        self._cache, self._parallel = cache, parallel
        #: The weights whose gradients stay in memory.
        self.chosen: set[Record] = set()
        self._watched: set[torch.Tensor] = set()
        #: The program has given these a gradient of its own, such as a view of one flat buffer, which must stay theirs.
        self._given: set[torch.Tensor] = set()
        #: Autograd's number for the last backward that made a gradient.
        self.last_backward = -1

    def watch(self, parameter: Any) -> None:
        if parameter.requires_grad and parameter not in self._watched:
            self._watched.add(parameter)
            this, watched = weakref.ref(self), weakref.ref(parameter)

            def call(method: Callable[[Gradients, Any], None]) -> None:
                if (gradients := this()) is not None:
                    method(gradients, watched())

            parameter.register_hook(outside_compilation(lambda _: call(Gradients._look_before_adding)))
            parameter.register_post_accumulate_grad_hook(outside_compilation(lambda _: call(Gradients._take)))

    def _look_before_adding(self, parameter: torch.Tensor) -> None:
        self.last_backward = torch._C._current_graph_task_id()
        is_given = parameter.grad is not None and not isinstance(parameter.grad, StoredTensor)
        self._given.add(parameter) if is_given else self._given.discard(parameter)
        self._cache.trim_heap_if_grown()

    def _take(self, parameter: torch.Tensor) -> None:
        gradient, weight = parameter.grad, record_of(parameter)
        if gradient is None:
            return
        self._parallel.average(parameter)
        if weight is None or parameter in self._given:
            return
        with self._cache.exclusively():
            if isinstance(gradient, StoredTensor) and (record := record_of(gradient)):
                # Backward has added to it.
                weight.gradient = record
                self._cache.window.write_behind()
                if record.whole.extent():
                    self._note_norm(record, fetched(gradient))
            elif is_plain(gradient) and is_dense(gradient) and not gradient.requires_grad:
                record = Record(
                    weight.name, "gradient", gradient.dtype, gradient.nbytes, is_chosen=weight in self.chosen
                )
                stored = StoredTensor(Stored(self._cache, record), layout_of(gradient))
                self._cache.adopt(record, flat_bytes(gradient))
                self._note_norm(record, gradient)
                parameter.grad, weight.gradient = stored, record
        del gradient
        self._cache.heap.note_freed(weight.nbytes)

    def _note_norm(self, record: Record, gradient: torch.Tensor) -> None:
        """Clipping will ask for it, and then need not read the gradient."""
        if not record.is_chosen:
            call = self._cache.norm_call
            record.norm = (call, gradient.shape, gradient.stride()), take_norm(call, gradient)
