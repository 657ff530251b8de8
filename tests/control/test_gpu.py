"""The daemon's GPU routes, by the production code, against the CUDA double. Nothing here is a hardware result."""

import errno
import json
import os
import subprocess

import pytest

from spillfs._cuda import driver
from support.control import Control
from support.cuda_client import DEVICE, UUID, counts, fault, on_gpu, select, stalled_calls
from support.mounts import flip_a_bit
from support.system import MIB, errno_of, is_running, noise, wait_until

REGISTER_NONSENSE = f"register-gpu device={UUID} handle={'00' * 64}"


def stats_of(mount):
    return json.loads((mount / ".spillfs/stats").read_text())


def gpu_stats(mount):
    return stats_of(mount)["gpu"]


def worker_counts(mount):
    return counts(gpu_stats(mount)["workers"][0]["pid"])


def register(control, memory):
    """As a client in another language does, with nothing to fall back on."""
    device = driver.device_uuid(driver.device_of(memory.address)).hex()
    return control.call(f"register-gpu device={device} handle={driver.export(memory.address)[0].hex()}")["buffer"]


def round_trip(mount):
    data, file = noise(19 * MIB + 123), mount / "file"
    source, target = on_gpu(data), on_gpu(bytes(len(data)))
    with Control(mount) as control:
        source_number, target_number = register(control, source), register(control, target)
        route = control.call(f"write file buffer={source_number}")["route"]
        assert file.read_bytes() == data
        control.call("evict file")
        with open(file, "r+b", buffering=0) as opened:
            os.pwrite(opened.fileno(), b"dirty", 5000)
            assert control.call(f"read file buffer={target_number}")["route"] == route
        assert target.load() == data[:5000] + b"dirty" + data[5005:]
        control.call(f"write file buffer={source_number} at=3 offset=4095 length=9M")
        assert (
            file.read_bytes()[4094 : 4096 + 9 * MIB]
            == data[4094:4095] + data[3:][: 9 * MIB] + data[4095 + 9 * MIB :][:1]
        )
        control.call(f"unregister buffer={source_number}"), control.call(f"unregister buffer={target_number}")
        worker = worker_counts(mount)
    assert worker["imports"] == 0
    return route, worker["most_stream_calls"] >= 4


@pytest.mark.parametrize(
    "flags, fault, route",
    [
        ((), "", "cufile-compat"),
        ((), "nvidia-fs short", "cufile"),
        ((), "p2pdma", "cufile"),
        ((), "nvidia-fs old-cufile", "cufile-compat"),
        (("--cufile-stream",), "nvidia-fs", "cufile"),
        (("--cufile-stream",), "nvidia-fs short", "cufile"),
        (("--gpu-route", "cufile-direct"), "nvidia-fs", "cufile-direct"),
        (("--gpu-route", "cufile-direct", "--cufile-stream"), "", "cufile-direct-compat"),
        (("--gpu-route", "Bounce"), "", "bounce"),
        (("--no-checksum",), "nvme-p2p", "cufile"),
        ((), "refuse-file", "bounce"),
        ((), "crash-open", "bounce"),
        (("--gpu-timeout", "2"), "hang-open", "bounce"),
    ],
)
def test_every_route_moves_the_right_bytes_and_names_itself(volume, stores, double, flags, fault, route):
    double.fault(fault)
    mount = volume(stores).start(*flags, env=double.environment())
    assert double.run(round_trip, mount) == str((route, "--cufile-stream" in flags))
    assert mount.stats()["route_bytes"][route] >= 36 * MIB


def test_without_cufile_it_bounces(volume, double):
    assert double.run(round_trip, volume().start(env=double.environment(with_cufile=False))) == str(("bounce", False))


@pytest.mark.parametrize("flags", [(), ("--cufile-stream",)], ids=["threads", "streams"])
@pytest.mark.parametrize("fault", ["errno", "code-in-errno", "negated-code", "eof", "refuse-io", "half-way"])
def test_what_cufile_fails_to_move_is_bounced(volume, double, fault, flags):
    double.fault(f"nvidia-fs {fault}")
    mount = volume().start(*flags, env=double.environment())
    assert double.run(round_trip, mount).startswith("('bounce'")
    stats = mount.stats()
    assert stats["gpu"]["cufile_failures"] == 3
    assert len([notice for notice in stats["notices"] if "cuFile failed" in notice]) == 1


