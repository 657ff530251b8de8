"""A slower route warns once, shows in the stats and the doctor, and is an error on request."""

import errno
import resource
import warnings

import pytest
import torch

import spillfs
from spillfs import aio
from support.system import MIB, errno_of, noise, wait_until


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr("spillfs._base.errors._warned", set())


def pooled(skip=0):
    return spillfs.default_pool().allocate(MIB + skip).data[skip:]


@pytest.mark.parametrize(
    "cause, make, route, fix",
    [
        ("private-memory", lambda: bytearray(MIB), "file", "default_pool"),
        ("private-memory", lambda: spillfs.default_pool().tensor((512, 512)).T, "file", "default_pool"),
        ("unaligned", lambda: pooled(skip=3), "cache", "multiples of 4096"),
    ],
)
def test_each_cause_is_reported_once_with_its_fix(mount, cause, make, route, fix):
    with pytest.warns(spillfs.SlowRouteWarning, match=fix) as caught:
        assert {spillfs.write(mount / f"file{index}", make()).route for index in range(3)} == {route}
    assert [warning.filename for warning in caught] == [__file__]
    stats = mount.stats()
    assert [name for name, count in stats["fallbacks"].items() if count] == [cause]
    assert sum(fix in notice for notice in stats["notices"]) == 1 and fix in mount.command("doctor", mount.path).stdout
    assert f'spillfs_fallbacks_total{{cause="{cause}"}}' in (mount / ".spillfs/metrics").read_text()


def test_aio_tolerates_unaligned_transfers_while_they_are_the_fewer(mount, monkeypatch):
    monkeypatch.setenv("SPILLFS_STRICT", "1")
    write = aio.aio_handle().sync_pwrite
    assert [errno_of(write, pooled(skip), mount / "file") for skip in (0, 0, 3, 3, 3)] == [None] * 4 + [errno.ENOTSUP]


def test_a_limit_is_reported_and_passes(volume):
    mount = volume().start(limits={resource.RLIMIT_NOFILE: 200})
    tensors = [torch.zeros(4096).share_memory_() for _ in range(26)]
    registrations = list(map(spillfs.register, tensors))
    with pytest.warns(spillfs.SlowRouteWarning, match="ulimit -n"):
        assert [spillfs.write(mount / "file", one).route for one in tensors] == ["zero-copy"] * 25 + ["file"]
    registrations[0].close()
    wait_until(lambda: spillfs.write(mount / "file", tensors[-1]).route == "zero-copy")
    assert mount.stats()["fallbacks"]["limit"] == 1
    for registration in registrations:
        registration.close()


def test_a_read_only_mount_says_why_it_is_slower(mount):
    (mount / "file").write_bytes(noise(MIB))
    with pytest.warns(spillfs.SlowRouteWarning, match="--read-only"):
        assert spillfs.read(mount.restart("--read-only") / "file", pooled()).route == "file"


def test_the_best_route_for_the_case_is_no_fallback(mount, scratch):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        spillfs.write(mount / "pooled", pooled())
        spillfs.write(mount / "tiny", b"less than a page")
        spillfs.write(scratch / "elsewhere", bytes(MIB))
    assert not any(mount.stats()["fallbacks"].values())


@pytest.mark.parametrize("setting", ["1", " True\r"])
def test_strict_makes_it_an_error_that_leaves_no_file(mount, scratch, monkeypatch, setting):
    monkeypatch.setenv("SPILLFS_STRICT", setting)
    assert errno_of(spillfs.write, mount / "file", bytes(MIB)) == errno.ENOTSUP
    assert errno_of(spillfs.write, mount / "file", pooled(), offset=1) == errno.ENOTSUP
    assert errno_of(aio.aio_handle().sync_pwrite, pooled(), scratch / "file") == errno.EXDEV
    assert errno_of(spillfs.read, __file__, bytearray(1)) == errno.EXDEV
    assert not (mount / "file").exists() and not (scratch / "file").exists()
    assert spillfs.write(mount / "file", pooled()).route == "zero-copy"


def test_a_setting_that_is_neither_on_nor_off_is_refused(scratch, monkeypatch):
    monkeypatch.setenv("SPILLFS_STRICT", "maybe")
    with pytest.raises(ValueError, match="SPILLFS_STRICT"):
        spillfs.write(scratch / "file", b"data")


def test_async_pwrite_copies_an_unpinned_tensor_when_it_is_called(mount):
    handle, tensors = aio.aio_handle(), [torch.full((MIB,), index, dtype=torch.int32) for index in range(1, 9)]
    # Each waits for the one before, so the last runs long after its tensor has changed.
    for tensor in tensors:
        assert handle.async_pwrite(tensor, mount / "file") == 0
        tensor.zero_()
    assert handle.wait() == 8 and handle.last_route == "zero-copy"
    assert (mount / "file").read_bytes() == (8).to_bytes(4, "little") * MIB
