"""Finds the files of a checkpoint that is given by its directory or its index."""

from __future__ import annotations

import errno
import json
import os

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
