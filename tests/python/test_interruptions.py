"""Ctrl-C, `fork` and SIGKILL, at any moment."""

import _thread
import contextlib
import errno
import gc
import inspect
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import spillfs
from spillfs._base.interrupts import OnRelease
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


@contextlib.contextmanager
def ctrl_c_when(is_due):
    """Sends SIGINT at the first call or return that is due, finalizers included. Yields whether it was sent."""
    sent, hook = [], sys.unraisablehook

    def watch(frame, event, _):
        if not sent and event in ("call", "c_return") and is_due(frame):
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    sys.unraisablehook = lambda raised: raised.exc_type is KeyboardInterrupt or hook(raised)
    try:
        sys.setprofile(watch)
        yield sent
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook


@contextlib.contextmanager
def ctrl_c_as_it_begins(finalizer):
    with ctrl_c_when(lambda frame: frame.f_code is finalizer.__code__) as sent:
        yield
    assert sent


@contextlib.contextmanager
def keeping_errors(kept):
    """As a notebook does. A traceback keeps what its frames refer to from being finalized."""
    try:
        yield
    except BaseException as error:
        kept.append(error)
        raise


def test_ctrl_c_at_any_moment_leaks_no_buffer_and_gives_none_out_twice():
    def use(pool):
        arrays = [pool.array(size) for size in (4096, 8192, 4096)]
        arrays[1] = pool.array(4096)
        arrays.clear()
        pool.stats()

    def interrupt(pool, moment):
        passed = itertools.count()
        with ctrl_c_when(lambda frame: "spillfs" in frame.f_globals["__name__"] and next(passed) == moment) as sent:
            use(pool)
        return bool(sent)

    for moment in itertools.count():
        pool = spillfs.BufferPool(16 * 4096)
        held = [pool.array(4096) for _ in range(2)][1]
        held[:] = 7
        sent = interrupt(pool, moment)
        rest = [pool.array(4096) for _ in range(15)]
        assert len({array.ctypes.data for array in [held, *rest]}) == 16 and (held == 7).all()
        del held, rest
        pool.empty()
        assert (pool.stats().allocated, pool.stats().reserved) == (0, 0)
        if not sent:
            break
    assert moment > 100


class Cycle:
    """Garbage that only the collector finds."""

    def __init__(self, at_its_end):
        self.at_its_end, self.itself = at_its_end, self

    def __del__(self):
        self.at_its_end()


def test_a_finalizer_may_allocate_at_any_moment_of_the_pools_recovery_from_ctrl_c():
    def collect_at(moment):
        pool, passed, collected = spillfs.BufferPool(16 * 4096), itertools.count(), []
        live = [pool.allocate(4096) for _ in range(4)]
        with ctrl_c_when(lambda frame: frame.f_code.co_name == "take"):
            pool.allocate(4096)

        def finalize(*_):
            if next(passed) == moment:
                collected.append(pool.allocate(4096))

        sys.setprofile(finalize)
        live.append(pool.allocate(4096))
        sys.setprofile(None)
        live += collected + [pool.allocate(4096) for _ in range(11 - len(collected))]
        assert len({buffer.address for buffer in live}) == len(live) == 16
        return bool(collected)

    assert len(list(itertools.takewhile(collect_at, itertools.count()))) > 50


def test_a_buffer_in_a_cycle_is_not_reused_while_a_finalizer_there_may_read_it():
    pool, seen = spillfs.BufferPool(), []

    def drop():
        buffer = pool.allocate(4096)
        Cycle(lambda: seen.append(pool.allocate(4096).address != buffer.address))

    drop()
    gc.collect()
    assert seen == [True] and pool.stats().allocated == 0


@pytest.mark.parametrize("function", ["hold", "forget", "_release"])
def test_ctrl_c_while_a_saved_tensor_is_counted_leaves_nothing_in_the_budget(offload, model, function):
    from support.training import assert_exact, train

    with (offloader := offload("1G")), ctrl_c_when(lambda frame: frame.f_code.co_name == function) as sent:
        train(model)
    assert sent
    assert_exact(model, offloader)


def test_a_saved_tensor_leaves_the_budget_though_ctrl_c_came_before_its_finalizer_began(offload, model):
    from spillfs.torch._hooks import SavedTensorHooks
    from support.training import assert_exact, loss_of

    with (offloader := offload("1G")):
        loss = loss_of(model)
        with ctrl_c_as_it_begins(inspect.unwrap(SavedTensorHooks.collect_if_idle)):
            del loss
            time.sleep(0.01)
    assert_exact(model, offloader)


