"""`spillfs run`: the command, its signals, and what is left afterwards."""

import fcntl
import os
import pty
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from support.control import Control
from support.system import NOBODY, as_user, is_running, needs_root, wait_until

COUNTS_SIGNALS = """
import os, signal, sys, time
seen = []
signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
print(os.getpid(), os.environ["SPILLFS_DIR"], flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.7)
open(os.environ["SPILLFS_DIR"] + "/after", "w").write("the volume outlasts the signal")
sys.exit(40 + len(seen))
"""


def test_the_command_gets_a_scratch_volume_and_gives_its_status(jobs):
    task = jobs.start().ready()
    stats = task.stats()
    assert (stats["modes"]["scratch"], stats["modes"]["flush"], stats["job_tasks"]) == (True, "lazy", 1)
    assert [Path(store["path"]).parent for store in stats["stores"]] == jobs.stores
    assert task.finish("7") == 7 and jobs.leftovers() == []
    assert re.search(r"moved +0 B read, 9 MiB written.*\n.*routes +mount 9 MiB\n.*hit rate.*\n.*waited", task.errors)
    assert task.output == "" and "INFO" not in task.errors


@pytest.mark.parametrize("user", [None, pytest.param(NOBODY, marks=needs_root)])
def test_it_needs_neither_flags_nor_root(jobs, user):
    jobs.temporary.chmod(0o1777)
    script = 'echo hello >"$SPILLFS_DIR/a" && cat "$SPILLFS_DIR/a" && ls "$TMPDIR"'
    task = jobs.run(command=("sh", "-c", script), stores=False, user=user, group=user)
    assert task.status == 0 and task.output.startswith("hello\n") and "spillfs-scratch-" in task.output
    assert jobs.leftovers() == []


@pytest.mark.parametrize(
    "command, status, words",
    [
        (("no-such-program",), 127, 'cannot run "no-such-program"'),
        (("/etc/passwd",), 126, "Permission denied"),
        (("sh", "-c", "kill -SEGV $$"), 128 + signal.SIGSEGV, "read and wrote nothing"),
    ],
)
def test_statuses_are_a_shells(jobs, command, status, words):
    task = jobs.run(command=command)
    assert task.status == status and words in task.errors and jobs.leftovers() == []


def test_arguments_reach_the_command_unchanged(jobs):
    words = ["--", "--store", "a b", "", "-h", "--help"]
    assert jobs.run(command=("printf", "[%s]", *words)).output == "".join(f"[{word}]" for word in words)


@pytest.mark.parametrize("flags", [("--cache", "1K"), ("--store", "/proc/none"), ("--mountpoint", "/etc/passwd")])
def test_a_mount_that_fails_runs_nothing_and_leaves_nothing(jobs, flags):
    task = jobs.run(*flags, command=("echo", "ran"))
    assert (task.status, task.output) == (125, "") and flags[1].strip("K") in task.errors and jobs.leftovers() == []


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "QUIT", "USR1", "USR2"])
def test_signals_reach_the_command_and_spare_the_daemon(jobs, name):
    number = signal.Signals[f"SIG{name}"]
    task = jobs.start(command=(sys.executable, "-c", COUNTS_SIGNALS, str(int(number)))).ready()
    # As a scheduler does, which signals every process of a job.
    os.kill(task.daemon, number)
    task.process.send_signal(number)
    assert task.finish() == 41 and jobs.leftovers() == []


def test_ctrl_c_arrives_once(jobs):
    terminal, device = pty.openpty()
    command = (sys.executable, "-c", COUNTS_SIGNALS, "2")
    task = jobs.start(command=command, stdin=device, prefix=("setsid", "--ctty"), start_new_session=False).ready()
    os.write(terminal, b"\x03")
    assert task.process.wait() == 41
    os.close(terminal)
    os.close(device)


