"""Mounting, unmounting, refusals, and the scripts around them."""

import contextlib
import errno
import json
import mmap
import os
import shutil
import signal
import socket
import subprocess

import pytest

from support.system import MIB, REPOSITORY, errno_of, needs_root, noise, run, wait_until

SCRIPTS = REPOSITORY / "mount-scripts"
DATA = noise(20 * MIB + 1)


def test_the_default_store_is_the_users_own_and_lasts(volume):
    mount = volume(stores=0).start()
    (mount / "file").write_bytes(b"kept")
    assert mount.stats()["stores"][0]["path"].startswith(f"{mount.home}/.local/share/spillfs/")
    assert (mount.restart() / "file").read_bytes() == b"kept"


@pytest.mark.parametrize("ending", ["unmount", "umount", signal.SIGTERM, signal.SIGINT])
def test_every_orderly_ending_writes_everything_out(volume, stores, ending):
    mount = volume(stores).start("--flush", "LAZY")
    (mount / "file").write_bytes(DATA)
    assert mount.drive_bytes("written") == 0
    if ending == "unmount":
        mount.stop()
    elif ending == "umount":
        run("fusermount3", "-u", mount.path)
    else:
        mount.kill(ending)
    assert not mount.is_mounted()
    assert (mount.start() / "file").read_bytes() == DATA


def test_sigterm_saves_what_open_and_mapped_files_hold(mount):
    descriptor = os.open(mount / "file", os.O_RDWR | os.O_CREAT)
    os.write(descriptor, b"written")
    with mmap.mmap(descriptor, 7) as mapped:
        mapped[:1] = b"W"
        assert "busy" in mount.command("unmount", mount.path, check=False).stderr
        mount.kill(signal.SIGTERM)
    errno_of(os.close, descriptor)
    assert (mount.start() / "file").read_bytes() == b"Written"


def test_a_dead_mount_is_cleared(mount):
    mount.kill()
    # The kernel ends the connection a moment after the process, and aborts what was asked in between.
    errno_of(os.statvfs, mount)
    assert errno_of(os.statvfs, mount) == errno.ENOTCONN
    assert "cleared" in mount.start().started.stderr
    mount.kill()
    mount.command("unmount", f"{mount.path}/")
    assert not mount.is_mounted()


@pytest.mark.parametrize(
    "flags, cause",
    [
        (("--cache", "lots"), "not a size"),
        (("--cache", "0"), "must hold 4 blocks"),
        (("--cache", "900T"), "of memory"),
        (("--block-size", "3000"), "power of two"),
        (("--queue-depth", "0"), "1..=4096"),
        (("--capacity", "5"), "at least 64K"),
        (("--store", "mnt/inside"), "inside the mountpoint"),
        (("--store", "."), "mountpoint is inside it"),
        (("--store", "store0"), "given twice"),
    ],
)
def test_nonsense_is_refused_with_its_cause(volume, flags, cause):
    mount = volume()
    assert cause in mount.refusal(*flags)
    assert not mount.stores[0].exists()


@pytest.mark.parametrize(
    "store, cause",
    [
        ("{home}/a:{home}/b", "a colon"),
        ("a,b", "a comma"),
        ("new/a;b", "a semicolon"),
        ("{home}/a {home}/b", "a space before a slash"),
        ("~/spill", "a ~"),
        ("$SCRATCH/spill", "a $VARIABLE"),
        ("new/spill-${{USER}}", "a $VARIABLE"),
    ],
)
def test_a_mistyped_store_is_refused_before_anything_is_made(volume, store, cause):
    mount = volume()
    store = store.format(home=mount.home)
    assert cause in mount.refusal("--store", store)
    done = mount.command("doctor", "--store", store, check=False)
    assert done.returncode == 1 and cause in done.stdout and "make the directory first" in done.stdout
    assert os.listdir(mount.home) == []


def test_odd_names_that_exist_and_missing_parents_are_fine(volume, scratch):
    (scratch / "a:b,$C").mkdir()
    mount = volume([scratch / "a:b,$C/my drive/new store"]).start()
    assert (mount.stores[0] / "spillfs.json").exists()


def test_mount_says_which_stores_it_made_or_found(volume):
    mount = volume(stores=2).start()
    made, found = (
        f'{what} volume in stores "{mount.stores[0]}", "{mount.stores[1]}"\n'
        for what in ("made a new", "found an existing")
    )
    assert made in mount.started.stderr and found not in mount.started.stderr
    assert found in mount.restart().started.stderr and made not in mount.started.stderr
    assert (mount.log().count(made), mount.log().count(found)) == (1, 1)


