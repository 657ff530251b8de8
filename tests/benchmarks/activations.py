"""Trains a GPT-2 shaped model on the CPU three ways: plain, offloaded, and with activation checkpointing.

Each variant has a process of its own, with the same threads, allocator settings, weights, batches and dropout
seeds, and they take turns. Activation memory is a process's peak RSS over all its steps, the profiled one
included, less its RSS once weights and gradients exist. The buffer pool is part of RSS, and the daemon's whole
cache is added.

By default every variant's heap uses huge pages, and one core is left for I/O, which on a RAM drive is all copying.
`--small-pages` and `--threads` show what each is worth. The store goes under $TMPDIR.
The last line of output is one JSON object.
"""

import argparse
import contextlib
import ctypes
import hashlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import spillfs

MIB = 1 << 20
VARIANTS = ("plain", "offloaded", "checkpointed")
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# The offloader profiles in the first step, and settles its plan in the second.
WARM_UP_STEPS = 2


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default, meaning in (
        ("--rounds", 3, "timed steps of each variant"),
        ("--layers", 12, "transformer blocks"),
        ("--width", 768, "embedding size, a multiple of 64"),
        ("--vocabulary", 4096, "distinct tokens"),
        ("--batch", 1, "sequences in a step"),
        ("--sequence", 256, "tokens in a sequence"),
        ("--threads", max(len(os.sched_getaffinity(0)) - 1, 1), "torch threads of every variant"),
        ("--budget-mib", 64, "the offloader's budget"),
        ("--heap-slack-mib", 96, "the offloader's heap_slack"),
        ("--cache-mib", 16, "the daemon's cache"),
    ):
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} (default: {default})")
    parser.add_argument("--small-pages", action="store_true", help="leave the allocator's settings as they are")
    options = parser.parse_args()
    if any(type(value) is int and value < 1 for value in vars(options).values()) or options.width % 64:
        parser.error("every number must be positive, and --width a multiple of 64")
    return options


def memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def serve(variant, options, directory, pipe):
    """Runs a step for each seed that comes down the pipe."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    from spillfs.torch import Offloader

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    config = GPT2Config(
        n_layer=options.layers,
        n_embd=options.width,
        n_head=options.width // 64,
        n_positions=options.sequence,
        vocab_size=options.vocabulary,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config).train()
    if variant == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def train(shape):
        tokens = torch.randint(options.vocabulary, shape)
        model(tokens, labels=tokens).loss.backward()

    # Two tokens bring in the gradients and the libraries' code, which are not activations.
    train((1, 2))
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    baseline = memory("VmRSS")
    pool = spillfs.BufferPool()
    offloader = None
    if variant == "offloaded":
        offloader = Offloader(directory, options.budget_mib * MIB, pool=pool, heap_slack=options.heap_slack_mib * MIB)
    pipe.send(torch.get_num_threads())

    while (seed := pipe.recv()) is not None:
        model.zero_grad(set_to_none=False)
        torch.manual_seed(seed)
        started = time.perf_counter()
        with offloader or contextlib.nullcontext():
            train((options.batch, options.sequence))
        seconds = time.perf_counter() - started
        digest = hashlib.sha256()
        for parameter in model.parameters():
            digest.update(parameter.grad.numpy())
        result = {"seconds": seconds, "gradients": digest.hexdigest(), "peak": memory("VmHWM") - baseline}
        if offloader:
            result["offloader"] = {
                "planned": offloader.report.planned,
                "saved_peak_bytes": offloader.profile.peak_bytes,
                "resident_peak_bytes": offloader.report.peak_bytes,
                "written_bytes": offloader.report.written_bytes,
                "read_bytes": offloader.report.read_bytes,
                "stall_seconds": offloader.report.stall_seconds,
                "pool_bytes": pool.stats().peak_reserved,
            }
        pipe.send(result)
    if offloader:
        offloader.close()


@contextlib.contextmanager
def worker(variant, options, directory):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(variant, options, directory, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        with contextlib.suppress(OSError):
            ours.send(None)
        process.join(30)
        process.kill()


def measure(options):
    steps = {variant: [] for variant in VARIANTS}
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="spillfs-activations-")))
        (home / "store").mkdir()
        mount = stack.enter_context(spillfs.mount(home / "mnt", home / "store", cache=f"{options.cache_mib}M"))
        os.environ.update({} if options.small_pages else HUGE_PAGES)
        pipes = {variant: stack.enter_context(worker(variant, options, mount.path)) for variant in VARIANTS}
        (threads,) = {pipe.recv() for pipe in pipes.values()}
        for seed in range(WARM_UP_STEPS + options.rounds):
            first = seed % len(VARIANTS)
            for variant in VARIANTS[first:] + VARIANTS[:first]:
                pipes[variant].send(seed)
                steps[variant].append(pipes[variant].recv())
    return steps, threads


def summarise(steps, threads, options):
    summary = {
        "settings": vars(options)
        | {"threads": threads, "allocator": {name: os.environ.get(name) for name in HUGE_PAGES}}
    }
    for variant, results in steps.items():
        pairs = list(zip(results, steps["plain"], strict=True))
        ratios = [ours["seconds"] / plain["seconds"] for ours, plain in pairs[WARM_UP_STEPS:]]
        peak = results[-1]["peak"] + (options.cache_mib * MIB if variant == "offloaded" else 0)
        summary[variant] = {
            "gradients_identical": all(ours["gradients"] == plain["gradients"] for ours, plain in pairs),
            "peak_activation_bytes": peak,
            "memory_ratio": peak / steps["plain"][-1]["peak"],
            "first_step_seconds": results[0]["seconds"],
            "step_seconds": statistics.median(result["seconds"] for result in results[WARM_UP_STEPS:]),
            "time_ratio": statistics.median(ratios),
            "time_ratios": [round(ratio, 3) for ratio in ratios],
        }
    summary["offloaded"]["last_step"] = steps["offloaded"][-1]["offloader"]
    return summary


if __name__ == "__main__":
    arguments = parse_arguments()
    print(json.dumps(summarise(*measure(arguments), arguments)))
