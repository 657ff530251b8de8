"""Runs the benchmarks, and puts each table between its markers in docs/performance.md."""

import argparse
import contextlib
import json
import operator
import os
import re
import shutil
import statistics
import tempfile
from pathlib import Path

import chart
import defaults
import expendable_scale
import kv_cache
import scheduling
import throughput
import whole_model
import zero3
from pairing import pair, ram_drive, run

from support.system import REPOSITORY, open_fuse_to_all

PAGE = REPOSITORY / "docs/performance.md"


def training(name):
    """Importing DeepSpeed is slow, and only some tables need it."""
    return lambda: getattr(__import__("training"), name)()


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def with_range(ratios, form=".2f"):
    return [f"{statistics.median(ratios):{form}}", f"{min(ratios):{form}}–{max(ratios):{form}}"]


def paired(*groups, most_rounds=99, drive=ram_drive):
    def measure(rounds):
        rows, rounds = [], min(rounds, most_rounds)
        with drive():
            for name, candidate, baseline in (row for group in groups for row in group()):
                result = pair(candidate, baseline, rounds)
                speeds = [f"{result[side]:.2f}" for side in ("speed", "baseline")]
                cpu = f"{result['cpu_per_gb']:.3f}" if result["cpu_per_gb"] else ""
                rows.append([name, *with_range(result["ratios"]), *speeds, cpu])
                print(*rows[-1], sep="\t", flush=True)
        return table(["work", "ratio", f"range of {rounds} rounds", "GB/s", "baseline GB/s", "CPU s/GB"], rows)

    return measure


def real_training(*groups):
    def measure(rounds):
        rows, rounds = [], max(rounds, 7)
        for set_ups in groups:
            steps = {name: result.seconds for name, result in zero3.measure(rounds, set_ups).items()}
            for name, seconds in steps.items():
                ratios = [native / ours for native, ours in zip(steps[zero3.BASELINE], seconds, strict=True)]
                speed = ["1", ""] if name == zero3.BASELINE else with_range(ratios)
                rows.append([name, *speed, f"{statistics.median(seconds):.2f} s"])
        return table(["set-up", "ratio", f"range of {rounds} rounds", "step"], rows)

    return measure


def large_training(_):
    """The trainers run one after the other, in the order A-B-B-A."""
    steps, rates = {name: [] for name in zero3.LARGE}, {name: [] for name in zero3.LARGE}
    for name in [*zero3.LARGE, *reversed(zero3.LARGE)]:
        rates[name] += [whole_model.drive_rate()[1]]
        steps[name] += zero3.measure(1, {name: zero3.LARGE[name]}, 2, 3)[name].seconds
        print(steps, rates, flush=True)
    rows = []
    for name, seconds in steps.items():
        ratios = list(map(operator.truediv, steps[zero3.BASELINE], seconds))
        speed = ["1", ""] if name == zero3.BASELINE else with_range(ratios)
        rows.append([name, *speed, f"{statistics.median(seconds):.1f} s", with_range(rates[name], ".1f")[1]])
    return table(["set-up", "ratio", "range of 2 pairs", "step", "disk GB/s, writing"], rows)


def default_cache(rounds):
    figures = {
        name: [measure() for _ in range(min(rounds, most))] for name, (measure, most) in defaults.FIGURES.items()
    }
    rows = [[name, *with_range(values, ".3g"), len(values)] for name, values in figures.items()]
    return table(["figure", "median", "range", "rounds"], rows)


def optimizer(rounds):
    results, rows = zero3.measure(max(rounds, 7), zero3.OPTIMIZERS), []
    native, in_memory = (results[name].seconds for name in (zero3.BASELINE, zero3.IN_MEMORY))
    for name, (seconds, peak, _) in results.items():
        ratios = (list(map(operator.truediv, *sides)) for sides in ((native, seconds), (seconds, in_memory)))
        cells = ["1" if set(each) == {1} else "{} ({})".format(*with_range(each)) for each in ratios]
        rows.append([name, *cells, f"{statistics.median(seconds):.2f} s", f"{peak / 2**30:.2f} GiB"])
    return table(
        [
            f"set-up, and range of {len(native)} rounds",
            "speed to DeepSpeed",
            "time to in memory",
            "step",
            "peak memory",
        ],
        rows,
    )