def test_without_a_gpu_commands_get_a_clear_error(volume):
    with Control(volume().start(env={"CUDA_VISIBLE_DEVICES": ""})) as control:
        reply, advice = control.attempt(REGISTER_NONSENSE), control.call(f"gpu-route device={UUID}")
    assert reply["errno"] == errno.ENODEV and "cuda" in reply["message"].lower()
    assert (advice["route"], advice["reason"]) == ("host-copy", reply["message"])


@pytest.mark.parametrize("fault, number, starts", [("no-device", errno.ENODEV, 1), ("full", errno.ENOMEM, 2)])
def test_a_worker_that_cannot_start_is_not_started_again_for_each_command(volume, double, fault, number, starts):
    double.fault(fault)
    mount = volume().start(env=double.environment())
    with Control(mount) as control:
        assert {control.attempt(REGISTER_NONSENSE)["errno"] for _ in range(20)} == {number}
        unknown = [control.attempt(f"gpu-info device={index:032x}")["errno"] for index in range(20)]
    assert set(unknown) == {errno.ENODEV} and gpu_stats(mount)["worker_starts"] == starts


def test_a_worker_lasts_as_long_as_the_sessions_that_use_it(volume, double):
    mount = volume().start(env=double.environment())
    with Control(mount) as control:
        assert [control.attempt(REGISTER_NONSENSE)["errno"] for _ in range(5)] == [errno.EINVAL] * 5
        (worker,) = gpu_stats(mount)["workers"]
        assert double.run(round_trip, mount) and gpu_stats(mount)["workers"] == [worker]
    wait_until(lambda: not is_running(worker["pid"]))
    assert [gpu_stats(mount)[key] for key in ("workers", "worker_starts", "crashes")] == [[], 2, 0]


def test_driver_properties_show_the_settings(volume, double):
    flags = [
        "--cufile-poll-threshold=64k",
        "--cufile-direct-io-size=8M",
        "--cufile-stream-flags=fixed-size,Page-Aligned",
    ]
    mount = volume().start(*flags, env=double.environment())
    with Control(mount) as control:
        control.attempt(REGISTER_NONSENSE)
        shown = control.call(f"gpu-info device={UUID}")
        assert double.live(gpu_stats(mount)["workers"][0]["pid"])["stream_flags"] == shown["stream-flags"] == 12
    assert [shown[key] for key in ("route", "poll", "stream")] == ["cufile-compat", "true", "true"]
    assert (shown["poll-threshold"], shown["direct-io-size"]) == (65536, 8 * MIB)


@pytest.mark.parametrize(
    "flags, fault, route, reason, contexts",
    [
        ((), "", "host-copy", "there is no GPUDirect", 0),
        ((), "nvidia-fs", "cufile", "self-test has shown GPUDirect", 1),
        ((), "p2pdma", "cufile", "self-test has shown GPUDirect", 1),
        ((), "nvidia-fs old-cufile", "host-copy", "allow_compat_mode", 0),
        ((), "nvidia-fs refuse-file", "host-copy", "self-test failed on store", 1),
        ((), "nvidia-fs corrupt", "host-copy", "wrong bytes", 1),
        ((), "nvidia-fs full", "host-copy", "no context", 0),
        ((), "crash-open", "host-copy", "cuFile is unusable", 0),
        (("--gpu-route", "bounce"), "nvidia-fs", "host-copy", "--gpu-route bounce", 0),
        (("--gpu-route", "cufile-direct"), "", "cufile-direct-compat", "--gpu-route cufile-direct", 1),
    ],
)
def test_clients_are_advised_to_use_cufile_only_for_gpudirect(volume, double, flags, fault, route, reason, contexts):
    double.fault(fault)
    mount = volume(2).start("--no-checksum", *flags, env=double.environment())
    before = sorted(mount.stores[0].rglob("*"))
    with Control(mount) as control:
        advice, again = (control.call(f"gpu-route device={UUID}") for _ in range(2))
        assert advice["route"] == again["route"] == route and reason in advice["reason"]
        wait_until(lambda: len(gpu_stats(mount)["workers"]) == (route != "host-copy"))
    workers = [double.live(path.suffix[1:]) for path in double.directory.glob("live.*")]
    assert sum(bool(worker["contexts"]) for worker in workers) == contexts
    assert sorted(mount.stores[0].rglob("*")) == before and "advice" not in (mount / ".spillfs/metrics").read_text()
    if "full" not in fault:
        assert gpu_stats(mount)["advice"][UUID]["route"] == route


