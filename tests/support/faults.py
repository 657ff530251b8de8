"""Makes a daemon's system calls fail, with strace."""

import contextlib
import signal
import subprocess


@contextlib.contextmanager
def failing(mount, call, error, *options):
    """Every such call fails meanwhile. `options` may narrow that down, as `-P PATH` does."""
    command = ["strace", "-f", "-o", "/dev/null", "-e", f"trace={call}", "-e", f"inject={call}:error={error}", *options]
    with subprocess.Popen([*command, "-p", str(mount.pid)], stderr=subprocess.PIPE, text=True) as strace:
        try:
            while "attached" not in (line := strace.stderr.readline()):
                assert line, "strace cannot attach"
            yield
        finally:
            strace.send_signal(signal.SIGINT)
