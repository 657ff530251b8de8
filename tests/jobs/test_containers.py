"""Zero-copy and its permission checks in the layouts that containers have, made with namespaces."""

import array
import errno
import fcntl
import os
import socket
import subprocess
import warnings

import pytest

import spillfs
from support.control import Control, sealed_memory
from support.system import LIBC, MIB, NOBODY, STRANGER, Child, as_user, errno_of, needs_root, noise, run, wait_until

pytestmark = needs_root

NEW_MOUNT, NEW_USER, NEW_PID, NEW_NET, NEW_IPC = 0x20000, 0x10000000, 0x20000000, 0x40000000, 0x8000000
NAME_HANDLE = 0x8010E701


@pytest.fixture
def sidecar(volume):
    """A mount whose daemon is the first process of a pid namespace, and so sees no client."""
    started = []

    def start(*flags, own_proc=True):
        mount = volume()
        run("mount", "--bind", "--make-shared", mount.home, mount.home)
        proc = ("--mount-proc", "--propagation", "unchanged") if own_proc else ()
        arguments = ["unshare", "--pid", "--net", "--ipc", "--fork", "--kill-child", *proc, mount.binary, "mount"]
        arguments += [mount.path, *mount.store_flags, "--cache", "16M", "--foreground", "--allow-other", *flags]
        mount.container = subprocess.Popen(arguments, stderr=subprocess.DEVNULL)
        started.append(mount)
        wait_until(mount.is_mounted)
        assert mount.stats()["pid"] == 1
        return mount

    yield start
    spillfs.disconnect()
    for mount in started:
        mount.container.kill()
        mount.container.wait()
        run("umount", "-l", mount.home)


@pytest.fixture
def bind(scratch):
    made = []

    def make(source):
        made.append(scratch / f"bind {len(made)}")
        made[-1].mkdir()
        run("mount", "--bind", source, made[-1])
        return made[-1]

    yield make
    spillfs.disconnect()
    for path in made:
        run("umount", "-l", path, check=False)


