"""vLLM and LMCache on an expendable directory, with their own file back ends and with our tier."""

import contextlib
import os
import shutil

import pytest

from support.engines import LMCACHE, VLLM, Engine, documented
from support.expendable import counts, settled
from support.system import MIB, wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]  # The first run downloads the wheels.

BLOCK, LIMIT = MIB // 4, 16 * MIB
FITTING = LIMIT // BLOCK
OURS = [pytest.param(release, "ours", id=f"{release}-ours") for release in VLLM]
ALL = [*OURS, *((release, "stock") for release in (*VLLM, LMCACHE))]


@pytest.fixture
def start(scratch):
    """Starts an engine. Its log is shown if the test fails."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(scratch / "engine.log", "w"))
        stack.callback(lambda: print((scratch / "engine.log").read_text()))

        def start(mount, release, tier, *, memory=64 * MIB, variables=None, **options):
            vllm, stock, lmcache = documented(mount)
            if release == LMCACHE:
                return stack.enter_context(Engine(release, lmcache, BLOCK, log=log))
            chosen = stock if tier == "stock" else vllm["secondary_tiers"][0] | {"limit": LIMIT} | options
            config = vllm | {"cpu_bytes_to_use": memory, "secondary_tiers": [chosen]}
            variables = {"SPILLFS_STRICT": "1", "SPILLFS_RESTART_TIMEOUT": "30"} | (variables or {})
            return stack.enter_context(Engine(release, config, BLOCK, 8, log=log, variables=variables))

        yield start


def mounted(volume, tier, *flags):
    return settled(volume().start(*flags, *(("--expendable", f"kv={LIMIT}") if tier == "stock" else ())))


def blocks_in(directory):
    return [file for file in directory.rglob("*") if file.suffix in (".bin", ".data")]


@pytest.mark.parametrize("release, tier", ALL)
def test_old_blocks_are_evicted_and_the_rest_outlast_a_restart_of_both(volume, start, release, tier):
    mount = mounted(volume, tier)
    with start(mount, release, tier) as engine:
        engine.store(range(8))
        assert engine.load(range(16)) == engine.load(range(8)) == list(range(8))
        for first in range(100, 300, 20):
            engine.store(range(first, first + 20))
    assert engine.process.returncode == 0
    wait_until(lambda: counts(mount)["used_bytes"] <= LIMIT)
    assert counts(mount)["evictions"] >= 208 - FITTING
    engine = start(settled(mount.restart()), release, tier)
    found = engine.load(range(100, 300))
    assert engine.load(range(8)) == list(range(8))
    assert set(range(260, 300)) <= set(found) <= set(range(240, 300)) and FITTING - 9 <= len(found) <= FITTING - 8
    engine.store(range(100, 108))
    assert engine.load(range(100, 108)) == list(range(100, 108))


@pytest.mark.parametrize("release, tier", ALL)
def test_after_a_crash_a_block_is_right_or_a_miss_and_is_stored_again(volume, start, release, tier):
    mount = mounted(volume, tier, "--flush", "lazy")
    engine = start(mount, release, tier)
    engine.store(range(16))
    mount.ctl("sync")
    engine.store(range(16, 32))
    engine.send("store", range(32, 56))
    mount.kill()
    mount.start("--flush", "lazy")
    engine.reply()
    found = engine.load(range(56))
    if tier == "ours":
        assert found == list(range(56))
    else:
        assert (
            found[:16] == list(range(16)) and counts(mount)["damaged_files"] >= 32 - len(set(found) & {*range(32)}) > 0
        )
    engine.store(range(56))
    assert engine.load(range(56)) == list(range(56))


@pytest.mark.parametrize("release, tier", ALL)
def test_a_block_that_the_drive_has_changed_is_a_miss_and_is_stored_again(volume, start, release, tier):
    mount = mounted(volume, tier, "--checksum")
    engine = start(mount, release, tier)
    engine.store(range(1))
    (first,) = blocks_in(mount.stores[0] / "data/files")
    engine.store(range(1, 16))
    mount.ctl("evict", ".")
    with open(first, "r+b") as file:
        file.write(b"\xff")
    assert 0 not in engine.load(range(16)) and engine.load(range(16)) == list(range(1, 16))
    engine.store(range(1))
    assert engine.load(range(16)) == list(range(16)) and counts(mount)["damaged_files"] == 1


@pytest.mark.parametrize("release", VLLM)
@pytest.mark.parametrize("memory", [64 * MIB, 2112 * MIB], ids=["one-file", "several-files"])
def test_our_tier_copies_nothing_and_sends_a_batch_for_each_request(volume, start, release, memory):
    mount = volume(3).start("--no-learn")
    (mount / "checkpoint").write_bytes(b"kept")
    engine = start(mount, release, "ours", memory=memory, root_dir="$SPILLFS_DIR", variables={"SPILLFS_DIR": mount})
    before = mount.stats()
    engine.store(range(FITTING))
    assert engine.load(range(FITTING)) == list(range(FITTING))
    after = mount.stats()
    assert after["route_bytes"]["zero-copy"] == 2 * LIMIT and not any(after["fallbacks"].values())
    assert (after["mount"]["reads"], after["mount"]["writes"]) == (0, 1)
    assert after["control"]["commands"] - before["control"]["commands"] < FITTING / 2
    engine.store(range(100, 300))
    assert (mount / "checkpoint").read_bytes() == b"kept"


def test_our_tier_stores_a_shortened_block_again(mount, start):
    engine = start(mount, VLLM[0], "ours")
    engine.store(range(1))
    os.truncate(*blocks_in(mount.path), BLOCK // 2)
    assert engine.load(range(1)) == []
    engine.store(range(1))
    assert engine.load(range(1)) == [0]


def test_our_tier_keeps_its_limit_when_its_directory_is_removed(mount, start):
    engine = start(mount, VLLM[0], "ours")
    engine.store(range(8))
    shutil.rmtree(mount / "vllm-blocks")
    engine.store(range(200))
    wait_until(lambda: 0 < len(blocks_in(mount.path)) <= FITTING)
    assert counts(mount)["limit_bytes"] == LIMIT


def test_our_tier_misses_while_the_daemon_is_away(mount, scratch, start):
    engine = start(mount, VLLM[0], "ours", variables={"SPILLFS_RESTART_TIMEOUT": "0"})
    engine.store(range(8))
    mount.kill()
    engine.store(range(8, 40))
    assert engine.load(range(40)) == []
    mount.start()
    assert engine.load(range(40)) == list(range(8))
    assert (scratch / "engine.log").read_text().count("count as misses") == 1


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"root_dir": "/var/tmp"}, "not on a spillfs mount"),
        ({"limit": "lots"}, "limit"),
        ({"limt": "2T"}, "limt"),
        ({"root_dir": "$NOT_SET/kv"}, "$NOT_SET"),
    ],
)
def test_a_bad_config_stops_vllm_with_the_cause(mount, scratch, start, options, cause):
    assert not start(mount, VLLM[0], "ours", **options).has_started
    assert cause in (scratch / "engine.log").read_text().splitlines()[-1]
