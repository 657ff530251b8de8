"""The Python client's GPU transfers against the CUDA double. Nothing here is a hardware result."""

import concurrent.futures
import contextlib
import ctypes
import errno
import itertools
import os
import resource
import subprocess
import sys
import types
import warnings
import weakref
from unittest import mock

import numpy
import pytest

import spillfs
import spillfs.aio
from spillfs._cuda import driver
from spillfs._cuda.streams import Stream
from support.cuda_client import DEVICE, counts, fault, new_stream, occupy, on_gpu, stalled_calls
from support.system import MIB, REPOSITORY, errno_of, noise, run, wait_until

SIZE = 19 * MIB + 123
UNCHECKED = ("--no-checksum",)


def round_trips(directory):
    data, file, routes = noise(SIZE), directory / "file", set()
    for from_pool in (False, True):
        source, target = on_gpu(data, from_pool), on_gpu(bytes(SIZE), from_pool)
        for offset, skip, size in [(0, 0, SIZE), (4095, 3, 9 * MIB), (8 * MIB - 1, 5, 2), (7, 0, 1)]:
            file.write_bytes(bytes(offset))
            result = spillfs.write(file, source.part(skip, size), offset)
            assert file.read_bytes() == bytes(offset) + data[skip : skip + size] and result.nbytes == size
            target.store(bytes(SIZE))
            spillfs.read(file, target.part(1, size - 1 or 1), offset)
            assert target.load() == (b"\0" + data[skip:][: size - 1 or 1]).ljust(SIZE, b"\0")
            routes |= {result.route} if size > MIB else set()
        assert errno_of(spillfs.read, file, target) == errno.ENODATA
    assert counts()["contexts"] == 1 << DEVICE
    return routes, spillfs.gpu_route(directory, "CUDA:1").reason


@pytest.mark.parametrize(
    "flags, words, setting, route, reason",
    [
        (UNCHECKED, "", "auto", "host-copy", "no GPUDirect"),
        (UNCHECKED, "exclusive nvidia-fs", "auto", "host-copy", "no context"),
        (UNCHECKED, "full nvidia-fs", "", "host-copy", "no context"),
        ((), "no-device", "auto", "host-copy", "CUDA is not available"),
        ((), "nvidia-fs", "auto", "host-copy", "checksums"),
        ((), "nvidia-fs", "daemon", "cufile", "SPILLFS_GPU_ROUTE"),
        ((), "nvidia-fs", " Client ", "host-copy", "SPILLFS_GPU_ROUTE"),
        (UNCHECKED, "nvidia-fs", "auto", "cufile", "GPUDirect"),
        (("--gpu-route", "bounce"), "", "daemon", "bounce", "SPILLFS_GPU_ROUTE"),
    ],
)
def test_the_route_is_chosen_with_a_reason(volume, double, flags, words, setting, route, reason):
    double.fault(words)
    mount = volume().start(*flags, env=double.environment())
    said, stats = double.run(round_trips, mount, route=setting), mount.stats()
    assert said.startswith(f"({ {route} }") and reason in said
    assert stats["gpu"]["worker_starts"] <= 2 and not any(stats["fallbacks"].values())
    assert stats["route_bytes"]["zero-copy" if route == "host-copy" else route] > 2 * SIZE


def test_a_plain_directory(scratch, double):
    assert "not on a mount" in double.run(round_trips, scratch)


def is_unobtrusive(mount):
    stream = new_stream()
    memories = [on_gpu(noise(SIZE), from_pool=index % 2, stream=stream) for index in range(4)]

    def move_all():
        for start in (spillfs.write_async, spillfs.read_async):
            for future in [start(mount / str(index), memory) for index, memory in enumerate(memories)]:
                future.result()

    before = counts()
    for _ in range(6):
        move_all()
    after = counts()
    assert [after[key] - before[key] for key in ("syncs", "polls")] == [0, 0]
    assert after["pinned"] <= 20
    workers = spillfs.stats(mount)["gpu"]["workers"]
    opens = sum(counts(worker["pid"])["ipc_opens"] for worker in workers)
    assert all(memory.load() == noise(SIZE) for memory in memories)
    # At most the staging buffers, for 48 transfers.
    assert opens == after["mallocs"] - before["mallocs"] <= 12
    return bool(opens)


