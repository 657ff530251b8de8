"""Sessions, replies, cache commands and permissions."""

import contextlib
import errno
import itertools
import json
import os
import select
import signal
import sys
import threading

import pytest

from support.control import Control, sealed_memory
from support.system import (
    EMULATED,
    LIBC,
    MIB,
    NOBODY,
    REPOSITORY,
    STRANGER,
    Child,
    as_user,
    errno_of,
    needs_root,
    noise,
    run,
    wait_until,
)

DATA = noise(6 * MIB)


def cached(mount, field="used_bytes"):
    return mount.stats()["cache"][field]


def shell(mount, command):
    return run("bash", "-c", f"{command} > .spillfs/control", cwd=mount, check=False)


def test_a_shell_is_a_client(mount):
    (mount / "a").mkdir()
    (mount / "a/b c.swp").write_bytes(DATA)
    assert shell(mount, "printf 'EVICT a/b c.swp'").returncode == 0
    wait_until(lambda: cached(mount) == 0)
    assert shell(mount, r"printf '\r\n# warm up\r\nprefetch a/b c.swp length=1M\r\nprefetch a offset=1\r\n'").returncode
    wait_until(lambda: cached(mount) == MIB)
    assert "No such file" in shell(mount, "echo prefetch absent").stderr
    assert "Invalid argument" in shell(mount, "echo frobnicate").stderr


def test_ctl_waits_and_prints_the_result_or_the_reason(mount):
    name = os.fsdecode(b'offset=1 "\n\xff')
    (mount / name).write_bytes(DATA)
    assert mount.ctl("evict", name).stdout == f"ok files=1 bytes={len(DATA)}\n" and cached(mount) == 0
    assert mount.ctl("prefetch", mount / name, "length=1k").stdout == "ok files=1 bytes=1024\n"
    done = mount.ctl(input="hello\r\n\nprefetch absent\nstep 4\n", check=False)
    assert (done.returncode, done.stderr) == (1, 'spillfs: "absent": No such file or directory\n')
    assert done.stdout.startswith("ok version=1 ") and done.stdout.endswith("ok step=4\n")


def test_each_line_of_a_batch_gets_its_own_reply(mount):
    with Control(mount) as control, Control(mount, os.O_NONBLOCK) as other:
        assert control.send("step 1", "bad ticket=70", "step 3") == errno.EINVAL
        os.write(control.descriptor, b"st"), os.write(control.descriptor, b"ep\n")
        replies = [control.reply() for _ in range(4)]
        assert [(reply["status"], reply["ticket"]) for reply in replies] == [
            ("ok", 1),
            ("error", 70),
            ("ok", 3),
            ("ok", 4),
        ]
        assert errno_of(os.read, other.descriptor, 100) == errno.EAGAIN


def test_poll_wakes_for_a_reply(mount):
    with Control(mount) as control, select.epoll() as epoll:
        epoll.register(control.descriptor, select.EPOLLIN | select.EPOLLET)
        for _ in range(2):
            assert epoll.poll(0) == []
            threading.Timer(0.05, control.send, ["hello"]).start()
            assert epoll.poll(10) and control.reply()["version"] == 1


def test_waiting_clients_hold_no_thread_and_can_be_interrupted(mount):
    waiters = [Child(lambda: Control(mount).reply()) for _ in range(40)]
    wait_until(lambda: mount.stats()["control"]["sessions"] == 40)
    (mount / "file").write_bytes(DATA)
    os.kill(waiters[0].pid, signal.SIGINT)
    with pytest.raises(AssertionError, match="KeyboardInterrupt"):
        waiters[0].result()
    for waiter in waiters[1:]:
        waiter.kill()
    wait_until(lambda: mount.stats()["control"]["sessions"] == 0)


