"""The daemon's log: complete from the start, and bounded."""

import os
import re
import resource
import signal
import subprocess

import pytest

from support.system import KIB, MIB, errno_of, needs_root, wait_until

FAILURE, FLOOD = "a control command from process", 10_000
SMALL_CACHE = ("--cache", "8M")


def repeat_a_failing_command(mount, times):
    """Nobody reads the replies of a write-only session, so its failures are logged."""
    (mount / "plan").write_text("nonsense\n")
    descriptor = os.open(mount / ".spillfs/control", os.O_WRONLY)
    failures = mount.stats()["control"]["failures"]
    for _ in range(times // 100):
        os.write(descriptor, b"plan plan\n" * 100)
        failures += 100
        wait_until(lambda failures=failures: mount.stats()["control"]["failures"] == failures)
    os.close(descriptor)


def left_out(log):
    return sum(map(int, re.findall(r"left out (\d+) lines", log)))


def start_in_the_foreground(mount, stderr):
    command = [mount.binary, "mount", mount.path, *mount.store_flags, *SMALL_CACHE, "--foreground"]
    daemon = subprocess.Popen(command, stderr=stderr, env={"HOME": str(mount.home), "PATH": os.environ["PATH"]})
    mount.pid = daemon.pid
    wait_until(mount.is_mounted)
    return daemon


@pytest.mark.parametrize("flags", [(), ("--log", "log")], ids=["default", "given"])
def test_what_precedes_detaching_is_in_the_log_once(mount, flags):
    descriptors = []
    for index in range(300):
        (mount / f"file{index}").write_bytes(b"old")
        descriptors.append(os.open(mount / f"file{index}", os.O_WRONLY))
        os.write(descriptors[-1], b"n")
    mount.kill()
    for descriptor in descriptors:
        errno_of(os.close, descriptor)
    said = mount.start(*flags).started.stderr.splitlines()
    mount.stop()
    logged = ((mount.home / "log").read_text() if flags else mount.log()).splitlines()
    assert "cleared" in said[0] and all(any(f'"file{index}"' in line for line in said) for index in range(300))
    assert [line for line in logged if line in said] == said


@needs_root
def test_a_notice_is_in_the_log_once(volume, drive):
    mount = volume([drive(kind="ramfs") / "store"]).start()
    mount.stop()
    assert mount.log().count("refuses O_DIRECT") == 1


def test_a_flood_is_cut_short_and_counted(mount):
    repeat_a_failing_command(mount, FLOOD)
    wait_until(lambda: mount.log().count(FAILURE) + left_out(mount.log()) == FLOOD)
    assert 1000 < mount.log().count(FAILURE) < FLOOD / 2
    mount.stop()
    assert "unmounted" in mount.log()


def test_in_the_foreground_too_and_up_to_the_end(volume, scratch):
    mount = volume()
    with open(scratch / "stderr", "w") as stderr:
        daemon = start_in_the_foreground(mount, stderr)
    repeat_a_failing_command(mount, FLOOD)
    mount.kill(signal.SIGTERM)
    log = (scratch / "stderr").read_text()
    assert daemon.wait() == 0 and log.count(FAILURE) == FLOOD - left_out(log) < FLOOD / 2


def test_the_log_is_moved_aside_while_running(mount):
    log = mount.stores[0] / "spillfs.log"
    os.truncate(log, 16 * MIB - KIB)
    repeat_a_failing_command(mount, 100)
    old = log.with_suffix(".log.old")
    wait_until(lambda: old.exists() and log.exists() and (old.read_text() + log.read_text()).count(FAILURE) == 100)
    assert log.stat().st_size < MIB < old.stat().st_size <= 16 * MIB
    assert os.readlink(f"/proc/{mount.pid}/fd/2") == str(log)


def test_a_log_that_takes_nothing_stops_nothing(volume):
    full, limited, piped = volume().start("--log", "/dev/full", *SMALL_CACHE), volume(), volume()
    (limited.home / "log").write_bytes(bytes(10 * MIB))
    limited.start("--log", "log", *SMALL_CACHE, limits={resource.RLIMIT_FSIZE: 10 * MIB})
    daemon = start_in_the_foreground(piped, subprocess.PIPE)
    daemon.stderr.close()
    for mount in (full, limited, piped):
        repeat_a_failing_command(mount, 100)
        mount.stop()
    assert daemon.wait() == 0


def test_closing_a_file_that_is_already_gone_from_the_store_logs_no_error(volume):
    mount = volume().start("--flush", "lazy")
    # With nowhere to retain an unlinked file, the daemon deletes it before the close, and not in a race with that.
    next(mount.stores[0].rglob("unlinked")).rmdir()
    for _ in range(20):
        descriptor = os.open(mount / "file", os.O_CREAT | os.O_WRONLY)
        for _ in range(3):
            os.write(descriptor, bytes(5000))
        os.unlink(mount / "file")
        errno_of(os.close, descriptor)
    mount.stop()
    assert "): Stale file handle" not in mount.log()
