"""Gives each of a model's parameters its place and its value, without the model ever being whole in memory."""

from __future__ import annotations

import os
from typing import Any

import torch

from .._paging import file_mappings, page_out_around
from .._tensors import refuse_old_graph
from .aliases import Aliases
from .cache import Cache
from .checkpoint import MappedCheckpoints, Source, have_same_bytes, is_from_transformers, sources_in
from .gradients import flat_bytes
from .inventory import Inventory
from .record import Record, Want
from .tensor import Stored, StoredTensor, layout_of, record_of

_NAMED_IN_ERRORS = 3


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED_IN_ERRORS} more" if len(names) > _NAMED_IN_ERRORS else ""
    return ", ".join(names[:_NAMED_IN_ERRORS]) + more


def _check_fits(name: str, tensor: torch.Tensor, source: Source) -> None:
    if tuple(tensor.shape) != source.shape:
        raise ValueError(f"{name} has the shape {list(tensor.shape)}, but {list(source.shape)} in the checkpoint")
    is_quantised = not source.dtype.is_floating_point or source.dtype.itemsize == 1
    if tensor.is_floating_point() and is_quantised and source.dtype != tensor.dtype:
        raise ValueError(
            f"{name} is quantised to {source.dtype} in the checkpoint, and the model expects {tensor.dtype}"
        )


def _become(parameter: torch.Tensor, tensor: torch.Tensor) -> None:
    """The parameter or alias stays the same object, since optimizers, tied modules and the program refer to it."""
    if parameter.requires_grad and parameter._use_count() > 1:  # type: ignore[attr-defined]
        torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(refuse_old_graph)
    gradient, hooks = parameter.grad, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
    tensor.requires_grad_(parameter.requires_grad)
    if isinstance(tensor, StoredTensor):
        vars(parameter).update(vars(tensor), _is_param=isinstance(parameter, torch.nn.Parameter))
        parameter.__class__, tensor.__class__ = StoredTensor, type(parameter)  # type: ignore[assignment]
    torch._C._swap_tensor_impl(parameter, tensor)
    if gradient is not None and not gradient.is_meta:
        parameter.grad = gradient.to(parameter.device)
    for name, registered in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks, strict=True):
        if registered is not None:
            setattr(parameter, name, registered)