@pytest.mark.parametrize("words, flags", [("", ()), ("nvidia-fs", ()), ("nvidia-fs", UNCHECKED)])
def test_transfers_neither_synchronise_nor_poll_nor_allocate(volume, double, words, flags):
    double.fault(words)
    assert double.run(is_unobtrusive, volume().start(*flags, env=double.environment())) == str(bool(flags))


def follows_its_stream(mount, is_pinned):
    stream, handle = new_stream(), spillfs.aio.gds_handle()
    late, other = on_gpu(bytes(SIZE), stream=stream), on_gpu(noise(SIZE), stream=new_stream())
    assert not is_pinned or handle.pin_device_tensor(late)
    (mount / "source").write_bytes(noise(SIZE))
    for start, name in ((spillfs.write_async, "late"), (spillfs.read_async, "source")):
        stalls = stalled_calls()
        occupy(stream)
        late.fill_later(7, stream)
        future = start(mount / name, late)
        wait_until(lambda stalls=stalls: stalled_calls() > stalls)
        spillfs.write(mount / "other", other)
        assert not future.done()
        fault("")
        future.result()
        driver.call("cuCtxSynchronize")
    assert (mount / "late").read_bytes() == b"\7" * SIZE and late.load() == noise(SIZE)
    handle.unpin_device_tensor(late)


@pytest.mark.parametrize("route, pinned", [("client", ""), ("daemon", ""), ("daemon", "pinned")])
def test_a_transfer_follows_its_own_stream_and_no_other(volume, double, route, pinned):
    double.run(follows_its_stream, volume().start(env=double.environment()), pinned, route=route)


def many_wait_for_one_stream(mount):
    stream = new_stream()
    late, other = on_gpu(noise(4096), stream=stream), on_gpu(noise(4096), stream=new_stream())
    occupy(stream)
    waiting = [spillfs.write_async(mount / str(index), late) for index in range(40)]
    spillfs.write(mount / "other", other)
    fault("")
    assert all(future.result().nbytes == 4096 for future in waiting)


def test_transfers_behind_a_busy_stream_hold_up_no_other(volume, double):
    double.run(many_wait_for_one_stream, volume().start(env=double.environment()))


def changes_memory_after_the_call(mount):
    stream, handle = new_stream(), spillfs.aio.aio_handle()
    memory = on_gpu(bytes(SIZE), stream=stream)
    memory.fill_later(1, stream)
    handle.async_pwrite(memory, mount / "file")
    memory.fill_later(2, stream)
    driver.call("cuCtxSynchronize")
    assert handle.wait() == 1 and (mount / "file").read_bytes() == b"\1" * SIZE

    import numpy

    spillfs.save({"a": numpy.ones(MIB)}, mount / "named")
    assert driver.address_on_device(spillfs.load(mount / "named")["a"].ctypes.data) is None


def test_what_callers_take_for_copied_is_copied(volume, double):
    double.run(changes_memory_after_the_call, volume().start(env=double.environment()))


def stream_waits(mount):
    stream, target = Stream(driver.primary_context(DEVICE), new_stream()), on_gpu(bytes(2 * SIZE))
    (mount / "file").write_bytes(b"pad" + noise(SIZE))
    # Once, so that nothing is left to ask the daemon for but the read.
    spillfs.read_async(mount / "file", target.part(0, SIZE), 0, stream=stream.handle).result()
    before, started, submit = counts()["syncs"], [], spillfs._transfer.submit.submit
    held = concurrent.futures.Future()

    def held_back(*arguments):
        started.append(arguments)
        return spillfs._base.operation.in_thread(lambda: held.result() or submit(*arguments).wait())

    spillfs._transfer.submit.submit = held_back
    reading = spillfs.read_async(mount / "file", target.part(0, SIZE), 3, stream=stream.handle)
    spillfs._transfer.submit.submit = submit
    copied = stream.copy("DtoD", target.address + SIZE, target.address, SIZE)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiter = threads.submit(copied.wait)
        assert started and concurrent.futures.wait([waiter, reading], 0.2).done == set()
        held.set_result(None)
    assert reading.result() == (SIZE, "host-copy") and counts()["syncs"] == before
    assert target.load() == 2 * noise(SIZE)

    larger = on_gpu(bytes(64 * MIB))
    (mount / "larger").write_bytes(bytes(larger.size))
    before, any_stream = counts()["syncs"], types.SimpleNamespace(native_handle=stream.handle)
    spillfs.read_async(mount / "larger", larger, stream=any_stream).result()
    assert counts()["syncs"] == before

    fault("no-stream-wait")
    spillfs.read_async(mount / "file", target.part(0, 4), stream=stream.handle).result()
    assert target.load()[:4] == b"pad" + noise(SIZE)[:1]
    fault("")

    too_long = spillfs.read_async(mount / "file", target, stream=stream.handle)
    concurrent.futures.wait([too_long])
    assert target.load() == b"\xff" * target.size
    with pytest.raises(spillfs.TransferError, match="ends before"):
        spillfs.read_async(mount / "file", target.part(0, 1), stream=stream.handle)
    assert spillfs.read_async(mount / "file", target, stream=stream.handle).exception().errno == errno.ENODATA
    assert errno_of(lambda: spillfs.read_async(mount / "absent", target, stream=stream.handle)) == errno.ENOENT
    with pytest.raises(TypeError, match="CUDA memory"):
        spillfs.read_async(mount / "file", bytearray(1), stream=stream.handle)