def test_hints_take_a_range_a_file_or_a_directory(volume, stores):
    mount = volume(stores).start("--flush", "lazy", "--cache", "32M")
    (mount / "a/b").mkdir(parents=True)
    for name in ("a/one", "a/b/two"):
        (mount / name).write_bytes(DATA)
    with Control(mount) as control:
        control.call("flush a/one offset=1M length=2M")
        assert mount.drive_bytes("written") == 2 * MIB
        assert control.call("evict a")["files"] == 2 and (cached(mount), mount.drive_bytes("written")) == (0, 12 * MIB)
        assert control.call("prefetch .")["bytes"] == cached(mount) == 12 * MIB
        control.call("pin a/b/two")
        (mount / "flood").write_bytes(bytes(64 * MIB))
        control.call("evict .")
        before = mount.drive_bytes("read")
        assert (mount / "a/b/two").read_bytes() == DATA and mount.drive_bytes("read") == before
        assert control.send("pin flood") == errno.ENOMEM and "half the cache" in control.reply()["message"]
        assert control.attempt("pin flood length=14M")["errno"] == errno.ENOMEM
        assert cached(mount, "pinned_bytes") == 6 * MIB
        control.call("unpin a")
        assert cached(mount, "pinned_bytes") == 0
    mount.kill()
    assert (mount.start() / "a/b/two").read_bytes() == DATA


def test_paths_stay_inside_the_mount(mount, scratch):
    (mount / "a").mkdir()
    (mount / "file").write_bytes(b"x")
    (scratch / "outside").write_bytes(b"x")
    for name, target in {
        "up": "../../outside",
        "absolute": scratch / "outside",
        "loop": "loop",
        "a/fine": "../file",
    }.items():
        (mount / name).symlink_to(target)
    with Control(mount) as control, open(scratch / "outside") as outside:
        buffer, _memory = control.register(4096)
        for target in ("../x", "a/../../x", "up", "absolute", scratch / "outside", f"fd={outside.fileno()}"):
            assert control.attempt(f"read {target} buffer={buffer}")["errno"] == errno.EXDEV, target
        assert control.attempt("prefetch loop")["errno"] == errno.ELOOP
        assert control.attempt(f"write .spillfs buffer={buffer}")["errno"] == errno.EPERM
        assert control.attempt(f"write fd={control.descriptor} buffer={buffer}")["status"] == "error"
        assert control.call("prefetch a/fine")["bytes"] == 1


def test_limits_are_refused_at_once(mount):
    with Control(mount) as control:
        limits = control.call("hello version=1")
        assert control.attempt("x" * (limits["max-line"] + 1))["errno"] == errno.E2BIG
        descriptor, _memory = sealed_memory(4096)
        control.send(*[f"register fd={descriptor}"] * (limits["max-buffers"] + 1))
        assert [control.reply().get("errno") for _ in range(limits["max-buffers"] + 1)][-2:] == [None, errno.ENOBUFS]
        os.ftruncate(descriptor, limits["max-registered"] + 4096)
        assert control.attempt(f"register fd={descriptor}")["errno"] == errno.ENOMEM
        (mount / "file").write_bytes(b"x")
        assert control.send(*["read file buffer=1"] * (limits["max-tickets"] + 1)) == errno.EAGAIN
        assert sum(control.reply()["status"] == "ok" for _ in range(limits["max-tickets"] + 1)) == limits["max-tickets"]
        assert errno.EOVERFLOW in [control.send(*["hello"] * 5000) for _ in range(4)]


def test_only_writable_shared_memory_can_be_registered(mount, scratch):
    empty, device = LIBC.memfd_create(b"test", 0), os.open("/dev/zero", os.O_RDWR)
    read_only = os.open(f"/proc/self/fd/{sealed_memory(4096)[0]}", os.O_RDONLY)
    with Control(mount) as control, open(scratch / "plain", "w+") as plain, open(mount / "ours", "w+") as ours:
        causes = {
            empty: "empty",
            device: "not a memfd",
            read_only: "own",
            plain.fileno(): "not a memfd",
            ours.fileno(): "not a memfd",
            9999: "not open",
        }
        for descriptor, cause in causes.items():
            assert cause in control.attempt(f"register fd={descriptor}")["message"]


