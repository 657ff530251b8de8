"""What a program expects of a directory, beyond pjdfstest and fsx."""

import errno
import fcntl
import itertools
import mmap
import os
import resource
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.system import (
    KERNEL,
    LIBC,
    MIB,
    NOBODY,
    STRANGER,
    Child,
    as_user,
    errno_of,
    needs_root,
    noise,
    run,
    wait_until,
)


@pytest.fixture(params=[None, pytest.param(NOBODY, marks=needs_root)], ids=["own", "unprivileged"])
def user(request):
    return request.param


def test_everything_survives_a_remount(volume, stores, user):
    mount, data, odd_name = volume(stores, user).start(), noise(5 * MIB + 3), os.fsdecode(b"a \n\xff")

    def make():
        (mount / "a/b").mkdir(parents=True)
        with open(os.open(mount / "a/b/file", os.O_WRONLY | os.O_CREAT, 0o444), "wb") as file:
            file.write(data)
        os.link(mount / "a/b/file", mount / odd_name)
        os.symlink("a/b/file", mount / "link")
        os.utime(mount / odd_name, ns=(5, -1_000_000_007))
        os.mkfifo(mount / "pipe", 0o640)
        for name in ("user.note", "user.spillfs", "user.spillfs.x"):
            os.setxattr(mount / "a", name, name.encode())
        (mount / "a/b").chmod(0o500)
        return os.stat(mount / odd_name).st_ino

    def check():
        status = os.stat(mount / "link")
        assert (status.st_mode & 0o7777, status.st_nlink, status.st_mtime_ns) == (0o444, 2, -1_000_000_007)
        assert (mount / odd_name).read_bytes() == data and status.st_ino == inode
        assert sorted(os.listdir(mount)) == sorted(["a", "link", "pipe", odd_name])
        assert (mount / "a/b").stat().st_mode & 0o777 == 0o500 and (mount / "pipe").is_fifo()
        values = {name: os.getxattr(mount / "a", name) for name in os.listxattr(mount / "a")}
        assert values == {name: name.encode() for name in ("user.note", "user.spillfs", "user.spillfs.x")}
        assert os.listxattr(mount / odd_name) == []

    inode = as_user(user, make)
    mount.restart()
    as_user(user, check)


@pytest.mark.parametrize("flags", [(), ("--no-checksum",)])
def test_a_file_full_of_extended_attributes_can_still_be_written(volume, stores, flags):
    mount, numbers = volume(stores).start(*flags), itertools.count()
    (mount / "file").touch()
    for size in (1000, 100, 10, 0):
        for _ in range(1000):
            if errno_of(os.setxattr, mount / "file", f"user.{next(numbers)}", bytes(size)):
                break
    names = os.listxattr(mount / "file")
    for data in (noise(MIB), b"again"):
        (mount / "file").write_bytes(data)
    assert (mount.restart() / "file").read_bytes() == b"again"
    assert names and sorted(os.listxattr(mount / "file")) == sorted(names)


def test_with_one_store_a_file_is_an_ordinary_file(mount):
    (mount / "file").write_bytes(noise(3 * MIB + 1))
    assert (mount.stores[0] / "data/files/file").read_bytes() == noise(3 * MIB + 1)


def test_an_unlinked_file_lives_until_it_is_closed(any_mount):
    with open(any_mount / "file", "w+b", buffering=0) as file:
        file.write(noise(2 * MIB))
        os.unlink(any_mount / "file")
        (any_mount / "file").write_bytes(b"successor")
        file.write(b"more")
        os.fsync(file.fileno())
        assert os.fstat(file.fileno()).st_nlink == 0
        assert os.pread(file.fileno(), 3 * MIB, 0) == noise(2 * MIB) + b"more"
        space = any_mount.stats()["space"]
        assert (space["unlinked_files"], space["unlinked_bytes"]) == (1, 2 * MIB + 4096)
    wait_until(lambda: any_mount.stats()["space"]["unlinked_files"] == 0)
    assert not os.listdir(any_mount.stores[0] / "data/unlinked")


@pytest.mark.parametrize("access", [os.O_RDONLY, os.O_WRONLY, os.O_RDWR])
def test_a_running_program_is_not_truncated(mount, access):
    program = shutil.copy(shutil.which("sleep"), mount / "sleep")
    whole = program.read_bytes()
    with subprocess.Popen([program, "100"]) as running:
        refusal, left = errno_of(os.open, program, access | os.O_TRUNC), program.read_bytes()
        running.kill()
    assert (refusal, left) == (errno.ETXTBSY, whole)
    wait_until(lambda: errno_of(lambda: os.close(os.open(program, access | os.O_TRUNC))) is None)
    assert program.read_bytes() == b""


