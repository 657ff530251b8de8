"""`spillfs doctor`"""

import fcntl
import os
import re
import resource
import signal
import struct
from pathlib import Path

import pytest

from support.system import MIB, NOBODY, needs_root, noise, run

EXT4_IOC_SHUTDOWN, WITHOUT_FLUSHING = 0x8004587D, 2


def findings(done):
    """Each topic's last grade and text. Whatever is not fine must come with a fix."""
    found = re.findall(r"^(ok|info|warn|FAIL) +(.{14}) (.*(?:\n +fix: .*)?)", done.stdout, re.MULTILINE)
    assert all(grade == "ok" or "fix: " in text for grade, _, text in found)
    return {topic.strip(): (grade, text) for grade, topic, text in found}


def test_it_covers_a_mount_and_does_not_need_a_gpu(mount):
    found = findings(mount.command("doctor", mount))
    assert {"FUSE device", "fusermount3", "kernel", "io_uring", "locked memory", "read-ahead", "O_DIRECT"} < set(found)
    assert all(found[topic][0] in ("ok", "info") for topic in ("CUDA", "cuFile", "nvidia-fs"))


def test_stores_on_one_device_are_found_and_left_alone(binary, scratch):
    before = os.listdir(scratch)
    grade, text = findings(run(binary, "doctor", "--store", scratch / "a", "--store", scratch / "b"))["devices"]
    assert grade == "warn" and "share device" in text
    assert os.listdir(scratch) == before


@needs_root
def test_separate_drives_and_one_without_direct_io(binary, drive):
    found = findings(run(binary, "doctor", "--store", drive(), "--store", drive(kind="ramfs")))
    assert (found["devices"][0], found["O_DIRECT"][0]) == ("ok", "warn")


@needs_root
def test_what_an_ordinary_user_lacks(volume, scratch):
    options = {"limits": {resource.RLIMIT_MEMLOCK: 1 << 16}, "env": {"PATH": "/nowhere"}, "check": False}
    done = volume(user=NOBODY).command("doctor", "--store", scratch, **options)
    found = findings(done)
    assert done.returncode == 1
    assert (found["fusermount3"][0], found["O_DIRECT"][0], found["locked memory"][0]) == ("FAIL", "FAIL", "warn")
    assert "ulimit -l" in found["locked memory"][1]


@needs_root
def test_read_ahead_that_only_root_can_raise(volume):
    mount = volume(user=NOBODY).start()
    grade, text = findings(mount.command("doctor", mount))["read-ahead"]
    assert grade == ("warn" if Path(text.split()[-1]).exists() else "info")
    assert "echo 8192" in text


def test_a_dead_mount_fails(mount):
    mount.kill()
    done = mount.command("doctor", mount, check=False)
    assert done.returncode == 1 and "is gone" in findings(done)["mount"][1]


def failure_of(mount, topic, *arguments):
    done = mount.command("doctor", *arguments, check=False)
    grade, text = findings(done)[topic]
    assert (done.returncode, grade) == (1, "FAIL"), done.stdout
    return text


def test_sound_stores_pass_and_are_left_as_they_were(any_mount):
    before = [sorted(store.rglob("*")) for store in any_mount.stores]
    done = any_mount.command("doctor", any_mount, *any_mount.store_flags)
    assert done.stdout.count("ok    store") == len(before) and findings(done)["faults"][0] == "ok"
    assert [sorted(store.rglob("*")) for store in any_mount.stores] == before


def test_a_store_that_has_gone_from_under_its_mount_fails(mount):
    mount.stores[0].rename(mount.home / "moved")
    assert "No such file" in failure_of(mount, "store", mount)
    mount.stores[0].mkdir()
    assert "spillfs.json is gone" in failure_of(mount, "store", mount)


@needs_root
def test_a_store_that_was_shut_down_fails(volume, drive):
    mount = volume([(root := drive()) / "store"]).start()
    descriptor = os.open(root, os.O_RDONLY)
    fcntl.ioctl(descriptor, EXT4_IOC_SHUTDOWN, struct.pack("I", WITHOUT_FLUSHING))
    os.close(descriptor)
    for arguments in ([mount], mount.store_flags, ["--store", root / "new"]):
        assert str(root) in failure_of(mount, "store", *arguments)


@needs_root
def test_a_read_only_store_fails(volume, drive):
    mount = volume([(root := drive()) / "store"]).start()
    run("mount", "--bind", "-o", "ro", root, root)
    try:
        for arguments in ([mount], mount.store_flags):
            assert "read-only" in failure_of(mount, "store", *arguments)
    finally:
        run("umount", root)


@needs_root
def test_a_frozen_store_times_out(volume, drive):
    mount = volume([(root := drive()) / "store"]).start()
    run("fsfreeze", "--freeze", root)
    try:
        done = mount.command("doctor", mount, check=False, timeout=40)
    finally:
        run("fsfreeze", "--unfreeze", root)
    assert done.returncode == 1 and "timed out" in findings(done)["store"][1]


def test_a_stopped_daemon_times_out(mount):
    os.kill(mount.pid, signal.SIGSTOP)
    assert "timed out" in failure_of(mount, "mount", mount)


@needs_root
def test_lost_data_fails(volume, drive):
    mount = volume([(root := drive()) / "store"]).start("--flush", "lazy", "--log", "log")
    (mount / "file").write_bytes(noise(MIB))
    os.truncate(f"{root}.img", 0)
    loop = run("findmnt", "--noheadings", "--output", "SOURCE", root).stdout.strip()
    run("losetup", "--set-capacity", loop)
    assert mount.ctl("flush", "file", check=False).returncode == 1
    done = mount.command("doctor", mount, check=False)
    assert done.returncode == 1 and "drive errors" in done.stdout and "1 MiB of data was lost" in done.stdout


@needs_root
@pytest.mark.parametrize("mode", [0o700, 0o755])
def test_a_store_of_another_user_is_not_passed_unseen(volume, mode):
    mount = volume().start("--allow-other")
    mount.stores[0].chmod(mode)
    grade, text = findings(volume(user=NOBODY).command("doctor", mount))["store"]
    assert grade == "warn" and "was not checked" in text and "as user 0" in text