class Filling:
    """Its constructor finds every fault of the checkpoint, and changes nothing."""

    def __init__(
        self, model: torch.nn.Module, inventory: Inventory, aliases: Aliases, checkpoint: str | os.PathLike[str] | None
    ) -> None:
        self._model, self._inventory, self._aliases = model, inventory, aliases
        self._sources: dict[torch.Tensor, Source] = {}
        self._on_meta = {each: names[0] for each, names in inventory.names.items() if each.is_meta}
        if checkpoint is None:
            return
        sources = sources_in(checkpoint, model)
        saved = {name: it for name, it in model.state_dict(keep_vars=True).items() if isinstance(it, torch.Tensor)}
        for name, tensor in saved.items():
            if name in sources:
                _check_fits(name, tensor, sources[name])
                if not have_same_bytes(self._sources.setdefault(tensor, sources[name]), sources[name]):
                    raise ValueError(f"{name} is tied to another weight, but has a value of its own in the checkpoint")
        # Beside parameters on the meta device, one that has a value, such as a new head, is meant to keep it.
        needed = [name for name, tensor in saved.items() if tensor.is_meta or not self._on_meta]
        # As in torch, since older checkpoints lack this counter.
        needed = [name for name in needed if not name.endswith("num_batches_tracked")]
        if missing := [name for name in needed if saved[name] not in self._sources]:
            raise ValueError(f"the checkpoint {os.fsdecode(checkpoint)!r} lacks {listed(missing)}")
        self._on_meta = {each: name for each, name in self._on_meta.items() if each not in self._sources}

    def run(self, cache: Cache, records: dict[torch.Tensor, Record]) -> None:
        """`records` has one for each parameter that is to be stored."""
        self._cache = cache
        mapped, mappings = MappedCheckpoints(), file_mappings()
        with torch.inference_mode(False), torch.no_grad(), cache.exclusively():
            self._make_buffers()
            for parameter in self._inventory.names:
                source, record = self._sources.get(parameter), records.get(parameter)
                if record is None:
                    if parameter.device != cache.device:
                        is_blank = parameter.is_meta or source is not None
                        _become(
                            parameter,
                            _blank(parameter, cache.device) if is_blank else parameter.to(cache.device).detach(),
                        )
                    if source is not None:
                        self._copy(source, parameter.detach())
                elif record_of(parameter) is record:
                    if source is not None:
                        self._refill(parameter, record, source)
                else:
                    stored = StoredTensor(Stored(cache, record), layout_of(parameter))
                    if source := source or (None if parameter.is_meta else mapped.source_of(parameter)):
                        self._fill(stored, record, source)
                    elif not parameter.is_meta:
                        cache.adopt(record, flat_bytes(parameter.detach()))
                        page_out_around(parameter, mappings)
                    self._move(parameter, stored)
                    del stored
                    cache.heap.note_freed(record.nbytes)
        self._initialise()

    def _move(self, parameter: torch.Tensor, stored: StoredTensor) -> None:
        aliases = [(alias, offset, alias._version) for alias, offset in self._aliases.take(parameter)]
        # A change through `data` does not count as one of the parameter, and a change through `detach()` does.
        torch.autograd.graph.increment_version(parameter)
        _become(parameter, stored)
        for alias, offset, version in aliases:
            whole = parameter.data if alias._version == version else parameter.detach()
            _become(alias, whole.as_strided(alias.shape, alias.stride(), offset).detach())

    def _refill(self, parameter: torch.Tensor, record: Record, source: Source) -> None:
        if record.update:
            record.update.run(is_overwritten=True)
        self._cache.detach_dependents(record)
        self._cache.clear(record)
        self._fill(parameter, record, source)
        torch.autograd.graph.increment_version(parameter)

    def _fill(self, tensor: torch.Tensor, record: Record, source: Source) -> None:
        is_aligned = all(part.offset % source.dtype.itemsize == 0 for part in source.ranges)
        is_for_host = not (record.is_chosen or record.is_trained) and self._cache.directory.host.has_room(record.nbytes)
        if not tensor.is_contiguous():
            self._copy(source, tensor.detach())
        elif source.dtype == record.dtype and is_aligned and not is_for_host:
            record.ranges, record.is_from_checkpoint = source.ranges, True
        else:
            saved, size = self._record_for(source), record.dtype.itemsize
            self._cache.fill(record, lambda span: self._elements(saved, span.start // size, span.stop // size))
            self._cache.clear(saved)

    def _record_for(self, source: Source) -> Record:
        nbytes = sum(part.nbytes for part in source.ranges)
        return Record(
            "a tensor of the checkpoint", "weight", source.dtype, nbytes, source.ranges, is_from_checkpoint=True
        )

    def _elements(self, saved: Record, start: int, stop: int) -> torch.Tensor:
        size = saved.dtype.itemsize
        data = self._cache.read(Want(saved, range(start * size, stop * size)))
        return (data.clone() if data.data_ptr() % size else data).view(saved.dtype)

    def _copy(self, source: Source, into: torch.Tensor) -> None:
        saved, size = self._record_for(source), source.dtype.itemsize
        flat = (
            into.view(-1) if into.is_contiguous() else torch.empty(into.numel(), dtype=into.dtype, device=into.device)
        )
        for span in self._cache.pieces_of(saved):
            flat[span.start // size : span.stop // size] = self._elements(saved, span.start // size, span.stop // size)
        if not into.is_contiguous():
            into.copy_(flat.view(into.shape))
        self._cache.clear(saved)

    def _make_buffers(self) -> None:
        made: dict[torch.Tensor, torch.Tensor] = {}
        #: Those that were on the meta device and are in no checkpoint, with their module and their name.
        self._unset: dict[torch.Tensor, tuple[torch.nn.Module, str]] = {}
        for prefix, module in self._model.named_modules():
            for name, old in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if old not in made:
                    made[old] = _blank(old, self._cache.device) if old.is_meta else old.to(self._cache.device)
                    if old in self._sources:
                        self._copy(self._sources[old], made[old])
                    elif old.is_meta:
                        self._unset[made[old]] = module, f"{prefix}.{name}".lstrip(".")
                module._buffers[name] = made[old]

    def _initialise(self) -> None:
        """Has the model's own code give a value to whatever still has none."""
        if not (self._on_meta or self._unset):
            return
        owners = {module for module, _ in self._unset.values()}
        owners |= {each for each in self._model.modules() if not self._on_meta.keys().isdisjoint(each.parameters())}
        with torch.no_grad():
            self._run_initialisers(self._model, owners, None)
        names = self._on_meta | {buffer: name for buffer, (_, name) in self._unset.items()}
        if unset := [name for tensor, name in names.items() if _is_still_blank(tensor)]:
            raise ValueError(
                f"the model was built on the meta device, and neither a checkpoint nor a reset_parameters() gives a "
                f"value to {listed(unset)}; build it again, and make those on a real device"
            )

    def _run_initialisers(self, module: torch.nn.Module, owners: set[torch.nn.Module], pretrained: Any) -> None:
        pretrained = module if is_from_transformers(module) else pretrained
        for child in module.children():
            self._run_initialisers(child, owners, pretrained)
        if module not in owners:
            return
        # An initialiser sets all that its module has, so what has a value already is hidden from it.
        tables = [table for each in module.modules() for table in (each._parameters, each._buffers)]
        hidden: list[tuple[Any, str, torch.Tensor]] = [
            (table, name, tensor)
            for table in tables
            for name, tensor in table.items()
            if tensor is not None and tensor not in self._on_meta and tensor not in self._unset
        ]
        try:
            for table, name, tensor in hidden:
                table[name] = torch.empty_like(tensor, device="meta")
            if pretrained is not None and not type(module).__module__.startswith("peft."):
                pretrained._init_weights(module)
            elif reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
                reset()
        finally:
            for table, name, tensor in hidden:
                table[name] = tensor


def _blank(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Filled with bytes that are NaN in every floating-point type, and that no initialiser would give."""
    blank = torch.empty_like(like, device=device)
    flat_bytes(blank).fill_(0xFF)
    return blank


def _is_still_blank(tensor: torch.Tensor) -> bool:
    if (record := record_of(tensor)) is not None:
        return record.is_blank
    return bool(tensor.numel()) and bool((flat_bytes(tensor.detach()) == 0xFF).all())