def test_a_stream_can_wait_for_a_read(volume, double):
    double.run(stream_waits, volume().start(env=double.environment()))


def falls_back(mount, words):
    memory = on_gpu(noise(SIZE))
    assert spillfs.gpu_route(mount, DEVICE).route == "cufile"
    fault(words)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert {spillfs.write(mount / "file", memory).route for _ in range(20)} == {"host-copy"}
    assert (mount / "file").read_bytes() == noise(SIZE)
    assert [warning.category for warning in said] == [spillfs.SlowRouteWarning]
    return spillfs.gpu_route(mount, DEVICE).reason


@pytest.mark.parametrize(
    "words, reason",
    [("no-ipc", "IPC handle"), ("no-memory", "OUT_OF_MEMORY"), ("crash", "died"), ("hang", "did not answer")],
)
def test_when_the_daemons_route_fails_the_job_goes_on(volume, double, words, reason):
    double.fault("nvidia-fs")
    mount = volume().start("--gpu-timeout", "2", *UNCHECKED, env=double.environment())
    assert reason in double.run(falls_back, mount, words)
    # The survey, and at most one for each chunk of the first transfer.
    assert mount.stats()["fallbacks"]["gpu-host-copy"] == 1 and mount.stats()["gpu"]["worker_starts"] <= 1 + 3


def keeps_its_route_after_a_fault_of_the_file(mount):
    memory = on_gpu(bytes(MIB))
    (mount / "file").write_bytes(noise(MIB))
    spillfs.evict(mount / "file")
    assert errno_of(spillfs.read, mount / "file", memory, 1) == errno.ENODATA
    assert errno_of(spillfs.write, mount / "file", memory, "1G") == errno.ENOSPC
    return spillfs.read(mount / "file", memory).route


def test_a_fault_of_the_file_is_no_reason_to_change_route(volume, double):
    double.fault("nvidia-fs")
    mount = volume().start("--capacity", "1536K", *UNCHECKED, env=double.environment())
    assert double.run(keeps_its_route_after_a_fault_of_the_file, mount) == "cufile"


def pins(mount):
    data, handle = noise(3 * MIB), spillfs.aio.gds_handle()
    pinned, pooled = on_gpu(bytes(len(data))), on_gpu(bytes(len(data)), from_pool=True)
    (mount / "file").write_bytes(data)

    def imports():
        return spillfs.stats(mount)["gpu"]["workers"][0]["imports"]

    assert handle.pin_device_tensor(pinned) and handle.pin_device_tensor(pooled)
    mallocs = counts()["mallocs"]
    assert (handle.async_pread(pinned, mount / "file"), handle.wait(), imports()) == (0, 1, 1)
    assert handle.sync_pread(pinned, mount / "absent") == -1 and handle.write(pinned, mount / "checked", True) == 0
    assert pinned.load() == data and counts()["mallocs"] == mallocs
    assert handle.unpin_device_tensor(pinned) and imports() == 0
    driver.call("cuMemFree_v2", ctypes.c_uint64(pinned.address))
    spillfs.evict(mount / "checked")
    assert handle.sync_pread(pooled, mount / "checked") == 1 and pooled.load() == data
    route, still_held = handle.last_route, weakref.ref(pooled)
    del handle, pooled
    spillfs.write(mount / "next", on_gpu(b"1"))
    assert still_held() is None
    return route


