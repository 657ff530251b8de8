"""Writes that the kernel cuts into pieces, and lines with a slip in them."""

import errno
import os

import pytest

from support.control import Control
from support.system import MIB, errno_of


def answered(control):
    """The ticket and status of each reply so far."""
    control.send("hello ticket=0")
    replies = []
    while (reply := control.reply())["ticket"]:
        replies.append((reply["ticket"], reply["status"]))
    return replies


@pytest.mark.parametrize("bad", [0, 200, 399])
@pytest.mark.parametrize("shape", ["1.3 MB", "an iovec a line", "an iovec a word", "an iovec for 20 lines"])
def test_each_line_of_a_long_write_runs_once(mount, shape, bad):
    count = 400 if shape in ("an iovec a line", "an iovec a word") else 6000
    bad = bad * (count - 1) // 399
    lines = [b"%b ticket=%d\n" % (b"stop" if index == bad else b"step", index + 1) for index in range(count)]
    pieces = {
        "1.3 MB": [b"".join(b" " * 200 + line for line in lines)],
        "an iovec a line": lines,
        "an iovec a word": [word for line in lines for word in (line[:5], line[5:])],
        "an iovec for 20 lines": [b"".join(lines[start : start + 20]) for start in range(0, count, 20)],
    }[shape]
    with Control(mount) as control:
        assert os.writev(control.descriptor, pieces) == sum(map(len, pieces))
        assert answered(control) == [(index + 1, "error" if index == bad else "ok") for index in range(count)]
        assert control.call("step")["step"] == count - 1


def test_a_huge_line_does_not_swallow_the_next(mount):
    with Control(mount) as control:
        control.send("x" * 2 * MIB, "step 5")
        assert (control.reply()["errno"], control.reply()["step"]) == (errno.E2BIG, 5)


def test_a_refusal_that_no_write_can_report_fails_the_close(mount):
    descriptor = os.open(mount / ".spillfs/control", os.O_WRONLY)
    os.writev(descriptor, [b"stop\n", *[b"step\n"] * 399])
    assert errno_of(os.close, descriptor) == errno.EINVAL
    assert mount.ctl("step").stdout == "ok step=399\n"


@pytest.mark.parametrize(
    "line, cause",
    [
        ("write buffer=1 w ofset=4K", "write offset="),
        ("write buffer=1 w offset = 4K", "write offset="),
        ("write buffer=1 'w'", "double quotes"),
        ("label w prio=high", "write priority="),
        ("prefetch w lenght=1", "write length="),
        ("write buffer=1 w 4 KiB", "value"),
        ("write buffer=1 w 4096", "value"),
        ("write buffer=1 length=4096 bytes w", "unit"),
        ("write buffer=1 path=w", "option"),
        ("write buffer=1 w, offset=4K", "comma"),
        ("write buffer=1 w\u00a0", "space"),
        ("write buffer=1 w/", "directory"),
        ("label w checkpoint", "value"),
        ("stage forward # first", "comment"),
    ],
)
def test_a_slip_is_refused_and_makes_no_file(mount, line, cause):
    with Control(mount) as control:
        control.register(4096)
        assert cause in control.attempt(line)["message"]
    assert os.listdir(mount) == []


def test_a_doubtful_path_works_if_it_is_quoted_or_exists(mount):
    with Control(mount) as control:
        control.register(4096)
        control.call('write buffer=1 "w ofset=4K"')
        assert control.call("read buffer=1 w ofset=4K length=1 KiB # a comment")["bytes"] == 1024
        control.call("write buffer=1 layer 7")
    assert sorted(os.listdir(mount)) == ["layer 7", "w ofset=4K"]


@pytest.mark.parametrize(
    "line, cause",
    [
        ("write 'w' length=4K", "double quotes"),
        ("write length=64 MiB w", "unit"),
        ("write length=4K w # gradients", "comment"),
        ("read w # weights", "comment"),
        ("read *.swp length=1M", "*"),
        ("read . length=1M", "directory"),
    ],
)
def test_a_slip_in_a_plan_is_refused_with_its_line(mount, line, cause):
    (mount / "w").write_bytes(b"x")
    (mount / "plan").write_text(f"write w length=64 MiB # fine\n{line}\n")
    message = mount.ctl("plan", "plan", check=False).stderr
    assert "line 2" in message and cause in message