@pytest.mark.parametrize("is_inside_the_step", [True, False])
@pytest.mark.parametrize("depth", range(3))
def test_ctrl_c_during_an_operator_of_backward_reaches_the_program(offload, depth, is_inside_the_step):
    import torch

    def interrupt(*_):
        """It comes as this returns, so it is still pending when the operator's saved tensors go."""
        _on_return = OnRelease(_thread.interrupt_main)

    hidden, offloader = torch.ones(MIB, requires_grad=True), offload("1G")
    with contextlib.ExitStack() as step:
        step.enter_context(offloader)
        for layer in range(3):
            hidden = (hidden + 1).sin()
            if layer == depth:
                hidden.grad_fn.register_hook(interrupt)
        if not is_inside_the_step:
            step.close()
        with pytest.raises(KeyboardInterrupt):
            hidden.sum().backward()


def test_ctrl_c_while_a_graph_is_dropped_reaches_the_program(offload):
    import torch

    with offload("1G"):
        saved = torch.ones(MIB, requires_grad=True) + 1
        # A list lets go of its last item first.
        held, storage = [saved.sin().sum(), OnRelease(_thread.interrupt_main)], weakref.ref(saved.untyped_storage())
    del saved
    with pytest.raises(KeyboardInterrupt):
        del held
        time.sleep(0.01)
    assert storage() is None


def test_ctrl_c_at_any_moment_of_entering_or_leaving_a_step_ends_the_step(offload, model):
    import torch

    from support.training import assert_exact

    def interrupt(moment):
        passed, watched = itertools.count(), ()
        with ctrl_c_when(lambda frame: frame.f_code.co_name in watched and next(passed) == moment) as sent:
            watched = "__enter__", "__exit__", "_exit", "_run_step", "_saving", "_abandon_step", "restore"
            with keeping_errors(kept), offloader:
                pass
            watched = ()
            time.sleep(0)
            assert not sent, f"the interrupt at moment {moment} was lost"
        return bool(sent)

    offloader, kept = offload(), []
    for moment in itertools.takewhile(interrupt, itertools.count()):
        assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None, moment
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, moment
    assert moment > 20
    assert_exact(model, offloader)


def test_letting_go_of_an_exit_method_ends_no_step(offload, model):
    from support.training import loss_of

    members = inspect.getmembers(offloader := offload())
    with contextlib.ExitStack() as stack:
        stack.enter_context(offloader)
        del members
        loss_of(model).backward()
    assert offloader.report.read_bytes > 0


def test_ctrl_c_at_any_moment_around_a_forward_leaves_the_next_one_offloading(carry):
    import torch

    def interrupt(moment):
        passed, watched = itertools.count(), ()
        with ctrl_c_when(lambda frame: frame.f_code.co_name in watched and next(passed) == moment) as sent:
            watched = "_forward", "__enter__", "__exit__", "running", "forward", "_saving"
            with keeping_errors(kept):
                model(inputs)
            watched = ()
        assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None, moment
        model(inputs)
        assert are_hooked.pop(), moment
        return bool(sent)

    class Model(torch.nn.Linear):
        def forward(self, inputs):
            are_hooked.append(torch._C._autograd._top_saved_tensors_default_hooks(True) is not None)
            return inputs

    model, inputs, are_hooked, kept = Model(4, 4), torch.ones(4), [], []
    carry(model, torch.optim.SGD(model.parameters()), budget="1G")
    assert len(list(itertools.takewhile(interrupt, itertools.count()))) > 20


def test_a_step_inside_a_step_is_refused_and_leaves_that_running(offload, model):
    from support.training import loss_of

    with (offloader := offload()):
        with pytest.raises(RuntimeError, match="already in a step"), offloader:
            pass
        loss_of(model).backward()
    assert offloader.report.read_bytes > 0


def test_a_graph_that_is_dropped_between_steps_is_freed_at_once(offload):
    import torch

    with offload("1G"):
        saved = torch.ones(MIB, requires_grad=True) + 1
        loss, storage = saved.sin().sum(), weakref.ref(saved.untyped_storage())
    del saved
    assert storage() is not None
    del loss
    assert storage() is None


def test_a_snapshots_file_is_closed_though_ctrl_c_came_before_its_finalizer_began(scratch):
    from spillfs.torch._optimizer.mapped import MappedFile

    file = MappedFile(scratch, MIB)
    memory, is_alive = file.map(file.reserve(MIB), MIB), weakref.ref(file)
    with ctrl_c_as_it_begins(weakref.finalize.__call__):
        del memory, file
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
