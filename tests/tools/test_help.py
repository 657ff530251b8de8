"""`spillfs completions` and `spillfs manual`"""

import re

import pytest

from support.system import run


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_hold_only_public_commands(binary, shell):
    script = run(binary, "completions", shell).stdout
    assert "queue-depth" in script and "doctor" in script
    assert "gpu-worker" not in script and "bench-client" not in script


def test_bash_completes_a_subcommand(binary):
    probe = "COMP_WORDS=(spillfs doc); COMP_CWORD=1; _spillfs spillfs doc spillfs; echo $COMPREPLY"
    assert run("bash", input=f"{run(binary, 'completions', 'bash').stdout}\n{probe}").stdout == "doctor\n"


def test_the_manual_covers_every_command_and_option(binary):
    page = run(binary, "manual").stdout.replace("\\-", "-")
    _, *parts = re.split(r'^\.SH "SPILLFS (\w+)"$', page, flags=re.MULTILINE)
    sections = dict(zip(map(str.lower, parts[::2]), parts[1::2], strict=True))
    assert set(sections) == set(re.findall(r"^  (\w+)  ", run(binary, "--help").stdout, re.MULTILINE)) - {"help"}
    for command, section in sections.items():
        options = re.findall(r"^ +(?:-\w, )?(--[\w-]+)", run(binary, command, "--help").stdout, re.MULTILINE)
        assert options and all(option in section for option in options), command
    assert len(re.findall(r"^\.TH ", page, re.MULTILINE)) == 1
