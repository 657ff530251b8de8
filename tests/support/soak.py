"""A process that does random things to files on a mount, by every route, and checks every byte against a model."""

import contextlib
import ctypes
import errno
import mmap
import os
import random
import time
import zlib

from support.control import Control
from support.system import KIB, LIBC, MIB, noise

LARGEST = 3 * MIB
FILES = 4
#: Each worker's part of the file that all use. Neighbours meet inside a page.
SHARE = 300_007
PAGE = 4 * KIB
PUNCH_HOLE_KEEPING_SIZE = 3
SOURCE = noise(2 * LARGEST)


class File:
    """The bytes from `base` on, of which the model is `model`."""

    def __init__(self, path, base=0, size=0):
        self.path, self.base, self.model = path, base, bytearray(size)
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT)

    def note_write(self, offset, data):
        self.model.extend(bytes(max(offset - len(self.model), 0)))
        self.model[offset : offset + len(data)] = data

    def check(self, offset, size, data):
        wanted = self.model[offset : offset + size]
        if data != wanted:
            wrong = next((at for at, (a, b) in enumerate(zip(data, wanted, strict=False)) if a != b), None)
            raise AssertionError(f"{len(data)} bytes for {len(wanted)} at {offset}; first wrong at +{wrong}")


class Worker:
    def __init__(self, mount, index, seed):
        self.directory, self.random = mount / f"worker{index}", random.Random(f"{seed} {index}")
        self.directory.mkdir()
        self.control, self.names, self.history = Control(mount), iter(range(10**9)), []
        self.buffer, self.memory = self.control.register(LARGEST + PAGE)
        self.files = [File(self.new_path()) for _ in range(FILES)]
        self.shared = File(mount / "shared", index * SHARE, SHARE)

    def run(self, seconds):
        """Gives how many operations it made, and the CRC of what each of its files must now hold."""
        anywhere = [self.write, self.read, self.write_by_transfer, self.read_by_transfer, self.map, self.hint]
        own = [*anywhere, self.write, self.grow, self.grow, self.move_direct, self.truncate, self.punch]
        own += [self.reopen, self.map_after_closing, self.rename, self.sync]
        deadline, count = time.monotonic() + seconds, 0
        try:
            while time.monotonic() < deadline:
                file = self.random.choice([*self.files, self.shared])
                operation = self.random.choice(anywhere if file is self.shared else own)
                self.history = [*self.history[-20:], [operation.__name__, file.path.name, len(file.model)]]
                operation(file)
                count += 1
            for file in (*self.files, self.shared):
                file.check(0, LARGEST, os.pread(file.descriptor, len(file.model), file.base))
                os.close(file.descriptor)
        except (AssertionError, OSError) as error:
            raise AssertionError(f"{self.directory.name}: {error!r} after {self.history}") from None
        return count, {file.path: zlib.crc32(file.model) for file in self.files}

    def new_path(self):
        return self.directory / str(next(self.names))

    def data(self, size):
        start = self.random.randrange(LARGEST)
        return SOURCE[start : start + size]

    def span(self, file, *, within=False):
        """An offset and a size: at the end or anywhere, and mostly odd."""
        end = len(file.model) if within or file is self.shared else LARGEST
        unit = self.random.choice([1, 1, 512, PAGE])
        offset = self.random.randrange(end + 1) // unit * unit
        if not within and self.random.random() < 0.3:
            offset = min(len(file.model), end)
        size = min(self.random.randrange(self.random.choice([100, 9000, 300_000, 3 * MIB // 2])) + 1, end - offset)
        self.history[-1] += [offset, size]
        return offset, size

    def put(self, file, offset, data):
        assert os.pwrite(file.descriptor, data, file.base + offset) == len(data)
        if data:
            file.note_write(offset, data)

    def write(self, file):
        offset, size = self.span(file)
        self.put(file, offset, self.data(size))

    def read(self, file):
        offset, size = self.span(file)
        file.check(offset, size, os.pread(file.descriptor, size, file.base + offset))

    def grow(self, file):
        """Starts anew, and adds a little to the last page while that may be on its way to the drive."""
        os.close(file.descriptor)
        file.path.unlink()
        file.__init__(self.new_path())
        self.put(file, 0, self.data(self.random.randrange(1, MIB)))
        for _ in range(3):
            time.sleep(self.random.random() / 100)
            self.put(file, len(file.model), self.data(self.random.randrange(1, 1500)))
        file.check(0, LARGEST, os.pread(file.descriptor, LARGEST, 0))

    def transfer(self, verb, file, offset, size, data=None):
        at = (file.base + offset) % PAGE if self.random.random() < 0.8 else self.random.randrange(PAGE)
        self.memory[at : at + size] = data or bytes(size)
        where = f"buffer={self.buffer} at={at} offset={file.base + offset} length={size}"
        return self.memory[at : at + self.control.call(f"{verb} {file.path} {where}")["bytes"]]

    def write_by_transfer(self, file):
        offset, size = self.span(file)
        if size:
            file.note_write(offset, self.transfer("write", file, offset, size, self.data(size)))

    def read_by_transfer(self, file):
        offset, size = self.span(file)
        file.check(offset, size, self.transfer("read", file, offset, size))

    def move_direct(self, file):
        offset, size = (number // 512 * 512 for number in self.span(file))
        descriptor = os.open(file.path, os.O_RDWR | os.O_DIRECT)
        with memoryview(self.memory)[:size] as view:
            if size and self.random.random() < 0.5:
                view[:] = self.data(size)
                assert os.pwrite(descriptor, view, offset) == size
                file.note_write(offset, view)
            else:
                file.check(offset, size, bytes(view[: os.preadv(descriptor, [view], offset)]))
        os.close(descriptor)

    def map(self, file):
        offset, size = self.span(file, within=True)
        if not size:
            return
        skip = (file.base + offset) % PAGE
        with mmap.mmap(file.descriptor, skip + size, offset=file.base + offset - skip) as mapping:
            file.check(offset, size, mapping[skip:])
            if self.random.random() < 0.6:
                mapping[skip:] = data = self.data(size)
                file.note_write(offset, data)
                if self.random.random() < 0.5:
                    file.check(offset, size, self.transfer("read", file, offset, size))

    def map_after_closing(self, file):
        """A mapped file's pages outlast its last close, and a handle that only reads then sees them."""
        os.close(file.descriptor)
        for _ in range(3):
            with open(file.path, "rb", buffering=0) as reader:
                if file.model and self.random.random() < 0.7:
                    with mmap.mmap(reader.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
                        file.check(0, LARGEST, mapping[:])
                file.check(0, LARGEST, reader.read())
            self.random.choice([self.write_by_transfer, self.read_by_transfer, self.hint])(file)
        file.descriptor = os.open(file.path, os.O_RDWR)

    def hint(self, file):
        verb, (offset, size) = self.random.choice(["prefetch", "evict", "evict", "flush", "pin"]), self.span(file)
        reply = self.control.attempt(f"{verb} {file.path} offset={file.base + offset} length={size}")
        assert reply["status"] == "ok" or (verb, reply["errno"]) == ("pin", errno.ENOMEM), reply
        if verb == "pin":
            self.control.call(f"unpin {file.path}")

    def truncate(self, file):
        size = self.random.choice([0, *self.span(file)])
        os.truncate(self.random.choice([file.descriptor, file.path]), size)
        file.model = file.model[:size].ljust(size, b"\0")

    def punch(self, file):
        offset, size = self.span(file, within=True)
        if size:
            assert not LIBC.fallocate(file.descriptor, PUNCH_HOLE_KEEPING_SIZE, *map(ctypes.c_long, (offset, size)))
            file.note_write(offset, bytes(size))

    def reopen(self, file):
        os.close(file.descriptor)
        assert file.path.stat().st_size == len(file.model)
        file.descriptor = os.open(file.path, os.O_RDWR)

    def rename(self, file):
        target = self.new_path()
        with open(target, "wb") if self.random.random() < 0.5 else contextlib.nullcontext() as replaced:
            if replaced:
                replaced.write(self.data(70_001))
        file.path = file.path.rename(target)

    def sync(self, file):
        os.fsync(file.descriptor)
