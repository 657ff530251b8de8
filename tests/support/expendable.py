"""Numbered blocks in an expendable directory, used as a serving engine would."""

import os
import threading

from support.system import KIB, wait_until

BLOCK = 64 * KIB


def block(number):
    return number.to_bytes(4, "little") * (BLOCK // 4)


def store(directory, number):
    draft = directory / f"{number}.{threading.get_ident()}.tmp"
    draft.write_bytes(block(number))
    draft.rename(directory / str(number))


def fill(directory, numbers):
    for number in numbers:
        store(directory, number)


def read(directory, numbers):
    for number in numbers:
        assert (directory / str(number)).read_bytes() == block(number), number


def numbers_in(directory):
    return sorted(int(name) for name in os.listdir(directory) if name.isdigit())


def counts(mount):
    """Of the first expendable directory."""
    return mount.stats()["expendable"][0]


def settled(mount):
    wait_until(lambda: not any(directory["scanning"] for directory in mount.stats()["expendable"]))
    return mount
