"""The commands of docs/tutorial.md give the output that it shows."""

import os
import re
import sys

import pytest

import spillfs
from support.system import REPOSITORY, run

pytest.importorskip("torch", reason="the tutorial needs torch")


def pattern_of(expected):
    """A line of three dots stands for any lines, and a number for any number, unless it is a zero that is no time."""
    expected = expected.replace(" 0.0 s", " 0.1 s")
    lines = (re.sub(r"\d+(\\\.\d+)?(?<!\b0)", r"[\\d.]+", re.escape(line)) for line in expected.splitlines())
    return "".join(r"(?:.*\n)*" if line == re.escape("...") else line + r"\n" for line in lines)


@pytest.mark.timeout(300)
def test_each_command_gives_the_output_shown(jobs):
    blocks = re.findall(r"```console\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(), re.DOTALL)
    steps = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks), re.MULTILINE)
    (jobs.home / "docs").symlink_to(REPOSITORY / "docs")
    variables = {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "PYTHONPATH": str(REPOSITORY / "python"),
        "TMPDIR": str(jobs.temporary),
        "XDG_STATE_HOME": str(jobs.home / "state"),
    }
    outputs = []
    for command, expected in steps:
        outputs.append(run("sh", "-c", f"{command} 2>&1", cwd=jobs.home, env=os.environ | variables).stdout)
        shown = re.sub(r"(?m)^spillfs: (?!moved).*\n", "", outputs[-1])
        assert re.fullmatch(pattern_of(expected), shown), f"{command} gave:\n{outputs[-1]}"
    assert len(steps) == 9 and float(re.search(r"read from and ([\d.]+) MiB written", outputs[0])[1]) > 50
    assert len(spillfs.load(jobs.home / "output")) > 40
