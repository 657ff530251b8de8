"""`spillfs timeline`"""

import json
import os

import pytest

from support.control import Control
from support.system import run


def access(time, wait_us, pid=7):
    return json.dumps({"time": time, "pid": pid, "op": "read", "path": "w", "hit": False, "wait_us": wait_us})


def mark(time, step, stage):
    return json.dumps({"time": time, "pid": 7, "op": "mark", "step": step, "stage": stage})


def slices(done):
    """The slices of each named track."""
    events = json.loads(done.stdout)["traceEvents"]
    names = {(it["pid"], it["tid"]): it["args"]["name"] for it in events if it["name"] == "thread_name"}
    tracks = {}
    for it in events:
        if it["ph"] == "X":
            tracks.setdefault((it["pid"], names[it["pid"], it["tid"]]), []).append((it["name"], it["ts"], it["dur"]))
    return tracks


def test_steps_stages_and_overlapping_accesses(binary):
    lines = [mark(0, 1, "forward"), access(0.002, 1000), access(0.001, 4000), mark(0.005, 1, "backward")]
    lines += [mark(0.006, 2, "backward"), access(0.007, 1000), access(0.001, 10, pid=8)]
    assert slices(run(binary, "timeline", input="\n".join(lines))) == {
        (7, "steps"): [("step 1", 0, 6000), ("step 2", 6000, 2000)],
        (7, "stages"): [("forward", 0, 5000), ("backward", 5000, 1000), ("backward", 6000, 2000)],
        (7, "accesses 1"): [("read w", 1000, 4000), ("read w", 7000, 1000)],
        (7, "accesses 2"): [("read w", 2000, 1000)],
        (8, "accesses 1"): [("read w", 1000, 10)],
    }


@pytest.mark.parametrize("cut", [1, 9, 11, 20, -1])
def test_an_untidy_file(binary, scratch, cut):
    lines = ["\ufeff" + access(1, 5), "", '{"op":"dropped","lines":3}', " ", access(2.5, 5)[:cut]]
    (scratch / "trace").write_bytes("\r\n".join(lines).encode())
    done = run(binary, "timeline", scratch / "trace")
    assert slices(done) == {(7, "accesses 1"): [("read w", 1_000_000, 5)]}
    assert "cut short" in done.stderr and "dropped 3 lines" in done.stderr


def test_empty_and_foreign_input(binary):
    assert slices(run(binary, "timeline", input="")) == {}
    done = run(binary, "timeline", input=f"{access(1, 5)}\nhello\n{access(2, 5)}\n", check=False)
    assert done.returncode == 1 and "line 2 " in done.stderr and done.stdout == ""


def test_a_real_trace(binary, mount):
    trace = os.open(mount / ".spillfs/trace", os.O_RDONLY)
    with Control(mount) as control:
        control.call("step 4")
        control.call("stage forward")
    (mount / "tensor").write_bytes(b"x" * 4096)
    text = b""
    while b'"write"' not in text:
        text += os.read(trace, 1 << 16)
    os.close(trace)
    tracks = slices(run(binary, "timeline", input=text.decode()))
    assert {name for track in tracks.values() for name, _, _ in track} == {"step 4", "forward", "write tensor"}
    assert "never ends" in run(binary, "timeline", mount / ".spillfs/trace", check=False).stderr
