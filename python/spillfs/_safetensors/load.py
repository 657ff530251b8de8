"""Reads the chosen tensors in parallel, straight into the memory that they are given in."""

from __future__ import annotations

import collections
import importlib
import importlib.util
import mmap
import os
from collections.abc import Container, Iterable, Iterator
from typing import Any, Literal

from .._base.descriptor import open_descriptor
from .._base.errors import about
from .._base.operation import Operation, Result, let_end
from .._control.location import Path, open_handle
from .._memory.pool import default_pool
from .._memory.segment import Use
from .._transfer.request import Direction
from .._transfer.submit import submit
from . import header, shards
from .save import await_saves

#: Neighbours share a read, and so a buffer, up to this size.
_LARGEST_RUN = 4 << 20
#: In flight at once. Each may hold a descriptor.
_MOST_READS = 64
_FRAMEWORKS = {"pt": "torch", "torch": "torch", "np": "numpy", "numpy": "numpy"}


def load(
    path: Path,
    names: str | Iterable[str] | None = None,
    *,
    device: object = None,
    framework: Literal["torch", "numpy"] | None = None,
) -> dict[str, Any]:
    """The tensors of a safetensors file, or those named. What was saved from numpy comes back as numpy arrays.

    A checkpoint in shards is given by its directory, or by its `*.index.json`.
    """
    chosen = None if names is None else [names] if isinstance(names, str) else list(names)
    file = os.fsdecode(path)
    try:
        await_saves(file)
        if os.path.isdir(file):
            file = shards.main_file(file)
        if not shards.is_index(file) or _has_header(file):
            return _load_file(file, chosen, device, framework)
        homes = shards.read_index(file)
    except OSError as error:
        raise about(file, error) from None
    _check_names(file, chosen or [], homes)
    by_shard = collections.defaultdict(list)
    for name in homes if chosen is None else chosen:
        by_shard[homes[name]].append(name)
    loaded: dict[str, Any] = {}
    for shard, some in by_shard.items():
        loaded |= _load_file(shard, some, device, framework)
    return {name: loaded[name] for name in (homes if chosen is None else chosen)}


def _has_header(path: str) -> bool:
    """Any name will do for a safetensors file. Its first eight bytes, a length, always have a zero, and JSON none."""
    with open_handle(path)[0] as handle, open(f"/proc/self/fd/{handle}", "rb") as file:
        return 0 in file.read(8)


def _check_names(path: str, chosen: list[str], known: Container[str]) -> None:
    if missing := [name for name in chosen if name not in known]:
        raise KeyError(f"{path!r} has no tensor {missing[0]!r}")


def _load_file(path: str, names: list[str] | None, device: object, framework: str | None) -> dict[str, Any]:
    await_saves(path)
    try:
        with open_handle(path)[0] as handle:
            descriptor = open_descriptor(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
        with descriptor:
            return _load(descriptor, path, names, device, framework)
    except OSError as error:
        raise about(path, error) from None


def _load(descriptor: int, path: str, names: list[str] | None, device: object, framework: str | None) -> dict[str, Any]:
    try:
        found = header.read(descriptor)
        _check_names(path, names or [], found.entries)
        entries = found.entries if names is None else {name: found.entries[name] for name in names}
        header.check_known(entries)
    except ValueError as error:
        raise ValueError(f"{path!r} is not a whole safetensors file: {error}") from None
    library = _Library(framework, found.metadata.get("format"), device)
    dtypes = {name: library.dtype(name, entry) for name, entry in entries.items()}

    reads: list[Operation[Result]] = []
    places = {}
    try:
        for run in _runs(entries, 0 if library.is_on_gpu else _LARGEST_RUN):
            start, end = found.size + entries[run[0]].start, found.size + entries[run[-1]].end
            if not library.is_on_gpu:
                # Whole pages need no copy.
                start, end = start - start % mmap.PAGESIZE, min(end + -end % mmap.PAGESIZE, found.file_size)
            memory = library.allocate(end - start)
            if len(reads) >= _MOST_READS:
                reads[-_MOST_READS].wait()
            submit(Direction.READ, descriptor, memory, start, started=reads)
            places.update({name: (memory, found.size + entries[name].start - start) for name in run})
        for read in reads:
            read.wait()
    except BaseException:
        let_end(reads)
        raise
    return {name: library.tensor(entry, dtypes[name], *places.get(name, (None, 0))) for name, entry in entries.items()}


def _runs(entries: dict[str, header.Entry], largest: int) -> Iterator[list[str]]:
    run: list[str] = []
    for name, entry in sorted(entries.items(), key=lambda item: item[1].start):
        if entry.start == entry.end:
            continue
        if run and (entry.start != entries[run[-1]].end or entry.end - entries[run[0]].start > largest):
            yield run
            run = []
        run.append(name)
    if run:
        yield run


class _Library:
    """Makes torch tensors on a device, or numpy arrays."""

    def __init__(self, framework: str | None, saved_from: str | None, device: object) -> None:
        if framework is None:
            is_numpy = device is None and (saved_from == "np" or importlib.util.find_spec("torch") is None)
            framework = "numpy" if is_numpy else "torch"
        if (name := _FRAMEWORKS.get(str(framework).strip().lower())) is None:
            raise ValueError(f'framework is "torch" or "numpy", not {framework!r}')
        if name == "numpy" and device is not None and str(device) != "cpu":
            raise ValueError(f"numpy arrays cannot be on {device}")
        self._module: Any = importlib.import_module(name)
        self._device = self._module.device("cpu" if device is None else device) if name == "torch" else None
        self.is_on_gpu = self._device is not None and self._device.type == "cuda"

    def dtype(self, name: str, entry: header.Entry) -> Any:
        type_name = entry.code if entry.code in header.FOREIGN_TYPES else header.DATA_TYPES[entry.code].name
        try:
            return getattr(self._module, type_name) if self._device else self._module.dtype(type_name)
        except (AttributeError, TypeError):
            raise TypeError(f"tensor {name!r} has the dtype {type_name}, which {self._module.__name__} lacks") from None

    def allocate(self, nbytes: int) -> Any:
        if self.is_on_gpu:
            return self._module.empty(nbytes, dtype=self._module.uint8, device=self._device)
        return default_pool()._allocate_for(Use.ORDINARY, nbytes).data

    def tensor(self, entry: header.Entry, dtype: Any, memory: Any, offset: int) -> Any:
        module, shape = self._module, entry.shape
        if entry.code == "F4":
            shape = (*shape[:-1], shape[-1] // 2)
        if memory is None:
            return module.empty(shape, dtype=dtype, **({"device": self._device} if self._device else {}))
        if self.is_on_gpu:
            return memory.view(dtype).view(shape)
        data = memory[offset : offset + entry.end - entry.start]
        # Only a file from another writer can have its elements out of line.
        flat = module.frombuffer(bytearray(data) if offset % dtype.itemsize else data, dtype=dtype)
        return flat.view(shape).to(self._device) if self._device else flat.reshape(shape)
