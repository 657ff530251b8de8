"""`spillfs doctor`"""

import os
import re
import resource
from pathlib import Path

from support.system import NOBODY, needs_root, run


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
