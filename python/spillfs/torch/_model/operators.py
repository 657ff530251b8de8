"""The operators that need fewer of a stored tensor's bytes than all, or need them later."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._autocast import is_in_autocast
from .._foreach import foreach_parts
from .._paging import file_mappings, page_out_around
from .record import Record
from .tensor import (
    Cast,
    Operator,
    Stored,
    StoredTensor,
    aten,
    fetched,
    layout_of,
    record_of,
    run_on_bytes,
    special_cases,
    want_for,
)

#: A read of its own costs about as much as this many bytes of a long one.
_COST_OF_A_READ = 256 << 10
_GRADIENTS_AHEAD = 16
_LIKE = "empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_empty_strided new_zeros new_ones"


def _handles(*packets: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        special_cases.update(dict.fromkeys(packets, handler))
        return handler

    return register


def install() -> None:
    """So that torch picks the same kernels as for plain tensors, which on a GPU round in their own way."""
    for name in ("torch.utils._foreach_utils", "torch.optim.optimizer"):
        known = importlib.import_module(name)._foreach_supported_types
        if StoredTensor not in known:
            known.append(StoredTensor)


@_handles(*(getattr(aten, name) for name in (*_LIKE.split(), "new_full")))
def _make_alike(operator: Operator, tensor: StoredTensor, *given: Any, **named: Any) -> Any:
    if "out" in named or not isinstance(tensor, StoredTensor):
        return NotImplemented
    return operator(tensor._layout, *given, **named | {"device": named.get("device") or tensor.device})


@_handles(aten._to_copy)
def _convert(operator: Operator, tensor: StoredTensor, **named: Any) -> Any:
    record, dtype = record_of(tensor), named.get("dtype")
    if record is None:
        return NotImplemented
    if tensor._stored.cache.is_saving and named.get("device") == torch.device("cpu") and dtype in (None, tensor.dtype):
        return tensor._as_plain()
    is_autocasts = named.keys() <= {"dtype", "non_blocking"} and dtype == torch.get_autocast_dtype(tensor.device.type)
    if not (is_autocasts and is_in_autocast() and record.kind == "weight"):
        return NotImplemented
    assert dtype is not None
    record.dependents.add(cast := Cast(StoredTensor(tensor._stored, tensor._layout), dtype))
    return StoredTensor(cast, operator(tensor._layout, **named))


@_handles(aten.clone)
def _clone_for_saving(operator: Operator, tensor: StoredTensor, **named: Any) -> Any:
    """Transformers cuts stacked experts up to save them, and holds all the copies at once."""
    cache, record = tensor._stored.cache, record_of(tensor)
    layout = operator(tensor._layout, **named)
    if record is None or not cache.is_saving or not (tensor.numel() and tensor.dim() and layout.is_contiguous()):
        return NotImplemented
    row_size = tensor.nbytes // len(tensor)
    rows_at_once = max(cache.piece_size // max(tensor.stride(0) * tensor.itemsize, 1), 1)

    def elements_of(span: range) -> torch.Tensor:
        rows = range(span.start // row_size, -(-span.stop // row_size))
        parts = (tensor[first : min(first + rows_at_once, rows.stop)] for first in rows[::rows_at_once])
        data = torch.cat([fetched(part).clone().reshape(-1) for part in parts])  # type: ignore[arg-type]
        return data[(span.start - rows.start * row_size) // tensor.itemsize :][: len(span) // tensor.itemsize]

    copy = Stored(cache, Record(record.name, "weight", tensor.dtype, tensor.nbytes, is_routed=record.is_routed))
    with cache.exclusively():
        cache.fill(copy.record, elements_of)
    return StoredTensor(copy, layout_of(layout))


@_handles(aten.copy_)
def _copy_from_a_file(operator: Operator, to: torch.Tensor, source: Any, *given: Any, **named: Any) -> Any:
    """`load_state_dict` would otherwise leave all of a mapped checkpoint in memory."""
    if type(source) is not torch.Tensor or not source.is_cpu or source.layout != torch.strided:
        return NotImplemented
    result = run_on_bytes(operator, (to, source, *given), named)
    if not source.untyped_storage().resizable():
        page_out_around(source, file_mappings())
    return result


def _rows(weight: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The rows that are asked for, and the indices into those. None if reading all of the weight is as quick."""
    record = record_of(weight)
    if record is None or record.is_trained or record.is_chosen or record.update or record.whole.extent():
        return None
    is_lookup = type(indices) is torch.Tensor and indices.dtype in (torch.int32, torch.int64) and indices.numel()
    if not (is_lookup and weight.is_contiguous() and weight.dim() > 1):
        return None
    unique, inverse = indices.unique(return_inverse=True)  # type: ignore[no-untyped-call]
    numbers = unique.tolist()
    is_quicker = record.is_routed or len(numbers) * _COST_OF_A_READ < record.nbytes
    if numbers[0] < 0 or numbers[-1] >= len(weight):
        return None
    assert isinstance(weight, StoredTensor)
    cache = weight._stored.cache
    if not is_quicker and record.nbytes < cache.window.size:
        return None
    table = torch.empty((len(numbers), *weight.shape[1:]), dtype=weight.dtype, device=weight.device)
    first, size = weight.span.start, table[0].nbytes
    with cache.exclusively():
        wants = [record.part(first + number * size, first + (number + 1) * size) for number in numbers]
        cache.expect(wants)
        for row, number, want in zip(table, numbers, wants, strict=True):
            if record.is_routed:
                cache.note_use(want)
            start = first + number * size - want.span.start
            row.view(-1).view(torch.uint8).copy_(cache.read(want)[start : start + size])
    return table, inverse


