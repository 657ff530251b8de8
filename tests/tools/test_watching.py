"""`spillfs stats`, `spillfs top` and `.spillfs/metrics`"""

import json
import os
import pty
import re
import subprocess
import termios

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.system import MIB, NOBODY, needs_root, noise, run, wait_until

TOPICS = ("dirty", "hits", "prefetch", "learner", "stalls", "routes")


def test_stats_show_the_traffic_of_each_store(volume):
    mount = volume(2).start()
    (mount / "tensor").write_bytes(noise(4 * MIB))
    text = mount.command("stats", mount).stdout
    assert all(topic in text for topic in TOPICS) and "mount 4 MiB" in text
    assert "0 of 1 processes foreseen, 1 repeated nothing yet" in text
    assert all(f" 2 MiB  store {store}\n" in text for store in mount.stores)
    assert json.loads(mount.command("stats", mount, "--json").stdout)["mount"]["written_bytes"] == 4 * MIB


@pytest.mark.parametrize("tool", ["stats", "top"])
def test_a_plain_directory_is_refused(binary, scratch, tool):
    done = run(binary, tool, scratch, check=False)
    assert done.returncode == 1 and "is not a spillfs mount" in done.stderr


def test_top_prints_plain_frames_of_each_interval(mount):
    (mount / "tensor").write_bytes(noise(MIB))
    text = mount.command("top", mount, "--interval", "20ms", "--count", 3).stdout
    assert text.count("routes    mount 0 B") == 3 and "\x1b" not in text
    assert "is not a time" in mount.command("top", mount, "--interval", "nan", check=False).stderr


def test_top_redraws_on_a_terminal(binary, mount):
    ours, theirs = pty.openpty()
    subprocess.run([binary, "top", mount, "--interval", "20ms", "--count", "1"], stdout=theirs, check=True, timeout=20)
    assert os.read(ours, 1 << 16).startswith(b"\x1b[H")
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("key", [b"q", b"\x03"])
def test_a_key_ends_top_and_the_terminal_is_as_before(binary, mount, key):
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(theirs)
    command = ["setsid", "--wait", "--ctty", binary, "top", mount, "--interval", "20ms", "--count", "5000"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs) as top:
        os.read(ours, 1)
        os.write(ours, b"x" + key)
        try:
            assert top.wait(20) == 0
        finally:
            top.kill()
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


@needs_root
@pytest.mark.parametrize("tool", [("stats",), ("top", "--count=1", "--interval=10ms")])
def test_the_mount_need_not_be_named(binary, volume, tool):
    def shown(**variables):
        done = run(binary, *tool, check=False, env=os.environ | variables, user=NOBODY, group=NOBODY)
        return done.stdout + done.stderr

    volume().start()
    assert "you have no spillfs mount" in shown()
    first = volume(user=NOBODY).start()
    assert shown().startswith(f"{first.path}: up")
    second = volume(user=NOBODY).start()
    assert all(words in shown() for words in ("several mounts", str(first.path), str(second.path)))
    assert shown(SPILLFS_DIR=str(second.path)).startswith(f"{second.path}: up")


def test_hits_that_were_kept_are_told_from_those_that_were_fetched(volume):
    mount = volume().start("--no-learn")
    (mount / "tensor").write_bytes(noise(4 * MIB))
    mount.ctl("evict", "tensor")
    mount.ctl("prefetch", "tensor")
    for _ in range(3):
        run("dd", f"if={mount / 'tensor'}", "of=/dev/null", "bs=64K", "iflag=direct")
    assert "8 MiB kept in the cache, 4 MiB fetched in time, 0 B waited for" in mount.command("stats", mount).stdout


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_top_says_when_the_daemon_goes(binary, mount, ending):
    command = [binary, "top", mount, "--interval", "50ms", "--count", "400"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as top:
        top.stdout.readline()
        getattr(mount, ending)()
        assert "is gone" in top.communicate()[1]
    assert top.returncode == 1


def test_metrics_parse_with_an_awkward_store_name(volume, scratch):
    mount = volume([scratch / 'say "hi"\nback\\n', scratch / "plain"]).start()
    (mount / "tensor").write_bytes(noise(4 * MIB))
    families = list(text_string_to_metric_families((mount / ".spillfs/metrics").read_text()))
    by_name = {family.name: family for family in families}
    assert len(by_name) == len(families)
    written = {sample.labels["store"]: sample.value for sample in by_name["spillfs_stores_written_bytes"].samples}
    assert written == {store["path"]: 2 * MIB for store in mount.stats()["stores"]} and len(written) == 2
    assert by_name["spillfs_cache_dirty_bytes"].type == "gauge"
    assert by_name["spillfs_engine_completion_latency_seconds"].type == "summary"


def test_space_is_the_volumes_own_however_it_was_last_stopped(any_mount):
    def stored():
        return any_mount.stats()["space"]["stored_bytes"]

    assert stored() == 0
    for name in "ab":
        (any_mount / name).write_bytes(bytes(3 * MIB))
    both = stored()
    assert 6 * MIB <= both < 6.1 * MIB
    assert re.search(r"space +6\S* MiB stored", any_mount.command("stats", any_mount).stdout)
    any_mount.restart()
    assert stored() == both
    (any_mount / "a").unlink()
    wait_until(lambda: stored() == both // 2)
    any_mount.kill()
    any_mount.start()
    assert stored() == both // 2
    any_mount.stop()
    (any_mount.stores[0] / "data/used").unlink()
    any_mount.start()
    assert stored() == both // 2
