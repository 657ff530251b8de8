"""The package's own API, and its pool."""

import array
import concurrent.futures
import errno
import os
import queue
import random
import signal
import sys
import threading

import numpy
import pytest
import torch

import spillfs
from support.system import MIB, NOBODY, REPOSITORY, Child, needs_root, noise, run, wait_until

DATA = noise(9 * MIB + 5)


@pytest.fixture(params=["on the mount", "elsewhere"])
def directory(request, mount, scratch):
    return mount.path if request.param == "on the mount" else scratch


def filled(pool, data=DATA):
    buffer = pool.allocate(len(data))
    buffer.data[:] = data
    return buffer


def test_mount_is_a_context_manager(binary, scratch, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(scratch))
    with spillfs.mount(
        scratch / "a mount", [scratch / "a", scratch / "b"], cache="16M", flush="lazy", checksum=True
    ) as mount:
        spillfs.write(mount / "file", filled(spillfs.default_pool()))
        assert (mount.stats()["modes"]["checksum"], len(spillfs.stats(mount / "file")["stores"])) == (True, 2)
    assert not os.path.ismount(mount)
    with pytest.raises(spillfs.MountError, match="is missing"):
        spillfs.mount(scratch / "a mount", scratch / "a")


def test_the_route_is_chosen_and_reported(mount, scratch):
    buffer = filled(spillfs.default_pool())
    (scratch / "link").symlink_to(mount / "linked")
    with open(mount / "opened", "wb") as opened:
        cases = [
            (mount / 'a "b"\n', buffer),
            (scratch / "link", buffer),
            (opened, buffer),
            (mount / "plain", DATA),
            (scratch / "file", buffer),
        ]
        assert [spillfs.write(*case) for case in cases] == [
            (len(DATA), route) for route in ["zero-copy"] * 3 + ["file"] * 2
        ]
    assert [path.read_bytes() == DATA for path in (*mount.path.iterdir(), scratch / "file")] == [True] * 5


@needs_root
def test_a_daemon_that_cannot_see_the_client_still_gives_zero_copy(volume):
    mount = volume(user=NOBODY).start("--allow-other")
    assert spillfs.write(mount / "file", filled(spillfs.default_pool())).route == "zero-copy"
    assert (mount / "file").read_bytes() == DATA


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(1001.0).bfloat16(),
        torch.arange(600).view(20, 30).T,
        torch.arange(100.0)[3::7],
        torch.ones(1, 4).expand(3, 4),
        torch.tensor([1 + 2j, 3j]).conj(),
        torch.tensor(True),
        torch.empty(0, 5),
        torch.ones(7, requires_grad=True),
    ],
    ids=["bf16", "transposed", "sliced", "expanded", "conjugate", "scalar", "empty", "parameter"],
)
def test_any_tensor(directory, tensor):
    assert spillfs.write(directory / "file", tensor, 3).nbytes == tensor.nbytes
    pooled = spillfs.default_pool().tensor(tensor.shape, tensor.dtype)
    strided = torch.zeros(*tensor.shape, 2, dtype=tensor.dtype)[..., 0]
    for into in (pooled, strided):
        spillfs.read(directory / "file", into, 3)
        assert torch.equal(into, tensor)


def test_any_array_or_buffer(directory):
    path, grid = directory / "file", numpy.arange(12, dtype="int32").reshape(3, 4)
    spillfs.write(path, grid.T)
    assert path.read_bytes() == grid.T.tobytes()
    strided, words, scattered = numpy.zeros((3, 4), "int32").T, array.array("i", [0] * 2), bytearray(8)
    for into in (strided, words, memoryview(scattered)[::2]):
        spillfs.read(os.fsencode(path), into, 0 if into is strided else 4)
    assert (strided == grid.T).all() and list(words) == [4, 8] and scattered == b"\4" + bytes(7)
    for unfit in (b"read-only", numpy.array([None]), torch.empty(1, device="meta"), "text"):
        with pytest.raises(TypeError):
            spillfs.read(path, unfit)


