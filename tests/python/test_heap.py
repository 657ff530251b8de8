"""When freed memory goes back to the system."""

import pytest

from spillfs.torch import _heap
from support.system import MIB, REPOSITORY
from support.training import run_python

SLACK, SHARE = 10, 100


class Process:
    """A double for a C library that keeps freed memory, and reuses it or not."""

    def __init__(self, monkeypatch, *, reuses):
        self.reuses, self.live, self.freed, self.trims, self.peak = reuses, 1000, 0, 0, 0
        monkeypatch.setattr(_heap, "_process_bytes", lambda: self.live + self.freed)
        monkeypatch.setattr(_heap, "_malloc_trim", self.trim)
        self.heap = _heap.HeapTrimmer(SLACK)

    def trim(self, _):
        self.freed, self.trims = 0, self.trims + 1

    def take(self):
        self.live, self.freed = self.live + 1, max(self.freed - self.reuses, 0)
        self.peak = max(self.peak, self.live + self.freed)
        self.heap.trim_if_grown()

    def step(self):
        """Forward fills the share. Backward frees that, and makes and frees as much again."""
        self.heap.follow_shrinkage()
        self.peak = 0
        for _ in range(SHARE):
            self.take()
        for _ in range(SHARE):
            self.take()
            self.live, self.freed = self.live - 2, self.freed + 2
        self.heap.allow_growth(SHARE)


def test_memory_that_is_reused_within_its_share_is_never_given_back(monkeypatch):
    process = Process(monkeypatch, reuses=True)
    process.step()
    trims = process.trims
    for _ in range(3):
        process.step()
    assert process.trims == trims


@pytest.mark.parametrize("reuses", [False, True])
def test_the_process_keeps_to_the_share_when_the_program_frees_memory_of_its_own(monkeypatch, reuses):
    process = Process(monkeypatch, reuses=reuses)
    for change in (0, 0, 500, 0, -500, 0, 0):
        process.live += change
        process.step()
        assert process.peak <= process.live + SHARE + SLACK + 2


@pytest.mark.parametrize("what", ["weights", "state", "loaded"])
def test_the_memory_of_tensors_that_are_taken_over_is_given_back_at_once(scratch, what):
    assert int(run_python(REPOSITORY / "tests/workloads/taking_over.py", scratch, what)) < 16 * MIB
