"""Paths and messages as the control file and the stats write them."""

import re

_NEEDS_ESCAPE = re.compile(rb'[\x00-\x1f"\\]')


def quote(path: bytes) -> bytes:
    return b'"%b"' % _NEEDS_ESCAPE.sub(lambda found: b"\\x%02x" % found[0][0], path)


def unescape(text: bytes) -> bytes:
    return re.sub(rb"\\(x..|.)", lambda m: bytes([int(m[1][1:], 16)]) if len(m[1]) == 3 else m[1], text)