def test_errors_name_the_file(directory):
    (directory / "short").write_bytes(b"abc")
    for into in (bytearray(8192), spillfs.default_pool().allocate(8192)):
        for name, number in (("absent", errno.ENOENT), ("short", errno.ENODATA), (".", errno.EISDIR)):
            with pytest.raises(spillfs.TransferError) as failure:
                spillfs.read(directory / name, into)
            assert (failure.value.errno, failure.value.filename) == (number, str(directory / name))
            assert isinstance(failure.value, RuntimeError)


def test_operations_on_one_file_keep_their_order_across_routes(directory):
    pool, rng, futures, checks = spillfs.BufferPool(), random.Random(2), [], []
    for index in range(30):
        data = bytes([index]) * MIB
        into = pool.allocate(MIB).data if rng.random() < 0.5 else bytearray(MIB)
        futures.append(spillfs.write_async(directory / "file", filled(pool, data) if rng.random() < 0.5 else data))
        futures.append(spillfs.read_async(directory / "file", into))
        checks.append((into, data))
    assert not concurrent.futures.wait(futures, timeout=60).not_done
    assert all(into == data for into, data in checks)


def test_many_threads_share_a_session(mount):
    def round_trip(index):
        buffer = filled(spillfs.default_pool(), DATA[index : index + 100_000])
        spillfs.write(mount / str(index), buffer)
        buffer.data[:] = bytes(100_000)
        spillfs.read(mount / str(index), buffer) if index % 2 else spillfs.read_async(
            mount / str(index), buffer
        ).result()
        return buffer.data == DATA[index : index + 100_000]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert all(threads.map(round_trip, range(400)))


def test_hints_and_marks(mount, scratch):
    (mount / "file").write_bytes(DATA)
    assert spillfs.flush(mount / "file") == spillfs.evict(mount) == len(DATA)
    assert spillfs.prefetch(mount / "file", MIB, MIB).result() == mount.stats()["cache"]["used_bytes"] == MIB
    assert spillfs.pin(mount / "file", length=MIB) == mount.stats()["cache"]["pinned_bytes"]
    spillfs.unpin(mount / "file"), spillfs.label(mount / "later", kind="gradient", priority="low")
    assert (spillfs.step(mount, 4), spillfs.stage(mount, "forward pass"), spillfs.step(mount)) == (4, None, 5)
    with pytest.raises(spillfs.TransferError, match="not on a spillfs mount"):
        spillfs.evict(scratch)


