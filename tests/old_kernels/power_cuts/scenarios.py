"""Each scenario leaves a mount at a bad moment for a power cut. Descriptors stay open on purpose."""

import os
import tempfile
import time

from old_kernels.guest import DRIVES
from old_kernels.power_cuts.contents import contents
from support.system import MIB, wait_until

FIRST_DRIVE, OTHER_DRIVE = DRIVES
SYNCED = ("directory/synced", "directory/synced-small")
UNSYNCED = ("early", "early-small", "late", "late-small")
HALF = 3 * MIB

# For each scenario's name: its function, and what each file may be afterwards.
SCENARIOS = {}


def allows(outcomes):
    def register(function):
        SCENARIOS[function.__name__] = (function, dict.fromkeys(SYNCED, {"old"}) | outcomes)
        return function

    return register


def write(path, version, *, sync):
    """Overwrites in place if the file exists."""
    with open(path, "r+b" if path.exists() else "wb") as file:
        file.write(contents(path, version))
        file.flush()
        if sync:
            os.fsync(file)


def write_synced_files(mount):
    """Comes before every scenario."""
    (mount / "directory").mkdir()
    for name in SYNCED:
        write(mount / name, "old", sync=True)


def write_first_half(mount, name, version):
    """Gives the descriptor once those bytes are on the drives."""
    before = mount.drive_bytes("written")
    descriptor = os.open(mount / name, os.O_WRONLY | os.O_CREAT)
    assert os.write(descriptor, contents(name, version)[:HALF]) == HALF
    wait_until(lambda: mount.drive_bytes("written") >= before + HALF)
    return descriptor


def commit_journal(drive):
    """As ext4 does every few seconds. Unlike `syncfs`, it leaves other files' cached data unwritten."""
    with tempfile.NamedTemporaryFile(dir=drive) as file:
        os.fsync(file)


@allows({})
def just_synced(_mount):
    """The cut follows the last `fsync` at once."""


@allows({"file": {"old", "EIO"}})
def half_overwritten(mount):
    write(mount / "file", "old", sync=True)
    write_first_half(mount, "file", "new")


@allows({"file": {"old", "new", "EIO"}})
def overwritten_closed_and_half_overwritten(mount):
    write(mount / "file", "old", sync=True)
    write(mount / "file", "new", sync=False)
    # Whatever the close recorded is now durable, and the next overwrite must not rely on the first one's mark.
    commit_journal(FIRST_DRIVE)
    write_first_half(mount, "file", "newest")


@allows({"ckpt": {"old", "new"}, "ckpt.tmp": {"new", "absent"}})
def renamed_over(mount):
    write(mount / "ckpt", "old", sync=True)
    write(mount / "ckpt.tmp", "new", sync=True)
    os.rename(mount / "ckpt.tmp", mount / "ckpt")
    # The daemon may free the replaced file's stripes in the background, and nothing says when it has.
    time.sleep(2)
    commit_journal(OTHER_DRIVE)


def write_unsynced_files(mount, behind, ahead):
    """One drive's journal stops in the middle of the first large file. The other's has everything."""
    write(mount / "early-small", "new", sync=False)
    with open(write_first_half(mount, "early", "new"), "wb") as file:
        commit_journal(behind)
        file.write(contents("early", "new")[HALF:])
    write(mount / "late", "new", sync=False)
    write(mount / "late-small", "new", sync=False)
    commit_journal(ahead)


@allows(dict.fromkeys(UNSYNCED, {"new", "empty", "absent", "EIO"}))
def never_synced_with_the_first_drive_ahead(mount):
    write_unsynced_files(mount, behind=OTHER_DRIVE, ahead=FIRST_DRIVE)


@allows(dict.fromkeys(UNSYNCED, {"new", "empty", "absent", "EIO"}))
def never_synced_with_the_first_drive_behind(mount):
    write_unsynced_files(mount, behind=FIRST_DRIVE, ahead=OTHER_DRIVE)
