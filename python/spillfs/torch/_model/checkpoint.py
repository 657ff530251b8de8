"""Finds where each of a model's tensors lies in a safetensors checkpoint, without reading any."""

from __future__ import annotations

import collections
import hashlib
import os
import sys
from typing import Any, NamedTuple

import torch

from ..._base import address_space
from ..._base.errors import about
from ..._safetensors import header, shards
from ..._safetensors.save import await_saves
from .files import CheckpointFile, FileRange

_HASHED_AT_ONCE = 1 << 20


class Source(NamedTuple):
    """A contiguous tensor whose bytes are those of the ranges, one after the other."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    ranges: list[FileRange]


def have_same_bytes(first: Source, second: Source) -> bool:
    def digest(source: Source) -> bytes:
        summed = hashlib.sha256()
        for file, offset, nbytes in source.ranges:
            assert isinstance(file, CheckpointFile)
            for start in range(0, nbytes, _HASHED_AT_ONCE):
                summed.update(os.pread(file.file.fileno(), min(_HASHED_AT_ONCE, nbytes - start), offset + start))
        return summed.digest()

    return first == second or digest(first) == digest(second)


def _read_headers(path: str) -> dict[str, Source]:
    await_saves(path)
    main = shards.main_file(path) if os.path.isdir(path) else path
    homes = shards.read_index(main) if shards.is_index(main) else None
    sources = {}
    for name in dict.fromkeys(homes.values()) if homes else [main]:
        file = CheckpointFile(name)
        try:
            found = header.read(file.file.fileno())
        except ValueError as error:
            raise ValueError(f"{name!r} is not a whole safetensors file: {error}") from None
        for key, entry in found.entries.items():
            if entry.code in header.DATA_TYPES and (not homes or homes.get(key) == name):
                place = FileRange(file, found.size + entry.start, entry.end - entry.start)
                sources[key] = Source(getattr(torch, header.DATA_TYPES[entry.code].name), entry.shape, [place])
    return sources


def is_from_transformers(model: torch.nn.Module) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def sources_in(checkpoint: str | os.PathLike[str], model: torch.nn.Module) -> dict[str, Source]:
    """By the names that the model has for them."""
    path = os.fsdecode(checkpoint)
    try:
        sources = _read_headers(path)
    except OSError as error:
        raise about(error.filename or path, error) from None
    names = model.state_dict(keep_vars=True)
    if is_from_transformers(model) and not sources.keys() >= names.keys():
        # A name that is the model's own already is taken as it is.
        return _as_transformers_loads(sources, model, names) | {
            name: sources[name] for name in names if name in sources
        }
    return sources


def _as_transformers_loads(sources: dict[str, Source], model: Any, names: dict[str, Any]) -> dict[str, Source]:
    """It renames tensors, and stacks those of a layer's experts. One that needs any other conversion is left out."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    renamed: dict[str, Source] = {}
    collected: dict[str, dict[str, list[Source]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for key in sorted(sources, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if pattern is None:
            renamed[name] = sources[key]
        else:
            collected[name][pattern].append(sources[key])
    for name, by_pattern in collected.items():
        converter = next(each for each in converters if by_pattern.keys() <= set(each.source_patterns))
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        lists = [by_pattern[pattern] for pattern in converter.source_patterns]
        if steps == [("MergeModulelist", 0), ("Concatenate", 1)][: 1 + (len(lists) > 1)] and (
            source := _stacked(lists)
        ):
            renamed[name] = source
    return renamed


def _stacked(lists: list[list[Source]]) -> Source | None:
    """Each list has a matrix of each expert. An expert's matrices are joined along their rows."""
    if len({len(each) for each in lists}) > 1 or len({(it.dtype, it.shape) for each in lists for it in each}) > 1:
        return None
    dtype, (rows, *rest), _ = lists[0][0]
    ranges = [part for expert in zip(*lists, strict=True) for source in expert for part in source.ranges]
    return Source(dtype, (len(lists[0]), rows * len(lists), *rest), ranges)


class MappedCheckpoints:
    """The files that `from_pretrained` has mapped, whose weights can be read where they lie too."""

    def __init__(self) -> None:
        self._unchanged = [
            (each.addresses, each.offset, each.inode, each.path)
            for each, is_changed in address_space.private_file_mappings()
            if not is_changed and each.path.endswith(".safetensors")
        ]
        self._files: dict[str, CheckpointFile] = {}

    def source_of(self, tensor: torch.Tensor) -> Source | None:
        start = tensor.data_ptr() if tensor.is_cpu and tensor.is_contiguous() else 0
        for addresses, offset, inode, path in self._unchanged:
            if start in addresses and start + tensor.nbytes <= addresses.stop:
                file = self._files[path] = self._files.get(path) or CheckpointFile(path)
                if os.fstat(file.file.fileno()).st_ino == inode:
                    place = FileRange(file, offset + start - addresses.start, tensor.nbytes)
                    return Source(tensor.dtype, tuple(tensor.shape), [place])
        return None
