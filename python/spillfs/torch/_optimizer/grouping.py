"""Groups small parameters into chunks, and cuts large ones where the optimizer allows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from .chunk import Piece
from .shards import local_part, share_of_elements

#: The most that an elementwise optimizer keeps for an element. The true size is known only after a step.
_STATE_TENSORS = 3
#: Cuts at multiples of this leave vectorised kernels no remainder, which they may round in another way.
_CUT_STEP = 1024


MASTER = "master_weight"


def needs_master(parameter: torch.Tensor) -> bool:
    return parameter.is_floating_point() and parameter.dtype.itemsize < 4


def group(
    parameters: Iterable[torch.Tensor], chunk_size: int, *, may_cut: bool, has_masters: bool
) -> Iterator[list[Piece]]:
    pieces: list[Piece] = []
    filled = 0
    for parameter in parameters:
        has_master = has_masters and needs_master(parameter)
        element_size = 4 * (_STATE_TENSORS + 1) if has_master else _STATE_TENSORS * parameter.dtype.itemsize
        size, local = share_of_elements(parameter) * element_size, local_part(parameter)
        if pieces and (filled + size > chunk_size or pieces[0].parameter.device != parameter.device):
            yield pieces
            pieces, filled = [], 0
        if size > chunk_size and may_cut and local.is_contiguous() and local.numel():
            count = -(-local.numel() * element_size // chunk_size)
            length = -(-local.numel() // (count * _CUT_STEP)) * _CUT_STEP
            yield from ([Piece(parameter, slice(start, start + length))] for start in range(0, local.numel(), length))
        else:
            pieces.append(Piece(parameter, None))
            filled += size
    if pieces:
        yield pieces
