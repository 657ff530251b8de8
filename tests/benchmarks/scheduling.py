"""What limits a larger machine or a larger job. Each function gives one figure a round."""

import contextlib
import os
import time

from pairing import MIB, SIZE, mounted

import spillfs
from support.control import Control
from support.system import Child

PAGE = 4096


def small_read_behind_bulk(rounds):
    """A 4 KiB read's time, as a share of another process's 2 GiB of queued transfers."""
    with mounted() as place, Control(place.path) as control:
        (bulk, _memory), (small, _page) = control.register(64 * MIB), control.register(PAGE)
        control.call(f"write small buffer={small}")
        for index in range(32):
            control.call(f"write bulk buffer={bulk} offset={index * 64 * MIB}")

        def read_small(ready, go):
            with Control(place.path) as own:
                buffer, _own_page = own.register(PAGE)
                os.write(ready, b"."), os.read(go, 1)
                started = time.perf_counter()
                own.call(f"read small buffer={buffer}")
                return time.perf_counter() - started

        for _ in range(rounds):
            ready, go = os.pipe(), os.pipe()
            other = Child(lambda ready=ready, go=go: read_small(ready[1], go[0]))
            os.read(ready[0], 1)
            started = time.perf_counter()
            control.send(*(f"read bulk buffer={bulk} offset={index * 64 * MIB}" for index in range(32)))
            os.write(go[1], b".")
            assert all(control.reply()["status"] == "ok" for _ in range(32))
            whole = time.perf_counter() - started
            yield other.result() / whole
            for descriptor in (*ready, *go):
                os.close(descriptor)


def growth(seconds_of, small, rounds):
    """The time for each of ten times as many things, to that for each of `small`."""
    for _ in range(rounds):
        first, large, large_again, last = (
            seconds_of(count) / count for count in (small, 10 * small, 10 * small, small)
        )
        yield (large + large_again) / (first + last)


def seek_walk(rounds):
    with mounted() as place:
        for count in (1000, 10_000):
            with open(place.path / str(count), "wb", buffering=0) as file:
                for index in range(count):
                    os.pwrite(file.fileno(), b"x" * PAGE, 2 * MIB * index)

        def walk(count):
            with open(place.path / str(count), "rb", buffering=0) as file:
                started, offset = time.perf_counter(), 0
                for _ in range(count):
                    offset = file.seek(file.seek(offset, os.SEEK_DATA), os.SEEK_HOLE)
                return time.perf_counter() - started

        yield from growth(walk, 1000, rounds)


def pending_tickets(rounds):
    """All are for one range, so that each waits for the one before."""
    with mounted() as place, contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(Control(place.path)) for _ in range(4)]
        buffers = [session.register(PAGE) for session in sessions]

        def write(count):
            started = time.perf_counter()
            for session, (buffer, _) in zip(sessions, buffers, strict=True):
                session.send(*[f"write file buffer={buffer}"] * (count // 4))
            assert all(session.reply()["status"] == "ok" for session in sessions for _ in range(count // 4))
            return time.perf_counter() - started

        yield from growth(write, 1600, rounds)


def pending_futures(rounds):
    with mounted() as place:
        page = spillfs.default_pool().allocate(PAGE)

        def write(count):
            started = time.perf_counter()
            for future in [spillfs.write_async(place.path / "file", page, index * PAGE) for index in range(count)]:
                future.result()
            return time.perf_counter() - started

        yield from growth(write, 1600, rounds)


def filesystem_calls(verb):
    """For each ticket of 8 MiB on eight stores."""

    def measure(rounds, tickets=100):
        with mounted(stores=8) as place, Control(place.path) as control:
            buffer, _memory = control.register(8 * MIB)
            control.call(f"write file buffer={buffer}")
            send = lambda: [control.call(f"{verb} file buffer={buffer}") for _ in range(tickets)]  # noqa: E731
            for _ in range(rounds):
                yield place.filesystem_calls(send) / tickets

    return measure


def loop_in_small_blocks(rounds):
    """The share of a loop over 1.5 GiB that is read from the drive, with `--block-size 4K --cache 768M`."""
    size = SIZE * 3 // 2
    with mounted("--block-size=4K", cache=size // 2, learns=True) as place, open(place.path / "file", "w+b", 0) as file:
        for _ in range(size // MIB):
            file.write(bytes(MIB))
        for number in range(-2, rounds):
            before = spillfs.stats(place.path)["stores"][0]["read_bytes"]
            for offset in range(0, size, MIB):
                os.pread(file.fileno(), MIB, offset)
            if number >= 0:
                yield (spillfs.stats(place.path)["stores"][0]["read_bytes"] - before) / size


FIGURES = {
    "a 4 KiB read's time, to that of another process's 2 GiB ahead of it": small_read_behind_bulk,
    "time an extent of a SEEK_DATA walk, 10,000 to 1,000": seek_walk,
    "time a ticket on one range, 16,000 pending to 1,600": pending_tickets,
    "time a Python future on one file, 16,000 pending to 1,600": pending_futures,
    "filesystem calls an 8 MiB overwrite ticket on eight stores": filesystem_calls("write"),
    "filesystem calls a read ticket, likewise": filesystem_calls("read"),
    "share of a 1.5 GiB loop read from the drive, `--block-size 4K --cache 768M`": loop_in_small_blocks,
}