def test_a_store_or_a_mountpoint_in_use_is_refused(mount, volume):
    assert f"in use by process {mount.pid}, mounted at" in volume(mount.stores).refusal()
    assert "mounted there already" in mount.refusal()


def test_other_peoples_files_are_never_touched(volume):
    mount = volume()
    for directory in (mount.path, mount.stores[0]):
        directory.mkdir()
        (directory / "data").write_text("theirs")
    assert 'holds "data"' in mount.refusal()
    assert os.listdir(mount.stores[0]) == ["data"]
    shutil.rmtree(mount.stores[0])
    assert "is not empty" in mount.start().started.stderr
    mount.stop()
    assert (mount / "data").read_text() == "theirs"


@pytest.mark.parametrize("change, cause", [({"format": 3}, "format version 3"), ({"index": 5}, "damaged")])
def test_a_store_that_cannot_be_understood_is_refused(mount, change, cause):
    mount.stop()
    manifest = mount.stores[0] / "spillfs.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert cause in mount.refusal()


@needs_root
def test_a_missing_fuse_device_is_named(volume):
    without_devices = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /dev && exec "$@"', "sh"]
    assert "modprobe fuse" in volume().refusal(prefix=without_devices)


def test_a_read_only_mount_refuses_changes(mount):
    (mount / "file").write_bytes(b"kept")
    mount.restart("--read-only")
    assert errno_of(open, mount / "file", "w") == errno.EROFS
    assert (mount / "file").read_bytes() == b"kept"
    mount.stop()


def test_in_the_foreground_it_tells_systemd_when_it_is_ready(volume, scratch):
    mount = volume()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(scratch / "notify"))
        command = [mount.binary, "mount", mount.path, *mount.store_flags, "--cache=8M", "--foreground"]
        daemon = subprocess.Popen(command, env={"NOTIFY_SOCKET": str(scratch / "notify"), "HOME": str(scratch)})
        mount.pid = daemon.pid
        assert systemd.recv(100) == b"READY=1" and mount.is_mounted()
    mount.kill(signal.SIGTERM)
    assert daemon.wait() == 0


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_the_unit_file_is_valid(scratch, binary):
    unit = scratch / "spillfs@mnt-spill.service"
    unit.write_text((SCRIPTS / "spillfs@.service").read_text().replace("/usr/local/bin/spillfs", str(binary)))
    assert "spillfs" not in run("systemd-analyze", "verify", unit).stderr


@needs_root
def test_fstab_options_go_through_the_helper(volume, scratch, binary):
    mount = volume(stores=2)
    mount.path.mkdir()
    options = "defaults,nofail,Cache=16m,flush=lazy,allow_other,x-systemd.automount"
    (scratch / "fstab").write_text(f"{mount.stores[0]}:{mount.stores[1]} {mount.path} spillfs {options} 0 0\n")
    with contextlib.ExitStack() as stack:
        # mount(8) looks for helpers in /sbin, and gives them no PATH.
        for program, place in ((SCRIPTS / "mount.spillfs", "/usr/sbin"), (binary, "/usr/local/bin")):
            extra = scratch / program.name
            extra.mkdir()
            shutil.copy(program, extra)
            run("mount", "-t", "overlay", "overlay", "-o", f"lowerdir={extra}:{place}", place)
            stack.callback(run, "umount", "-l", place)
        refused = run("mount", "-t", "spillfs", "-o", "cash=1G", mount.stores[0], mount.path, check=False)
        assert "--cash" in refused.stderr
        for _ in range(2):
            run("mount", "--all", "--fstab", scratch / "fstab", env=os.environ | {"HOME": str(scratch)})
    stats = mount.stats()
    mount.pid = stats["pid"]
    assert (stats["cache"]["size_bytes"], stats["modes"]["flush"], len(stats["stores"])) == (16 * MIB, "lazy", 2)


def test_validate_passes_on_a_mount_and_leaves_nothing(any_mount, scratch):
    assert run(SCRIPTS / "validate.sh", any_mount.path).stdout.endswith("10 passed, 0 failed\n")
    wait_until(lambda: not os.listdir(any_mount))
    assert run(SCRIPTS / "validate.sh", scratch, check=False).returncode == 2


def test_validate_fails_on_a_mount_that_cannot_hold_its_files(volume):
    done = run(SCRIPTS / "validate.sh", volume().start("--capacity", "1M").path, check=False)
    assert done.returncode == 1 and "FAILED  a copy" in done.stdout
