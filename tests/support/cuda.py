"""Runs GPU clients, each in a process of its own, against the CUDA double."""

import inspect
import json
import os
import sys

from support.system import REPOSITORY, run

RUNNER = """
import runpy, sys
from support import cuda_client
cuda_client.start()
client = runpy.run_path(sys.argv[1])[sys.argv[2]]
print(client(cuda_client.Path(sys.argv[3]), *sys.argv[4:]))
"""


class Double:
    def __init__(self, built, directory):
        self.built, self.directory = built, directory
        directory.mkdir()

    def environment(self, with_cufile=True):
        libraries = [self.built / "cuda", *([self.built / "cufile"] if with_cufile else [])]
        return {
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "LD_PRELOAD": str(self.built / "proc_modules.so"),
            "CUDA_DOUBLE_DIR": str(self.directory),
            "PYTHONPATH": ":".join(str(REPOSITORY / name) for name in ("python", "tests", "mount-scripts")),
        }

    def fault(self, words):
        (self.directory / "fault").write_text(words)

    def live(self, pid):
        return json.loads((self.directory / f"live.{pid}").read_text())

    def command(self, client, mount, *arguments):
        """`client` is a function of a test module. It gets the mount's path, and the arguments as text."""
        return [sys.executable, "-c", RUNNER, inspect.getfile(client), client.__name__, os.fspath(mount), *arguments]

    def run(self, client, mount, *arguments, route="auto"):
        """Gives what it returned, as text."""
        environment = os.environ | self.environment() | {"SPILLFS_GPU_ROUTE": route}
        return run(*self.command(client, mount, *arguments), env=environment).stdout.strip()
