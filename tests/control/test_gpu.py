"""GPU transfers, by the production code, against the CUDA double. Nothing here is a hardware result."""

import errno
import os
import subprocess
import sys

import pytest

import spillfs
from spillfs._cuda import driver
from support.control import Control
from support.cuda import Double
from support.system import MIB, REPOSITORY, errno_of, is_running, noise, run, wait_until


@pytest.fixture(scope="module")
def built(workspace):
    run(REPOSITORY / "tests/cuda_double/build.sh", workspace / "double")
    return workspace / "double"


@pytest.fixture
def double(built, scratch):
    double = Double(built, scratch / "cuda")
    yield double
    assert not (double.directory / "violations").exists(), (double.directory / "violations").read_text()


def worker_of(mount):
    return mount.stats()["gpu"]["workers"][0]


def round_trip(mount, on_gpu, DeviceBytes):
    data = noise(19 * MIB + 123)
    source, target = on_gpu(data), on_gpu(bytes(len(data)))
    route = spillfs.write(mount / "file", source).route
    assert (mount / "file").read_bytes() == data
    with open(mount / "file", "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), b"dirty", 5000)
        assert spillfs.read(mount / "file", target).route == route
    assert target.load() == data[:5000] + b"dirty" + data[5005:]
    spillfs.write(mount / "file", DeviceBytes(source.address + 3, 9 * MIB), 4095)
    assert (mount / "file").read_bytes()[4094 : 4096 + 9 * MIB] == data[4094:4095] + data[3 : 3 + 9 * MIB] + data[
        4095 + 9 * MIB :
    ][:1]
    return route


@pytest.mark.parametrize(
    "flags, fault, route",
    [
        ((), "", "cufile-compat"),
        ((), "gpudirect short", "cufile"),
        ((), "gpudirect-or-compat", "cufile-compat"),
        (("--cufile-stream",), "gpudirect short", "cufile"),
        (("--gpu-route", "cufile-direct"), "gpudirect", "cufile-direct"),
        (("--gpu-route", "cufile-direct", "--cufile-stream"), "", "cufile-direct-compat"),
        (("--gpu-route", "bounce"), "", "bounce"),
        (("--checksum",), "", "bounce"),
        ((), "refuse-file", "bounce"),
        ((), "crash-open", "bounce"),
        (("--gpu-timeout", "2"), "hang-open", "bounce"),
    ],
)
def test_every_route_moves_the_right_bytes_and_names_itself(volume, stores, double, flags, fault, route):
    double.fault(fault)
    mount = volume(stores).start(*flags, env=double.environment())
    assert double.run(round_trip, mount) == route
    assert mount.stats()["route_bytes"][route] >= 38 * MIB
    live = double.live(worker_of(mount)["pid"])
    assert (live["imports"], live["handles"]) == (0, 0)
    assert (live["stream_calls"] > 0) == ("--cufile-stream" in flags)


def test_without_cufile_it_bounces(volume, double):
    assert double.run(round_trip, volume().start(env=double.environment(with_cufile=False))) == "bounce"


def test_without_a_gpu_commands_get_a_clear_error_and_python_copies(volume, double):
    mount = volume().start(env={"CUDA_VISIBLE_DEVICES": ""})
    with Control(mount) as control:
        reply = control.attempt(f"register-gpu device={'a0' * 16} handle={'00' * 64}")
    assert reply["errno"] == errno.ENODEV and "cuda" in reply["message"].lower()
    assert double.run(round_trip, mount) == "host-copy"


def test_driver_properties_show_the_settings(volume, double):
    mount = volume().start("--cufile-poll", "--cufile-direct-io-size", "8M", env=double.environment())
    shown = mount.ctl("gpu-info", f"device=GPU-{'a1' * 16}").stdout
    assert "route=cufile-compat" in shown and "poll=true" in shown and str(8 * MIB) in shown


def fails_then_recovers(mount, double, on_gpu):
    memory, fault = on_gpu(noise(2 * MIB)), (double / "later").read_text()
    spillfs.write(mount / "file", memory)
    worker = spillfs.stats(mount)["gpu"]["workers"][0]["pid"]
    (double / "fault").write_text(fault)
    with pytest.raises(spillfs.TransferError, match="file") as failure:
        spillfs.write(mount / "file", memory)
    assert fault not in ("hang", "crash") or not os.path.exists(f"/proc/{worker}")
    with pytest.raises(OSError, match="Input/output"):
        (mount / "file").read_bytes()
    (double / "fault").write_text("")
    spillfs.write(mount / "file", memory)
    assert (mount / "file").read_bytes() == noise(2 * MIB)
    return failure.value.errno


@pytest.mark.parametrize(
    "fault, number",
    [
        ("errno", errno.ENOSPC),
        ("code-in-errno", errno.EIO),
        ("negated-code", errno.EIO),
        ("hang", errno.ETIMEDOUT),
        ("crash", errno.EIO),
        ("device-fault", errno.EIO),
    ],
)
def test_a_fault_fails_the_transfer_and_not_the_mount(volume, double, fault, number):
    (double.directory / "later").write_text(fault)
    assert double.run(fails_then_recovers, volume().start("--gpu-timeout", "2", env=double.environment())) == str(
        number
    )


def stalls(mount, double, on_gpu):
    memory = on_gpu(noise(2 * MIB))
    (double / "fault").write_text("stall")
    spillfs.write(mount / "file", memory)


@pytest.fixture
def stalled(volume, double):
    mount = volume().start(env=double.environment())
    client = subprocess.Popen(double.command(stalls, mount), env=os.environ | double.environment())
    wait_until((double.directory / "waiting").exists)
    yield mount, client
    client.kill(), client.wait()


def test_a_stuck_gpu_holds_up_only_its_own_range(stalled, double):
    mount, client = stalled
    writers = [
        subprocess.Popen(["dd", "if=/dev/zero", f"of={mount / 'file'}", "count=1", "conv=notrunc", "status=none"])
        for _ in range(20)
    ]
    (mount / "other").write_bytes(noise(MIB))
    assert (mount / "other").read_bytes() == noise(MIB)
    double.fault("")
    assert [process.wait() for process in (client, *writers)] == [0] * 21
    assert (mount / "file").read_bytes() == bytes(512) + noise(2 * MIB)[512:]


def test_tickets_and_writers_behind_a_stuck_transfer_hold_up_no_other_file(stalled, double):
    mount, client = stalled
    command = ["dd", "if=/dev/zero", f"of={mount / 'file'}", "bs=1M", "count=1", "conv=notrunc", "status=none"]
    writers = [subprocess.Popen(command) for _ in range(56)]
    with Control(mount) as waiting, Control(mount) as other:
        (page, _memory), (buffer, memory) = waiting.register(4096), other.register(MIB)
        waiting.send(*(f"write file buffer={page} offset={2 * MIB + index * 4096}" for index in range(300)))
        memory[:] = noise(MIB)
        for index in range(20):
            other.call(f"write other{index} buffer={buffer}")
            (mount / "copy").write_bytes((mount / f"other{index}").read_bytes())
        assert (mount / "copy").read_bytes() == noise(MIB) and client.poll() is None
        double.fault("")
        assert all(waiting.reply()["status"] == "ok" for _ in range(300))
    assert [process.wait() for process in (client, *writers)] == [0] * 57


def test_a_dead_clients_memory_is_released_after_its_transfers(stalled, double):
    mount, client = stalled
    client.kill()
    assert worker_of(mount)["imports"] == 1
    double.fault("")
    wait_until(lambda: double.live(worker_of(mount)["pid"])["imports"] == 0)
    assert (mount / "file").read_bytes() == noise(2 * MIB)


def test_a_stuck_worker_dies_with_the_daemon(stalled):
    mount, client = stalled
    worker = worker_of(mount)["pid"]
    mount.kill()
    wait_until(lambda: not is_running(worker))
    assert client.wait() != 0 and errno_of(open, mount.start() / "file") == errno.EIO


def python_side(mount, double, on_gpu, ctypes, DeviceBytes):
    data, handle = noise(3 * MIB), spillfs.aio.gds_handle()

    def imports():
        return spillfs.stats(mount)["gpu"]["workers"][0]["imports"]

    def copy_later(memory, source):
        driver.call(
            "cuMemcpyHtoDAsync_v2",
            ctypes.c_uint64(memory.address),
            ctypes.c_void_p(source.address),
            ctypes.c_size_t(memory.size),
            stream,
        )

    # Memory that cannot be exported goes through a plain allocation.
    assert spillfs.write(mount / "file", on_gpu(data, exportable=False)).route == "cufile-compat"
    unexportable = on_gpu(bytes(len(data)), exportable=False)
    spillfs.read(mount / "file", unexportable)
    assert unexportable.load() == data and imports() == 0

    pinned = on_gpu(bytes(len(data)))
    assert handle.pin_device_tensor(pinned)
    assert (handle.async_pread(pinned, mount / "file"), handle.wait(), imports()) == (0, 1, 1)
    assert handle.sync_pread(pinned, mount / "absent") == -1 and handle.write(pinned, mount / "checked", True) == 0
    assert pinned.load() == data and handle.unpin_device_tensor(pinned) and imports() == 0

    # A transfer waits for the tensor's stream, and a buffer that a stream reads is not reused.
    stream, pool = ctypes.c_void_p(), spillfs.BufferPool()
    driver.call("cuStreamCreate", ctypes.byref(stream), 1)
    source, late = pool.allocate(len(data)), on_gpu(bytes(len(data)))
    source.data[:] = data
    assert pool.stats().cuda_locked == pool.stats().reserved
    (double / "fault").write_text("busy")
    copy_later(late, source)
    late.__cuda_array_interface__["stream"] = stream.value
    pool.record_stream(source, stream.value)
    source.release()
    writing = spillfs.write_async(mount / "late", late)
    assert pool.allocate(len(data)).address != source.address and not writing.done()
    (double / "fault").write_text("")
    driver.call("cuStreamSynchronize", stream)
    writing.result()
    assert (mount / "late").read_bytes() == data and pool.stats().allocated == 0
    return spillfs.write(double / "outside", late).route


def test_the_python_client_on_a_gpu(volume, double):
    assert double.run(python_side, volume().start(env=double.environment())) == "host-copy"
    assert (double.directory / "outside").read_bytes() == noise(3 * MIB)


def test_validate_gpu(double, scratch, binary):
    script = [REPOSITORY / "mount-scripts/validate-gpu.sh", scratch, "--size", "8"]
    environment = os.environ | double.environment() | {"PYTHON": sys.executable, "HOME": str(scratch)}
    assert run(*script, env=environment).stdout.endswith("5 passed, 0 failed\n")
    double.fault("eof")
    assert "1 passed, 4 failed" in run(*script, env=environment, check=False).stdout