@pytest.mark.parametrize("sender", ["group", "each process", "timeout"])
def test_a_signal_to_the_whole_job_arrives_once(jobs, sender):
    task = jobs.start(command=(sys.executable, "-c", COUNTS_SIGNALS, str(int(signal.SIGTERM)))).ready()
    run, supervisor = task.process.pid, int(Path(f"/proc/{task.command_pid}/stat").read_text().split()[3])
    for pid in {"group": [-run], "each process": [run, supervisor, task.command_pid], "timeout": [run, -run]}[sender]:
        os.kill(pid, signal.SIGTERM)
    assert task.finish() == 41 and jobs.leftovers() == []


def test_a_command_in_a_group_of_its_own_gets_the_groups_signal(jobs):
    task = jobs.start(command=("setsid", sys.executable, "-c", COUNTS_SIGNALS, str(int(signal.SIGTERM)))).ready()
    os.killpg(task.process.pid, signal.SIGTERM)
    assert task.finish() == 41


LAUNCHER = """
import signal, subprocess, sys
worker = subprocess.Popen(sys.argv[2:], start_new_session=sys.argv[1] == "apart")
signal.signal(signal.SIGINT, (lambda *_: sys.exit(1)) if sys.argv[1] == "exits" else signal.SIG_DFL)
worker.wait()
"""


@pytest.mark.parametrize("launcher, status", [("dies", 130), ("exits", 1), ("apart", 130)])
def test_after_ctrl_c_a_launchers_workers_keep_the_volume_while_they_save(jobs, launcher, status):
    terminal, device = pty.openpty()
    worker = COUNTS_SIGNALS.replace("0.7", "2.5").replace("sys.exit(40 + len(seen))", "print('saved', len(seen))")
    command = (sys.executable, "-c", LAUNCHER, launcher, sys.executable, "-c", worker, "2")
    task = jobs.start(command=command, stdin=device, prefix=("setsid", "--ctty"), start_new_session=False).ready()
    os.write(terminal, b"\x03")
    assert (task.process.wait(), task.process.stdout.read()) == (status, "saved 1\n") and jobs.leftovers() == []
    os.close(terminal)
    os.close(device)


def test_a_second_ctrl_c_ends_what_ignores_the_first(jobs):
    task = jobs.start(command=("sh", "-c", 'sleep 100 & echo $! "$SPILLFS_DIR"; wait')).ready()
    wait_until(lambda: Path(f"/proc/{task.command_pid}/comm").read_text() == "sleep\n")
    os.killpg(task.process.pid, signal.SIGINT)
    while "the volume stays until they end" not in (line := task.process.stderr.readline()):
        assert line
    os.killpg(task.process.pid, signal.SIGINT)
    assert task.finish() == 130 and not is_running(task.command_pid) and jobs.leftovers() == []


@pytest.mark.parametrize("ending", ["the command exits", "run is killed"])
def test_no_process_of_a_job_writes_into_the_bare_directory(jobs, ending):
    loop = 'trap "sleep 0.5; keep; exit" TERM; while :; do keep; sleep 0.05; done'
    script = f'keep() {{ mkdir -p "$SPILLFS_DIR/late"; }}; ({loop}) & echo $! "$SPILLFS_DIR"; read -r _; exit 0'
    task = jobs.start(command=("sh", "-c", script)).ready()
    if ending == "run is killed":
        task.process.kill()
        wait_until(lambda: not is_running(task.command_pid))
    task.finish()
    wait_until(lambda: jobs.leftovers() == [])
    assert not is_running(task.command_pid)


@pytest.mark.parametrize("how", ["--block-signal", "--ignore-signal=CHLD"])
def test_it_ends_whatever_signals_its_parent_left_blocked(jobs, how):
    task = jobs.run(prefix=("env", how), command=("grep", "SigBlk", "/proc/self/status"))
    assert task.status == 0 and (int(task.output.split()[1], 16) != 0) == (how == "--block-signal")
    assert jobs.leftovers() == []