def test_a_pinned_tensor_is_opened_by_the_daemon_until_it_is_unpinned(volume, double):
    double.fault("nvidia-fs")
    assert double.run(pins, volume().start("--no-learn", env=double.environment())) == "cufile"


def overwrites_half(mount):
    from spillfs._transfer.gpu import pipeline, through_host

    pipeline._MOST_IN_FLIGHT, start_file_io = 1, through_host.HostStages.start_file_io

    def stop_at_the_second(stages, chunk, buffer):
        if chunk.request.offset:
            print("between chunks", flush=True)
            sys.stdin.read()
        return start_file_io(stages, chunk, buffer)

    through_host.HostStages.start_file_io = stop_at_the_second
    spillfs.write(mount / "file", on_gpu(noise(SIZE)))


def test_a_crash_between_chunks_leaves_an_error_and_not_a_mix(volume, double):
    mount = volume().start(env=double.environment())
    (mount / "file").write_bytes(bytes(SIZE))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | double.environment()}
    with subprocess.Popen(double.command(overwrites_half, mount), **pipes) as client:
        assert client.stdout.readline() == b"between chunks\n"
        mount.kill()
        client.kill()
    assert errno_of((mount.start() / "file").read_bytes) == errno.EIO


def uses_the_pool(directory):
    stream, pool, target = (
        Stream(driver.primary_context(DEVICE), new_stream()),
        spillfs.BufferPool(),
        on_gpu(bytes(MIB)),
    )
    # A new thread has no context, and must not make one on device 0.
    with concurrent.futures.ThreadPoolExecutor() as threads:
        source = threads.submit(pool.allocate, MIB).result()
    assert pool.stats().cuda_locked == pool.stats().reserved and counts()["contexts"] == 1 << DEVICE
    occupy(stream.handle)
    copied = stream.copy("HtoD", target.address, source.address, MIB)
    pool.record_stream(source, stream.handle)
    source.release()
    assert pool.allocate(MIB).address != source.address
    fault("")
    copied.wait()
    assert pool.stats().allocated == 0

    fault("no-streams")
    assert errno_of(spillfs.write, directory / "file", target) == errno.ENOMEM
    fault("refuse-pin")
    with pytest.warns(spillfs.SlowRouteWarning, match="not page-locked.*ulimit -l") as said:
        pool.allocate(64 * MIB)
        target.store(noise(MIB))
        spillfs.write(directory / "file", target)
        spillfs.read_async(directory / "file", target.part(1, 9), stream=stream.handle).result()
    assert len(said) == 1 and (directory / "file").read_bytes() == noise(MIB)
    assert target.load()[1:10] == noise(MIB)[:9]


def test_the_pool_with_cuda(volume, double):
    mount = volume().start(env=double.environment())
    double.run(uses_the_pool, mount)
    assert mount.stats()["fallbacks"]["pageable"] == 1


def refuses_bad_input(directory):
    for device in ("cuda", "cpu", -1):
        with pytest.raises(ValueError, match="by its number"):
            spillfs.gpu_route(directory, device)
    with pytest.raises(OSError, match="INVALID_DEVICE"):
        spillfs.gpu_route(directory, 9)
    with pytest.raises(ValueError, match="auto, client or daemon, not 'gds'"):
        spillfs.write(directory / "file", on_gpu(b"1"))


def test_bad_input(scratch, double):
    double.run(refuses_bad_input, scratch, route="GDS")


