"""Real ZeRO-3 training. Long-lived trainers take turns, so that the disk's drift falls on all alike."""

import contextlib
import statistics
import subprocess
import sys
from pathlib import Path

from pairing import MIB, mounted, plain

WORKLOAD = Path(__file__).resolve().parents[1] / "workloads/zero3_nvme.py"
#: 127M parameters, and 2.2 GB of swap.
MODEL = ("--width=1024", "--layers=10", "--sub-group=12000000", "--tokens=64")
CLIENT = ("-m", "spillfs.deepspeed")
CACHE = 512 * MIB
#: The first of each turn is not counted, since it follows a long rest.
STEPS_A_TURN = 4
WARM_UP_STEPS = 4

BASELINE = "native DeepSpeed on ext4"
SET_UPS = {
    BASELINE: (plain, (), ()),
    "native against itself": (plain, (), ()),
    "native with `--pipeline`": (plain, (), ("--pipeline",)),
    "native module on the mount": (lambda: mounted(cache=CACHE, learns=True), (), ()),
    "`spillfs.deepspeed`": (lambda: mounted(cache=CACHE, learns=True), CLIENT, ()),
    "`spillfs.deepspeed`, `--flush lazy`": (lambda: mounted("--flush=lazy", cache=CACHE, learns=True), CLIENT, ()),
}


class Trainer:
    def __init__(self, process):
        self.process, self.losses = process, []

    def train(self, steps):
        """Gives each step's seconds."""
        print(steps, file=self.process.stdin, flush=True)
        seconds = []
        while len(seconds) < steps:
            line = self.process.stdout.readline()
            assert line, "a trainer died"
            if line.startswith("LOSS"):
                self.losses.append(line)
            elif line.startswith("TIME"):
                seconds.append(float(line.split()[2]))
        return seconds


@contextlib.contextmanager
def trainer(place, launcher, options):
    with place() as directory:
        command = [sys.executable, *launcher, WORKLOAD, directory.path, *MODEL, "--steps-from-input", *options]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, text=True, **pipes) as process:
            try:
                yield Trainer(process)
            finally:
                process.kill()


def measure(rounds, set_ups=SET_UPS):
    """For each set-up, its median step in each round."""
    leftovers = set(Path("/dev/shm").glob("deepspeed_allreduce_buffer_*"))
    with contextlib.ExitStack() as stack:
        trainers = {}
        for name, set_up in set_ups.items():
            trainers[name] = stack.enter_context(trainer(*set_up))
            trainers[name].train(WARM_UP_STEPS)
        steps = {name: [] for name in trainers}
        for number in range(rounds):
            for name in list(trainers)[:: -1 if number % 2 else 1]:
                steps[name].append(statistics.median(trainers[name].train(STEPS_A_TURN)[1:]))
    for path in set(Path("/dev/shm").glob("deepspeed_allreduce_buffer_*")) - leftovers:
        path.unlink()
    assert all(one.losses == trainers[BASELINE].losses for one in trainers.values()), "the losses differ"
    return steps
