"""Takes whole tensors of state into the stream, a chunk at a time."""

from __future__ import annotations

from typing import Any

import torch

from .chunk import Chunk, Piece, State
from .grouping import needs_master
from .paging import file_mappings, page_out
from .shards import local_part
from .stream import StateStream
from .update import MASTER


class _Unloaded:
    """Hides a tensor from torch's loading, which would copy all of them at once."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def load_into(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any], *, has_masters: bool) -> None:
    """Leaves the groups in the optimizer, and its state for `take_over`."""

    def hidden(state: State) -> State:
        return {
            key: _Unloaded(value) if _is_tensor(key, value) and value.dim() else value for key, value in state.items()
        }

    numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
    saved = {number: state_dict["state"][number] for number in numbers if number in state_dict["state"]}
    optimizer.load_state_dict({**state_dict, "state": state_dict["state"] | {n: hidden(saved[n]) for n in saved}})
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for number, parameter in zip(numbers, parameters, strict=True):
        if has_masters and needs_master(parameter):
            # torch has rounded the single numbers to the weight's type.
            for key, value in saved.get(number, {}).items():
                if _is_tensor(key, value) and not value.dim():
                    optimizer.state[parameter][key] = value.to(parameter.device)


def _is_tensor(key: object, value: object) -> bool:
    return isinstance(value, torch.Tensor) and key != "step"


def take_over(stream: StateStream, chunks: list[Chunk], held: dict[torch.Tensor, State], *, has_masters: bool) -> None:
    mappings = file_mappings()
    for chunk in chunks:
        if any(piece.parameter in held for piece in chunk.pieces):
            states = chunk.states_in(stream.acquire(chunk))
            sources: list[torch.Tensor] = []
            for index, piece in enumerate(chunk.pieces):
                has_master = has_masters and needs_master(piece.parameter)
                for key, value in held.get(piece.parameter, {}).items():
                    if has_master or key != MASTER:
                        states[index][key] = _part(piece, key, value, has_master, sources)
            stream.store(chunk, states)
            for source in sources:
                if any(source.data_ptr() in mapping for mapping in mappings):
                    page_out(source.data_ptr(), source.nbytes)
    stream.finish_writes()
    stream.arrange(chunks)


def _part(piece: Piece, key: object, value: object, has_master: bool, sources: list[torch.Tensor]) -> object:
    """The piece's part of a value, in the type that it is updated in. Its source is added to `sources`."""
    parameter, tensor = piece.parameter, value.tensor if isinstance(value, _Unloaded) else value
    if not isinstance(tensor, torch.Tensor):
        return value
    if not tensor.dim():
        is_widened = has_master and tensor.is_floating_point() and tensor.dtype == parameter.dtype
        return tensor.float() if is_widened else tensor.clone()
    if piece.span is not None:
        if local_part(tensor).shape != local_part(parameter).shape:
            raise ValueError(f"{key} has the shape {list(tensor.shape)}, and its parameter {list(parameter.shape)}")
        tensor = piece.part_of(tensor)
    if tensor.layout == torch.strided and tensor.is_cpu:
        sources.append(local_part(tensor))
    dtype = tensor.dtype
    if tensor.is_floating_point() and (has_master or (isinstance(value, _Unloaded) and parameter.is_floating_point())):
        dtype = torch.float32 if has_master else parameter.dtype
    return tensor.to(parameter.device, dtype)
