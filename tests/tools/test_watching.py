"""`spillfs stats`, `spillfs top` and `.spillfs/metrics`"""

import json
import os
import pty
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.system import MIB, noise, run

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