@needs_root
@pytest.mark.parametrize("daemon_user", [None, NOBODY], ids=["root", "unprivileged"])
def test_a_second_user_reaches_nothing_that_permissions_deny(volume, stores, daemon_user):
    mount = volume(stores, daemon_user).start("--allow-other")
    (mount / "closed").mkdir(0o700)
    for name, mode in {"private": 0o600, "closed/file": 0o666, "public": 0o644, "team": 0o640}.items():
        (mount / name).write_bytes(b"read private\n")
        (mount / name).chmod(mode)
    os.chown(mount / "team", 0, 777)
    others_memory, _memory = sealed_memory(4096)

    def intrude():
        with Control(mount) as control:
            denied = [
                f"{verb} {path}"
                for verb in ("prefetch", "evict", "flush", "pin", "unpin", "plan")
                for path in ("private", "closed/file", "closed/absent", "closed")
            ]
            denied += ["label public priority=low", "plan public"]
            if daemon_user is None:
                buffer, _memory = control.register(4096)
                denied += [
                    f"{command} buffer={buffer}"
                    for command in ("read private", "read closed/file", "write public", "write new")
                ]
                for verb, descriptor in (
                    ("write", os.open(mount / "public", os.O_RDONLY)),
                    ("read", os.open(mount / "private", os.O_PATH)),
                ):
                    assert control.attempt(f"{verb} fd={descriptor} buffer={buffer}")["errno"] == errno.EBADF
            assert [command for command in denied if control.attempt(command).get("errno") != errno.EACCES] == []
            assert control.attempt(f"register fd={others_memory}")["status"] == "error"
            assert control.call("evict .")["skipped"] == 2 and control.call("prefetch team")
        return inherited.send("prefetch private")

    with Control(mount) as inherited:
        assert as_user(STRANGER, intrude, groups=[777]) == errno.EPERM


@needs_root
@pytest.mark.parametrize(
    "launcher, may_read, may_write",
    [
        ("env", True, True),
        ("setpriv --bounding-set=-all", False, False),
        ("setpriv --bounding-set=-all,+dac_read_search", True, False),
        ("unshare --user --map-root-user", False, False),
    ],
)
def test_root_has_the_rights_that_its_capabilities_give(mount, launcher, may_read, may_write):
    (mount / "private").write_bytes(b"secret")
    (mount / "private").chmod(0o600)
    os.chown(mount / "private", STRANGER, STRANGER)
    program = """if True:
        import os, pathlib
        from support.control import Control
        from support.system import errno_of
        control = Control(pathlib.Path("."))
        control.register(4096)
        print([not errno_of(os.open, "private", flags) for flags in (os.O_RDONLY, os.O_WRONLY)])
        print([control.attempt(f"{verb} private buffer=1")["status"] == "ok" for verb in ("read", "write")])
    """
    mount.restart("--allow-other")
    done = run(*launcher.split(), sys.executable, "-c", program, cwd=mount, env={"PYTHONPATH": REPOSITORY / "tests"})
    assert done.stdout == f"{[may_read, may_write]}\n" * 2


def test_no_error_names_another_path_of_a_hard_link(mount):
    (mount / "hidden").mkdir(), (mount / "open").mkdir()
    descriptor = os.open(mount / "hidden/file", os.O_WRONLY | os.O_CREAT)
    os.write(descriptor, b"never closed")
    os.link(mount / "hidden/file", mount / "open/link")
    mount.kill()
    errno_of(os.close, descriptor)
    (mount.start() / "hidden/file").stat()
    with Control(mount) as control, open(os.open(mount / "open/link", os.O_WRONLY), "wb") as link:
        control.register(4096)
        commands = [
            "read open/link buffer=1",
            "pin open/link",
            "pin open",
            "plan open/link",
            f"flush fd={link.fileno()}",
        ]
        messages = [control.attempt(command)["message"] for command in commands]
        link.write(b"healed again")
    assert all("were lost" in message and "hidden" not in message for message in messages), messages


@contextlib.contextmanager
def traced(mount):
    events = []
    descriptor = os.open(mount / ".spillfs/trace", os.O_RDONLY | os.O_NONBLOCK)
    yield events
    mount.ctl("stage", "end")
    with open(descriptor, "rb") as trace:
        events += map(json.loads, trace.read().splitlines()[:-1])


