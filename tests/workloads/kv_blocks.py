"""What the stand-ins for serving engines share: numbered blocks, and commands on standard input.

store FIRST COUNT    answered with {"seconds": ...}
load FIRST COUNT     answered with {"seconds": ..., "found": [...]}; a wrong byte ends the process
"""

import hashlib
import json
import os
import sys

import numpy


def digest(number):
    return hashlib.sha256(b"%d" % number).digest()


def contents(number, size):
    return (numpy.arange(size // 8, dtype=numpy.uint64) + numpy.uint64(number << 32)).view(numpy.uint8)


def take_standard_output():
    """The engines log there."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return replies


def serve(engine, replies):
    try:
        print("{}", file=replies, flush=True)
        for verb, first, count in map(str.split, sys.stdin):
            numbers = range(int(first), int(first) + int(count))
            print(json.dumps(getattr(engine, verb)(numbers)), file=replies, flush=True)
    finally:
        engine.close()