@pytest.mark.skipif(KERNEL < (6, 1), reason="FUSE has O_TMPFILE from Linux 6.1 on")
def test_a_temporary_file_can_be_given_a_name(any_mount):
    descriptor = os.open(any_mount, os.O_TMPFILE | os.O_RDWR, 0o600)
    os.write(descriptor, b"named later")
    assert LIBC.linkat(-100, b"/proc/self/fd/%d" % descriptor, -100, bytes(any_mount / "file"), 0x400) == 0
    os.close(descriptor)
    any_mount.kill()
    assert (any_mount.start() / "file").read_bytes() == b"named later"


@pytest.mark.skipif(KERNEL < (6, 1), reason="FUSE has O_TMPFILE from Linux 6.1 on")
def test_a_temporary_file_that_is_named_after_its_close_survives_a_crash(any_mount):
    descriptor = os.open(any_mount, os.O_TMPFILE | os.O_RDWR, 0o600)
    path = os.open(f"/proc/self/fd/{descriptor}", os.O_PATH)
    os.write(descriptor, b"named later")
    os.close(descriptor)
    assert LIBC.linkat(-100, b"/proc/self/fd/%d" % path, -100, bytes(any_mount / "file"), 0x400) == 0
    any_mount.kill()
    os.close(path)
    assert (any_mount.start() / "file").read_bytes() == b"named later"


def test_an_open_file_outlives_the_one_name_it_was_known_by(volume, stores):
    mount = volume(stores).start()
    (mount / "first").write_bytes(b"data")
    os.link(mount / "first", mount / "second")
    with open(mount.restart() / "first", "r+b", buffering=0) as file:
        os.unlink(mount / "first")
        file.write(b"DA")
        assert os.fstat(file.fileno()).st_nlink == 1
    assert ((mount / "second").read_bytes(), (mount / "second").stat().st_nlink) == (b"DAta", 1)


def test_a_reader_always_finds_one_whole_version_under_renames(any_mount):
    def replace():
        for version in range(300):
            (any_mount / "draft").write_bytes(bytes([version % 256]) * 10_000)
            os.rename(any_mount / "draft", any_mount / "file")

    (any_mount / "file").write_bytes(bytes(10_000))
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(replace)
        while not writer.done():
            data = (any_mount / "file").read_bytes()
            assert data == data[:1] * 10_000
        writer.result()


def test_exchange_swaps_two_open_files(any_mount):
    first, second = any_mount / "first", any_mount / "second"
    with open(first, "wb") as one, open(second, "wb") as two:
        assert (
            LIBC.syscall(316 if os.uname().machine == "x86_64" else 276, -100, bytes(first), -100, bytes(second), 2)
            == 0
        )
        one.write(b"1"), two.write(b"2")
    assert (first.read_bytes(), second.read_bytes()) == (b"2", b"1")


