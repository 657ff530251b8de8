"""Pins that do not fit, that race, and that cover directories."""

import errno
import os
import time

import pytest

from support.control import Control
from support.system import MIB, noise


@pytest.fixture
def mount(volume):
    return volume().start("--cache", "64M", "--flush", "lazy")


def make(mount, sizes):
    (mount / "d").mkdir()
    for name, size in sizes.items():
        (mount / name).write_bytes(noise(MIB) * size)


def pinned(mount):
    return mount.stats()["cache"]["pinned_bytes"] / MIB


def test_a_refused_pin_of_a_directory_leaves_only_the_earlier_pins(mount):
    make(mount, {"other": 20} | {f"d/{index}": 1 for index in range(24)})
    with Control(mount) as control:
        control.call("pin other"), control.call("pin d/0")
        refusal = control.attempt("pin d")
    assert refusal["errno"] == errno.ENOMEM and "whole blocks of 1 MiB" in refusal["message"]
    assert pinned(mount) == 21


def test_a_file_with_two_names_counts_once(mount):
    make(mount, {"d/file": 20})
    os.link(mount / "d/file", mount / "d/link")
    with Control(mount) as control:
        assert control.call("pin d")["bytes"] == 20 * MIB
    assert pinned(mount) == 20


def test_a_refused_pin_does_not_undo_that_of_another_session(mount):
    make(mount, {"other": 5, "d/file": 30})
    with Control(mount) as first, Control(mount) as second:
        first.call("pin other")
        for delay in range(10):
            first.call("unpin d"), first.call("evict d")
            first.send("pin d")
            time.sleep(delay / 1000)
            second.call("pin d/file length=4M")
            assert first.reply()["errno"] == errno.ENOMEM and pinned(mount) == 9


def test_of_two_pins_that_fit_alone_one_is_granted(mount):
    make(mount, {"one": 20, "two": 20})
    with Control(mount) as first, Control(mount) as second:
        for _ in range(20):
            first.call("unpin ."), first.call("evict .")
            first.send("pin one"), second.send("pin two")
            assert {first.reply()["status"], second.reply()["status"]} == {"ok", "error"} and pinned(mount) == 20


@pytest.mark.parametrize("pin, unpin", [("d", "d"), ("d/file", "d"), ("d", "d/file")])
def test_a_command_on_a_directory_keeps_its_place_in_the_session(mount, pin, unpin):
    make(mount, {"d/file": 30})
    with Control(mount) as control:
        for _ in range(5):
            control.call("evict .")
            control.send(f"pin {pin}", f"unpin {unpin}")
            assert [control.reply()["status"] for _ in range(2)] == ["ok", "ok"] and pinned(mount) == 0


def test_the_flush_of_a_directory_covers_a_write_that_was_sent_before_it(mount):
    make(mount, {"d/file": 30})
    with Control(mount) as control:
        buffer, memory = control.register(MIB)
        for index in range(5):
            memory[:] = data = bytes([index]) * MIB
            control.call("evict d")
            # The write waits for the prefetch.
            control.send("prefetch d/file", f"write d/file buffer={buffer}", "flush d")
            assert {control.reply()["status"] for _ in range(3)} == {"ok"}
            assert mount.stats()["cache"]["dirty_bytes"] == 0
    mount.kill()
    assert (mount.start() / "d/file").read_bytes()[:MIB] == data