def routes(directory):
    """Of transfers by path, by descriptor, and behind another."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        out, back = spillfs.default_pool().allocate(MIB), spillfs.default_pool().allocate(MIB)
        out.data[:] = noise(MIB, os.getpid())
        results = [spillfs.write(directory / "a", out)]
        with open(directory / "b", "w+b") as file:
            results += [spillfs.write(file, out), spillfs.read(file, back)]
        assert back.data == out.data
        back.data[:] = bytes(MIB)
        results += [
            one.result()
            for one in (spillfs.write_async(directory / "a", out), spillfs.read_async(directory / "a", back))
        ]
        assert back.data == out.data == (directory / "a").read_bytes()
        assert spillfs.evict(directory / "a") == MIB
        spillfs.disconnect()
    return {result.route for result in results}


def in_rootless_container(function):
    def enter():
        user, group = os.geteuid(), os.getegid()
        assert LIBC.unshare(NEW_USER | NEW_MOUNT | NEW_PID | NEW_NET | NEW_IPC) == 0
        for name, text in ("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1"):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
        assert LIBC.mount(b"shm", b"/dev/shm", b"tmpfs", 0, None) == 0
        return Child(function).result()

    return enter


@pytest.mark.parametrize("own_proc", [True, False], ids=["own-proc", "hosts-proc"])
def test_a_sidecar_gives_zero_copy_and_is_waited_for(sidecar, own_proc):
    mount = sidecar(own_proc=own_proc)
    assert routes(mount.path) == {"zero-copy"} and not any(mount.stats()["fallbacks"].values())
    assert mount.command("unmount", mount.path, timeout=20).stderr == ""
    assert not (mount.stores[0] / "data/state").exists() and mount.container.wait(5) == 0


@pytest.mark.parametrize("layout", ["host", "sidecar"])
def test_a_rootless_container_with_a_bind_of_its_directory(volume, sidecar, bind, layout):
    mount = sidecar() if layout == "sidecar" else volume(user=NOBODY).start("--allow-other")
    (mount / "jobs").mkdir(0o700)
    (mount / "jobs/mine").mkdir()
    os.chown(mount / "jobs/mine", STRANGER, STRANGER)
    inside = bind(mount / "jobs/mine")
    assert as_user(STRANGER, in_rootless_container(lambda: routes(inside))) == {"zero-copy"}
    assert sorted(os.listdir(inside)) == ["a", "b"] and (mount / "jobs/mine/a").stat().st_uid == STRANGER


def test_groups_that_a_sidecar_cannot_see_count_as_the_kernel_counts_them(sidecar):
    mount = sidecar()
    (mount / "team").mkdir(0o770)
    os.chown(mount / "team", 0, 4242)
    os.chmod(mount / "team", 0o770)
    assert as_user(NOBODY, lambda: routes(mount / "team"), groups=[4242]) == {"zero-copy"}
    os.chmod(mount / "team", 0o775)
    os.chmod(mount / "team/a", 0o600)
    with pytest.raises(OSError, match="Permission denied"):
        as_user(STRANGER, lambda: spillfs.read(mount / "team/a", spillfs.default_pool().allocate(MIB)))


def test_a_session_in_a_subdirectory_names_nothing_outside_it(mount, bind):
    (mount / "job").mkdir()
    (mount / "secret").write_text("secret")
    (mount / "job/own").write_text("own")
    (mount / "job/link").symlink_to("../secret")
    inside = bind(mount / "job")
    assert sorted(os.listdir(inside / ".spillfs")) == ["control", "metrics", "stats"]
    with Control(inside) as control:
        number, memory = control.register(4096)
        for path in ("own", inside / "own", mount / "job/own"):
            assert control.call(f'read "{path}" buffer={number}')["bytes"] == 3
        for path in ("../secret", "link", mount / "secret", inside / "../secret"):
            assert control.attempt(f'read "{path}" buffer={number}')["errno"] == errno.EXDEV
        assert control.attempt(f"read secret buffer={number}")["errno"] == errno.ENOENT
        assert control.attempt(f"write .spillfs buffer={number}")["errno"] == errno.EPERM
        assert control.call("prefetch .")["files"] == 1 and memory[:6] == b"own\0\0\0"
    mount.command("unmount", inside)
    assert mount.is_mounted() and (mount / "job/own").read_text() == "own"


def test_absolute_paths_work_through_a_bind(volume, sidecar, bind):
    for mount in volume().start(), sidecar():
        (mount / "file").write_text("four")
        inside = bind(mount.path)
        assert "bytes=4" in mount.command("ctl", inside, "prefetch", inside / "file").stdout
        with Control(inside) as control:
            unaided = control.attempt(f'prefetch "{inside}/file"')
        assert unaided.get("bytes") == 4 if mount.pid else "hello MOUNTPOINT" in unaided["message"]


def test_a_handle_allows_what_its_descriptor_does_while_that_is_open(mount):
    (mount / "file").write_bytes(noise(4096))
    with Control(mount) as control:
        number, memory = control.register(4096)
        with open(mount / "file", "rb") as file:
            name = fcntl.ioctl(file, NAME_HANDLE, bytes(16))
            control.call(f"read handle={name.hex()} buffer={number}")
            assert memory[:] == noise(4096)
            assert control.attempt(f"write handle={name.hex()} buffer={number}")["errno"] == errno.EBADF
            guess = name[:8] + bytes(8)
            assert control.attempt(f"read handle={guess.hex()} buffer={number}")["errno"] == errno.EBADF
        wait_until(lambda: control.attempt(f"read handle={name.hex()} buffer={number}").get("errno") == errno.EBADF)


def listening(mount, name):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{mount.path}/.spillfs/{name}")
    listener.listen()
    return listener


def send_through(control, listener, name, descriptor):
    control.send(f"register-socket {name} a-token")
    with listener, listener.accept()[0] as daemon:
        assert daemon.recv(100) == b"a-token"
        daemon.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))])
    return control.reply()


def test_a_socket_serves_its_own_user_once_and_takes_only_writable_memory(volume):
    mount = volume().start("--allow-other")
    descriptor, _ = sealed_memory(8192)
    with Control(mount) as control:
        listener = listening(mount, "socket-1")
        assert as_user(NOBODY, lambda: Control(mount).attempt("register-socket socket-1 t"))["errno"] == errno.ENOENT
        connect = socket.socket(socket.AF_UNIX).connect
        assert as_user(NOBODY, lambda: errno_of(connect, f"{mount.path}/.spillfs/socket-1")) == errno.EACCES
        assert send_through(control, listener, "socket-1", descriptor)["size"] == 8192
        assert control.attempt("register-socket socket-1 t")["errno"] == errno.ENOENT
        with open(f"/proc/self/fd/{descriptor}", "rb") as readable, open(mount / "file", "w+b") as ours:
            for wrong, number in (readable, errno.EACCES), (ours, errno.EINVAL):
                assert (
                    send_through(control, listening(mount, "socket-2"), "socket-2", wrong.fileno())["errno"] == number
                )
        listening(mount, "socket-3").close()
        assert control.attempt("register-socket socket-3 t")["errno"] == errno.ECONNREFUSED
    assert errno_of(listening, mount, "other") == errno.EPERM
    mount.stop()


def test_sockets_are_bounded_and_a_silent_one_holds_up_nothing(mount):
    control = Control(mount)
    with listening(mount, "socket-silent"):
        control.send("register-socket socket-silent t")
        assert control.call("hello")["ticket"] == 2
        refusals = [errno_of(lambda index=index: listening(mount, f"socket-{index}").close()) for index in range(256)]
        assert refusals == [None] * 255 + [errno.ENOBUFS]
        mount.kill()
    assert errno_of(os.close, control.descriptor) in (errno.ENOTCONN, errno.ECONNABORTED)
