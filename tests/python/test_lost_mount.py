"""A path that was once on a mount never leads to the directory under it."""

import errno
import os
import signal

import pytest

import spillfs
import spillfs.aio
from spillfs._control import location
from spillfs._transfer import route
from spillfs.torch import Offloader
from support.system import Child, run


def pooled(data):
    buffer = spillfs.default_pool().allocate(len(data))
    buffer.data[:] = data
    return buffer.data


def assert_refused(action, *arguments, cause="mount"):
    with pytest.raises(spillfs.TransferError) as failure:
        action(*arguments)
    assert failure.value.errno == errno.ENOTCONN and cause in failure.value.strerror, failure.value


def assert_everything_is_refused(path):
    handle = spillfs.aio.aio_handle()
    for memory in (bytearray(b"step 2"), pooled(b"step 2")):
        for transfer in (spillfs.write, spillfs.read, spillfs.write_async):
            assert_refused(transfer, path, memory)
        for transfer in (handle.sync_pwrite, handle.async_pread):
            assert_refused(transfer, memory, path)
    for command in (spillfs.flush, spillfs.label, spillfs.stats, spillfs.step):
        assert_refused(command, path)


@pytest.mark.parametrize("memory", [bytes, pooled])
def test_nothing_falls_through_and_a_new_mount_works(mount, scratch, monkeypatch, memory):
    monkeypatch.chdir(mount.home)
    (scratch / "to-file").symlink_to(mount / "file")
    (scratch / "to-link").symlink_to("to-file")
    (scratch / "to-mount").symlink_to(mount.path)
    (scratch / "to-below").symlink_to(mount / "a/b")
    spillfs.write(mount / "file", memory(b"step 1"))
    mount.kill(signal.SIGTERM)
    for path in (mount / "file", mount / "a/b/c", "mnt/file", "../to-link", "../to-mount/new", "../to-below/c"):
        assert_everything_is_refused(path)
    Child(lambda: assert_everything_is_refused(mount / "file")).result()
    assert_refused(Offloader, mount / "a/b", "1M", cause=f"{mount.path} is gone")
    assert os.listdir(mount) == []
    mount.path.rmdir()
    assert_everything_is_refused(mount / "file")
    assert_everything_is_refused("mnt")
    spillfs.write(scratch / "beside", b"unaffected")
    mount.start()
    spillfs.read(scratch / "to-link", into := bytearray(6))
    assert into == b"step 1" and spillfs.write(mount / "file", pooled(bytes(8192))).route == "zero-copy"


def test_what_the_bare_directory_holds_is_neither_read_nor_changed(mount, scratch):
    spillfs.step(mount)
    mount.kill(signal.SIGTERM)
    (mount / "file").write_bytes(b"hidden")
    (scratch / "outside").write_bytes(b"hidden")
    (mount / "link").symlink_to(scratch / "outside")
    for name in ("file", "file/below", "link"):
        assert_everything_is_refused(mount / name)
    with open(mount / "file", "r+b") as opened:
        assert_refused(spillfs.write, opened, b"step 2")
        mount.start()
        assert_refused(spillfs.write, opened, b"step 2", cause="under the spillfs mount")
        assert opened.read() == b"hidden"


def test_mounting_counts_as_use(binary, scratch, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(scratch))
    with spillfs.mount(scratch / "mnt", scratch / "store", cache="16M") as mount:
        pass
    assert_everything_is_refused(mount / "file")


def test_a_dead_mount_is_named_and_counts_as_used(mount):
    mount.kill()
    assert_refused(spillfs.write, mount / "file", b"step 1", cause="is gone")
    run("fusermount3", "-uz", mount.path)
    assert_everything_is_refused(mount / "file")


@pytest.mark.parametrize("ending", ["detached", "stopped"])
def test_a_working_directory_in_a_detached_mount(mount, scratch, monkeypatch, ending):
    # Once it is detached, the kernel gives this file's path as that of the one outside.
    inside = mount.path.joinpath(*scratch.parts[1:])
    inside.mkdir(parents=True)
    (scratch / "file").write_bytes(b"outside")
    monkeypatch.chdir(inside)
    spillfs.write("file", b"step 1")
    run("fusermount3", "-uz", mount.path) if ending == "detached" else mount.kill(signal.SIGTERM)
    for name in ("file", "new", "a/b"):
        assert_everything_is_refused(name)
    assert_refused(Offloader, "activations", "1M")
    assert (scratch / "file").read_bytes() == b"outside"


def test_a_working_directory_under_the_mount(mount, monkeypatch):
    mount.stop()
    monkeypatch.chdir(mount)
    bare = os.open(".", os.O_RDONLY)
    mount.start()
    assert_everything_is_refused("file")
    assert os.listdir(bare) == []
    os.close(bare)


@pytest.mark.parametrize("module, function", [(location, "_create"), (route, "connection_if_available")])
@pytest.mark.parametrize("has_session", [False, True])
def test_a_mount_that_goes_in_the_middle_of_a_call(mount, monkeypatch, module, function, has_session):
    original = getattr(module, function)

    def after_the_mount_has_gone(*arguments):
        mount.kill(signal.SIGTERM)
        if function != "_create":
            (mount / "file").touch()
        return original(*arguments)

    if has_session:
        spillfs.step(mount)
    monkeypatch.setattr(module, function, after_the_mount_has_gone)
    assert_refused(spillfs.write, mount / "file", b"step 1")
    assert [path.stat().st_size for path in mount.path.iterdir()] == ([] if function == "_create" else [0])