def swaps_activations(mount):
    """torch has no CUDA here, so its tensors stay on the CPU, and the double gets the streams and the bytes."""
    import torch

    from spillfs._memory import region
    from spillfs.torch import Offloader, _hooks, _swapper

    first, second, stand_in = new_stream(), new_stream(), on_gpu(bytes(MIB))
    streams = [first]
    _hooks.current_stream = lambda _: streams[-1]
    _swapper.memory_of = lambda *_, **options: region.memory_of(stand_in, **options)
    _swapper._write_in_pieces = lambda _pool, path, data: spillfs.write(path, data)
    torch.cuda.stream = lambda _: pytest.fail("entered a stream, which makes a context on device 0")
    weight, offloader = torch.ones(MIB // 4, requires_grad=True), Offloader(mount, budget=MIB)
    with offloader:
        saved = weight + 1
        loss = saved.sin().sum()
        streams.append(second)
        loss = loss + saved.cos().sum()
        stand_in.fill_later(7, second)
        del saved
        loss = loss + (weight + 2).sin().sum()
        assert b"\7" * MIB in [
            path.read_bytes() for path in mount.rglob("*") if path.is_file() and ".spillfs" not in path.parts
        ]

        read = _swapper.read

        def read_once_there_is_memory(*arguments):
            if not any(event.kind == "out-of-memory" for event in offloader._hooks.swapper.report.events):
                raise spillfs.TransferError(errno.ENOMEM, "CUDA_ERROR_OUT_OF_MEMORY")
            return read(*arguments)

        _swapper.read = read_once_there_is_memory
        loss.backward()
    assert any(swap.out_of_memory for swap in offloader.report.swaps) and counts()["contexts"] == 1 << DEVICE


def test_the_offloader_waits_for_every_stream_and_outlasts_a_full_gpu(volume, double):
    pytest.importorskip("torch", reason="spillfs.torch needs torch")
    double.run(swaps_activations, volume().start(env=double.environment()))


def copies_saved_host_tensors_late(mount):
    """The double does a queued copy only when someone waits for it, as a busy GPU would."""
    import torch

    from spillfs.torch import Offloader

    stream, count = Stream(driver.primary_context(DEVICE), new_stream()), 24
    sources = [on_gpu(bytes([index + 1]) * MIB) for index in range(count)]
    targets, pinned = [on_gpu(bytes(MIB)) for _ in range(count)], spillfs.BufferPool()

    def queue_copy(kind, to, source):
        ends = ctypes.c_uint64(to), ctypes.c_uint64(source)
        driver.call(f"cuMemcpy{kind}Async_v2", *ends, ctypes.c_size_t(MIB), ctypes.c_void_p(stream.handle))

    class ThroughHost(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden, index):
            on_host, context.index = pinned.tensor(MIB, torch.uint8).zero_(), index
            queue_copy("DtoH", on_host.data_ptr(), sources[index].address)
            pinned.record_stream(on_host, stream.handle)
            context.save_for_backward(on_host)
            return hidden + 1

        @staticmethod
        def backward(context, gradient):
            (on_host,) = context.saved_tensors
            queue_copy("HtoD", targets[context.index].address, on_host.data_ptr())
            # As torch does for the page-locked memory that it has given out itself.
            with contextlib.suppress(ValueError):
                pinned.record_stream(on_host, stream.handle)
            return gradient, None

    offloader = Offloader(mount, budget=3 * MIB)
    for _ in range(2):
        hidden = torch.ones(1, requires_grad=True)
        with offloader:
            for index in range(count):
                hidden = ThroughHost.apply(hidden, index)
            hidden.backward()
        stream.event().wait()
        assert offloader.report.read_bytes > 12 * MIB
        assert [set(target.load()) for target in targets] == [{index + 1} for index in range(count)]


def test_the_offloader_heeds_copies_of_host_tensors_that_do_not_block(mount, double):
    pytest.importorskip("torch", reason="spillfs.torch needs torch")
    double.run(copies_saved_host_tensors_late, mount)


def loads_many_tensors(mount):
    """torch has no CUDA here, so the double's memory stands for that of each tensor."""
    from spillfs._safetensors import load

    spillfs.save({str(index): numpy.full(8, index, "u2") for index in range(3000)}, mount / "file")
    memory, starts = on_gpu(bytes(3000 * 16)), itertools.count(0, 16)
    library = mock.Mock(is_on_gpu=True, allocate=lambda nbytes: memory.part(next(starts), nbytes))
    load._Library = lambda *_: library
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    spillfs.load(mount / "file", device="cuda")
    assert sorted(numpy.frombuffer(memory.load(), "u2")[::8]) == list(range(3000))


def test_loading_thousands_of_tensors_takes_few_descriptors(mount, double):
    double.run(loads_many_tensors, mount)


def test_the_bytes_of_a_strided_view_of_one_element_are_found():
    torch = pytest.importorskip("torch", reason="the view is a torch tensor")
    from spillfs._memory.region import memory_of
    from spillfs._transfer.staged_writer import _bytes_of

    view = torch.arange(6, dtype=torch.int16).view(2, 3)[1:, 1]
    assert _bytes_of(memory_of(view, writable=False)).tolist() == [4, 0]


def test_a_copy_back_selects_the_device_before_the_stream():
    """torch's documented behaviour is not at hand without CUDA, so this holds the order of the calls."""
    from spillfs._memory.region import _copy_tensor

    torch, tensor = mock.MagicMock(), mock.Mock(is_cuda=True, device="cuda:1")
    _copy_tensor(torch, tensor, None)
    names = [name for name, *_ in torch.cuda.mock_calls if "__e" in name or "synchronize" in name]
    assert names == [
        "device().__enter__",
        "stream().__enter__",
        "stream().__exit__",
        "device().__exit__",
        "Event().synchronize",
    ]


def validate(double, scratch, *arguments, **variables):
    script = [REPOSITORY / "mount-scripts/validate-gpu.sh", scratch, "--size", "9", "--report", scratch / "report"]
    environment = os.environ | double.environment() | {"PYTHON": sys.executable, "HOME": str(scratch)} | variables
    return run(*script, "--device", "1", *arguments, env=environment, check=False, timeout=300)


@pytest.mark.timeout(300)
def test_validate_gpu(double, scratch, binary):
    double.fault("nvidia-fs")
    done = validate(double, scratch)
    assert done.returncode == 3 and "9 passed, 0 failed, 5 skipped" in done.stdout, done.stdout
    report = (scratch / "report").read_text()
    assert all(text in report for text in ("route cufile-direct, write", "GB/s", "this torch has no CUDA", '"notices"'))
    assert sorted(path.name for path in scratch.iterdir()) == ["cuda", "report"]


def test_validate_gpu_reports_faults_and_does_without_a_mount(double, scratch, binary):
    double.fault("corrupt")
    done = validate(double, scratch, "--only", "cufile on")
    assert done.returncode == 1 and "wrong bytes" in done.stdout and "Traceback" in (scratch / "report").read_text()
    double.fault("nvidia-fs refuse-file")
    for name, cause in (("direct on", "cufile_failures"), ("default", "self-test failed")):
        done = validate(double, scratch, "--only", name)
        assert done.returncode == 1 and done.stdout.startswith("failed") and cause in done.stdout
    double.fault("nvidia-fs refuse-import")
    assert "route cufile and not cufile-direct" in validate(double, scratch, "--only", "direct on").stdout
    (scratch / "spillfs").symlink_to("/bin/false")
    done = validate(double, scratch, "--only", "client", PATH=f"{scratch}:{os.environ['PATH']}")
    assert done.returncode == 3 and "nothing can be mounted" in done.stdout and "1 passed, 0 failed" in done.stdout
    done = validate(double, scratch, "--only", "plain", CUDA_DOUBLE_DIR="", LD_LIBRARY_PATH="", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "no usable GPU" in done.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("check", ["training", pytest.param("deepspeed_step", marks=pytest.mark.long)])
def test_the_training_checks_of_validate_gpu_pass_on_a_cpu(mount, check):
    pytest.importorskip("torch", reason="spillfs.torch needs torch")
    program = f"import gpu_training_checks as c, pathlib, sys; print(c.{check}(pathlib.Path(sys.argv[1]), None, 0))"
    paths = f"{REPOSITORY / 'python'}:{REPOSITORY / 'mount-scripts'}"
    done = run(sys.executable, "-c", program, mount, env=os.environ | {"PYTHONPATH": paths}, timeout=600)
    assert ("identical" if check == "training" else "loss") in done.stdout


def test_an_offloaded_models_copies_follow_its_streams(monkeypatch):
    """It also shows that no stream is waited for in vain, which the double would not notice."""
    from spillfs.torch import _host_tier
    from spillfs.torch._model import window

    fake = mock.MagicMock()
    monkeypatch.setattr(_host_tier, "torch", fake)
    device, fake.to.nbytes, fake.source.nbytes = mock.Mock(type="cuda"), 1, 1
    _host_tier._start_copy(fake.to, fake.source, device).result()
    names = [name.rpartition(".")[2] for name, *_ in fake.mock_calls]
    order = ["wait_stream", "__enter__", "copy_", "__exit__", "record", "synchronize"]
    assert [name for name in names if name in order] == order

    first, second, moving = mock.Mock(), mock.Mock(), window.Window(None, device)
    for stream in (first, first, second, second):
        monkeypatch.setattr(window, "current_stream", lambda _, stream=stream: stream)
        moving.follow_stream()
    assert (first.mock_calls, second.mock_calls) == ([], [mock.call.wait_stream(first)])
