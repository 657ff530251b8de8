"""Sizes as the command line reads them. Every unit is binary."""

from __future__ import annotations

import operator
import re
from typing import SupportsIndex

Size = SupportsIndex | str

_SIZE = re.compile(r"(?=\.?[0-9])([0-9]*)(?:\.([0-9]{0,18}))?\s*(?ai:(?:([KMGTP])I?)?B?)")
_TOO_LARGE = 1 << 63


class _NotASizeError(ValueError, TypeError):
    """Both kinds of error, since callers may expect either for an argument of the wrong type."""


def parse_size(size: Size, name: str, others: str = "") -> int:
    """For the error message, `name` is the argument's name, and `others` lists its other accepted forms."""
    nbytes = size if type(size) is int else _bytes_in(size)
    if nbytes is None:
        raise _NotASizeError(f'{name} must be {others}a whole number of bytes or a size such as "512M", not {size!r}')
    if nbytes < 0:
        raise ValueError(f"{name} must not be negative, and is {nbytes}")
    return nbytes


def _bytes_in(size: Size) -> int | None:
    if isinstance(size, str):
        return _bytes_in_text(size)
    if isinstance(size, float):
        return int(size) if size.is_integer() else None
    try:
        return None if isinstance(size, bool) else operator.index(size)
    except TypeError:
        return None


def _bytes_in_text(text: str) -> int | None:
    found = _SIZE.fullmatch(text.strip())
    if found is None:
        return None
    whole, fraction, unit = found.groups("")
    shift = 10 * " KMGTP".index(unit.upper() or " ")
    # In whole numbers, since a float would round large sizes.
    nbytes, remainder = divmod(int(whole + fraction) << shift, int(10 ** len(fraction)))
    return None if nbytes >= _TOO_LARGE or (remainder and not unit) else nbytes