def test_appends_from_several_processes_are_all_kept(any_mount):
    def append(letter):
        descriptor = os.open(any_mount / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        for _ in range(300):
            os.write(descriptor, letter * 99 + b"\n")
        os.close(descriptor)

    for child in [Child(lambda letter=letter: append(letter)) for letter in (b"a", b"b", b"c")]:
        child.result()
    assert sorted((any_mount / "log").read_bytes().split()) == [b"a" * 99] * 300 + [b"b" * 99] * 300 + [b"c" * 99] * 300


def test_holes_take_no_space_and_can_be_found(any_mount):
    with open(any_mount / "sparse", "wb") as file:
        file.seek(1 << 34)
        file.write(b"end")
    with open(any_mount.restart() / "sparse", "rb") as file:
        assert os.fstat(file.fileno()).st_blocks == 8
        assert os.lseek(file.fileno(), 0, os.SEEK_DATA) == 1 << 34
        assert os.pread(file.fileno(), 10, (1 << 34) - 2) == b"\0\0end"


def test_fallocate_reserves_with_and_without_growing(any_mount):
    run("fallocate", "-l", "5M", any_mount / "grown")
    (any_mount / "kept").write_bytes(b"")
    run("fallocate", "--keep-size", "-l", "6M", any_mount / "kept")
    statuses = [os.stat(any_mount / name) for name in ("grown", "kept")]
    assert [(status.st_size, status.st_blocks * 512) for status in statuses] == [(5 * MIB, 5 * MIB), (0, 6 * MIB)]


@pytest.mark.coherence
def test_buffered_direct_and_mapped_access_agree(any_mount):
    (any_mount / "file").write_bytes(bytes(MIB))
    plain, direct = (os.open(any_mount / "file", os.O_RDWR | flags) for flags in (0, os.O_DIRECT))
    with mmap.mmap(plain, MIB) as shared, mmap.mmap(plain, MIB, mmap.MAP_PRIVATE) as private:
        shared[10:13] = b"map"
        assert os.pread(plain, 3, 10) == os.pread(direct, 3, 10) == b"map"
        os.pwrite(direct, b"dir", 11)
        assert shared[10:14] == b"mdir"
        private[10:11] = b"P"
        os.pwrite(plain, b"buf", 5000)
        assert (shared[5000:5003], os.pread(direct, 1, 10)) == (b"buf", b"m")
        os.close(plain), os.close(direct)
        shared[100:105] = b"after"
    assert (any_mount.restart() / "file").read_bytes()[100:105] == b"after"


def test_locks_exclude_other_processes(mount):
    def try_both():
        with open(mount / "file", "r+b") as other:
            return [errno_of(lock, other, fcntl.LOCK_EX | fcntl.LOCK_NB) for lock in (fcntl.flock, fcntl.lockf)]

    with open(mount / "file", "w+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX), fcntl.lockf(file, fcntl.LOCK_EX)
        assert Child(try_both).result() == [errno.EAGAIN] * 2


def test_a_listing_is_stable_while_names_come_and_go(mount):
    names = {f"{index:0100}" for index in range(2000)}
    for name in names:
        (mount / name).touch()
    seen = []
    for item in os.scandir(mount):
        seen.append(item.name)
        os.rename(item.path, item.path + "+")
    assert sorted(seen) == sorted(names)


def test_the_special_directory_is_unlisted_and_cannot_be_changed(mount):
    (mount / "file").touch()
    assert os.listdir(mount) == ["file"]
    assert sorted(os.listdir(mount / ".spillfs")) == ["control", "metrics", "sitecustomize.py", "stats", "trace"]
    assert errno_of(shutil.rmtree, mount / ".spillfs") and errno_of(os.rename, mount / ".spillfs", mount / "x")
    assert errno_of(open, mount / ".spillfs/stats", "w") and errno_of(open, mount / ".spillfs/new", "w")
    assert os.statvfs(mount).f_bsize == 4096


def test_a_stored_file_with_the_special_name_hides_it_until_it_is_removed(mount):
    (mount / "directory").mkdir()
    (mount / "directory/stored").write_text("from an earlier release")
    mount.stop()
    (mount.stores[0] / "data/files/directory/stored").rename(mount.stores[0] / "data/files/directory/.spillfs")
    special = mount.start() / "directory/.spillfs"
    assert special.read_text() == "from an earlier release"
    special.unlink()
    assert (special / "stats").read_text() and os.listdir(special.parent) == []
    special.parent.rmdir()


def test_a_tree_deeper_than_any_path(volume):
    mount = volume().start(limits={resource.RLIMIT_NOFILE: 256})
    directory = os.open(mount, os.O_RDONLY)
    for _ in range(1500):
        os.mkdir("level", dir_fd=directory)
        directory, above = os.open("level", os.O_RDONLY, dir_fd=directory), directory
        os.close(above)
    os.close(os.open("file", os.O_WRONLY | os.O_CREAT, dir_fd=directory))
    os.close(directory)
    mount.kill()
    assert run("find", mount.start().path, "-name", "file", "-printf", "%d").stdout == "1501"


def test_a_write_with_o_sync_is_durable_when_it_returns(volume):
    mount = volume().start("--flush", "lazy")
    descriptor = os.open(mount / "file", os.O_WRONLY | os.O_CREAT | os.O_DSYNC)
    os.write(descriptor, b"durable")
    mount.kill()
    errno_of(os.close, descriptor)
    assert (mount.start() / "file").read_bytes() == b"durable"


def test_a_link_planted_in_the_store_is_not_followed(mount, scratch):
    (mount / "directory").mkdir()
    (scratch / "outside").mkdir()
    (scratch / "outside/secret").write_text("secret")
    mount.stop()
    (mount.stores[0] / "data/files/directory").rmdir()
    (mount.stores[0] / "data/files/directory").symlink_to(scratch / "outside")
    assert (mount.start() / "directory").is_symlink()
    assert "outside the mount" in mount.ctl("prefetch", "directory/secret", check=False).stderr


@needs_root
def test_only_the_mounting_user_gets_in_by_default(volume):
    mount = volume(user=NOBODY).start()
    for path in (mount.path, mount / ".spillfs/control", mount.stores[0] / "data/files"):
        assert as_user(STRANGER, lambda path=path: errno_of(os.open, path, os.O_RDONLY)) == errno.EACCES


@needs_root
def test_with_allow_other_permissions_apply(volume, stores, user):
    mount = volume(stores, user).start("--allow-other")
    as_user(user, lambda: (mount.path.chmod(0o1777), (mount / "private").touch(0o600), (mount / "public").touch(0o644)))

    def intrude():
        (mount / "mine").write_bytes(b"mine")
        (mount / "mine").chmod(0o4700)
        attempts = [
            (open, "private"),
            (os.unlink, "public"),
            (lambda path: path.write_bytes(b""), "public"),
            (open, ".spillfs/trace"),
        ]
        return [errno_of(action, mount / name) for action, name in attempts]

    assert as_user(STRANGER, intrude) == [errno.EACCES, errno.EPERM, errno.EACCES, errno.EACCES]
    status = (mount.restart("--allow-other") / "mine").stat()
    assert (status.st_uid, status.st_mode & 0o7777) == (STRANGER, 0o4700)
    as_user(STRANGER, lambda: (mount / "mine").write_bytes(b"changed"))
    assert (mount / "mine").stat().st_mode & 0o7777 == 0o700