def offloaded_training(set_ups_of):
    """The first set-up is the baseline."""

    def measure(rounds):
        before, results = whole_model.drive_rate(), zero3.measure(rounds, set_ups_of(), 2, 2)
        baseline, drive, rows = next(iter(results.values())), ranges_of(before, whole_model.drive_rate()), []
        for name, (seconds, peak, moved) in results.items():
            ratio = with_range(list(map(operator.truediv, baseline.seconds, seconds)))
            speed = "1" if seconds is baseline.seconds else "{} ({})".format(*ratio)
            step, traffic = f"{statistics.median(seconds):.2f} s", f"{moved / 1e9:.1f}" if moved else ""
            rows.append([name, speed, step, f"{peak >> 20:,} MiB", traffic, drive])
        first = f"set-up, and range of {rounds} rounds"
        return table([first, "speed", "step", "peak memory", "GB a step", "disk GB/s: read, write"], rows)

    return measure


def ranges_of(*drive_rates):
    return ", ".join(with_range(rates, ".1f")[1] for rates in zip(*drive_rates, strict=True))


def large_model(_):
    """The disk's rate is measured after each step, and that step is compared with it."""
    compute = whole_model.compute_time_of_the_large_model()
    rows = [["its compute alone, extrapolated", f"{compute:.1f}", *[""] * 4]]
    for name, set_up in whole_model.larger_than_memory().items():
        with zero3.trainer(set_up) as trainer:
            trainer.train(2)
            steps, rates = zip(*((trainer.train(1)[0], whole_model.drive_rate()) for _ in range(3)), strict=True)
            moved, peak = trainer.moved_bytes / 1e9, trainer.peak_bytes()
        # About half of the bytes go each way.
        bounds = [max(compute, moved / statistics.harmonic_mean(rate)) for rate in rates]
        ratio = "{} ({})".format(*with_range(list(map(operator.truediv, steps, bounds)))) if moved else ""
        step, traffic = "{} ({})".format(*with_range(steps, ".1f")), f"{moved:.1f}" if moved else ""
        rows.append([name, step, ratio, f"{peak >> 20:,} MiB", traffic, ranges_of(*rates)])
        print(*rows[-1], sep="\t", flush=True)
    header = ["set-up, and range of 3 steps", "seconds a step", "to the larger of compute and disk time"]
    return table([*header, "peak memory", "GB a step", "disk GB/s: read, write"], rows)


def generation(rounds):
    (results, peaks, budget), rows = whole_model.generation(rounds), []
    for name, (seconds, shares) in results.items():
        ratios = list(map(operator.truediv, results["accelerate"][0], seconds))
        cells = ["1" if set(each) == {1} else "{} ({})".format(*with_range(each)) for each in (ratios, shares)]
        rows.append([name, *cells, f"{statistics.median(seconds):.2f} s", f"{peaks[name] >> 20:,} MiB"])
    header = [f"budget of {budget >> 20} MiB, and range of {rounds} rounds", "speed", "share of the disk's rate"]
    return table([*header, "token", "peak memory"], rows)


def limits(rounds):
    with ram_drive():
        figures = {name: list(measure(rounds)) for name, measure in scheduling.FIGURES.items()}
    for result in unit_benchmark("cost_of_an_access", rounds):
        for name, figure in result.items():
            figures.setdefault(name, []).append(figure)
    rows = [[name, *with_range(values, ".3g")] for name, values in figures.items()]
    return table(["figure", "median", f"range of {rounds} rounds"], rows)


def small_file_calls(_):
    rows = [[stores, *(f"{calls:.0f}" for calls in kv_cache.calls_a_file(stores))] for stores in (1, 8)]
    return table(["stores", "create, write 4 KiB and close", "unlink"], rows)


def million_files(rounds):
    rounds, counts = min(rounds, 3), (100_000, 1_000_000)
    results = [list(expendable_scale.measure(count, rounds)) for count in counts]
    cell = lambda runs, name: "{} ({})".format(*with_range([figures[name] for figures in runs], ".3g"))  # noqa: E731
    rows = [[name, *(cell(runs, name) for runs in results)] for name in results[0][0]]
    return table([f"figure, and range of {rounds} rounds", *(f"{count:,} files" for count in counts)], rows)


