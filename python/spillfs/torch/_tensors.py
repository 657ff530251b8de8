"""Takes a tensor apart from its storage, and puts it together again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from .._base.interrupts import OnRelease

Function = TypeVar("Function", bound=Callable[..., object])


def outside_compilation(function: Function) -> Function:
    """After a graph break, `torch.compile` would compile whatever Python code an operator calls."""
    disabled: Function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return disabled


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its storage and strides say all there is to say about it."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor._is_zerotensor())
    )


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def identity(storage: torch.UntypedStorage) -> int:
    """Unique only for as long as the storage is held."""
    return int(storage._cdata)


def tensors_on(storage: torch.UntypedStorage) -> int:
    """With those that Python has no object for."""
    # The storage's own Python object is a user too.
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def is_sole_owner(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor uses it, so that nothing can change it and dropping it frees its memory."""
    return not tensors_on(storage)


def bytes_spanned(first: int, itemsize: int, shape: Sequence[int], byte_strides: Iterable[int]) -> range:
    """From the lowest element to the highest, of an array that has some and whose first element is at `first`."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, byte_strides, strict=True)]
    return range(first + sum(min(it, 0) for it in reaches), first + sum(max(it, 0) for it in reaches) + itemsize)


def span_of(tensor: torch.Tensor, first: int) -> range:
    size = tensor.itemsize
    if not tensor.numel():
        return range(first, first)
    return bytes_spanned(first, size, tensor.shape, [stride * size for stride in tensor.stride()])


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_compiled_backward() -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "CompiledFunctionBackward"


def current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def refuse_old_graph(*_: object) -> None:
    raise RuntimeError("this graph was made before the model was offloaded; run its forward again")


class Saved:
    """A tensor that stays where it is. Hooks switch off autograd's check for changes in place, so this has its own."""

    on_release: OnRelease | None = None

    def __init__(self, tensor: torch.Tensor, module: str) -> None:
        # A leaf is held itself, so that it follows when ZeRO-3 rebinds its data. Any other would hold its own graph.
        self._alias = tensor if tensor.is_leaf else tensor.detach()
        self._version, self._class, self._module = tensor._version, type(self._alias), module

    def check_unchanged(self) -> None:
        if self._alias._version != self._version:
            # A weight and its views change their class when they move to the drive.
            if type(self._alias) is not self._class:
                refuse_old_graph()
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self._alias.dtype} tensor saved {f'in {self._module}' if self._module else 'outside any module'} "
                f"is at version {self._alias._version}; expected version {self._version} instead"
            )

    def tensor(self) -> torch.Tensor:
        return self._alias


class View(Saved):
    """Everything about a tensor but its storage."""

    def __init__(self, tensor: torch.Tensor, module: str) -> None:
        super().__init__(tensor.detach(), module)
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        self._is_conj, self._is_neg = tensor.is_conj(), tensor.is_neg()
        # Assigning to `data` lets go of the storage, but goes on sharing the version counter.
        self._alias.data = tensor.new_empty(0)

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        data = self._alias.new_empty(0).set_(storage, *self._layout)
        data = data.conj() if self._is_conj else data
        # With the same counter, a change is noticed even after double backward has saved the result again.
        tensor = self._alias.detach()
        tensor.data = torch._neg_view(data) if self._is_neg else data
        return tensor