@_handles(aten.embedding)
def _look_up(operator: Operator, weight: torch.Tensor, indices: torch.Tensor, *_: Any, **named: Any) -> Any:
    """Its other arguments matter only to backward."""
    return NotImplemented if "out" in named or (rows := _rows(weight, indices)) is None else operator(*rows)


@_handles(aten.index)
def _index(operator: Operator, weight: torch.Tensor, indices: list[Any], **named: Any) -> Any:
    rows = None if named or len(indices) != 1 else _rows(weight, indices[0])
    return NotImplemented if rows is None else operator(rows[0], [rows[1]])


@_handles(aten.index_select)
def _select(operator: Operator, weight: torch.Tensor, dimension: int, indices: torch.Tensor, **named: Any) -> Any:
    rows = None if named or dimension != 0 else _rows(weight, indices)
    return NotImplemented if rows is None else operator(rows[0], 0, rows[1])


@_handles(*([aten._grouped_mm] if hasattr(aten, "_grouped_mm") else []))
def _multiply_by_experts(
    operator: Operator, tokens: Any, experts: Any, ends: Any = None, *given: Any, **named: Any
) -> Any:
    record = record_of(experts)
    if record is None or isinstance(tokens, StoredTensor) or ends is None or (tokens.dim(), experts.dim()) != (2, 3):
        return NotImplemented
    bounds = [0, *ends.tolist()]
    if any(value is not None for value in (*given, *named.values())) or len(bounds) != len(experts) + 1:
        return NotImplemented
    routed = [
        (experts[at : at + 1], bounds[at], bounds[at + 1]) for at in range(len(experts)) if bounds[at] < bounds[at + 1]
    ]
    result, cache = tokens.new_zeros(len(tokens), experts.shape[2]), experts._stored.cache
    with cache.exclusively():
        cache.expect(want_for(record, [expert]) for expert, _, _ in routed)
        for expert, start, end in routed:
            weight = fetched(expert)
            # It refuses weights that a checkpoint has placed off a multiple of 16 bytes.
            weight = weight.clone() if weight.data_ptr() % 16 else weight
            result[start:end] = operator(tokens[start:end], weight, ends.new_tensor([end - start]))
            del weight
    return result


