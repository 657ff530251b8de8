"""Serving engines' storage classes, each in a process of its own, with the configs that the manual gives."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from support.system import CACHE, REPOSITORY, run

VLLM, LMCACHE = ("vllm==0.36.0", "vllm==0.35.0"), "lmcache==0.5.7.post1"
REQUIREMENTS = REPOSITORY / "tests/engines/requirements.txt"


def unpacked(name, requirements):
    """With no dependencies, which would be gigabytes of CUDA."""
    home, done = CACHE / name, CACHE / name / "requirements.txt"
    if not done.exists() or done.read_text() != requirements:
        run("rm", "-rf", home)
        options = ("--no-deps", "--no-compile", f"--target={home}", "--requirement=/dev/stdin")
        run(sys.executable, "-m", "pip", "install", *options, input=requirements, timeout=800)
        done.write_text(requirements)
    return str(home)


def documented(mountpoint):
    """The config for vLLM with our tier, vLLM's own tier, and LMCache's adapter."""
    page = (REPOSITORY / "docs/kv-cache.md").read_text().replace("/mnt/spill", os.fspath(mountpoint))
    vllm, *others = map(json.loads, re.findall(r"```json\n(.*?)```", page, re.DOTALL))
    return vllm["kv_connector_extra_config"], *others


class Engine(contextlib.AbstractContextManager):
    """See tests/workloads/kv_blocks.py."""

    def __init__(self, release, config, *arguments, log=None, variables=None):
        name = release.partition("==")[0]
        paths = unpacked(release.replace("==", "-"), release), unpacked("engine-packages", REQUIREMENTS.read_text())
        variables = {"PYTHONPATH": ":".join([*paths, str(REPOSITORY / "python")]), **(variables or {})}
        script = REPOSITORY / f"tests/workloads/{name}_blocks.py"
        self.process = subprocess.Popen(
            [sys.executable, script, json.dumps(config), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | {"VLLM_NO_USAGE_STATS": "1", "LMCACHE_TRACK_USAGE": "false"} | variables,
        )
        self.has_started = bool(self.process.stdout.readline())

    def send(self, verb, numbers):
        print(verb, numbers.start, len(numbers), file=self.process.stdin, flush=True)

    def reply(self):
        line = self.process.stdout.readline()
        assert line, "the engine has ended"
        return json.loads(line)

    def call(self, verb, numbers):
        self.send(verb, numbers)
        return self.reply()

    def store(self, numbers):
        self.call("store", numbers)

    def load(self, numbers):
        """Those that it found, and found right."""
        return self.call("load", numbers)["found"]

    def __exit__(self, *_):
        try:
            self.process.communicate(timeout=30)
        finally:
            self.process.kill()
            self.process.wait()
            for path in Path("/dev/shm").glob(f"*spillfs-test-{self.process.pid}[!0-9]*"):
                path.unlink()
