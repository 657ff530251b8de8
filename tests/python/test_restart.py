"""A job outlasts a restart of the daemon, or hears that its data is gone."""

import errno
import shutil
import signal
import threading
import time
import warnings

import pytest

import spillfs
from spillfs import aio
from support.system import MIB, errno_of, noise

pytestmark = pytest.mark.filterwarnings("ignore:spillfs.*waiting up to")


@pytest.fixture(autouse=True)
def the_usual_patience(monkeypatch):
    monkeypatch.delenv("SPILLFS_RESTART_TIMEOUT", raising=False)


def filled(seed, size=MIB):
    buffer = spillfs.default_pool().allocate(size)
    buffer.data[:] = noise(size, seed)
    return buffer


def test_a_loop_goes_on_through_restarts_with_every_byte_right(volume):
    mount, handle = volume(2).start("--flush", "lazy"), aio.aio_handle()

    def restart_thrice():
        for _ in range(3):
            time.sleep(0.2)
            mount.kill(signal.SIGTERM)
            mount.start("--flush", "lazy")

    restarts, step, back = threading.Thread(target=restart_thrice), 0, [filled(0) for _ in range(6)]
    spillfs.write(mount / "constant", filled(1))
    restarts.start()
    try:
        while restarts.is_alive():
            step += 1
            for index, buffer in enumerate(back):
                handle.async_pwrite(filled(-step), mount / f"file{index}")
                handle.async_pwrite(filled(step * 10 + index), mount / f"file{index}")
                handle.async_pread(buffer, mount / f"file{index}")
            future = spillfs.read_async(mount / "constant", constant := filled(0))
            assert handle.wait() == 18 and future.result() and constant.data == noise(MIB, 1)
            assert all(buffer.data == noise(MIB, step * 10 + index) for index, buffer in enumerate(back))
            spillfs.step(mount)
    finally:
        restarts.join()
    assert spillfs.write(mount / "after", back[0]).route != "file"


@pytest.mark.parametrize("as_future", [False, True])
def test_a_transfer_that_was_sent_is_repeated(mount, as_future):
    buffer, handle = filled(0, 64 * MIB), aio.aio_handle(block_size=4096, queue_depth=1)
    spillfs.write(mount / "file", buffer)
    buffer.data[:] = bytes(64 * MIB)
    handle.async_pread(buffer, mount / "file")
    future = handle._pending[0].future() if as_future else None
    mount.kill()
    mount.start()
    assert future.result() if as_future else handle.wait()
    assert buffer.data == noise(64 * MIB) and mount.stats()["transfers"]["read_bytes"] == 64 * MIB


@pytest.mark.parametrize("direction", ["read", "write"])
def test_a_transfer_on_an_expendable_file_is_repeated(volume, direction):
    mount, handle = volume().start("--expendable", "kv"), aio.aio_handle(block_size=4096, queue_depth=1)
    (mount / "kv/earlier").touch()
    buffer, data = filled(1, 64 * MIB), noise(64 * MIB)
    (mount / "kv/file").write_bytes(data)
    mount.ctl("evict", "kv/file")
    (handle.async_pread if direction == "read" else handle.async_pwrite)(buffer, mount / "kv/file")
    mount.kill()
    mount.start()
    assert handle.wait() == 1
    assert (mount / "kv/file").read_bytes() == buffer.data == (data if direction == "read" else noise(64 * MIB, 1))


def test_the_wait_is_bounded_once_for_all(mount, monkeypatch):
    monkeypatch.setenv("SPILLFS_RESTART_TIMEOUT", "0.3s")
    spillfs.write(mount / "file", b"data")
    mount.kill(signal.SIGTERM)
    with pytest.warns(RuntimeWarning, match="waiting up to 0.3 s") as caught:
        assert {errno_of(spillfs.write, mount / "file", b"data") for _ in range(1000)} == {errno.ENOTCONN}
    assert len(caught) == 1


def test_data_that_a_crash_lost_is_an_error(volume):
    mount = volume().start("--flush", "lazy")
    spillfs.write(mount / "file", filled(1))
    mount.kill()
    assert errno_of(spillfs.read, mount.start() / "file", filled(0)) == errno.EIO


@pytest.mark.parametrize("flags", [(), ("--scratch",)], ids=["wiped", "scratch"])
def test_another_volume_is_an_error_until_the_program_accepts_it(volume, flags):
    mount = volume().start(*flags)
    spillfs.write(mount / "file", filled(1))
    mount.kill(signal.SIGTERM)
    shutil.rmtree(mount.stores[0])
    mount.start(*flags)
    assert errno_of(aio.aio_handle().sync_pread, filled(0), mount / "file") == errno.ESTALE
    (mount / "file").write_bytes(noise(MIB, 2))
    assert errno_of(spillfs.read, mount / "file", bytearray(MIB)) == errno.ESTALE
    spillfs.disconnect(mount)
    assert spillfs.read(mount / "file", bytearray(MIB)).nbytes == MIB


def test_a_scratch_volume_is_not_waited_for(volume):
    mount = volume().start("--scratch")
    spillfs.write(mount / "file", filled(1))
    mount.kill(signal.SIGTERM)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert errno_of(spillfs.read, mount / "file", filled(0)) == errno.ENOTCONN
