"""Sizes as the command line writes them."""

from __future__ import annotations

import re


def parse_size(size: int | str, name: str) -> int:
    if type(size) is int and size >= 0:
        return size
    if isinstance(size, str) and (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", size.upper())):
        return int(float(found[1]) * (1 << 10 * " KMGT".index(found[2] or " ")))
    raise ValueError(f'{name} must be a whole number of bytes or a size such as "512M", not {size!r}')
