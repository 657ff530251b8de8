"""Ctrl-C, `fork` and SIGKILL, at any moment."""

import errno
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import spillfs
from support.system import MIB, REPOSITORY, Child, errno_of, needs_root, run, wait_until

ENVIRONMENT = os.environ | {"PYTHONPATH": str(REPOSITORY / "python")}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("scale", [1, pytest.param(10, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "work, count, flags",
    [("transfers", 2000, ()), ("saves", 400, ()), ("state", 300, ()), ("transfers", 500, ("--own-handler",))],
)
def test_a_caught_ctrl_c_harms_nothing_that_follows(mount, work, count, flags, scale):
    program = [sys.executable, REPOSITORY / "tests/workloads/interrupted.py", mount.path, work, count * scale, *flags]
    assert int(run(*program, env=ENVIRONMENT, timeout=550).stdout) > count * scale / 4


def test_a_snapshots_file_is_closed_though_ctrl_c_came_before_its_finalizer_began(scratch, monkeypatch):
    from spillfs.torch._optimizer.mapped import MappedFile

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code is weakref.finalize.__call__.__code__:
            raise KeyboardInterrupt

    file, dropped = MappedFile(scratch, MIB), []
    memory, is_alive = file.map(file.reserve(MIB), MIB), weakref.ref(file)
    monkeypatch.setattr(sys, "unraisablehook", lambda raised: dropped.append(raised.exc_type))
    sys.setprofile(interrupt)
    del memory, file
    sys.setprofile(None)
    assert dropped == [KeyboardInterrupt]
    wait_until(lambda: is_alive() is None, 5)


def test_a_child_cannot_change_its_parents_buffers(mount):
    buffer = spillfs.default_pool().array(MIB)
    buffer[:], _ = 1, (mount / "twos").write_bytes(b"\2" * (MIB // 2))

    def in_child():
        buffer[MIB // 2 :] += 2
        spillfs.read(mount / "twos", buffer[: MIB // 2])
        return set(buffer.tolist())

    assert Child(in_child).result() == {2, 3} and set(buffer.tolist()) == {1}
    assert spillfs.write(mount / "file", buffer).route == "zero-copy"


def test_a_loaded_array_that_is_registered_stays_true_after_a_fork(mount):
    spillfs.save({"a": numpy.ones(MIB, "u1")}, mount / "ones")
    loaded = spillfs.load(mount / "ones")["a"]
    with spillfs.register(loaded):
        Child(int).result()
        loaded[:] = 2
        spillfs.write(mount / "file", loaded)
    assert (mount / "file").read_bytes() == b"\2" * MIB


def test_loads_go_on_while_another_thread_forks(mount):
    spillfs.save({str(value): numpy.full(5 * MIB, value, "u1") for value in range(4)}, mount / "file")

    def keep_loading():
        for _ in range(60):
            assert all((array == int(name)).all() for name, array in spillfs.load(mount / "file").items())

    with ThreadPoolExecutor() as threads:
        loading = threads.submit(keep_loading)
        while not loading.done():
            Child(int).result()
        loading.result()


def test_a_save_that_fails_does_not_let_a_later_one_overtake_an_earlier(volume, monkeypatch):
    path, gate, fsync = volume().start() / "file", threading.Event(), os.fsync
    fates = [lambda: gate.wait(20), lambda: os.write(os.open("/dev/full", os.O_WRONLY), b"."), int]
    taken = threading.Semaphore(0)

    def sync(descriptor):
        if fates:
            fate = fates.pop(0)
            taken.release()
            fate()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync)
    saves = []
    for value in range(3):
        saves.append(spillfs.save_async({"a": numpy.array([value])}, path))
        assert taken.acquire(timeout=20)
    with pytest.raises(TimeoutError):
        saves[2].result(0.5)
    gate.set()
    assert [errno_of(save.result) for save in saves] == [None, errno.ENOSPC, None]
    assert spillfs.load(path)["a"].tolist() == [2]


SAVER = """
import os, sys, numpy, spillfs
if sys.argv[2] == "named":
    os.O_TMPFILE = os.O_DIRECTORY
os.fsync = lambda _: print("ready", flush=True) or sys.stdin.read()
spillfs.save({"a": numpy.ones(9)}, sys.argv[1] + "/file")
"""
OFFLOADERS = """
import sys, torch, spillfs.torch
offloader = spillfs.torch.Offloader(sys.argv[1], "1M")
optimizer = spillfs.torch.offload_optimizer(torch.optim.SGD([torch.ones(1)]), sys.argv[1], "1M")
print("ready", flush=True)
sys.stdin.read()
"""
CONTAINER = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")


def started(*command):
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=ENVIRONMENT)
    assert process.stdout.readline() == b"ready\n"
    return process


def kill(process):
    process.kill()
    process.stdout.read()
    process.communicate()


@pytest.fixture(params=["mount", "directory"])
def place(request, scratch):
    (scratch / "plain").mkdir()
    return request.getfixturevalue("mount").path if request.param == "mount" else scratch / "plain"


def test_a_killed_save_leaves_nothing(place):
    kill(started(sys.executable, "-c", SAVER, place, "unnamed"))
    assert os.listdir(place) == []


@pytest.mark.parametrize("prefix", [(), pytest.param(CONTAINER, marks=needs_root)], ids=["process", "container"])
def test_a_draft_that_needed_a_name_goes_at_the_next_save_but_not_while_its_maker_lives(place, prefix):
    def save_in_a_new_process():
        run(sys.executable, "-c", SAVER, place, "unnamed", env=ENVIRONMENT, input="")

    saver = started(*prefix, sys.executable, "-c", SAVER, place, "named")
    save_in_a_new_process()
    assert len(os.listdir(place)) == 2
    kill(saver)
    save_in_a_new_process()
    assert os.listdir(place) == ["file"]


@needs_root
def test_swap_directories_go_at_the_next_use_but_not_while_their_maker_lives(mount, offload):
    makers = [started(*prefix, sys.executable, "-c", OFFLOADERS, mount.path) for prefix in ((), CONTAINER)]
    (mount / "optimizers-of-my-own").mkdir()
    offload().close()
    assert len(os.listdir(mount)) == 5
    for maker in makers:
        kill(maker)
    offload().close()
    assert os.listdir(mount) == ["optimizers-of-my-own"]


def test_an_offloader_that_a_child_inherits_keeps_off_its_parents_files(offload, model):
    import torch

    from support.training import assert_exact, gradients, loss_of, train

    offloader, expected = offload(), gradients(model, train)

    def in_child(loss):
        torch.set_num_threads(1)
        with pytest.raises(RuntimeError, match="swapped out before a fork"):
            loss.backward()
        return offloader.directory

    def step(model):
        loss = loss_of(model)
        assert Child(lambda: in_child(loss)).result() != offloader.directory
        loss.backward()

    assert gradients(model, step, offloader) == expected
    assert_exact(model, offloader)
