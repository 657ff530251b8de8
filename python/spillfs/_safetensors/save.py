"""Writes a draft through pool buffers, and renames it over the file."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import pathlib
import stat
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from .._base.errors import about
from .._base.interrupts import ForkSafeLock, to_the_end
from .._base.operation import InThread, WatchedFuture
from .._base.size import Size, parse_size
from .._control import fallbacks
from .._control.location import Path, locate
from .._memory.pool import default_pool
from .._memory.region import memory_of
from .._transfer import route
from .._transfer.draft import Draft
from .._transfer.staged_writer import StagedWriter
from . import header, shards

_BUFFERS = 8
_CODES = {data_type.name: code for code, data_type in header.DATA_TYPES.items()}

_guard = ForkSafeLock()
#: The last save under way of each path.
_pending: dict[str, Future[None]] = {}
os.register_at_fork(after_in_child=_pending.clear)


def save(
    tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
    path: Path,
    metadata: Mapping[str, str] | None = None,
    *,
    sync: bool = True,
    shard_size: Size | None = None,
) -> None:
    """Writes torch tensors or numpy arrays as a safetensors file, which appears whole or not at all.

    With `shard_size`, `path` is a directory, which gets shards and their index. The tensors may then be pairs of a name
    and a tensor that are made one after the other, and only one shard's are held at a time.
    """
    if shard_size is not None:
        _save_shards(tensors, os.fsdecode(path), metadata, parse_size(shard_size, "shard_size"), sync=sync)
        return
    draft = _write_draft(tensors, path, metadata, may_wait=True)
    draft.publish(_pending.get(draft.path), sync=sync)


def _copies_of(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """A generator may fill one buffer again and again."""
    for name, tensor in pairs:
        _describe(name, tensor)
        if not _is_torch(tensor):
            yield name, tensor.copy()
        else:
            yield name, tensor._as_plain() if hasattr(tensor, "_as_plain") else tensor.detach().to("cpu", copy=True)


def _save_shards(tensors: Any, directory: str, metadata: Mapping[str, str] | None, size: int, *, sync: bool) -> None:
    await_saves(directory)
    drafts: list[tuple[_SavedFile, list[str]]] = []
    total = 0
    try:
        for shard in shards.cut(tensors.items() if isinstance(tensors, Mapping) else _copies_of(tensors), size):
            draft = _write_draft(shard, os.path.join(directory, "shard"), metadata, may_wait=True)
            drafts.append((draft, list(shard)))
            with draft.removed_on_failure():
                draft.finish(sync=sync)
            total += sum(tensor.nbytes for tensor in shard.values())
            shard.clear()
        shards.publish(directory, [(draft.draft, names) for draft, names in drafts], total, sync=sync)
    except OSError as error:
        raise about(directory, error) from None
    finally:
        for draft, _ in drafts:
            draft.draft.close()


def save_async(
    tensors: Mapping[str, Any], path: Path, metadata: Mapping[str, str] | None = None, *, sync: bool = True
) -> Future[None]:
    """As `save`, but returns once the tensors have been copied, and so may change again."""
    draft = _write_draft(tensors, path, metadata, may_wait=False)
    with _guard.lock:
        publish = functools.partial(draft.publish, _pending.get(draft.path), sync=sync)
        publishing = InThread(publish, "saves")
        future = publishing.future()

        def start() -> None:
            publishing.start()
            _pending[draft.path] = future

        to_the_end(start)
    future.add_done_callback(functools.partial(_forget, draft.path))
    watched = WatchedFuture(future)
    weakref.finalize(watched, _warn_of_unseen, watched.unseen)
    return watched


def _warn_of_unseen(failures: list[BaseException]) -> None:
    for error in failures:
        warnings.warn(f"spillfs: a save failed, and its future was not asked: {error}", RuntimeWarning, stacklevel=1)


def _forget(path: str, future: Future[None]) -> None:
    with _guard.lock:
        if _pending.get(path) is future:
            del _pending[path]


def await_saves(path: Path) -> None:
    """Of that file, or of any in that directory."""
    for saved, future in _pending.copy().items():
        if saved == _resolved(path) or os.path.dirname(saved) == os.path.realpath(os.fsdecode(path)):
            future.exception()


def _resolved(path: Path) -> str:
    """A link at the path itself is replaced, not followed."""
    directory, name = os.path.split(os.fsdecode(path))
    return os.path.join(os.path.realpath(directory), name)


def _is_torch(tensor: object) -> bool:
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


def _describe(name: object, tensor: Any) -> tuple[str, tuple[int, ...]]:
    if not isinstance(name, str) or name == header.METADATA:
        raise ValueError(f"{name!r} cannot be the name of a tensor")
    if _is_torch(tensor):
        torch = sys.modules["torch"]
        is_dense = tensor.layout == torch.strided and not tensor.is_nested and (tensor.is_cpu or tensor.is_cuda)
        # Such a subclass, as DTensor is, has no bytes of its own.
        has_bytes = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ or hasattr(tensor, "_as_plain")
        if not (is_dense and has_bytes):
            raise TypeError(f"{name!r} is not a plain, dense tensor on the CPU or a GPU")
        type_name = str(tensor.dtype).removeprefix("torch.")
    elif "numpy" in sys.modules and isinstance(tensor, sys.modules["numpy"].ndarray):
        type_name = tensor.dtype.name
    else:
        raise TypeError(f"{name!r} must be a torch tensor or a numpy array, not {type(tensor).__name__}")
    if type_name not in _CODES:
        raise TypeError(f"{name!r} has the dtype {type_name}, which safetensors lacks")
    code, shape = _CODES[type_name], tuple(tensor.shape)
    # torch counts these in pairs.
    return code, (*shape[:-1], 2 * (shape or (1,))[-1]) if code == "F4" else shape


def _lay_out(tensors: Mapping[str, Any]) -> dict[str, header.Entry]:
    """The format allows no gaps, so the widest elements go first, and each is aligned. Names settle the rest."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a dict of tensors, not {type(tensors).__name__}")
    described = {name: _describe(name, tensor) for name, tensor in tensors.items()}
    entries, end = {}, 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name)):
        entries[name] = header.Entry(*described[name], end, end + tensors[name].nbytes)
        end = entries[name].end
    return entries