def test_waiting_yields_to_ctrl_c_and_to_other_threads(mount):
    pool, into = spillfs.BufferPool(), bytearray(10)
    (mount / "file").write_bytes(DATA)
    descriptor = os.open(mount / "file", os.O_RDONLY)
    spillfs.step(mount)
    os.kill(mount.pid, signal.SIGSTOP)
    threading.Timer(0.2, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            spillfs.read(descriptor, into)
    finally:
        os.kill(mount.pid, signal.SIGCONT)
    wait_until(lambda: into == DATA[:10])
    assert spillfs.read(descriptor, pool.allocate(10)).nbytes == 10
    os.close(descriptor)


def test_a_dead_daemon_raises_and_its_successor_works(mount):
    buffer = filled(spillfs.default_pool())
    futures = [spillfs.write_async(mount / "file", buffer, index * len(DATA)) for index in range(30)]
    mount.kill()
    assert not concurrent.futures.wait(futures, timeout=30).not_done
    with pytest.raises(spillfs.TransferError):
        spillfs.write(mount / "other", buffer)
    assert spillfs.write(mount.start() / "other", buffer).route == "zero-copy"


def test_a_forked_child_gets_its_own_session_and_memory(mount):
    pool = spillfs.BufferPool()
    inherited = filled(pool)
    pending = spillfs.write_async(mount / "parent", inherited)

    def child():
        filled(pool, b"child" * 1000)
        memories = {"child": inherited, "own": filled(pool), "plain": DATA}
        return [spillfs.write(mount / name, memory).route for name, memory in memories.items()]

    assert Child(child).result() == ["file", "zero-copy", "file"]
    assert pool.allocate(5000).data == bytes(5000)
    pending.result()
    assert (mount / "child").read_bytes() == (mount / "parent").read_bytes() == DATA


def test_the_pool_counts_limits_and_empties():
    pool = spillfs.BufferPool(limit=16 * MIB)
    first, second = pool.array((4, MIB)), pool.tensor(MIB, torch.float32)
    view = second[5:]
    del first, second
    assert (pool.stats().allocated, pool.stats().peak_allocated) == (4 * MIB, 8 * MIB)
    with pytest.raises(MemoryError, match="limit"):
        pool.allocate(13 * MIB)
    pool.reset_peak(), pool.empty()
    assert (pool.stats().peak_allocated, pool.stats().reserved) == (4 * MIB, 8 * MIB)
    del view
    assert pool.allocate(16 * MIB).address % 4096 == 0
    pool.empty()
    assert pool.stats().reserved == 0


def test_the_pool_does_not_grow_with_use():
    pool, rng, live = spillfs.BufferPool(), random.Random(3), []
    for _ in range(3000):
        live.append(pool.allocate(int(2 ** rng.uniform(8, 22))))
        if len(live) > 40:
            live.pop(rng.randrange(40))
    assert pool.stats().peak_reserved <= 2 * pool.stats().peak_allocated
    spans = sorted((buffer.address, buffer.address + buffer.nbytes) for buffer in live)
    assert all(end <= start for (_, end), (start, _) in zip(spans, spans[1:], strict=False))
    growing = spillfs.BufferPool()
    for size in range(8, 40, 4):
        growing.allocate(size * MIB)
    assert growing.stats().peak_reserved == 36 * MIB


def test_a_buffer_is_not_reused_under_a_transfer_and_emptying_unregisters(mount):
    pool = spillfs.BufferPool()
    futures = [spillfs.write_async(mount / str(index), filled(pool, bytes([index]) * 4 * MIB)) for index in range(20)]
    concurrent.futures.wait(futures)
    assert all((mount / str(index)).read_bytes() == bytes([index]) * 4 * MIB for index in range(20))
    pool.empty()
    wait_until(lambda: mount.stats()["control"]["registered_bytes"] == 0)


def test_order_survives_a_rename_and_hints_and_unmounting_wait(binary, scratch, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(scratch))
    into, large = bytearray(5), DATA * 5
    with spillfs.mount(scratch / "mnt", scratch / "store", cache="128M", flush="lazy") as mount:
        spillfs.write_async(mount / "draft", large)
        os.rename(mount / "draft", mount / "file")
        spillfs.read(mount / "file", into, len(large) - 5)
        spillfs.write_async(mount / "other", large)
        assert (into, spillfs.flush(mount / "other")) == (large[-5:], len(large))
        last = [spillfs.write_async(mount / "file", filled(spillfs.default_pool())) for _ in range(5)]
    assert [future.result().nbytes for future in last] == [len(DATA)] * 5


def test_a_callback_may_wait_for_more(mount):
    buffer, results = filled(spillfs.default_pool()), queue.SimpleQueue()
    writing = spillfs.write_async(mount / "file", buffer)
    writing.add_done_callback(lambda _: results.put(spillfs.read_async(mount / "file", buffer).result()))
    assert results.get(timeout=20).nbytes == len(DATA)


def test_transfers_work_and_finish_while_python_exits(mount):
    program = (
        "import atexit, spillfs; spillfs.write_async('early', spillfs.default_pool().allocate(1 << 26));"
        "atexit.register(spillfs.write, 'late', bytes(1 << 24))"
    )
    run(sys.executable, "-c", program, cwd=mount, env=os.environ | {"PYTHONPATH": str(REPOSITORY / "python")})
    assert [(mount / name).stat().st_size for name in ("early", "late")] == [1 << 26, 1 << 24]