@pytest.mark.parametrize("daemon_is_killed", [False, True])
def test_the_mount_goes_even_if_its_parent_was_renamed(jobs, daemon_is_killed):
    task = jobs.start("--mountpoint", jobs.home / "before/mnt").ready()
    os.rename(jobs.home / "before", jobs.home / "after")
    if daemon_is_killed:
        os.kill(task.daemon, signal.SIGKILL)
    assert task.finish() == 0 and jobs.leftovers() == [] and (daemon_is_killed or "9 MiB written" in task.errors)


def test_what_nohup_ignores_stays_ignored(jobs):
    task = jobs.start(prefix=("nohup",)).ready()
    os.killpg(task.process.pid, signal.SIGHUP)
    assert task.finish("3") == 3


@pytest.mark.parametrize("victim", ["run", "group", "command"])
def test_sigkill_leaves_nothing(jobs, victim):
    task = jobs.start().ready()
    os.kill({"run": task.process.pid, "group": -task.process.pid, "command": task.command_pid}[victim], signal.SIGKILL)
    wait_until(lambda: jobs.leftovers() == [] and not is_running(task.command_pid))


def test_sigkill_at_any_moment_of_the_start_leaves_nothing(jobs):
    for delay in range(0, 60, 3):
        task = jobs.start()
        time.sleep(delay / 1000)
        task.process.kill()
        task.finish()
    wait_until(lambda: jobs.leftovers() == [])


def test_a_child_that_outlives_the_command_keeps_nothing(jobs):
    script = 'cd "$SPILLFS_DIR"; exec 3>held; echo data >&3; sleep 60 >/dev/null 2>&1 </dev/null &'
    assert jobs.run(command=("sh", "-c", script)).status == 0 and jobs.leftovers() == []


@pytest.mark.parametrize("same_mountpoint", [False, True])
def test_the_next_run_cleans_up_after_a_killed_daemon(jobs, same_mountpoint):
    flags = ("--mountpoint", jobs.home / "mnt") if same_mountpoint else ()
    task = jobs.start(*flags).ready()
    task.process.send_signal(signal.SIGSTOP)
    os.kill(task.daemon, signal.SIGKILL)
    os.killpg(task.process.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(task.daemon))
    assert jobs.mounts() and len(jobs.leftovers()) >= 3
    following = jobs.run(*flags, command=("sh", "-c", 'ls "$SPILLFS_DIR"'))
    assert (following.status, following.output) == (0, "") and jobs.leftovers() == []


def test_a_run_cleans_up_after_its_own_daemon(jobs):
    task = jobs.start().ready()
    os.kill(task.daemon, signal.SIGKILL)
    assert task.finish("5") == 5 and "the daemon ended before the job" in task.errors and jobs.leftovers() == []


def test_jobs_on_the_same_drives_have_their_own_volumes(jobs):
    tasks = [task.ready() for task in [jobs.start() for _ in range(3)]]
    assert tasks[0].finish() == 0 and jobs.run().status == 0
    for task in tasks[1:]:
        (file,) = task.path.iterdir()
        assert file.name == f"data{task.command_pid}" and len(file.read_bytes()) == 9 << 20
    assert [task.finish() for task in tasks[1:]] == [0, 0] and jobs.leftovers() == []


def test_tasks_share_a_mountpoint_until_the_last_leaves(jobs):
    tasks = [jobs.start("--mountpoint", jobs.home / "new dir/mnt") for _ in range(6)]
    assert len({task.ready().daemon for task in tasks}) == 1
    for task in tasks[:2]:
        assert (task.finish(), task.messages) == (0, [])
    for task in tasks[2:-1]:
        task.process.kill()
    last = tasks[-1]
    wait_until(lambda: last.stats()["job_tasks"] == 1)
    assert len(list(last.path.iterdir())) == 6
    assert last.finish() == 0 and "54 MiB written" in last.errors and jobs.leftovers() == []


