"""DeepSpeed's contract, and the weak spots that we do not share."""

import os

import pytest
import torch

import spillfs
from spillfs import aio
from support.system import MIB

EXAMPLE = torch.empty(0, dtype=torch.uint8)


@pytest.fixture(params=[aio.aio_handle, aio.gds_handle])
def handle(request):
    return request.param()


def locked(size, handle=None):
    return (handle or aio.aio_handle()).new_cpu_locked_tensor(size, EXAMPLE).random_()


def test_parameters_come_back():
    def described(handle):
        names = ("block_size", "queue_depth", "single_submit", "overlap_events", "intra_op_parallelism", "alignment")
        return [getattr(handle, f"get_{name}")() for name in names]

    assert described(aio.aio_handle()) == [MIB, 128, False, False, 1, 512]
    assert described(aio.aio_handle(1000, 8, True, True, 4)) == [1000, 8, True, True, 4, 2048]


@pytest.mark.parametrize("make", [locked, lambda size: locked(size).clone()], ids=["locked", "ordinary"])
def test_return_counts(handle, mount, make):
    data, into, path = make(MIB + 3), make(MIB + 3), mount / "file"
    assert [handle.write(data, path, True), handle.read(into, str(path), True), handle.wait()] == [0, 0, 0]
    assert torch.equal(data, into)
    assert [handle.async_pwrite(data, path, 5), handle.async_pread(into, path), handle.sync_pread(into, path, 5)] == [
        0,
        0,
        3,
    ]
    assert [handle.pwrite(data, path, False, True), handle.pread(into, path, True, **{"async": False})] == [0, 2]
    descriptor = os.open(path, os.O_WRONLY | os.O_DIRECT | os.O_APPEND)
    assert handle.async_pwrite(data[:7], descriptor, file_offset=1) == 0
    os.close(descriptor)
    assert (handle.wait(), handle.sync_pwrite(data[:0], path), path.stat().st_size) == (1, 1, MIB + 8)
    assert path.read_bytes()[1:8] == bytes(data[:7]) and path.stat().st_mode & 0o777 == 0o600
    missing = [handle.async_pread(into, mount / "absent"), handle.sync_pwrite(data, mount / "absent/file")]
    assert (missing, handle.read(into, mount / "absent", False), handle.wait()) == ([-1, -1], -1, 0)


def test_module_functions(mount):
    data, into, copy = locked(5000), torch.zeros(5000, dtype=torch.uint8), torch.zeros(5000, 2, dtype=torch.uint8)[:, 0]
    settings = (mount / "file", 4096, 2, False, True, True)
    assert [aio.aio_write(data, *settings), aio.aio_read(into, *settings), aio.deepspeed_memcpy(copy, into)] == [
        0,
        0,
        0,
    ]
    assert torch.equal(copy, data)


def test_locked_tensors(handle):
    tensor = handle.new_cpu_locked_tensor(1000, torch.empty(0, dtype=torch.bfloat16))
    assert (tensor.shape, tensor.dtype, tensor.data_ptr() % 4096) == ((1000,), torch.bfloat16, 0)
    assert aio.aio_handle().is_pinned(tensor[5:9]) and not handle.is_pinned(tensor.clone())
    assert [handle.free_cpu_locked_tensor(victim) for victim in (tensor[1:], tensor.clone(), tensor, tensor)] == [
        False,
        False,
        True,
        False,
    ]
    assert not handle.is_pinned(tensor) and handle.new_cpu_locked_tensor(0, EXAMPLE).numel() == 0


def test_a_failure_raises_once_everything_is_over(handle, mount):
    data = locked(MIB)
    handle.sync_pwrite(data, mount / "short")
    handle.async_pread(locked(MIB), mount / "short", 1), handle.async_pwrite(data, mount / "fine")
    with pytest.raises(RuntimeError, match="short") as failure:
        handle.wait()
    assert isinstance(failure.value, OSError) and handle.wait() == 0
    assert (mount / "fine").read_bytes() == data.numpy().tobytes()


def test_a_busy_handle_can_be_dropped(mount):
    data = locked(8 * MIB)
    for index in range(5):
        aio.aio_handle().async_pwrite(data.clone() if index % 2 else data, mount / "file", index * 8 * MIB)
    into = locked(40 * MIB)
    spillfs.read(mount / "file", into)
    assert torch.equal(into, data.repeat(5))


def test_parameters_shape_a_zero_copy_transfer(volume):
    mount, handle = volume().start("--io-threads", "1"), aio.aio_handle(128 << 10, 2, False, True, 2)
    handle.sync_pwrite(locked(8 * MIB), mount / "file")
    stats = mount.stats()
    assert (handle.last_route, stats["stores"][0]["writes"]) == ("zero-copy", 64) and stats["engine"][
        "peak_in_flight"
    ] <= 4


@pytest.mark.parametrize("single_submit, calls", [(True, 64), (False, 16)])
def test_parameters_shape_file_io(mount, single_submit, calls):
    aio.aio_handle(64 << 10, 16, single_submit, False, 1).sync_pwrite(bytes(4 * MIB), mount / "file")
    assert mount.stats()["mount"]["writes"] == calls


def test_validate_notices_a_difference(scratch, monkeypatch):
    real_write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, view, offset: real_write(descriptor, bytes(len(view)), offset))
    assert aio.aio_handle().write(b"data", scratch / "file", False) == 0
    with pytest.raises(spillfs.TransferError, match="validation failed"):
        aio.aio_handle().write(b"data", scratch / "file", True)