def test_the_trace_shows_steps_stages_kinds_and_hits(mount):
    (mount / "d").mkdir()
    name = os.fsdecode(b"d/\xff")
    (mount / name).write_bytes(b"x" * 100)
    with Control(mount) as control, traced(mount) as events:
        for command in ("evict d", "label d kind=Optimizer", "step 7", "stage forward"):
            control.call(command)
        for _ in range(2):
            (mount / name).read_bytes()
        wait_until(lambda: mount.stats()["mount"]["reads"] == 2)
    reads = [event for event in events if event["op"] == "read"]
    fields = ("path", "step", "stage", "kind", "size", "pid")
    assert [[read[field] for field in fields] for read in reads] == [
        ["d/\\xff", 7, "forward", "optimizer", 100, os.getpid()]
    ] * 2
    assert sorted(read["hit"] for read in reads) == [False, True] and all(read["wait_us"] >= 0 for read in reads)


def test_an_unread_trace_drops_lines_and_says_so(mount):
    with (
        open(mount / ".spillfs/trace", "rb", buffering=0) as trace,
        open(mount / ("n" * 250), "wb", buffering=0) as file,
    ):
        for _ in range(6000):
            file.write(b"x")
        # A write is traced a moment after it is acknowledged.
        wait_until(lambda: mount.stats()["mount"]["writes"] == 6000)
        while select.select([trace], [], [], 0)[0]:
            trace.read(1 << 20)
        file.write(b"x")
        assert json.loads(trace.read(1 << 20).splitlines()[0])["lines"] > 0


def test_priorities_decide_what_stays(volume):
    mount = volume().start("--cache", "16M")
    mount.ctl("label", "precious", "priority=high")
    (mount / "precious").write_bytes(DATA)
    # The drive falls behind only now and then.
    for _ in range(40):
        (mount / "flood").write_bytes(bytes(40 * MIB))
    assert (mount / "precious").read_bytes() == DATA and mount.drive_bytes("read") == 0


def loop_share(mount, names, warm_up=0):
    """Of one pass. Reading the stats is a pause, which the daemon would fetch ahead in if it recurred in one place."""
    accesses = itertools.cycle(names)

    def read(count):
        for name in itertools.islice(accesses, count):
            (mount / name).read_bytes()

    read(warm_up and warm_up * len(names) + 2)
    before = mount.drive_bytes("read")
    read(len(names))
    return (mount.drive_bytes("read") - before) / (len(names) * 4 * MIB)


@pytest.fixture
def names():
    return [f"layer {index}" for index in range(32)]


def test_an_unmodified_read_loop_is_learned(any_mount, names):
    for name in names:
        (any_mount / name).write_bytes(DATA[: 4 * MIB])
    assert loop_share(any_mount, names, warm_up=3) <= 0.6


@pytest.mark.skipif(EMULATED, reason="an emulated client pauses between reads, and the daemon fetches more in pauses")
@pytest.mark.parametrize("style", ["typed", "traced"])
def test_a_plan_stands_in_for_learning(volume, names, style):
    mount = volume().start("--no-learn")
    for name in names:
        (mount / name).write_bytes(DATA[: 4 * MIB])
    with traced(mount) as events:
        assert loop_share(mount, names) > 0.95
    typed = "\ufeff# one step\r\n" + "".join(f"READ\t{name} \r\n\r\n" for name in names)
    (mount / "plan").write_text(typed if style == "typed" else "\n".join(map(json.dumps, events)))
    mount.ctl("plan", "plan")
    assert loop_share(mount, names, warm_up=1) <= 0.6
    mount.ctl("unplan")
    assert loop_share(mount, names, warm_up=2) > 0.9


@pytest.mark.parametrize(
    "text, cause",
    [
        (b"read plan\nfetch plan\n", "line 2: 'fetch' is neither"),
        (b"write later\n", "length= is needed"),
        (b"read plan length=1000T\n", "memory may hold plans"),
        (b"# nothing\n", "no accesses"),
        ("read plan".encode("utf-16"), "UTF-16"),
    ],
)
def test_a_bad_plan_is_refused_with_its_cause(mount, text, cause):
    (mount / "plan").write_bytes(text)
    assert cause in mount.ctl("plan", "plan", check=False).stderr
