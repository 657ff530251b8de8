"""Stores of every released format open whole. tests/fixtures/make_stores.py made the archives."""

import errno
import itertools
import json
import os
import subprocess

import pytest

from support.system import MIB, REPOSITORY, errno_of, needs_root, run, wait_until

FIXTURES = REPOSITORY / "tests/fixtures"
LARGE = b"".join(bytes([index]) * 100_000 for index in range(35))


def unpacked(volume, name, into=None):
    mount = volume(0)
    run(
        "tar",
        "--xattrs",
        "--xattrs-include=user.*",
        "--no-same-owner",
        "-xzf",
        FIXTURES / name,
        "-C",
        into or mount.home,
    )
    mount.stores = sorted((into or mount.home).glob("store*"))
    data = mount.stores[0] / "data"
    if "user.spillfs.epochs" in os.listxattr(data):
        # It names another boot, even on the machine that has just made the archive.
        epochs = os.getxattr(data, "user.spillfs.epochs")
        os.setxattr(data, "user.spillfs.epochs", epochs[:12] + b"boot" + epochs[16:])
    return mount


def formats(mount):
    return [json.loads((store / "spillfs.json").read_text())["format"] for store in mount.stores]


def assert_whole(mount, name):
    assert (mount / "directory/large").read_bytes() == (mount / "hard").read_bytes() == LARGE
    assert ((mount / "link").read_bytes(), (mount / "empty").read_bytes()) == (b"small", b"")
    assert (os.getxattr(mount / "small", "user.spillfs"), (mount / "small").stat().st_mode & 0o7777) == (b"note", 0o444)
    assert (mount / "sparse").read_bytes() == bytes(5_000_000) + b"end"
    assert (mount / "caught appending").read_bytes() == b"closed"
    assert errno_of(open, mount / "caught overwriting") == errno_of(open, mount / "lost") == errno.EIO
    stats = mount.stats()
    assert stats["modes"]["checksum"] == ("checksum" in name)
    if "v2" in name or "epochs" in name:
        assert (mount / "kv/block").read_bytes() == b"block" and errno_of(open, mount / "unsynced") == errno.EIO
        limits = [(found["path"], found["limit_bytes"]) for found in stats["expendable"]]
        assert stats["modes"]["read_only"] or limits == [("kv", MIB)]


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("store-*.tar.gz")))
def test_it_opens_and_takes_changes(volume, name):
    mount = unpacked(volume, name)
    before = formats(mount)
    mount.command("export", *mount.store_flags, "out", "directory")
    assert (mount.home / "out/directory/large").read_bytes() == LARGE and formats(mount) == before
    assert_whole(mount.start("--read-only"), name)
    assert_whole(mount.restart(), name)
    assert formats(mount) == [2] * len(mount.stores) and mount.stats()["format"] == 2
    for changed in ("caught appending", "hard"):
        with open(mount / changed, "ab") as file:
            file.write(b"more")
    mount.ctl("expendable", ".")
    assert not (mount / "lost").exists()
    assert (mount.restart() / "hard").read_bytes() == LARGE + b"more"
    assert (mount / "caught appending").read_bytes() == b"closedmore"


@needs_root
@pytest.mark.parametrize("call", ["write", "fsync"])
def test_a_crash_at_any_step_of_the_migration_loses_nothing(volume, call):
    name, seen = "store-v1-epochs-striped-checksum.tar.gz", set()
    for count in itertools.count(1):
        mount = unpacked(volume, name)
        kill = ["strace", "-o", "/dev/null", "-e", f"trace={call}", "-e", f"inject={call}:signal=KILL:when={count}"]
        command = [*kill, mount.binary, "mount", mount.path, *mount.store_flags, "--cache=8M", "--foreground"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon:
            try:
                wait_until(lambda daemon=daemon, mount=mount: daemon.poll() is not None or mount.is_mounted())
            finally:
                mount.command("unmount", mount.path, check=False)
        seen.add(found := tuple(formats(mount)))
        assert_whole(mount.start(), name)
        mount.stop()
        if found == (2, 2, 2):
            break
    assert {(2, 1, 1), (2, 2, 1)} <= seen


@needs_root
def test_it_is_migrated_on_a_full_drive(volume, drive):
    name, path = "store-v1-plain-checksum.tar.gz", drive()
    mount = unpacked(volume, name, path)
    run("dd", "if=/dev/zero", f"of={path}/filler", "bs=4k", "conv=fsync", check=False)
    assert_whole(mount.start(), name)
    assert formats(mount) == [2]


def test_a_setting_that_an_earlier_release_hid_deletes_nothing(volume):
    mount = unpacked(volume, "store-v1-epochs-plain.tar.gz")
    # As its `check` left a store: clean, and with no directory listed.
    (mount.stores[0] / "data/state").unlink()
    (mount.stores[0] / "data/expendable").unlink(missing_ok=True)
    for number in range(3):
        (mount.stores[0] / f"data/files/kv/{number}").write_bytes(bytes(MIB))
    mount.start().kill()
    assert mount.start().stats()["expendable"] == [] and len(list((mount / "kv").iterdir())) == 4