def test_tasks_that_come_as_others_go_all_get_a_mount(jobs):
    check = 'echo x >"$SPILLFS_DIR/$$" && test -e "$SPILLFS_DIR/.spillfs/stats"'
    tasks = []
    for index in range(30):
        tasks.append(jobs.start("--mountpoint", jobs.home / "mnt", command=("sh", "-c", check)))
        time.sleep(index * 0.003)
    assert [task.finish() for task in tasks] == [0] * 30
    assert [line for task in tasks for line in task.messages if "WARN" in line] == []
    assert jobs.leftovers() == [] and not any((jobs.home / "mnt").iterdir())


@pytest.mark.long
def test_a_process_that_keeps_tasks_from_mounting_is_named(jobs):
    lock = os.open(jobs.home, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    task = jobs.start("--mountpoint", jobs.home / "mnt", command=["true"])
    warning = task.process.stderr.readline()
    os.close(lock)
    assert f"waiting for process {os.getpid()}, which holds a lock" in warning and task.finish() == 0


def test_another_jobs_mount_is_refused_and_other_flags_are_pointed_out(jobs):
    flags = ("--mountpoint", jobs.home / "mnt")
    first = jobs.start(*flags, env={"SLURM_JOB_ID": "7"}).ready()
    other = jobs.run(*flags, env={"SLURM_JOB_ID": "8"})
    assert other.status == 125 and "Slurm job 7" in other.errors
    sibling = jobs.run(*flags, "--cache", "32M", env={"SLURM_JOB_ID": "7"})
    assert sibling.status == 0 and "other flags" in sibling.errors
    assert first.finish() == 0 and jobs.leftovers() == []


def test_an_ordinary_mount_is_never_taken_over(jobs, mount):
    task = jobs.run("--mountpoint", mount.path)
    assert task.status == 125 and "mounted there already" in task.errors and mount.stats()["job_tasks"] is None


@needs_root
def test_another_user_cannot_keep_a_job_alive(jobs):
    task = jobs.start("--allow-other").ready()
    assert "another user's" in as_user(NOBODY, lambda: Control(task.path).attempt("join"))["message"]


@needs_root
def test_as_a_containers_first_process(jobs):
    script = '(true &); sleep 0.3; ! grep -q "State:.Z" /proc/*/status'
    assert jobs.run(prefix=("unshare", "--pid", "--fork", "--mount-proc"), command=("sh", "-c", script)).status == 0
    assert jobs.leftovers() == []


def test_the_python_hook_is_idle_until_deepspeed_and_hides_no_other(jobs):
    (jobs.home / "sitecustomize.py").write_text("MARK = 'theirs'")
    script = (
        "import sys, sitecustomize; print(sitecustomize.MARK, 'spillfs' in sys.modules, '.spillfs' in str(sys.path))"
    )
    task = jobs.run("--deepspeed", command=(sys.executable, "-c", script), env={"PYTHONPATH": str(jobs.home)})
    assert task.output == "theirs False False\n"


def test_what_a_signalled_shell_leaves_gets_the_signal_and_keeps_the_volume_until_it_ends(jobs):
    shell = ("sh", "-c", '"$@"; echo not reached', "sh")
    task = jobs.start(command=(*shell, *shell, sys.executable, "-c", COUNTS_SIGNALS, str(int(signal.SIGTERM)))).ready()
    task.process.terminate()
    assert task.finish() == 128 + signal.SIGTERM and not is_running(task.command_pid)
    assert "Traceback" not in task.errors and "30 B written" in task.errors and jobs.leftovers() == []


def test_the_log_has_what_the_terminal_is_spared(jobs):
    task = jobs.run("--log", jobs.home / "log")
    assert "INFO" not in task.errors and re.search(
        r"INFO mounted.*INFO unmounted", (jobs.home / "log").read_text(), re.S
    )


@pytest.mark.parametrize("path", ["~/swap", "$SCRATCH/swap"])
def test_a_mountpoint_that_no_shell_expanded_is_refused(jobs, path):
    task = jobs.run("--mountpoint", path)
    assert task.status == 125 and "no shell expanded" in task.errors and not (jobs.home / path).parent.exists()
