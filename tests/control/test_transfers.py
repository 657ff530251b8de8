"""Zero-copy transfers to and from host memory."""

import errno
import mmap
import os
import random
import resource
import signal

import pytest

from support.control import Control
from support.system import MIB, NOBODY, Child, as_user, errno_of, needs_root, noise, run, wait_until

DATA = noise(20 * MIB)


@pytest.mark.parametrize("user", [None, pytest.param(NOBODY, marks=needs_root)], ids=["own", "unprivileged"])
def test_aligned_bytes_never_touch_the_cache(volume, stores, user):
    mount = volume(stores, user).start()

    def round_trip():
        with Control(mount) as control:
            buffer, memory = control.register(2 * len(DATA))
            memory[: len(DATA)] = DATA
            wrote = control.call(f"write file buffer={buffer} length={len(DATA)}")
            read = control.call(f"read file buffer={buffer} at={len(DATA)}")
            assert memory[len(DATA) :] == DATA and os.stat(mount / "file").st_mode & 0o777 == 0o644
            return [(reply["bytes"], reply["route"], reply["cached"]) for reply in (wrote, read)]

    assert as_user(user, round_trip) == [(len(DATA), "zero-copy", 0)] * 2
    stats = mount.stats()
    assert (stats["route_bytes"]["zero-copy"], stats["cache"]["used_bytes"]) == (2 * len(DATA), 0)
    assert (stats["cache"]["hit_bytes"], stats["cache"]["miss_bytes"]) == (0, len(DATA))
    mount.kill()
    assert as_user(user, (mount.start() / "file").read_bytes) == DATA


def test_edges_and_cached_blocks_go_through_the_cache(any_mount):
    (any_mount / "file").write_bytes(DATA)
    with Control(any_mount) as control:
        buffer, memory = control.register(8 * MIB)
        control.call("evict file"), control.call("prefetch file offset=2M length=1M")
        reply = control.call(f"read file buffer={buffer} at=100 offset=100 length=4M")
        assert (reply["route"], reply["cached"]) == ("zero-copy", MIB + 4096)
        assert memory[:] == (bytes(100) + DATA[100 : 100 + 4 * MIB]).ljust(8 * MIB, b"\0")
        assert control.call(f"read file buffer={buffer} at=1 offset=19M")["bytes"] == MIB
        assert control.call(f"read file buffer={buffer} offset=1G")["bytes"] == 0
        assert "do not fit" in control.attempt(f"read file buffer={buffer} at=1 length=8M")["message"]


