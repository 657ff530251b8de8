"""A client of the control file, written from docs/control.md alone."""

import fcntl
import mmap
import os
import re

from support.system import LIBC

MFD_ALLOW_SEALING, F_ADD_SEALS, F_SEAL_SHRINK = 2, 1033, 2


def sealed_memory(size):
    descriptor = LIBC.memfd_create(b"test", MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK)
    return descriptor, mmap.mmap(descriptor, size)


class Control:
    def __init__(self, mount, flags=0):
        self.descriptor = os.open(mount / ".spillfs/control", os.O_RDWR | flags)
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.descriptor)

    def send(self, *lines):
        """The errno that the write failed with, or None."""
        try:
            os.write(self.descriptor, b"".join(os.fsencode(line) + b"\n" for line in lines))
        except OSError as error:
            return error.errno
        return None

    def reply(self):
        while b"\n" not in self.unread:
            self.unread += os.read(self.descriptor, 1 << 16)
        line, self.unread = self.unread.split(b"\n", 1)
        status, ticket, *rest = line.decode().split(" ", 2)
        pairs = re.findall(r'([\w-]+)=("(?:[^"\\]|\\.)*"|\S+)', "".join(rest))
        fields = {key: int(value) if value.isdigit() else value.strip('"') for key, value in pairs}
        return {"status": status, "ticket": int(ticket), **fields}

    def attempt(self, line):
        self.send(line)
        return self.reply()

    def call(self, line):
        reply = self.attempt(line)
        assert reply["status"] == "ok", reply
        return reply

    def register(self, size):
        descriptor, memory = sealed_memory(size)
        number = self.call(f"register fd={descriptor}")["buffer"]
        os.close(descriptor)
        return number, memory
