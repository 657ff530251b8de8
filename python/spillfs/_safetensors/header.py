"""The header: a length in eight bytes, then JSON that gives each tensor's type, shape and place."""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

METADATA = "__metadata__"
_LENGTH_SIZE = 8
#: The format's own limit.
_LONGEST = 100_000_000
#: As in numpy and torch.
_MOST_DIMENSIONS = 64


class DataType(NamedTuple):
    #: In torch, and in numpy if it has the type.
    name: str
    bits: int


DATA_TYPES = {
    "BOOL": DataType("bool", 8),
    **{f"U{bits}": DataType(f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": DataType(f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": DataType(f"float{bits}", bits) for bits in (16, 32, 64)},
    "BF16": DataType("bfloat16", 16),
    "C64": DataType("complex64", 64),
    "F8_E4M3": DataType("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": DataType("float8_e4m3fnuz", 8),
    "F8_E5M2": DataType("float8_e5m2", 8),
    "F8_E5M2FNUZ": DataType("float8_e5m2fnuz", 8),
    "F8_E8M0": DataType("float8_e8m0fnu", 8),
    "F4": DataType("float4_e2m1fn_x2", 4),
}
#: The format has these too.
FOREIGN_TYPES = ("F6_E2M3", "F6_E3M2")


class Entry(NamedTuple):
    code: str
    shape: tuple[int, ...]
    #: From the end of the header.
    start: int
    end: int


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]
    #: Where the tensors begin in the file.
    size: int
    file_size: int


def encode(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bytes:
    """Padded to whole pages, so that tensors of whole pages can move with no copy."""
    document: dict[str, object] = {METADATA: dict(sorted(metadata.items()))}
    for name, entry in sorted(entries.items()):
        document[name] = {"dtype": entry.code, "shape": entry.shape, "data_offsets": (entry.start, entry.end)}
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_SIZE + len(text)) % mmap.PAGESIZE)
    if len(text) > _LONGEST:
        raise ValueError(f"the header would have {len(text)} bytes, and the format allows {_LONGEST}")
    return len(text).to_bytes(_LENGTH_SIZE, "little") + text


def read(descriptor: int) -> Header:
    file_size, prefix = os.fstat(descriptor).st_size, os.pread(descriptor, _LENGTH_SIZE + 1, 0)
    length = int.from_bytes(prefix[:_LENGTH_SIZE], "little")
    if len(prefix) <= _LENGTH_SIZE:
        raise ValueError(f"it has only {len(prefix)} bytes")
    if length > _LONGEST:
        raise ValueError(f"its header claims {length} bytes, and the format allows {_LONGEST}")
    if (size := _LENGTH_SIZE + length) > file_size:
        raise ValueError(f"its header claims {length} bytes, but the file has {file_size}")
    try:
        document = json.loads(os.pread(descriptor, length, _LENGTH_SIZE).decode(), object_pairs_hook=_without_repeats)
    except (UnicodeDecodeError, json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"its header is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError("its header is not a JSON object")
    metadata = document.pop(METADATA, None) or {}
    if not is_text(metadata):
        raise ValueError("its metadata must map strings to strings")
    entries = {name: _entry(name, fields) for name, fields in document.items()}
    _check_coverage(entries, file_size - size)
    return Header(entries, metadata, size, file_size)


def check_known(entries: Mapping[str, Entry]) -> None:
    for name, entry in entries.items():
        if entry.code not in DATA_TYPES and entry.code not in FOREIGN_TYPES:
            raise ValueError(f"tensor {name!r:.200} has the unknown dtype {entry.code!r:.40}")


def is_text(metadata: object) -> bool:
    return isinstance(metadata, Mapping) and all(isinstance(part, str) for pair in metadata.items() for part in pair)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"its header has {key!r:.200} twice")
        fields[key] = value
    return fields


def _are_counts(values: object, allowed_lengths: Iterable[int]) -> bool:
    is_list = isinstance(values, list) and len(values) in allowed_lengths
    return is_list and isinstance(values, list) and all(type(value) is int and 0 <= value < 1 << 63 for value in values)


def _entry(name: str, fields: Any) -> Entry:
    about = f"tensor {name!r:.200}"
    code, shape, offsets = map((fields if isinstance(fields, dict) else {}).get, ("dtype", "shape", "data_offsets"))
    if not isinstance(code, str):
        raise ValueError(f"{about} has the unknown dtype {code!r:.40}")
    if not _are_counts(shape, range(_MOST_DIMENSIONS + 1)) or not _are_counts(offsets, [2]):
        raise ValueError(f"{about} needs a shape and two data_offsets, of whole numbers")
    assert shape is not None and offsets is not None
    entry = Entry(code, tuple(shape), *offsets)
    # A type that is not known here stops only its own tensor from being read.
    bits = math.prod(shape) * DATA_TYPES[code].bits if code in DATA_TYPES else 8 * abs(entry.end - entry.start)
    if bits != 8 * (entry.end - entry.start):
        raise ValueError(f"{about} has {entry.end - entry.start} bytes, which does not fit {code} of shape {shape}")
    return entry


def _check_coverage(entries: dict[str, Entry], nbytes: int) -> None:
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)):
        if entry.start != end:
            raise ValueError(f"tensor {name!r:.200} starts at {entry.start}, but the one before ends at {end}")
        end = entry.end
    if end != nbytes:
        raise ValueError(f"its tensors take {end} bytes, but {nbytes} follow the header")
