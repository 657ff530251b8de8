"""Updates each chunk as soon as backward has made its gradients, and frees those."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .chunk import Chunk

_REFUSAL = (
    "with in_backward=True each gradient is used and freed during backward, so nothing else can have it: not clipping "
    "by a global norm, GradScaler or DDP, nor a second backward before step() unless it is in optimizer.accumulating()"
)


class _UsedGradient(torch.Tensor):
    """Stands for a gradient that has gone. With None in its place, clipping would silently do nothing."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def of(cls, parameter: torch.Tensor) -> torch.Tensor:
        options: dict[str, Any] = {"strides": parameter.stride(), "dtype": parameter.dtype, "device": parameter.device}
        return torch.Tensor._make_wrapper_subclass(cls, parameter.shape, **options)

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> None:
        raise RuntimeError(_REFUSAL)

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return "<a gradient that was used during backward>"


class BackwardUpdates:
    def __init__(self, chunks_of: Callable[[torch.Tensor], list[Chunk]], update: Callable[[Chunk], None]) -> None:
        # Weakly, so that an optimizer that has been dropped updates nothing.
        self._chunks_of, self._update = weakref.WeakMethod(chunks_of), weakref.WeakMethod(update)
        self.is_paused = False
        #: Those taken from their parameters in this step. None once used.
        self.gradients: dict[torch.Tensor, torch.Tensor | None] = {}
        self._arrivals: collections.Counter[Chunk] = collections.Counter()
        self._uses_left: dict[torch.Tensor, int] = {}
        self._ready: list[Chunk] = []
        self._hooks: dict[torch.Tensor, Any] = {}
        # Backward has a thread for each device.
        self._lock = threading.Lock()

    def watch(self, parameter: torch.Tensor) -> None:
        if parameter.requires_grad and parameter not in self._hooks:
            self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(self._take_gradient)  # type: ignore[no-untyped-call]

    def _take_gradient(self, parameter: torch.Tensor) -> None:
        chunks_of, update = self._chunks_of(), self._update()
        if self.is_paused or chunks_of is None or update is None or parameter.grad is None:
            return
        with self._lock:
            if parameter in self.gradients:
                raise RuntimeError(_REFUSAL)
            # One gradient late, so that DDP, whose hook runs after this one, is refused before any weight changes.
            while self._ready:
                chunk = self._ready.pop(0)
                update(chunk)
                self._free_gradients(chunk)
            if chunks := chunks_of(parameter):
                self.gradients[parameter], parameter.grad = parameter.grad, _UsedGradient.of(parameter)
                self._uses_left[parameter] = len(chunks)
            for chunk in chunks:
                self._arrivals[chunk] += 1
                if self._arrivals[chunk] == sum(piece.parameter.requires_grad for piece in chunk.pieces):
                    self._ready.append(chunk)

    def _free_gradients(self, chunk: Chunk) -> None:
        for parameter in (piece.parameter for piece in chunk.pieces if piece.parameter in self._uses_left):
            self._uses_left[parameter] -= 1
            if not self._uses_left[parameter]:
                self.gradients[parameter] = None

    def end_step(self) -> None:
        for parameter in self.gradients:
            parameter.grad = None
        for holder in (self.gradients, self._arrivals, self._uses_left, self._ready):
            holder.clear()

    def close(self) -> None:
        self.end_step()
        while self._hooks:
            self._hooks.popitem()[1].remove()
