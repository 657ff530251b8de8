"""The rows that need no more than fio, a C client and the Python package."""

import contextlib
import ctypes
import multiprocessing
import os

from pairing import BLOCKING, FIO, LIBAIO, MIB, NOBODY, SIZE, fio, mounted, plain, run, served_by

import spillfs

WORKS = ("read", "overwrite", "new")
PR_SET_DUMPABLE = 4


def zero_copy(place, work, size=SIZE):
    """Eight tickets of 4 MiB in flight: as many bytes, in as much memory, as fio has."""
    buffers, path = [spillfs.default_pool().allocate(4 * MIB) for _ in range(8)], place.path / "file"
    for buffer in buffers:
        buffer.data[:] = os.urandom(buffer.nbytes)

    def transfer(is_write):
        operations = []
        for index, offset in enumerate(range(0, size, 4 * MIB)):
            if index >= len(buffers):
                operations[index - len(buffers)].result()
            start = spillfs.write_async if is_write else spillfs.read_async
            operations.append(start(path, buffers[index % len(buffers)], offset))
        assert all(operation.result().route == "zero-copy" for operation in operations)
        if is_write:
            with open(path, "rb") as file:
                os.fsync(file.fileno())

    def measured():
        if work == "new":
            place.clear()
        elif not path.exists():
            transfer(True)
        return place.timed(size, lambda: transfer(work != "read"))

    return measured


def noise():
    with plain() as first, plain() as second:
        for work in ("read", "overwrite"):
            yield f"fio against itself, {work}", fio(first, FIO, work), fio(second, FIO, work)


def first_three_rows(**how):
    with mounted(**how) as ours, plain() as drive:
        for work in WORKS:
            yield f"libaio, {work}", fio(ours, LIBAIO, work), fio(drive, FIO, work)
        for work in ("read", "new"):
            yield f"blocking, {work}", fio(ours, BLOCKING, work), fio(drive, BLOCKING, work)
        if not how:
            for work in WORKS:
                yield f"zero-copy, {work}", zero_copy(ours, work), fio(drive, FIO, work)


def unprivileged():
    yield from first_three_rows(unprivileged=True)
    # An unprivileged daemon sees only its own user's memory, so the client drops to that user.
    with mounted(unprivileged=True) as ours, plain() as drive:
        for work in WORKS:
            yield (
                f"zero-copy, {work}",
                as_daemons_user(lambda work=work: zero_copy(ours, work)()),
                fio(drive, FIO, work),
            )


def as_daemons_user(measure):
    def measured():
        reader, writer = multiprocessing.Pipe(duplex=False)

        def child():
            os.setgroups([]), os.setgid(NOBODY), os.setuid(NOBODY)
            ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
            writer.send(measure())

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start(), process.join()
        assert process.exitcode == 0
        return reader.recv()

    return measured


def cache_hits():
    with mounted(cache=SIZE + 128 * MIB) as ours, served_by("ram-filesystem", SIZE) as ram:
        yield "libaio, cache hits", fio(ours, LIBAIO, "reread"), fio(ram, LIBAIO, "reread")


def checksums():
    with mounted() as ours, mounted("--no-checksum") as without:
        for work in ("read", "overwrite"):
            yield f"checksums, libaio, {work}", fio(ours, LIBAIO, work), fio(without, LIBAIO, work)
            yield f"checksums, zero-copy, {work}", zero_copy(ours, work), zero_copy(without, work)


def learning_overhead():
    with mounted(learns=True) as ours, mounted() as without:
        for work in ("read", "overwrite"):
            yield f"learning on, libaio, {work}", fio(ours, LIBAIO, work), fio(without, LIBAIO, work)


@contextlib.contextmanager
def small_files(place, count):
    data = spillfs.default_pool().allocate(MIB)
    for index in range(count):
        spillfs.write(place.path / str(index), data)

    def reader(how):
        def measured():
            if place.pid is not None:
                place.make_cold()
            return place.timed(count * MIB, lambda: float(run("client", how, place.path, count)))

        return measured

    yield reader
    place.clear()


def many_files():
    with mounted() as ours, plain() as drive, small_files(ours, 4000) as mount, small_files(drive, 4000) as ext4:
        yield "4,000 files, through the mount", mount("files"), ext4("files")
        yield "4,000 files, zero-copy", mount("tickets"), ext4("files")


def scaling():
    for work in ("read", "overwrite"):
        with mounted() as eight, mounted() as one:
            yield f"eight clients, {work}", fio(eight, LIBAIO, work, jobs=8), fio(one, LIBAIO, work)
    with mounted(cache=64 * MIB) as large, mounted(cache=64 * MIB) as usual:
        with small_files(large, 8000) as more, small_files(usual, 800) as fewer:
            yield "ten times the files", more("files"), fewer("files")
        for work in ("read", "overwrite"):
            yield (
                f"ten times the bytes, {work}",
                fio(large, LIBAIO, work, 8 * SIZE),
                fio(usual, LIBAIO, work, 820 * MIB),
            )


def swap_files(place, size, count, *, are_new):
    """A callable for `pair`: writes every file, then reads every file, as a step does."""
    data, paths = spillfs.default_pool().allocate(size), [place.path / str(index) for index in range(count)]

    def step():
        for path in paths:
            spillfs.write(path, data)
        for path in paths:
            spillfs.read(path, data)
            if are_new:
                path.unlink()

    step()
    return lambda: place.timed(2 * size * count, step)


def scratch_volumes():
    shapes = {"2,000 new files of 64 KiB": (64 << 10, 2000, True), "1,000 files of 1 MiB": (MIB, 1000, False)}
    shapes["16 files of 64 MiB"] = (64 * MIB, 16, False)
    for name, (size, count, are_new) in shapes.items():
        for other, flags in ("itself", ("--scratch",)), ("the default", ()), ("`--flush lazy`", ("--flush=lazy",)):
            with mounted("--scratch") as ours, mounted(*flags) as theirs:
                steps = (swap_files(place, size, count, are_new=are_new) for place in (ours, theirs))
                yield f"{name}, against {other}", *steps
