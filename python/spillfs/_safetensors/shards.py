"""A checkpoint in several files: finding them by their directory or their index, and naming new ones."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from .._transfer.draft import Draft

_INDEX, _SINGLE = ".safetensors.index.json", ".safetensors"
#: As for a header.
_LONGEST_INDEX = 100_000_000


def main_file(directory: str) -> str:
    """`model.safetensors`, which Transformers also prefers; else its index, or its only safetensors file."""
    names = sorted(os.listdir(directory))
    if f"model{_SINGLE}" in names:
        return os.path.join(directory, f"model{_SINGLE}")
    for ending in (_INDEX, _SINGLE):
        found = [name for name in names if name.endswith(ending)]
        if f"model{ending}" in found or len(found) == 1:
            return os.path.join(directory, f"model{ending}" if len(found) > 1 else found[0])
        if found:
            raise ValueError(f"{directory!r} holds {found[0]!r} and {found[1]!r}; name the file to load")
    raise OSError(errno.EISDIR, "it is a directory, and holds no safetensors file")


def is_index(path: str) -> bool:
    return path.lower().endswith(".json")


def read_index(path: str) -> dict[str, str]:
    """The path of the file that holds each tensor."""
    with open(path, "rb") as file:
        text = file.read(_LONGEST_INDEX)
    try:
        files = json.loads(text)["weight_map"]
        if all(name.endswith(_SINGLE) and not os.path.isabs(name) for name in files.values()):
            return {tensor: os.path.join(os.path.dirname(path), name) for tensor, name in files.items()}
        fault = "it names a file that is no safetensors file beside it"
    except (ValueError, RecursionError) as error:
        fault = f"it is not JSON: {error}"
    except (LookupError, TypeError, AttributeError):
        fault = "it has no weight_map of names to files"
    raise ValueError(f"{path!r} is not the index of a checkpoint: {fault}")


def cut(tensors: Iterable[tuple[str, Any]], size: int) -> Iterator[dict[str, Any]]:
    """Shards of at most `size` bytes, or of one larger tensor. There is always one."""
    shard: dict[str, Any] = {}
    seen, filled = set(), 0
    for name, tensor in tensors:
        if name in seen:
            raise ValueError(f"the tensor {name!r} is given twice")
        seen.add(name)
        nbytes = getattr(tensor, "nbytes", 0)
        if shard and filled + nbytes > size:
            yield shard
            shard, filled = {}, 0
        shard[name], filled = tensor, filled + nbytes
    yield shard


def publish(directory: str, shards: list[tuple[Draft, list[str]]], total: int, *, sync: bool) -> None:
    """The shards get names that no earlier save has used, so the one rename of the index replaces the checkpoint."""
    index, token = f"model{_INDEX}", secrets.token_hex(4)
    replaced = {os.path.join(directory, f"model{_SINGLE}")}
    with contextlib.suppress(OSError, ValueError):
        replaced |= {path for path in read_index(os.path.join(directory, index)).values() if _is_in(directory, path)}
    files = [f"model-{token}-{number:05}-of-{len(shards):05}{_SINGLE}" for number in range(1, len(shards) + 1)]
    homes = {name: file for file, (_, names) in zip(files, shards, strict=True) for name in names}
    draft, unused = Draft(), {os.path.join(directory, file) for file in files}
    try:
        draft.create(directory)
        with open(draft.file, "w", closefd=False) as text:
            json.dump({"metadata": {"total_size": total}, "weight_map": homes}, text, indent=2)
        for file, (shard, _) in zip(files, shards, strict=True):
            shard.replace(file)
        if sync:
            os.fsync(draft.file)
            draft.sync_directory()
        draft.finish_writing()
        # Should this be interrupted, it is not known which checkpoint the index names.
        unused = set()
        draft.replace(index)
        if sync:
            draft.sync_directory()
        unused = replaced
    finally:
        try:
            for path in unused:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
            if sync and unused is replaced:
                draft.sync_directory()
        finally:
            draft.close()


def _is_in(directory: str, path: str) -> bool:
    return os.path.dirname(path) == os.path.dirname(os.path.join(directory, ""))
