"""Small files as serving engines use them."""

import contextlib
import itertools
import os
import subprocess
import time

from pairing import FIO, LIBAIO, MIB, SIZE, fio, mounted, plain, ram_drive, run, served_by

from support.engines import VLLM, Engine, documented

BLOCKS = {"64 KiB": (64 << 10, 8192), "2 MiB": (2 * MIB, 512)}


def blocks(place, verb, size, count):
    """A callable for `pair`."""
    directory = place.path / "kv"

    def client(verb):
        return float(run("blocks", verb, place.path, count, size))

    def measured():
        if verb in ("store", "publish"):
            for file in list(directory.iterdir()):
                file.unlink()
            os.sync()
        elif place.pid is not None:
            place.make_cold()
        return place.timed(size * count, lambda: client(verb))

    return measured


def small_files():
    for name, shape in BLOCKS.items():
        with mounted("--expendable=kv") as ours, plain() as drive:
            (drive.path / "kv").mkdir()
            for route, verbs in ("through the mount", ("store", "load")), ("by transfers", ("publish", "read")):
                for work, verb, usual in zip(("write", "read"), verbs, ("store", "load"), strict=True):
                    yield f"{name} blocks, {route}, {work}", blocks(ours, verb, *shape), blocks(drive, usual, *shape)


def ceiling():
    with (
        mounted("--expendable=kv") as ours,
        plain() as drive,
        plain() as store,
        served_by("bare-filesystem", store.path) as bare,
    ):
        yield "libaio, new file, against the bare daemon", fio(ours, LIBAIO, "new"), fio(bare, LIBAIO, "new")
        yield "the bare daemon against ext4", fio(bare, LIBAIO, "new"), fio(drive, FIO, "new")
        for place in (ours, bare, drive):
            place.clear()
        for place in (store, drive):
            (place.path / "kv").mkdir()
        for name, shape in BLOCKS.items():
            for work, verb in (("write", "store"), ("read", "load")):
                mount, ceiling, ext4 = (blocks(place, verb, *shape) for place in (ours, bare, drive))
                yield f"{name} files, {work}, against the bare daemon", mount, ceiling
                yield "the bare daemon against ext4", ceiling, ext4


def calls_a_file(stores, count=200):
    with mounted(stores=stores) as place:

        def calls(action):
            def work():
                for number in range(count):
                    action(place.path / str(number))
                # Some of the work follows the reply.
                time.sleep(1)

            return place.filesystem_calls(work) / count

        return calls(lambda file: file.write_bytes(bytes(4096))), calls(os.unlink)


@contextlib.contextmanager
def vllm_tier(place, *, is_ours):
    """Callables for `pair`, which store new blocks, and load those."""
    (size, count), (config, stock, _) = BLOCKS["2 MiB"], documented(place.path)
    config |= {"cpu_bytes_to_use": SIZE} | ({} if is_ours else {"secondary_tiers": [stock]})
    batches, stored = (range(first, first + count) for first in itertools.count(0, count)), None

    def store():
        nonlocal stored
        for file in list(place.path.rglob("*.bin")):
            file.unlink()
        os.sync()
        stored = next(batches)
        return place.timed(SIZE, lambda: engine.call("store", stored)["seconds"])

    def load():
        def work():
            reply = engine.call("load", stored)
            assert reply["found"] == list(stored)
            return reply["seconds"]

        # The stock tier uses O_DIRECT.
        if place.pid is not None:
            place.make_cold()
        return place.timed(SIZE, work)

    with Engine(VLLM[0], config, size, 32, log=subprocess.DEVNULL) as engine:
        store()
        yield store, load


def vllm_tiers(drive):
    candidates = {
        "stock tier against itself": (plain, False),
        "`spillfs.vllm`": (mounted, True),
        "stock tier on the mount": (lambda: mounted("--expendable=kv"), False),
    }
    with plain() as ext4, vllm_tier(ext4, is_ours=False) as stock:
        for name, (make_place, is_ours) in candidates.items():
            with make_place() as place, vllm_tier(place, is_ours=is_ours) as candidate:
                for work, *sides in zip(("store", "load"), candidate, stock, strict=True):
                    yield f"{drive}: {name}, {work}", *sides


def vllm_on_the_ram_drive():
    with ram_drive():
        yield from vllm_tiers("RAM drive")


def vllm_on_the_disk():
    return vllm_tiers("disk")
