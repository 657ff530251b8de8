"""Scratch volumes: what they skip, and what may be removed with them."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import spillfs
from support.system import MIB, NOBODY, REPOSITORY, needs_root, noise, run, wait_until


def tree(path):
    return {item: item.is_file() and item.read_bytes() for item in path.rglob("*")}


def killed(volume):
    """A mount that is not running, and the directory that its daemon left."""
    mount = volume().start("--scratch")
    (mount / "file").write_bytes(noise(MIB))
    mount.kill()
    (left,) = mount.stores[0].iterdir()
    return mount, left


@pytest.mark.parametrize("ending", ["unmount", "umount", "SIGTERM"])
def test_it_holds_data_and_goes_with_its_daemon(volume, stores, ending):
    mount = volume(stores).start("--scratch", "--cache", "4M", "--checksum")
    for index in range(4):
        (mount / f"f{index}").write_bytes(noise(3 * MIB + index, index))
    assert all((mount / f"f{index}").read_bytes() == noise(3 * MIB + index, index) for index in range(4))
    assert "FAIL" not in mount.command("doctor", mount.path).stdout
    if ending == "unmount":
        mount.stop()
    else:
        if ending == "umount":
            run("fusermount3", "-u", mount.path)
        mount.kill(signal.SIGTERM if ending == "SIGTERM" else 0)
    assert not mount.is_mounted() and [list(store.iterdir()) for store in mount.stores] == [[]] * stores


def test_it_keeps_no_record_for_a_crash(volume):
    mount = volume().start("--scratch", "--no-checksum")
    with open(mount / "file", "wb", buffering=0) as file:
        file.write(noise(MIB))
        (backing,) = mount.stores[0].glob("*/data/files/file")
        assert os.listxattr(backing) == []
    assert mount.drive_bytes("written") == 0 and not list(mount.stores[0].glob("*/data/state"))


@pytest.mark.parametrize("inside", ["", "data", "data/files/new"])
def test_an_ordinary_store_given_by_mistake_is_refused_untouched(volume, inside):
    mount = volume().start()
    (mount / "kept").write_text("precious")
    mount.stop()
    before = tree(mount.stores[0])
    assert "an ordinary store" in volume([mount.stores[0] / inside]).refusal("--scratch")
    assert tree(mount.stores[0]) == before


def test_a_dead_volume_is_removed_and_nothing_beside_it(volume, scratch):
    mount, left = killed(volume)
    parent, elsewhere = mount.stores[0], scratch / "elsewhere"
    shutil.copytree(left, parent / "spillfs-scratch-copy")
    shutil.copytree(left, elsewhere / "spillfs-scratch-link")
    marker = elsewhere / "spillfs-scratch-link/scratch.json"
    marker.write_text(marker.read_text().replace(left.name, "spillfs-scratch-link"))
    (parent / "spillfs-scratch-link").symlink_to(marker.parent)
    (parent / "notes").write_text("mine")
    (left / "data/files/link").symlink_to(elsewhere)
    ordinary = volume([parent / "spillfs-scratch-store"]).start()
    ordinary.stop()
    os.utime(ordinary.stores[0], (0, 0))
    kept = {path: data for path, data in tree(scratch / "elsewhere").items()}
    kept |= {path: data for path, data in tree(parent).items() if not path.is_relative_to(left)}
    following = volume([parent]).start("--scratch")
    assert not mount.is_mounted() and list(following.path.iterdir()) == []
    following.stop()
    assert tree(parent) | tree(elsewhere) == kept


@needs_root
def test_what_is_another_users_or_has_a_mount_in_it_stays(volume):
    mount, left = killed(volume)
    os.chown(left, NOBODY, NOBODY)
    mount.start("--scratch").stop()
    os.chown(left, 0, 0)
    run("mount", "-t", "tmpfs", "tmpfs", left / "data/sums")
    try:
        (left / "data/sums/theirs").touch()
        assert "something is mounted at" in mount.start("--scratch").started.stderr
        assert (left / "data/sums/theirs").exists() and (left / "data/files/file").exists()
    finally:
        run("umount", left / "data/sums")


def test_a_dead_volume_is_no_store(volume):
    _, left = killed(volume)
    assert "not a spillfs store" in volume([left]).refusal()


def test_pythons_goes_with_its_process(jobs):
    script = (
        "import spillfs, sys; m = spillfs.mount(*sys.argv[1:], scratch=True, cache='8M'); print(flush=True); input()"
    )
    for ending in ("exit", "kill"):
        arguments = [sys.executable, "-c", script, jobs.home / "mnt", jobs.stores[0]]
        environment = os.environ | {"PYTHONPATH": str(REPOSITORY / "python")}
        with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
            assert process.stdout.readline() and len(jobs.leftovers()) == 3
            process.kill() if ending == "kill" else process.communicate(b"\n")
        wait_until(lambda: jobs.leftovers() == [], seconds=20 if ending == "kill" else 0)


def test_python_attaches_only_on_request(jobs, mount):
    for options in ({}, {"scratch": True}):
        with pytest.raises(spillfs.MountError, match="already"):
            spillfs.mount(mount.path, mount.stores, **options)
        with spillfs.mount(mount.path, mount.stores, attach=True, **options) as attached:
            assert attached.stats()["pid"] == mount.pid
        assert mount.is_mounted()
    with pytest.raises(spillfs.MountError, match="other stores"):
        spillfs.mount(mount.path, jobs.stores, attach=True)
    with pytest.raises(spillfs.MountError, match="ordinary store"):
        spillfs.mount(jobs.home / "mnt", mount.stores, scratch=True)


def test_ranks_that_attach_share_a_scratch_mount_until_the_last_leaves(jobs):
    first, second = (spillfs.mount(jobs.home / "mnt", jobs.stores, scratch=True, attach=True, cache="8M") for _ in "12")
    spillfs.write(first / "file", b"shared")
    first.unmount()
    assert (second / "file").read_bytes() == b"shared"
    second.unmount()
    assert jobs.leftovers() == []


def test_of_ranks_that_attach_at_once_one_makes_the_mount(volume):
    mount = volume()
    with ThreadPoolExecutor(6) as ranks:
        made = list(ranks.map(lambda _: spillfs.mount(mount.path, mount.stores, attach=True, cache="8M"), range(6)))
    mount.pid = mount.stats()["pid"]
    still_mounted = [(each.unmount(), mount.is_mounted())[1] for each in made]
    mount.pid = None
    assert not still_mounted[-1] and mount.log().count("INFO mounted") == 1
