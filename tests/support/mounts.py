"""A real mount, with a guard that takes it down whatever the test did."""

import contextlib
import json
import os
import resource
import signal
from pathlib import Path

from support.system import as_user, is_running, run, wait_until


class Mount:
    def __init__(self, binary, home, stores=1, user=None):
        self.binary, self.home, self.user = binary, home, user
        self.path = home / "mnt"
        self.stores = [home / f"store{index}" for index in range(stores)] if isinstance(stores, int) else stores
        self.pid = None
        home.mkdir()
        if user is not None:
            os.chown(home, user, user)

    def __truediv__(self, name):
        return self.path / name

    def __fspath__(self):
        return str(self.path)

    @property
    def store_flags(self):
        return [part for store in self.stores for part in ("--store", store)]

    def command(self, *arguments, env=None, limits=None, prefix=(), **options):
        """Runs `spillfs` as the mount's user."""

        def prepare():
            for limit, value in (limits or {}).items():
                resource.setrlimit(limit, (value, value))

        if self.user is not None:
            options |= {"user": self.user, "group": self.user, "extra_groups": []}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
        environment |= {"HOME": str(self.home)} | (env or {})
        return run(*prefix, self.binary, *arguments, env=environment, preexec_fn=prepare, cwd=self.home, **options)

    def start(self, *flags, **options):
        cache = () if "--cache" in flags else ("--cache", "64M")
        self.started = self.command("mount", self.path, *self.store_flags, *cache, *flags, **options)
        if self.started.returncode == 0:
            self.pid = self.stats()["pid"]
        return self

    def refusal(self, *flags, **options):
        """What a mount that must fail says."""
        assert self.start(*flags, check=False, **options).started.returncode != 0, "the mount was not refused"
        assert "panicked" not in self.started.stderr
        return self.started.stderr

    def stop(self):
        self.command("unmount", self.path)
        assert not is_running(self.pid)
        self.pid = None

    def restart(self, *flags):
        self.stop()
        return self.start(*flags)

    def kill(self, number=signal.SIGKILL):
        os.kill(self.pid, number)
        wait_until(lambda: not is_running(self.pid))
        self.pid = None

    def stats(self):
        return as_user(self.user, lambda: json.loads((self / ".spillfs/stats").read_text()))

    def drive_bytes(self, direction):
        return sum(store[f"{direction}_bytes"] for store in self.stats()["stores"])

    def ctl(self, *words, **options):
        return self.command("ctl", self.path, *words, **options)

    def log(self):
        return (self.stores[0] / "spillfs.log").read_text()

    def is_mounted(self):
        return f" {self.path} " in Path("/proc/self/mountinfo").read_text()

    def memory(self, field="VmHWM"):
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

    def discard(self):
        has_died = self.pid is not None and not is_running(self.pid)
        if self.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                self.kill()
        if self.is_mounted():
            run("fusermount3", "-uz", self.path, check=False)
        assert not has_died, f"the daemon died:\n{self.log()}"


def flip_a_bit(mount, offset=500_000):
    """In the largest backing file of the last store."""
    area = mount.stores[-1] / ("data/files" if len(mount.stores) == 1 else "data/stripes")
    with open(max(area.iterdir(), key=lambda file: file.stat().st_size), "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