def _write_draft(tensors: Any, path: Path, metadata: Mapping[str, str] | None, may_wait: bool) -> _SavedFile:
    entries = _lay_out(tensors)
    if metadata is not None and not header.is_text(metadata):
        raise TypeError("metadata must map strings to strings")
    framework = "pt" if any(map(_is_torch, tensors.values())) else "np"
    prefix = header.encode(entries, {"format": framework, **(metadata or {})})
    draft = _SavedFile(path)
    with draft.removed_on_failure():
        size = len(prefix) + sum(tensor.nbytes for tensor in tensors.values())
        # Offloaded weights come no faster than two buffers take them, and their program has little memory to spare.
        buffers = 2 if any(hasattr(tensor, "_as_plain") for tensor in tensors.values()) else _BUFFERS
        writer = draft.create(size, buffers if may_wait else None)
        writer.append(memory_of(bytearray(prefix), writable=False))
        for name in entries:
            tensor = tensors[name]
            if not _is_torch(tensor):
                tensor = tensor.astype(tensor.dtype.newbyteorder("<"), copy=False)
            writer.append(memory_of(tensor, writable=False))
        writer.start_last_write()
    return draft


class _SavedFile:
    def __init__(self, path: Path) -> None:
        self._given, self.path = os.fsdecode(path), _resolved(path)
        self.draft = Draft()
        self._writer: StagedWriter | None = None

    @contextlib.contextmanager
    def removed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._writer:
                self._writer.give_up()
            self.draft.close()
            if isinstance(error, OSError):
                raise about(self._given, error) from None
            raise

    def create(self, size: int, buffers: int | None) -> StagedWriter:
        if os.path.isdir(self._given) or not os.path.basename(self._given):
            raise OSError(errno.EISDIR, "it must name a file, not a directory")
        if fallbacks.is_strict():
            # What is refused must leave no directory.
            nearest = next(parent for parent in pathlib.Path(self.path).parents if parent.exists())
            route.refuse_if_unmounted(locate(nearest), self._given)
        self.draft.create(os.path.dirname(self._given) or ".")
        with contextlib.suppress(OSError):
            if stat.S_ISREG(mode := os.lstat(os.path.basename(self.path), dir_fd=self.draft.directory).st_mode):
                # The owner must be able to open the draft again.
                os.fchmod(self.draft.file, mode & 0o777 | stat.S_IWUSR)
        # Writes that extend a file cannot run side by side.
        os.ftruncate(self.draft.file, size)
        self._writer = StagedWriter(self.draft.file, size, buffers, default_pool().allocate)
        return self._writer

    def finish(self, *, sync: bool) -> None:
        assert self._writer is not None
        self._writer.finish()
        if sync:
            os.fsync(self.draft.file)
        self.draft.finish_writing()

    def publish(self, earlier: Future[None] | None, *, sync: bool) -> None:
        with self.removed_on_failure():
            try:
                self.finish(sync=sync)
            finally:
                # Even after a failure, since a later save waits for this one alone.
                if earlier is not None:
                    earlier.exception()
            self.draft.replace(os.path.basename(self.path))
            if sync:
                self.draft.sync_directory()
        self.draft.close()
