"""`spillfs bench` and `spillfs tune`. Nothing here depends on how fast they run."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from support.system import MIB, NOBODY, is_running, needs_root, run, wait_until

SMALL = ("--size", "3M", "--cache", "8M")


@pytest.fixture
def place(scratch):
    """A directory with a file of the user's, which must be all that is there in the end."""
    path = scratch / "a place"
    path.mkdir()
    (path / "file-0").write_text("precious")
    yield path
    assert [(file.name, file.read_text()) for file in path.iterdir()] == [("file-0", "precious")]
    assert str(scratch / "a") not in Path("/proc/self/mountinfo").read_text()


def bench(binary, *arguments, **options):
    report = json.loads(run(binary, "bench", *SMALL, "--json", *arguments, **options).stdout)
    return report, {(row["route"], row["operation"]): row for row in report["results"]}


def children(pid):
    """The subcommand of each child process."""
    found = {}
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        try:
            found[int(child)] = Path(f"/proc/{child}/cmdline").read_text().split("\0")[1]
        except (OSError, IndexError):
            continue
    return found


def test_every_route_moves_and_checks_every_byte(binary, place):
    report, rows = bench(binary, place, "--processes", 2, "--loops", 2, "--validate")
    assert list(rows) == [(route, way) for route in ("engine", "mount", "zero-copy") for way in ("write", "read")]
    assert not report["latencies_are_cumulative"]
    for (_, operation), row in rows.items():
        assert row["bytes"] == row["drive_bytes"] == 12 * MIB
        assert row["checked_bytes"] == (12 * MIB if operation == "read" else 0)
        assert row["gb_per_second"] == pytest.approx(row["bytes"] / row["seconds"] / 1e9)
        assert len(row["gb_per_second_by_loop"]) == 2
        assert row["client_cpu_seconds_per_gb"] > 0
        for latency in (row["submit_latency"], row["completion_latency"]):
            assert latency["count"] > 0
            assert latency["min_us"] <= latency["mean_us"] <= latency["max_us"] >= latency["p99_us"]
    assert rows["zero-copy", "read"]["route_bytes"] == {"zero-copy": 12 * MIB}


def test_engine_options_reach_a_striped_set(binary, place, scratch):
    other = scratch / os.fsdecode(b"odd\xff:7")
    other.mkdir()
    flags = ("--block-size", "64K", "--single-submit", "--overwrite", "--validate", "--route", "engine,zero-copy")
    report, rows = bench(binary, place, other, *flags)
    assert report["overwrite"] and report["gpus"] == []
    assert [rows[route, "read"]["completion_latency"]["count"] for route in ("engine", "zero-copy")] == [48, 48]
    assert not list(other.iterdir())


def test_the_table_and_a_size_that_is_not_round(binary, place):
    done = run(binary, "bench", place, "--size", "1100000", "--cache", "8M", "--validate")
    assert all(word in done.stdout for word in ("GB/s", "CPU s/GB", "p99", "zero-copy read", "matched"))
    assert "engine, loop 1 of 1" in done.stderr


def test_a_live_mount_is_measured_through_itself(binary, mount):
    report, rows = bench(binary, mount, "--validate")
    assert report["latencies_are_cumulative"]
    assert {route for route, _ in rows} == {"mount", "zero-copy"}
    assert rows["mount", "read"]["drive_bytes"] == 3 * MIB
    assert mount.stats()["mount"]["written_bytes"] == 3 * MIB
    assert "cumulative" in run(binary, "bench", mount, *SMALL, "--route", "mount").stdout
    assert "own engine options" in run(binary, "bench", mount, *SMALL, "--sequential", check=False).stderr
    assert "drive itself" in run(binary, "tune", mount, *SMALL, check=False).stderr
    assert os.listdir(mount) == []


@needs_root
def test_an_ordinary_user_can_run_it(binary, place):
    os.chown(place, NOBODY, NOBODY)
    _, rows = bench(binary, place, "--validate", user=NOBODY, group=NOBODY, extra_groups=[], cwd=place)
    assert [row["checked_bytes"] for (_, way), row in rows.items() if way == "read"] == [3 * MIB] * 3


@pytest.mark.parametrize("way", ["bounce", "cufile"])
def test_the_gpu_route(binary, place, double, way):
    environment = os.environ | double.environment(with_cufile=way == "cufile")
    _, rows = bench(binary, f"{place}:1", "--route", "gpu", "--processes", 2, "--validate", env=environment)
    assert rows["gpu", "read"]["checked_bytes"] == 6 * MIB
    for row in rows.values():
        assert sum(count for name, count in row["route_bytes"].items() if name.startswith(way)) == 6 * MIB
    missing = run(binary, "bench", f"{place}:4", *SMALL, "--route", "gpu", env=environment, check=False)
    assert missing.returncode == 1 and "only 4 GPUs" in missing.stderr


@pytest.mark.parametrize(
    "flags, cause",
    [
        (("--size", "1000P", "--processes", "256"), "does not fit"),
        (("--size", "0"), "something to write"),
        (("--size", "1M", "--route", "gpu"), "needs a device"),
        (("--size", "1M", "--route", "mount", "--cache", "4K"), "must hold 4 blocks"),
        (("--size", "1M", "missing"), 'missing": No such file'),
    ],
)
def test_refusals_name_their_cause(binary, place, flags, cause):
    done = run(binary, "bench", place, *flags, check=False, cwd=place)
    assert done.returncode in (1, 2) and cause in done.stderr and done.stdout == ""


@pytest.mark.parametrize("victim", ["bench", "bench-daemon"])
def test_it_cleans_up_when_stopped_midway(binary, place, victim):
    command = [binary, "bench", place, "--size", "32M", "--cache", "8M", "--loops", "1000", "--route", "mount"]
    with subprocess.Popen([*command, "--processes", "2"], stderr=subprocess.PIPE, text=True) as process:
        try:
            helpers = wait_until(lambda: len(found := children(process.pid)) == 3 and found)
            if victim == "bench":
                process.send_signal(signal.SIGINT)
            else:
                os.kill(next(pid for pid, name in helpers.items() if name == victim), signal.SIGKILL)
            errors = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == 1
    assert ("interrupted" if victim == "bench" else "mount route: ") in errors
    assert not any(map(is_running, helpers))


def test_tune_ends_with_advice_that_mount_accepts(binary, place, volume):
    lines = run(binary, "tune", place, "--size", "1M", "--cache", "16M", "--time-limit", "3s").stdout.splitlines()
    assert lines[-1].startswith(("Keep the defaults: ", "Mount with: --"))
    assert "no time" in lines[-1] or any(line.startswith("noise: ") for line in lines)
    for flags in [line[line.index("--") :].split() for line in lines if "%  --" in line][-1:]:
        assert volume().start(*flags).is_mounted()


def test_tune_keeps_the_defaults_without_time_to_measure(binary, place):
    done = run(binary, "tune", place, *SMALL, "--time-limit", "10ms")
    assert "Keep the defaults: there was no time" in done.stdout