def _gradient_record(tensor: object) -> Record | None:
    """Of a whole gradient that is not kept in memory."""
    record = record_of(tensor)
    if record is None or record.kind != "gradient" or record.is_chosen or record.update:
        return None
    assert isinstance(tensor, StoredTensor)
    return record if tensor.is_whole and tensor.dtype == record.dtype else None


def _put_off_scaling(tensor: object, factor: object, scale: Callable[[torch.Tensor, Any], object]) -> bool:
    """Clipping would otherwise read and write every gradient once more."""
    is_number = isinstance(factor, float | int) or (type(factor) is torch.Tensor and factor.dim() == 0)
    if not is_number or (record := _gradient_record(tensor)) is None:
        return False
    assert isinstance(tensor, StoredTensor)
    copy = factor.clone() if isinstance(factor, torch.Tensor) else factor
    # For the errors that torch would raise.
    scale(torch.empty(1, dtype=tensor.dtype, device=tensor.device), copy)
    with tensor._stored.cache.exclusively():
        if record.mapping is not None or any(extent.part is None for extent in record.extents):
            return False
        tensor._stored.cache.window.write_behind()
        record.scalings.append(lambda data: scale(data, copy))
        record.norm = None
    return True


@_handles(aten.mul_, aten.div_)
def _scale(operator: Operator, tensor: Any, factor: Any, **named: Any) -> Any:
    return tensor if not named and _put_off_scaling(tensor, factor, operator) else NotImplemented


def take_norm(call: Any, gradient: torch.Tensor) -> torch.Tensor:
    operator, order = call
    norm: torch.Tensor = (
        operator([gradient], order)[0] if operator.overloadpacket is aten._foreach_norm else operator(gradient, order)
    )
    return norm


def _known_norm(call: Any, tensor: Any) -> torch.Tensor | None:
    if (record := _gradient_record(tensor)) is None:
        return None
    tensor._stored.cache.norm_call = call
    if record.norm is None or record.norm[0] != (call, tensor.shape, tensor.stride()):
        return None
    return record.norm[1].clone()


@_handles(aten.linalg_vector_norm)
def _norm(operator: Operator, tensor: Any, order: Any = 2.0, *given: Any, **named: Any) -> Any:
    norm = None if given or named else _known_norm((operator, order), tensor)
    return NotImplemented if norm is None else norm


def _run_on_one(operator: Operator, given: list[Any], named: dict[str, Any], upcoming: Sequence[Any]) -> Any:
    packet, tensor = operator.overloadpacket, given[0][0]
    is_norm = packet is aten._foreach_norm and not named and len(given) <= 2
    if is_norm and (norm := _known_norm((operator, given[1] if given[1:] else 2.0), tensor)) is not None:
        return [norm]
    is_scaling = packet in (aten._foreach_mul_, aten._foreach_div_) and not named
    if is_scaling and _put_off_scaling(tensor, given[1], lambda data, factor: operator([data], factor)):
        return None
    # A tensor that is in memory does not show whether the others will have to be read.
    if _gradient_record(tensor):
        tensor._stored.cache.expect(record.whole for record in map(_gradient_record, upcoming) if record)
    return run_on_bytes(operator, given, named)


def _on_lists() -> list[Any]:
    names = (
        name.removeprefix("aten::").partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    starts = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
    return [getattr(aten, name) for name in set(names) if name.startswith(starts)]


@_handles(*_on_lists())
def _one_at_a_time(operator: Operator, *given: Any, **named: Any) -> Any:
    """An operator on lists would need all of them in memory at once."""
    returns = operator._schema.returns
    if len(returns) > 1 or not isinstance(given[0], list | tuple) or (parts := foreach_parts(given, named)) is None:
        return NotImplemented
    results: list[torch.Tensor] = []
    for index, (some, options) in enumerate(parts):
        results += _run_on_one(operator, some, options, given[0][index : index + _GRADIENTS_AHEAD]) or []
    return results if returns else None
