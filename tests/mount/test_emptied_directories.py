"""Directories that eviction has emptied go, and no writer notices."""

import errno
import os
import time

import pytest

from support.control import Control
from support.expendable import BLOCK, block, fill, read, settled, store
from support.system import Child, errno_of, wait_until


@pytest.fixture
def cache(volume):
    """Its directory kv holds 4 blocks."""
    return settled(volume().start("--expendable", "kv=256K"))


def stored_directories(cache):
    top = cache.stores[0] / "data/files/kv"
    return sorted(os.path.relpath(path, top) for path, _, _ in os.walk(top))[1:]


def store_as_vllm_does(cache, number, spread):
    directory = cache / f"kv/model/{number % spread // 10}/{number % spread}"
    os.makedirs(directory, exist_ok=True)
    store(directory, number)


def test_only_those_with_files_and_those_never_used_outlast_an_unmount(cache):
    (cache / "kv/unused").mkdir()
    for number in range(100):
        store_as_vllm_does(cache, number, 100)
    cache.stop()
    assert stored_directories(cache) == ["model", "model/9", *(f"model/9/{n}" for n in range(96, 100)), "unused"]


def test_a_writer_that_has_just_made_a_directory_can_use_it_though_it_is_emptied_meanwhile(cache):
    store_as_vllm_does(cache, 0, 1)
    fill(cache / "kv", range(4))
    assert os.listdir(cache.stores[0] / "data/files/kv/model/0/0") == []
    time.sleep(4)
    store(cache / "kv/model/0/0", 1)
    read(cache / "kv/model/0/0", [1])


def test_they_go_while_mounted_and_whoever_holds_one_can_still_use_it(cache):
    names = ("by open", "by rename", "by session")
    for name in (*names, "unheld"):
        (cache / "kv/a" / name).mkdir(parents=True, mode=0o750)
        store(cache / "kv/a" / name, 0)
    opened, renamed = (os.open(cache / "kv/a" / name, os.O_RDONLY) for name in names[:2])
    with Control(cache / "kv/a/by session") as control:
        fill(cache / "kv", range(4))
        wait_until(lambda: not stored_directories(cache), 60)
        assert os.listdir(opened) == [] and "a" not in os.listdir(cache / "kv")
        assert errno_of(lambda: os.open("0", os.O_WRONLY | os.O_CREAT | os.O_APPEND, dir_fd=opened)) == errno.ENOENT
        with open(os.open("1", os.O_WRONLY | os.O_CREAT, dir_fd=opened), "wb") as file:
            file.write(block(1))
        store(cache.path, 1)
        os.rename(cache / "1", "1", dst_dir_fd=renamed)
        buffer, memory = control.register(BLOCK)
        memory[:] = block(1)
        control.call(f"publish 1 buffer={buffer}")
    assert os.listdir(opened) == ["1"]
    os.close(opened)
    os.close(renamed)
    for name in names:
        read(cache / "kv/a" / name, [1])
    assert (cache.restart() / "kv/a/by open").stat().st_mode & 0o777 == 0o750


def test_writers_race_the_removals_without_an_error(cache):
    cache.ctl("expendable", "kv", "limit=2M")

    def keep_writing(first):
        deadline, number = time.monotonic() + 8, first
        while time.monotonic() < deadline:
            store_as_vllm_does(cache, number, 1201)
            number += 3
            time.sleep(0.005)
        return number // 3

    assert all(writer.result() for writer in [Child(lambda first=first: keep_writing(first)) for first in range(3)])
