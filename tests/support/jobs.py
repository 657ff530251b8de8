"""`spillfs run` on stores and a temporary directory of the test's own, with a guard that ends what is left."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

from support.system import KERNEL, REPOSITORY, TIMEOUT_FACTOR, is_running, run, wait_until

#: Says where the volume is and who it is, puts data there, and ends with the status that it reads.
WAITING = ("sh", "-c", 'head -c 9M /dev/urandom >"$SPILLFS_DIR/data$$"; echo $$ "$SPILLFS_DIR"; read -r s; exit $s')


class Task:
    def __init__(self, process):
        self.process = process
        self.command_pid = self.daemon = self.path = None

    def ready(self):
        """Reads the line that `WAITING` prints."""
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        pid, path = line.rstrip("\n").split(" ", 1)
        self.command_pid, self.path = int(pid), Path(path)
        self.daemon = self.stats()["pid"]
        return self

    def stats(self):
        return json.loads((self.path / ".spillfs/stats").read_text())

    def finish(self, line="0"):
        self.output, self.errors = self.process.communicate(f"{line}\n", timeout=60 * TIMEOUT_FACTOR)
        return self.process.returncode

    @property
    def messages(self):
        """What it printed, less the notice that every mount gives on an older kernel."""
        return [line for line in self.errors.splitlines() if KERNEL >= (6, 6) or "Linux 6.6 lifts that" not in line]


class Jobs:
    def __init__(self, binary, home):
        self.binary, self.home, self.tasks = binary, home, []
        self.temporary, self.stores = home / "tmp", [home / "store0", home / "store1"]
        self.temporary.mkdir(parents=True)
        self.store_flags = [f"--store={store}" for store in self.stores]

    def start(self, *flags, command=WAITING, stores=True, prefix=(), env=None, **options):
        flags = [*(self.store_flags if stores else ()), *(() if "--cache" in flags else ("--cache", "16M")), *flags]
        environment = {**os.environ, "TMPDIR": str(self.temporary), "PYTHONPATH": str(REPOSITORY / "python")}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        arguments = [*prefix, self.binary, "run", *flags, "--", *command]
        options = {"start_new_session": True, "cwd": self.home, **pipes, **options}
        self.tasks.append(Task(subprocess.Popen(arguments, env=environment | (env or {}), text=True, **options)))
        return self.tasks[-1]

    def run(self, *flags, **options):
        task = self.start(*flags, **options)
        task.status = task.finish()
        return task

    def mounts(self):
        points = [
            line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines() if "spillfs" in line
        ]
        return [point.replace("\\040", " ") for point in points if point.startswith(f"{self.home}/")]

    def daemons(self):
        def is_ours(pid):
            with contextlib.suppress(OSError):
                words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
                return words[1:2] == [b"job-daemon"] and words[2].startswith(bytes(self.home) + b"/")

        return [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and is_ours(pid)]

    def leftovers(self):
        names = [path for parent in (self.temporary, *self.stores) for path in parent.glob("spillfs-*")]
        return self.mounts() + self.daemons() + names

    def discard(self):
        for task in self.tasks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(task.process.pid, signal.SIGKILL)
        for pid in self.daemons():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            wait_until(lambda pid=pid: not is_running(pid))
        for task in self.tasks:
            task.process.wait()
        for point in self.mounts():
            run("fusermount3", "-uz", point, check=False)