def test_with_checksums_gpudirect_is_advised_only_to_those_who_prefer_it(volume, double):
    double.fault("nvidia-fs")
    mount = volume().start(env=double.environment())
    with Control(mount) as control:
        advice = control.call(f"gpu-route device={UUID}")
        assert advice["route"] == "host-copy" and "checksums" in advice["reason"] and not gpu_stats(mount)["workers"]
        assert control.call(f"gpu-route device={UUID} prefer=GPUDirect")["route"] == "cufile"
        assert control.call(f"gpu-route device={UUID}")["route"] == "host-copy"


def overwrites_the_middle(mount, size):
    with Control(mount) as control:
        number = register(control, on_gpu(noise(int(size) // 2, 1)))
        return control.call(f"write file buffer={number} offset={int(size) // 4}")["route"]


@pytest.mark.parametrize("size", [64 << 10, 8 * MIB])
def test_only_what_cufile_wrote_is_unchecked_and_that_is_counted(volume, double, size):
    double.fault("nvidia-fs")
    mount, old = volume().start(env=double.environment()), noise(size)
    (mount / "file").write_bytes(old)
    assert double.run(overwrites_the_middle, mount, str(size)) == "cufile"
    assert mount.stats()["unchecked"] == {"read_bytes": 0, "written_bytes": size // 2}
    assert (mount.restart() / "file").read_bytes() == old[: size // 4] + noise(size // 2, 1) + old[size // 4 * 3 :]
    assert mount.stats()["unchecked"] == {"read_bytes": size // 2, "written_bytes": 0}
    with open(mount / "file", "r+b") as file:
        file.write(old)
    mount.stop()
    flip_a_bit(mount, size // 2)
    assert errno_of((mount.start() / "file").read_bytes) == errno.EIO


def reads_through_the_cache(mount):
    data = noise(8 * MIB)
    target = on_gpu(bytes(len(data)))

    def read(name):
        target.store(bytes(len(data)))
        before = stats_of(mount)["stores"][0]
        reply = control.call(f"read {name} buffer={number}")
        after = stats_of(mount)["stores"][0]
        assert target.load() == data
        return reply["route"], reply["cached"], [after[key] - before[key] for key in ("read_bytes", "written_bytes")]

    with Control(mount) as control:
        number = register(control, target)
        (mount / "cold").write_bytes(data)
        control.call("evict cold")
        assert read("cold")[:2] == ("cufile", 0)
        control.call("prefetch cold length=3M")
        assert read("cold")[:2] == ("cufile", 3 * MIB)
        control.call("pin cold")
        calls = worker_counts(mount)["reads"]
        assert read("cold") == ("bounce", len(data), [0, 0])
        with open(mount / "dirty", "wb", buffering=0) as file:
            file.write(data)
            assert read("dirty")[:2] == ("bounce", len(data))
        assert worker_counts(mount)["reads"] == calls


def test_cufile_reads_take_what_is_cached_from_the_cache(volume, double):
    double.fault("nvidia-fs")
    double.run(reads_through_the_cache, volume().start("--flush", "lazy", "--cache", "64M", env=double.environment()))


def reads_in_a_loop(mount):
    target = on_gpu(bytes(MIB))
    with Control(mount) as control:
        number = register(control, target)
        for index in range(32):
            (mount / str(index)).write_bytes(noise(MIB))
        control.call("evict .")

        def cached_in_a_pass():
            return sum(control.call(f"read {index} buffer={number}")["cached"] for index in range(32))

        wait_until(lambda: cached_in_a_pass() >= 4 * MIB)


def test_the_learner_serves_cufile_reads(volume, double):
    double.fault("nvidia-fs")
    double.run(reads_in_a_loop, volume().start("--cache", "16M", env=double.environment()))


def keeps_handles(mount):
    with Control(mount) as control:
        number = register(control, on_gpu(noise(8192)))
        for _ in range(10):
            control.call(f"write 0 buffer={number}"), control.call(f"read 0 buffer={number}")
        assert worker_counts(mount)["registrations"] == 2
        for index in range(300):
            control.call(f"write {index} buffer={number}")
        assert worker_counts(mount)["handles"] == 256
        for index in range(300):
            (mount / str(index)).unlink()
        wait_until(lambda: worker_counts(mount)["handles"] == 0)


def test_handles_are_kept_within_a_bound_and_not_for_deleted_files(volume, double):
    double.run(keeps_handles, volume().start("--no-learn", env=double.environment()))


def refills_the_drive(mount):
    with Control(mount) as control:
        number = register(control, on_gpu(noise(20 * MIB)))
        for index in range(5):
            assert control.call(f"write {index} buffer={number}")["route"] == "cufile-compat"
            (mount / str(index)).unlink()


@pytest.mark.skipif(os.geteuid() != 0, reason="a loop device needs root")
def test_a_kept_handle_does_not_make_a_full_drive(volume, drive, double):
    double.run(refills_the_drive, volume([drive() / "store"]).start(env=double.environment()))


def fails_then_recovers(mount, words):
    memory = on_gpu(noise(2 * MIB))
    with Control(mount) as control:
        write = f"write file buffer={register(control, memory)}"
        control.call(write)
        worker = gpu_stats(mount)["workers"][0]["pid"]
        fault(words)
        number = control.attempt(write)["errno"]
        assert not os.path.exists(f"/proc/{worker}") and errno_of((mount / "file").read_bytes) == errno.EIO
        fault("")
        assert "register" in control.attempt(write.replace("file", "other"))["message"]
        assert not (mount / "other").exists()
        control.call(f"write file buffer={register(control, memory)}")
    assert (mount / "file").read_bytes() == noise(2 * MIB)
    return number


@pytest.mark.parametrize(
    "fault, number", [("hang", errno.ETIMEDOUT), ("crash", errno.EIO), ("device-fault", errno.EIO)]
)
def test_a_dead_worker_fails_the_transfer_and_not_the_mount(volume, double, fault, number):
    mount = volume().start("--gpu-timeout", "2", env=double.environment())
    assert double.run(fails_then_recovers, mount, fault) == str(number)


def one_device_is_stuck(mount):
    stuck_memory = on_gpu(noise(MIB))
    with Control(mount) as stuck, Control(mount) as other:
        stuck_number = register(stuck, stuck_memory)
        select(2)
        other_number = register(other, on_gpu(noise(MIB)))
        fault(f"stall-{DEVICE}")
        stuck.send(*(f"write stuck{index} buffer={stuck_number}" for index in range(40)))
        # Several requests are inside the worker at once.
        wait_until(lambda: stalled_calls() >= 4)
        for index in range(20):
            other.call(f"write other{index} buffer={other_number}")
        assert stats_of(mount)["control"]["pending_tickets"] >= 40
        fault("")
        assert [stuck.reply()["status"] for _ in range(40)] == ["ok"] * 40
    assert {path.read_bytes() for path in mount.glob("[os]*")} == {noise(MIB)}


@pytest.mark.parametrize("route", ["auto", "bounce"])
def test_a_stuck_gpu_holds_up_no_other(volume, double, route):
    double.run(one_device_is_stuck, volume().start("--gpu-route", route, env=double.environment()))


def stalls(mount):
    with Control(mount) as control:
        number = register(control, on_gpu(noise(2 * MIB)))
        fault("stall")
        control.call(f"write file buffer={number}")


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
    (worker,) = gpu_stats(mount)["workers"]
    assert worker["imports"] == 1
    double.fault("")
    wait_until(lambda: not is_running(worker["pid"]))
    assert (mount / "file").read_bytes() == noise(2 * MIB)


def test_a_stuck_worker_dies_with_the_daemon(stalled):
    mount, client = stalled
    worker = gpu_stats(mount)["workers"][0]["pid"]
    mount.kill()
    wait_until(lambda: not is_running(worker))
    assert client.wait() != 0 and errno_of(open, mount.start() / "file") == errno.EIO