@pytest.mark.coherence
@pytest.mark.parametrize("flags", [(), ("--flush", "lazy", "--checksum", "--cache", "4M"), ("--page-cache",)])
def test_transfers_agree_with_reads_writes_and_mappings(volume, stores, flags):
    mount, rng, size = volume(stores).start(*flags), random.Random(1), 3 * MIB
    model = bytearray(size)
    (mount / "file").write_bytes(model)
    with Control(mount) as control, open(mount / "file", "r+b") as file, mmap.mmap(file.fileno(), size) as mapped:
        buffer, memory = control.register(size)
        for _ in range(300):
            unit = rng.choice([1, 4096])
            start = rng.randrange(size // unit) * unit
            end = min(size, start + rng.randint(1, 1_200_000 // unit) * unit)
            target = rng.choice(["file", f"fd={file.fileno()}"])
            place = f"{target} buffer={buffer} at={start} offset={start} length={end - start}"
            way = rng.choice(["transfer", "call", "map"])
            if rng.random() < 0.5:
                model[start:end] = data = DATA[(skip := rng.randrange(MIB)) : skip + end - start]
                if way == "call":
                    os.pwrite(file.fileno(), data, start)
                else:
                    (mapped if way == "map" else memory)[start:end] = data
                    way == "map" or control.call(f"write {place}")
            else:
                way != "transfer" or control.call(f"read {place}")
                seen = (
                    {"transfer": memory, "map": mapped}[way][start:end]
                    if way != "call"
                    else os.pread(file.fileno(), end - start, start)
                )
                assert seen == model[start:end], way
    assert (mount.restart() / "file").read_bytes() == model


@pytest.mark.coherence
def test_the_kernel_learns_that_a_transfer_grew_the_file(mount):
    with Control(mount) as control, open(mount / "file", "a+b", buffering=0) as file:
        buffer, memory = control.register(MIB)
        memory[:] = DATA[:MIB]
        control.call(f"write fd={file.fileno()} buffer={buffer}")
        file.write(b"tail")
        control.call(f"write file buffer={buffer} offset={MIB + 4} length=5")
        assert os.stat(mount / "file").st_size == MIB + 9
    assert (mount / "file").read_bytes() == DATA[:MIB] + b"tail" + DATA[:5]


def test_a_batch_on_one_file_keeps_its_order(any_mount):
    with Control(any_mount) as control:
        buffer, memory = control.register(20 * MIB)
        memory[: 10 * MIB] = DATA[: 10 * MIB]
        pairs = [
            (
                f"write file buffer={buffer} at={index}M length=1M",
                f"read file buffer={buffer} at={10 + index}M length=1M",
            )
            for index in range(10)
        ]
        control.send(*[line for pair in pairs for line in pair], f"unregister buffer={buffer}")
        assert [control.reply()["status"] for _ in range(21)] == ["ok"] * 21
        assert memory[10 * MIB :] == DATA[: 10 * MIB]
        assert control.attempt(f"read file buffer={buffer}")["errno"] == errno.EBADF


def test_a_descriptor_reaches_an_unlinked_file(any_mount):
    with Control(any_mount) as control, open(any_mount / "file", "w+b") as file:
        os.unlink(any_mount / "file")
        buffer, memory = control.register(3 * MIB)
        memory[:] = DATA[: 3 * MIB]
        control.call(f"write fd={file.fileno()} buffer={buffer}")
        assert file.read() == DATA[: 3 * MIB]


@pytest.mark.parametrize("pacing, peak", [("block=64k depth=3", 3), ("block=64k depth=1 refill=batch", 1)])
def test_pacing_bounds_what_is_in_flight(volume, pacing, peak):
    mount = volume().start("--io-threads", "1")
    with Control(mount) as control:
        buffer, _memory = control.register(4 * MIB)
        control.call(f"write file buffer={buffer} {pacing}")
    stats = mount.stats()
    assert stats["stores"][0]["writes"] == 64 and stats["engine"]["peak_in_flight"] <= peak


def test_thousands_of_files_at_once_fit_a_low_descriptor_limit(volume):
    mount = volume(3).start(limits={resource.RLIMIT_NOFILE: 256})
    with Control(mount) as control:
        buffer, _memory = control.register(8192)
        control.send(*[f"write {index} buffer={buffer}" for index in range(2000)])
        assert {control.reply()["status"] for _ in range(2000)} == {"ok"}


def test_a_client_that_dies_is_drained_and_forgotten(mount):
    def start_and_die():
        control = Control(mount)
        buffer, memory = control.register(len(DATA))
        memory[:] = DATA
        control.send(*[f"write {index} buffer={buffer}" for index in range(8)])

    Child(start_and_die).result()
    idle = dict.fromkeys(["sessions", "pending_tickets", "registered_buffers", "registered_bytes"], 0)
    wait_until(lambda: idle.items() <= mount.stats()["control"].items())
    wait_until(lambda: "memfd" not in run("cat", f"/proc/{mount.pid}/maps").stdout)
    assert all((mount / str(index)).read_bytes() == DATA for index in range(8))


def test_memory_stops_changing_before_a_client_hears_that_the_daemon_died(volume):
    mount, size, cut_short = volume().start("--queue-depth", "256"), 256 * MIB, 0
    with Control(mount) as control:
        buffer, memory = control.register(size)
        memory[:] = b"x" * size
        control.call(f"write file buffer={buffer}")
    for _ in range(4):
        control = Control(mount)
        buffer, memory = control.register(size)
        memory[:] = bytes(size)
        control.send(f"read file buffer={buffer} depth=16")
        while not memory[0]:
            pass
        os.kill(mount.pid, signal.SIGKILL)
        cut_short += errno_of(control.reply) is not None
        at_the_error = memory[::4096]
        errno_of(os.close, control.descriptor)
        # The next mount waits for the last of that I/O.
        mount.start("--queue-depth", "256")
        assert memory[::4096] == at_the_error
    assert cut_short


def test_a_lost_file_is_refused_and_a_transfer_heals_it(mount):
    descriptor = os.open(mount / "file", os.O_WRONLY | os.O_CREAT)
    os.write(descriptor, DATA[:MIB])
    mount.kill()
    errno_of(os.close, descriptor)
    with Control(mount.start()) as control:
        buffer, _memory = control.register(MIB)
        assert "were lost" in control.attempt(f"read file buffer={buffer}")["message"]
        control.call(f"write file buffer={buffer}")
    assert (mount / "file").read_bytes() == bytes(MIB)


@needs_root
def test_a_write_by_an_ordinary_user_drops_set_id_bits(volume):
    mount = volume().start("--allow-other")
    (mount / "program").touch()
    (mount / "program").chmod(0o6777)

    def overwrite():
        with Control(mount) as control:
            control.call(f"write program buffer={control.register(4096)[0]}")

    as_user(NOBODY, overwrite)
    assert (mount / "program").stat().st_mode & 0o7777 == 0o777