def activations(rounds):
    rows = []
    with ram_drive():
        for setting, options in (("default", ()), ("small pages, 2 threads", ("--small-pages", "--threads", "2"))):
            command = ["python", Path(__file__).with_name("activations.py"), "--rounds", max(rounds, 9), *options]
            results = json.loads(run(*command, env=os.environ | {"TMPDIR": tempfile.gettempdir()}).splitlines()[-1])
            for name in ("offloaded", "checkpointed"):
                result = results[name]
                gradients = "identical" if result["gradients_identical"] else "**differ**"
                rows.append(
                    [
                        f"{name}, {setting}",
                        gradients,
                        f"{result['memory_ratio']:.2f}",
                        *with_range(result["time_ratios"]),
                    ]
                )
    return table(
        ["variant", "gradients", "peak activation memory", "step time", f"range of {max(rounds, 9)} rounds"], rows
    )


def unit_tests(*arguments):
    command = ["cargo", "test", "--locked", "--quiet", "--release", "--lib", "--", "--nocapture", "--test-threads=1"]
    return run(*command, *arguments, cwd=REPOSITORY, env=os.environ | {"TMPDIR": tempfile.gettempdir()})


def unit_benchmark(name, rounds):
    return [json.loads(re.search(r"^\{.*\}", unit_tests("--ignored", name), re.MULTILINE)[0]) for _ in range(rounds)]


def striping(rounds):
    results = unit_benchmark("simulated_striping", min(rounds, 3))
    rows = [[work, *with_range([result[work] for result in results])] for work in results[0]]
    return table(["work", "four simulated drives to one", f"range of {len(results)} rounds"], rows)


def locks(rounds):
    with ram_drive():
        results = unit_benchmark("time_under_global_locks", min(rounds, 3))
    names = sorted({name for held in results[0].values() for name in held})
    cell = lambda work, name: "{} ({})".format(*with_range([result[work].get(name, 0) for result in results]))  # noqa: E731
    rows = [[work, *(cell(work, name) for name in names)] for work in results[0]]
    return table([f"ms a GB, and range of {len(results)} rounds", *map(str.lower, names)], rows)


def stalls(_):
    rows = [line.split(" | ") for line in re.findall(r"stall \| (.*)", unit_tests("tests::stalls"))]
    return table(["flush", "cache to swap", "spillfs", "least possible", "`--no-learn`", "no cache"], rows)


def learning(_):
    return table(
        ["trace", "bytes read from the drive"],
        re.findall(r"(\w[^:\n]*): (\d\.\d{3} .*)", unit_tests("tests::learning", "ten_terabytes")),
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


TABLES = {
    "hardware": hardware,
    "model": offloaded_training(whole_model.against_zero3),
    "model-compute": offloaded_training(whole_model.against_memory),
    "model-smol": offloaded_training(whole_model.smol),
    "model-large": large_model,
    "generation": generation,
    "training": real_training(*zero3.SET_UPS),
    "training-large": large_training,
    "cache-sizes": real_training(zero3.CACHE_SIZES),
    "two-ranks": real_training(zero3.TWO_RANKS),
    "defaults": default_cache,
    "optimizer": optimizer,
    "stalls": stalls,
    "throughput": paired(throughput.noise, throughput.first_three_rows, throughput.cache_hits),
    "handles": paired(training("handles")),
    "checkpoints": paired(training("checkpoints")),
    "checkpoints-disk": paired(training("checkpoints_on_the_disk"), drive=contextlib.nullcontext),
    "disk-offload": paired(training("disk_offload")),
    "files": paired(throughput.many_files, throughput.scaling, most_rounds=3),
    "small-files": paired(kv_cache.small_files),
    "ceiling": paired(kv_cache.ceiling),
    "small-file-calls": small_file_calls,
    "vllm": paired(kv_cache.vllm_on_the_ram_drive, kv_cache.vllm_on_the_disk, drive=contextlib.nullcontext),
    "million-files": million_files,
    "checksums": paired(throughput.checksums),
    "options": paired(throughput.learning_overhead, most_rounds=3),
    "scratch-files": paired(throughput.scratch_volumes),
    "limits": limits,
    "locks": locks,
    "unprivileged": paired(throughput.unprivileged, most_rounds=3),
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
    os.environ["PYTHONPATH"] = str(REPOSITORY / "python")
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
