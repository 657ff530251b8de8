"""Saves dataclasses as JSON that is easy to edit, and loads them with errors that name the entry."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import pathlib
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Path = str | os.PathLike[str]
_VERSION = 1
_WANTED = {int: "a whole number, 0 or more", float: "a number, 0 or more", str: "a string"}


class FormatError(ValueError):
    """A profile or plan that cannot be used."""


def save(document: Any, path: Path) -> None:
    lines = []
    for key, value in {"version": _VERSION, **dataclasses.asdict(document)}.items():
        text = json.dumps(value)
        if isinstance(value, list) and value and isinstance(value[0], dict):
            text = "[\n" + ",\n".join(f"    {json.dumps(row)}" for row in value) + "\n  ]"
        lines.append(f'  "{key}": {text}')
    pathlib.Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def load(kind: type[T], path: Path, check: Callable[[T], None]) -> T:
    try:
        # Given bytes, `json` recognises a byte order mark, and UTF-16 too.
        parsed = json.loads(pathlib.Path(path).read_bytes())
        if isinstance(parsed, dict) and (version := parsed.pop("version", _VERSION)) != _VERSION:
            raise FormatError(f"version {version!r} is not supported, only {_VERSION}")
        document: T = _convert(kind, parsed, kind.__name__.lower())
        check(document)
    except ValueError as error:
        raise FormatError(f"{os.fspath(path)}: {error}") from None
    return document


def _convert(kind: Any, value: Any, where: str) -> Any:
    if isinstance(kind, types.UnionType):
        return None if value is None else _convert(typing.get_args(kind)[0], value, where)
    if typing.get_origin(kind) is list:
        if not isinstance(value, list):
            raise FormatError(f"{where} must be a list, not {value!r}")
        return [_convert(typing.get_args(kind)[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if kind not in _WANTED:
        return _convert_object(kind, value, where)
    fits = type(value) is kind or (kind is float and type(value) is int)
    if not fits or (kind is not str and not 0 <= value < math.inf):
        raise FormatError(f"{where} must be {_WANTED[kind]}, not {value!r}")
    return value


def _convert_object(kind: Any, value: Any, where: str) -> Any:
    if not isinstance(value, dict):
        raise FormatError(f"{where} must be an object, not {value!r}")
    hints = typing.get_type_hints(kind)
    for key in value:
        if key not in hints:
            raise FormatError(f"{where} has the unknown key {key!r}; the keys are {', '.join(hints)}")
    for field in dataclasses.fields(kind):
        if field.name not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise FormatError(f"{where} lacks the key {field.name!r}")
    return kind(**{key: _convert(hints[key], item, f"{where}.{key}") for key, item in value.items()})
