"""`unmount` says who keeps a mount, and can force it."""

import errno
import os
import subprocess

import pytest

from support.system import KERNEL, MIB, NOBODY, as_user, errno_of, is_running, needs_root, noise, run, wait_until


@pytest.fixture
def sleeper():
    started = []

    def start(*prefix, **options):
        started.append(subprocess.Popen([*prefix, "sleep", "100"], **options))
        wait_until(lambda: os.readlink(f"/proc/{started[-1].pid}/exe").endswith("sleep"))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_a_busy_mount_names_its_users(mount, sleeper):
    (mount / "a\nb").write_bytes(bytes(4096))
    with open(mount / "a\nb", "rb") as file:
        reader, dweller = sleeper(stdin=file), sleeper(cwd=mount.path)
    refusal = mount.command("unmount", mount.path, check=False)
    assert refusal.returncode == 1 and mount.is_mounted() and "--force" in refusal.stderr
    assert f'process {reader.pid} ("sleep") has "{mount.path}/a\\x0ab" open' in refusal.stderr
    assert f'process {dweller.pid} ("sleep") works in "{mount.path}"' in refusal.stderr


@pytest.mark.parametrize("user", [None, pytest.param(NOBODY, marks=needs_root)])
def test_force_writes_everything_and_cuts_users_off(volume, user):
    mount = volume(user=user).start("--flush", "lazy", "--allow-other")
    (mount / "closed").write_bytes(noise(3 * MIB))
    held = os.open(mount / "closed", os.O_RDONLY)
    mount.command("unmount", "--force", mount.path)
    assert not is_running(mount.pid) and not mount.is_mounted()
    assert errno_of(os.pread, held, 1, 0) in (errno.ENOTCONN, errno.ECONNABORTED)
    # Before Linux 5.16 the kernel tells the daemon of every close.
    assert errno_of(os.close, held) == (errno.ENOTCONN if KERNEL < (5, 16) else None)
    assert as_user(user, (mount.start() / "closed").read_bytes) == noise(3 * MIB)


def test_force_ends_a_jobs_mount(jobs):
    task = jobs.start().ready()
    assert f"process {task.process.pid} " in run(jobs.binary, "unmount", task.path, check=False).stderr
    run(jobs.binary, "unmount", "--force", task.path)
    assert jobs.leftovers() == [] and task.finish() == 0


@needs_root
def test_a_container_that_holds_the_mount_is_named_and_not_waited_for_without_end(mount, sleeper):
    container = sleeper("unshare", "--mount")
    done = mount.command("unmount", mount.path, check=False)
    assert done.returncode == 1 and not mount.is_mounted()
    assert done.stderr.count(f'process {container.pid} ("sleep") has it at "{mount.path}"') == 2
    container.kill()
    mount.kill(0)
