"""Runs the benchmarks, and puts each table between its markers in docs/performance.md."""

import argparse
import contextlib
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import chart
import throughput
from pairing import pair, run

from support.system import REPOSITORY, open_fuse_to_all

PAGE = REPOSITORY / "docs/performance.md"


def training(name):
    """Importing DeepSpeed is slow, and only some tables need it."""
    return lambda: getattr(__import__("training"), name)()


@contextlib.contextmanager
def ram_drive():
    """ext4 on a loop device in memory: a real O_DIRECT path whose speed repeats."""
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as image, tempfile.TemporaryDirectory() as drive:
        run("fallocate", "-l", "11G", image.name)
        run("mkfs.ext4", "-q", "-m0", "-E", "nodiscard,lazy_itable_init=0,lazy_journal_init=0", image.name)
        run("mount", "-o", "loop", image.name, drive)
        usual, tempfile.tempdir = tempfile.tempdir, drive
        try:
            yield
        finally:
            tempfile.tempdir = usual
            run("umount", "--lazy", drive)


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def paired(drive, *groups, most_rounds=99, has_targets=True):
    def measure(rounds):
        rows, rounds = [], min(rounds, most_rounds)
        with drive():
            for name, target, candidate, baseline in (row for group in groups for row in group()):
                result, target = pair(candidate, baseline, rounds), target if has_targets else None
                verdict = (
                    "" if target is None else f"{target:.2f}, {'met' if result['ratio'] >= target else '**missed**'}"
                )
                speeds = [f"{result[side]:.2f}" for side in ("speed", "baseline")]
                cpu = f"{result['cpu_per_gb']:.3f}" if result["cpu_per_gb"] else ""
                rows.append(
                    [name, f"{result['ratio']:.2f}", f"{result['low']:.2f}–{result['high']:.2f}", verdict, *speeds, cpu]
                )
                print(*rows[-1], sep="\t", flush=True)
        return table(["work", "ratio", f"range of {rounds}", "target", "GB/s", "baseline GB/s", "CPU s/GB"], rows)

    return measure


def activations(rounds):
    rows = []
    with ram_drive():
        for setting, options in (("default", ()), ("small pages, 2 threads", ("--small-pages", "--threads", "2"))):
            command = ["python", Path(__file__).with_name("activations.py"), "--rounds", min(rounds, 3), *options]
            results = json.loads(run(*command, env=os.environ | {"TMPDIR": tempfile.gettempdir()}).splitlines()[-1])
            for name in ("offloaded", "checkpointed"):
                result = results[name]
                gradients = "identical" if result["gradients_identical"] else "**differ**"
                rows.append(
                    [f"{name}, {setting}", gradients, f"{result['memory_ratio']:.2f}", f"{result['time_ratio']:.2f}"]
                )
    return table(["variant", "gradients", "peak activation memory", "step time"], rows)


def unit_tests(*arguments):
    return run(
        "cargo",
        "test",
        "--locked",
        "--quiet",
        "--lib",
        "--",
        "--nocapture",
        "--test-threads=1",
        *arguments,
        cwd=REPOSITORY,
    )


def striping(_):
    ratios = json.loads(re.search(r"^\{.*\}", unit_tests("--ignored", "simulated_striping"), re.MULTILINE)[0])
    return table(["work", "four simulated drives to one"], [[work, f"{ratio:.2f}"] for work, ratio in ratios.items()])


def learning(_):
    return table(
        ["trace", "bytes read from the drive"],
        re.findall(r"([A-Za-z][^:\n]*): (\d\.\d{3} .*)", unit_tests("tests::learning")),
    )


def hardware(_):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / 2**30
    kind, source = run("findmnt", "--noheadings", "--output=FSTYPE,SOURCE", "--target", tempfile.gettempdir()).split()
    machine = (
        f"{os.cpu_count()} cores of {processor[1] if processor else os.uname().machine}, {memory:.0f} GiB of memory"
    )
    disk = "a virtual disk" if Path(source).name.startswith(("vd", "xvd")) else f"`{source}`"
    return f"{machine}, Linux {os.uname().release.split('-')[0]}. The disk is {kind} on {disk}."


disk = contextlib.nullcontext
TABLES = {
    "hardware": hardware,
    "throughput": paired(ram_drive, throughput.noise, throughput.first_three_rows, throughput.cache_hits),
    "handles": paired(ram_drive, training("handles")),
    "checkpoints": paired(ram_drive, training("checkpoints"), most_rounds=3),
    "files": paired(ram_drive, throughput.many_files, throughput.scaling, most_rounds=3),
    "options": paired(ram_drive, throughput.checksums, throughput.learning_overhead, most_rounds=3),
    "unprivileged": paired(ram_drive, throughput.unprivileged, most_rounds=3),
    "steps": paired(ram_drive, training("replayed_steps"), training("real_workload"), most_rounds=1),
    "disk": paired(disk, throughput.noise, throughput.first_three_rows, most_rounds=1, has_targets=False),
    "disk-others": paired(disk, throughput.other_filesystems, most_rounds=1, has_targets=False),
    "disk-handles": paired(disk, training("handles"), most_rounds=1, has_targets=False),
    "disk-steps": paired(disk, training("replayed_lazy_step"), most_rounds=1),
    "activations": activations,
    "striping": striping,
    "learning": learning,
}


def main():
    parser = argparse.ArgumentParser(prog="tests/benchmarks/run")
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        parser.error(f"there is no table {unknown.pop()!r}")
    tempfile.tempdir = os.environ.get("TMPDIR", "/var/tmp")
    devices = Path(tempfile.mkdtemp())
    open_fuse_to_all(devices)
    shutil.rmtree(devices)
    for name in arguments.tables or TABLES:
        text = TABLES[name](arguments.rounds)
        before, _, rest = PAGE.read_text().partition(opening := f"<!-- {name} -->\n")
        PAGE.write_text(f"{before}{opening}{text}\n{rest[rest.index('<!-- end -->') :]}")
    PAGE.with_suffix(".svg").write_text(chart.of(PAGE.read_text()))


if __name__ == "__main__":
    main()
